"""Batched inference over a split, on one or several devices."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from fvr_keras.data.cache import map_in_threads
from fvr_keras.data.dataset import Split
from fvr_keras.internal import private_keras
from fvr_keras.internal.constants import MIN_INFERENCE_BATCH_SIZE, Tensor
from fvr_keras.training.distribution import Devices

Summarizer = Callable[[Tensor, Tensor], Any]
"""Maps a batch of outputs and targets, on the device, to tensors with one row per example."""

_VALUES_PER_BATCH = 1 << 22


def select_inference_batch_size(model: object, input_shape: tuple[int, ...]) -> int:
    """Returns a batch size that bounds the memory of the inputs, also if `model` enlarges them."""
    layers = private_keras.list_all_layers(model) if isinstance(model, keras.Layer) else []
    resized_shapes = [
        (layer.height, layer.width, 3)
        for layer in layers
        if isinstance(layer, keras.layers.Resizing)
    ]
    value_count = max(map(math.prod, [input_shape, *resized_shapes]))
    return min(max(_VALUES_PER_BATCH // value_count, 8), 1024)


class Predictor:
    """Runs a model over splits.

    Args:
        model: A Keras model or a function of tensors.
        devices: The devices to run on. Defaults to one.
        batch_size: A fixed size per replica, so that splits of all lengths share one trace.
        jit_compile: Whether to use XLA on one device. Defaults to Keras's choice.
    """

    def __init__(
        self,
        model: Callable[[Tensor], Any],
        devices: Devices | None = None,
        *,
        batch_size: int | None = None,
        jit_compile: bool | None = None,
    ) -> None:
        self._replicas = devices.replicas if devices else 1
        self._local_replicas = devices.local_replicas if devices else range(1)
        self._model, self._batch_size = model, batch_size
        self._get_step = functools.lru_cache(maxsize=4)(
            lambda summarize: _create_step(_SummaryModel(model, summarize, jit_compile), devices)
        )

    def __call__(self, split: Split, summarize: Summarizer = lambda *pair: pair) -> Iterator[Any]:
        """Yields NumPy summaries batch by batch; by default the outputs and the targets."""
        step, replicas = self._get_step(summarize), self._local_replicas
        max_size = select_inference_batch_size(self._model, split.inputs.shape[1:]) * self._replicas
        batch_count = math.ceil(len(split) / max_size)
        size = self._batch_size or math.ceil(len(split) / batch_count / self._replicas)
        size = max(size, MIN_INFERENCE_BATCH_SIZE)
        starts = range(0, len(split), size * self._replicas)

        def read_shard(start: int) -> tuple[np.ndarray, np.ndarray]:
            # The last example pads the final batch, and its repeats are dropped below.
            indices = start + np.arange(replicas.start * size, replicas.stop * size)
            return split.read(np.minimum(indices, len(split) - 1))

        for start, batch in zip(starts, map_in_threads(read_shard, starts, 2), strict=True):
            summary = step(batch)
            arrays = [np.asarray(x)[: len(split) - start] for x in keras.tree.flatten(summary)]
            if not all(np.isfinite(array).all() for array in arrays):
                raise FloatingPointError("The model's outputs are not finite")
            yield keras.tree.pack_sequence_as(summary, arrays)


class _SummaryModel(keras.Model):
    def __init__(
        self, model: Callable[[Tensor], Any], summarize: Summarizer, jit_compile: bool | None
    ) -> None:
        super().__init__(autocast=False, dtype="float32", name="summary")
        self.inner, self.summarize, self.built = model, summarize, True
        if jit_compile is not None:
            self.jit_compile = jit_compile

    def call(self, batch: tuple[Tensor, Tensor]) -> Any:
        return self.summarize(self.inner(ops.cast(batch[0], "float32")), batch[1])


def _create_step(model: _SummaryModel, devices: Devices | None) -> Callable[[Any], Any]:
    if devices is None or devices.strategy is None:
        return model.predict_on_batch
    import tensorflow as tf

    strategy, replicas = devices.strategy, devices.local_replicas

    def gather_shards(shards: Any) -> Tensor:
        dtype = strategy.experimental_local_results(shards)[0].dtype
        if dtype.size >= 4:
            return strategy.gather(shards, axis=0)
        # Workers cannot exchange uint8, bool or bfloat16. float32 represents them exactly.
        widened = strategy.run(lambda shard: tf.cast(shard, "float32"), (shards,))
        return tf.cast(strategy.gather(widened, axis=0), dtype)

    @tf.function
    def run_step(batch: Any) -> Any:
        return tf.nest.map_structure(gather_shards, strategy.run(model, (batch,)))

    def distribute_array(array: np.ndarray) -> Any:
        shards = dict(zip(replicas, np.split(array, len(replicas)), strict=True))
        return strategy.experimental_distribute_values_from_function(
            lambda replica: tf.constant(shards[replica.replica_id_in_sync_group])
        )

    return lambda batch: run_step(tuple(map(distribute_array, batch)))
