"""Training batches as a pure function of the seed and the step."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from fvr_keras.data.cache import THREAD_POOL, map_in_threads
from fvr_keras.data.dataset import Split
from fvr_keras.data.transforms.augmentation import AUGMENTATION_STEPS, Augmentation, cast_inputs
from fvr_keras.data.transforms.mixing import Mixer, get_mixing_method
from fvr_keras.internal.constants import MIXINGS, Tensor

__all__ = ["AUGMENTATION_STEPS", "MIXINGS", "TrainingBatches", "input_statistics"]


# Separate random streams, so that a seed gives every method the same order and augmentation.
_ORDER, _AUGMENTATION, _MIXING = range(3)

_MAX_DEVICE_BYTES = 2**30
_MAX_SAMPLED_VALUES = 2**23
_MIN_SAMPLED_EXAMPLES = 64
_MIN_VARIANCE = 1e-12
_PREFETCH_BATCHES = min(16, os.process_cpu_count() or 1)


class TrainingBatches:
    """An infinite sequence of full batches, each computable from the seed and its step.

    Examples come from consecutive permutations of the split. No state is carried between steps, so
    a resumed run and each worker of a cluster see the same data.

    Args:
        split: The training examples.
        num_classes: The width of mixed targets.
        batch_size: The global batch size.
        seed: Determines order, augmentation and mixing.
        augmentation: Names from `AUGMENTATION_STEPS`.
        mixing: One of `MIXINGS`, or None.
        fill: The padding value per channel, zero by default. Pass the model's normalization mean,
            which for BC+ is that of the centered images.
        variance: The model's normalization variance per channel, one by default. Only BC+ uses it,
            to measure contrast.
    """

    def __init__(
        self,
        split: Split,
        *,
        num_classes: int,
        batch_size: int,
        seed: int,
        augmentation: Sequence[str] = (),
        mixing: str | None = None,
        fill: Any = None,
        variance: Any = None,
    ) -> None:
        if not len(split):
            raise ValueError("Training needs at least one example. Received an empty split")
        if batch_size < 1:
            raise ValueError(f"The batch size must be at least 1. Received: {batch_size}")
        if seed < 0:
            raise ValueError(f"The seed must be at least 0. Received: {seed}")
        self.steps_per_epoch = math.ceil(len(split) / batch_size)
        self._split, self._size = split, len(split)
        self._needs_tensorflow = bool({"rand_augment", "cutout"} & set(augmentation))
        self._batch_size = batch_size
        self._seed = seed
        channels = split.inputs.shape[-1]
        fill = _broadcast_to_channels("fill", 0 if fill is None else fill, channels)
        variance = _broadcast_to_channels("variance", 1 if variance is None else variance, channels)
        method = None if mixing is None else get_mixing_method(mixing, split)
        is_fill_centered = method is not None and method.removes_image_mean
        self._augmentation = Augmentation(split, augmentation, fill, is_fill_centered)
        self._mixing = None
        if method is not None:
            self._mixing = Mixer(method, split, num_classes, self._augmentation, (fill, variance))

    def batch(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns float32 inputs with int32 ids or masks, or with float32 soft labels if mixing."""
        tensors = _convert_to_tensors(self._read_batch(step, slice(None)))
        inputs, targets = self._transform_batch(tensors, as_floats=True)
        return ops.convert_to_numpy(inputs), ops.convert_to_numpy(targets)

    def stream(
        self, first_step: int = 0, share: slice = slice(None), as_floats: bool = True
    ) -> Any:
        """Returns the batches from `first_step` on, prefetched in threads, for `model.fit`.

        The result is a `tf.data.Dataset` on the TensorFlow backend and a generator on others.

        Args:
            first_step: The step of the first batch.
            share: This worker's shard of each batch. Other examples are not read.
            as_floats: If False, uint8 pixels are left for the device to cast, where possible.
        """
        transform = functools.partial(self._transform_batch, as_floats=as_floats)
        if keras.backend.backend() != "tensorflow":
            return self._generate_batches(first_step, share, transform)
        import tensorflow as tf

        structure = self._read_batch(first_step, share)
        specs = [tf.TensorSpec(array.shape, array.dtype) for array in tf.nest.flatten(structure)]
        dtypes = [spec.dtype for spec in specs]

        def read_arrays(step: np.ndarray) -> list[np.ndarray]:
            return tf.nest.flatten(THREAD_POOL.submit(self._read_batch, int(step), share).result())

        @tf.autograph.experimental.do_not_convert
        def compute_batch(step: Tensor) -> tuple[Tensor, Tensor]:
            arrays = tf.numpy_function(read_arrays, [step], dtypes, stateful=False)
            for array, spec in zip(arrays, specs, strict=True):
                array.set_shape(spec.shape)
            return transform(tf.nest.pack_sequence_as(structure, arrays))

        steps = tf.data.Dataset.counter(first_step)
        return steps.map(compute_batch, tf.data.AUTOTUNE, deterministic=True).prefetch(2)

    @property
    def fits_on_device(self) -> bool:
        """Whether the examples are small enough, and `gather_batch` can apply every transform."""
        inputs = self._split.inputs
        if self._needs_tensorflow or self._augmentation.resizes:
            return False
        return math.prod(inputs.shape) * cast_inputs(inputs[:1]).itemsize <= _MAX_DEVICE_BYTES

    def copy_to_device(self) -> dict[str, Tensor]:
        """Returns the `examples` argument of `gather_batch`."""
        split = self._split
        return _convert_to_tensors(
            {"inputs": cast_inputs(split.inputs[:]), "targets": split.targets[:]}
        )

    def draw_epoch(self, epoch: int, step_count: int) -> dict[str, Any]:
        """Returns the random parameters of an epoch of `step_count` steps, stacked by step."""
        steps = range(epoch * step_count, (epoch + 1) * step_count)
        parameters = [self._draw_parameters(step, slice(None)) for step in steps]
        return keras.tree.map_structure(lambda *arrays: np.stack(arrays), *parameters)

    def gather_batch(
        self, parameters: dict[str, Any], examples: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Returns the batch of one step of `draw_epoch`, as `stream` would. Traceable."""

        def gather_examples(selection: dict[str, Tensor]) -> dict[str, Tensor]:
            inputs, targets = (
                ops.take(examples[name], selection["examples"], axis=0)
                for name in ("inputs", "targets")
            )
            return selection | {"inputs": inputs, "targets": ops.cast(targets, "int32")}

        return self._transform_batch(_map_examples(gather_examples, parameters), as_floats=False)

    def _generate_batches(
        self, first_step: int, shard: slice, transform: Callable[..., Any]
    ) -> Iterator[Any]:
        if keras.backend.backend() == "jax" and not self._needs_tensorflow:
            import jax

            transform = jax.jit(transform)
        read = functools.partial(self._read_batch, shard=shard)
        for parameters in map_in_threads(read, itertools.count(first_step), _PREFETCH_BATCHES):
            yield transform(_convert_to_tensors(parameters))

    def _draw_parameters(self, step: int, shard: slice) -> dict[str, Any]:
        """Draws the random parameters of the global batch, and returns those of `shard`."""
        indices = self._get_indices(step)
        rng = np.random.default_rng([self._seed, _AUGMENTATION, step])
        parameters: dict[str, Any] = {"primary": self._augmentation.draw_parameters(indices, rng)}
        if self._mixing:
            rng = np.random.default_rng([self._seed, _MIXING, step])
            parameters |= self._mixing.draw_parameters(indices, rng)
        if len(indices[shard]) == len(indices):
            return parameters
        if "shuffle" in parameters:  # Partners can be in any shard.
            shuffle, primary = parameters.pop("shuffle"), parameters["primary"]
            parameters["partners"] = {name: values[shuffle] for name, values in primary.items()}
        return keras.tree.map_structure(lambda values: values[shard], parameters)

    def _read_batch(self, step: int, shard: slice) -> dict[str, Any]:
        """Draws the parameters and reads the examples of a batch, in NumPy."""
        return _map_examples(self._augmentation.read_examples, self._draw_parameters(step, shard))

    def _transform_batch(
        self, parameters: dict[str, Any], as_floats: bool
    ) -> tuple[Tensor, Tensor]:
        """Augments and mixes a batch with tensor operations, which release the GIL."""
        inputs, targets = self._augmentation.apply_transforms(parameters["primary"])
        if self._mixing:
            return self._mixing.mix_batch(inputs, targets, parameters)
        return ops.cast(inputs, "float32") if as_floats else inputs, targets

    def _get_indices(self, step: int) -> np.ndarray:
        start, stop = step * self._batch_size, (step + 1) * self._batch_size
        chunks = []
        for epoch in range(start // self._size, (stop - 1) // self._size + 1):
            offset = epoch * self._size
            order = _get_epoch_permutation(self._size, self._seed, epoch)
            chunks.append(order[max(start - offset, 0) : stop - offset])
        return np.concatenate(chunks)


def _convert_to_tensors(arrays: dict[str, Any]) -> dict[str, Any]:
    return keras.tree.map_structure(ops.convert_to_tensor, arrays)


def _map_examples(function: Callable[[Any], Any], parameters: dict[str, Any]) -> dict[str, Any]:
    return parameters | {
        name: function(parameters[name]) for name in ("primary", "partners") if name in parameters
    }


@functools.lru_cache(maxsize=4)
def _get_epoch_permutation(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, _ORDER, epoch]).permutation(size)


def _broadcast_to_channels(name: str, values: Any, channels: int) -> np.ndarray:
    array = np.asarray(values, "float32").reshape(-1)
    if len(array) not in (1, channels):
        raise ValueError(f"{name} needs one number per channel ({channels}). Received: {values}")
    return np.resize(array, channels)


def input_statistics(split: Split, centred: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Returns the float32 mean and variance of each channel, or of each feature of vectors.

    A large split is measured on a fixed random sample. A constant channel gets variance 1, so that
    normalization stays finite.

    Args:
        split: The training examples.
        centred: Whether to subtract each image's scalar mean first, as BC+ does.
    """
    if not len(split):
        raise ValueError("Statistics need at least one example. Received an empty split")
    max_count = _MAX_SAMPLED_VALUES // math.prod(split.inputs.shape[1:])
    count = min(len(split), max(max_count, _MIN_SAMPLED_EXAMPLES))
    rows = np.sort(np.random.default_rng(0).choice(split.rows, count, replace=False))
    means, variances = [], []
    for chunk in np.array_split(rows, min(count, _MIN_SAMPLED_EXAMPLES)):
        values = split.inputs[chunk].reshape(len(chunk), -1, split.inputs.shape[-1])
        values = np.ascontiguousarray(values.swapaxes(1, 2), "float64")
        means.append(values.mean(axis=2))
        variances.append(values.var(axis=2))
    mean = np.concatenate(means)
    if centred:
        mean -= mean.mean(axis=1, keepdims=True)
    variance = np.concatenate(variances).mean(axis=0) + mean.var(axis=0)
    variance[variance < _MIN_VARIANCE] = 1
    return mean.mean(axis=0).astype("float32"), variance.astype("float32")
