"""Microbenchmarks of the penalty and its gradient."""

import math
from functools import partial
from typing import Any

import numpy as np
from harness import Case, Workload

Shape = tuple[int, ...]


def generate_inputs(shape: Shape, masked: bool) -> tuple[np.ndarray, np.ndarray | None]:
    rng = np.random.default_rng(0)
    mask = rng.random(shape[:-1]) < 0.9 if masked else None
    return rng.standard_normal(shape, "float32"), mask


def prepare_tensorflow(use_fvr: bool, shape: Shape, masked: bool) -> Workload:
    import tensorflow as tf
    from keras import ops

    import fvr_keras as fvr

    def compute_with_ops_var(x: Any, mask: Any) -> Any:
        rows = ops.reshape(x, (-1, shape[-1])) if mask is None else tf.boolean_mask(x, mask)
        count = ops.cast(ops.shape(rows)[0], "float32")
        return ops.sum(ops.var(rows, axis=0)) * count / (count - 1)

    variance = fvr.feature_variance if use_fvr else compute_with_ops_var

    @tf.function
    def compute_value_and_gradient(x: Any, mask: Any) -> Any:
        value = variance(x, mask)
        return value, tf.convert_to_tensor(tf.gradients(value, x)[0])

    x, mask = generate_inputs(shape, masked)
    return partial(
        compute_value_and_gradient, tf.constant(x), None if mask is None else tf.constant(mask)
    )


def prepare_torch(shape: Shape, masked: bool) -> Workload:
    import torch

    x, mask = (
        None if array is None else torch.from_numpy(array)
        for array in generate_inputs(shape, masked)
    )
    x.requires_grad_()

    def compute_value_and_gradient() -> Any:
        rows = x.reshape(-1, shape[-1]) if mask is None else x[mask]
        return torch.autograd.grad(torch.var(rows, dim=0).sum(), x)

    return compute_value_and_gradient


CASES = [
    Case(
        f"Penalty, {'x'.join(map(str, shape))}{', masked' if masked else ''}",
        {
            "ours": partial(prepare_tensorflow, True, shape, masked),
            "`ops.var`": partial(prepare_tensorflow, False, shape, masked),
            "`torch.var`": partial(prepare_torch, shape, masked),
        },
        repeats=min(max(30_000_000 // math.prod(shape), 1), 300),
    )
    for shape, masked in [
        ((128, 512), False),
        ((4, 256, 512, 16), False),
        ((12, 512, 1024, 19), False),
        ((12, 512, 1024, 19), True),
    ]
]
