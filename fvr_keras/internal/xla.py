"""Compiles individual functions with XLA, for training steps that are not compiled as a whole."""

import math
from collections.abc import Callable
from typing import Any

import keras

from fvr_keras.internal.constants import Tensor

_MIN_EXAMPLE_SIZE = 1 << 16  # With fewer values per example, compilation costs more than it saves.


def compile_with_xla(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles `function` on TensorFlow to fuse its ops. JAX already compiles the whole step."""
    if keras.backend.backend() != "tensorflow":
        return function
    import tensorflow as tf

    return tf.function(function, jit_compile=True, autograph=False)


def compile_with_xla_if_large(function: Callable[..., Any]) -> Callable[..., Any]:
    """Uses XLA only on a CPU, and if the first argument has large examples of a static shape.

    This runs in user models, whose accelerator may not support XLA. The compiled function is not
    differentiable with respect to its first argument.
    """
    if keras.backend.backend() != "tensorflow":
        return function
    import tensorflow as tf

    compiled = compile_with_xla(function)

    def call_function(x: Tensor, *args: Any) -> Any:
        is_large = math.prod(size or 0 for size in x.shape[1:]) >= _MIN_EXAMPLE_SIZE
        if not is_large or tf.executing_eagerly() or tf.config.get_visible_devices("GPU"):
            return function(x, *args)
        return compiled(tf.stop_gradient(x), *args)  # A tape would retain every intermediate.

    return call_function
