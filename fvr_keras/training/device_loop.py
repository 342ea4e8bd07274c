"""Runs a whole epoch in one compiled call, on examples that stay on the device."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from fvr_keras.data.batches import TrainingBatches
from fvr_keras.data.cache import map_in_threads
from fvr_keras.internal.constants import Tensor
from fvr_keras.training.input_pipeline import to_batch_dict
from fvr_keras.training.objective import Objective


class DeviceLoop:
    """Trains a compiled objective on one device, with one call per epoch.

    Each call takes the random parameters of an epoch's steps, from `TrainingBatches.draw_epoch`.
    Gathering, augmentation and mixing run inside the loop.

    Args:
        objective: The model whose `train_step` the loop runs.
        sources: The training examples and any target domain. Only their transforms are kept, which
            are the same for all jobs with one `step_key`.
    """

    def __init__(self, objective: Objective, sources: Sequence[TrainingBatches]) -> None:
        self._objective = objective
        self._sources = sources
        if keras.backend.backend() == "jax":
            self._run_epoch = self._compile_for_jax()
        else:
            self._run_epoch = self._compile_for_tensorflow()

    def fit(
        self, sources: Sequence[TrainingBatches], epoch_range: range, step_count: int, **kwargs: Any
    ) -> None:
        """Calls the objective's `fit` with `kwargs`, for epochs of `step_count` steps."""
        examples = [source.copy_to_device() for source in sources]
        parameters = map_in_threads(
            lambda epoch: [source.draw_epoch(epoch, step_count) for source in sources],
            epoch_range,
            1,
        )

        def train_function(*arguments: Any) -> Any:
            *state, _ = arguments  # Only JAX passes a state before the iterator.
            return self._run_epoch(*state, next(parameters), examples)

        # `fit` needs one row per call, and reads only their shapes, to build any unbuilt layer. A
        # generator would make TensorFlow slow down `malloc`.
        inputs, targets = (
            np.zeros((len(epoch_range), *examples[0][name].shape[1:]), "uint8")
            for name in ("inputs", "targets")
        )
        placeholders = to_batch_dict(*[(inputs, targets)] * len(sources))
        original_function = self._objective.train_function
        self._objective.train_function = train_function
        try:
            self._objective.fit(placeholders, batch_size=1, steps_per_epoch=1, **kwargs)
        finally:
            self._objective.train_function = original_function

    def _gather_batch(self, parameters: Any, examples: Any) -> tuple[dict[str, Tensor]]:
        arguments = zip(self._sources, parameters, examples, strict=True)
        return (to_batch_dict(*itertools.starmap(TrainingBatches.gather_batch, arguments)),)

    def _compile_for_jax(self) -> Callable[..., Any]:
        import jax

        def run_epoch(state: Any, parameters: Any, examples: Any) -> tuple[Any, Any]:
            def run_step(state: Any, step_parameters: Any) -> tuple[Any, Any]:
                batch = self._gather_batch(step_parameters, examples)
                logs, state = self._objective.train_step(state, batch)
                return tuple(map(list, state)), logs

            # With a static step count, a GPU does not synchronize with the host between steps.
            state, logs = jax.lax.scan(run_step, tuple(map(list, state)), parameters)
            return {name: values[-1] for name, values in logs.items()}, state

        return jax.jit(run_epoch, donate_argnums=0)

    def _compile_for_tensorflow(self) -> Callable[..., Any]:
        import tensorflow as tf

        def run_epoch(parameters: Any, examples: Any) -> dict[str, Tensor]:
            def run_step(step: Tensor) -> tuple[Tensor]:
                step_parameters = tf.nest.map_structure(lambda x: tf.gather(x, step), parameters)
                self._objective.train_step(self._gather_batch(step_parameters, examples))
                return (step + 1,)

            step_count = tf.shape(tf.nest.flatten(parameters)[0])[0]
            tf.while_loop(lambda step: step < step_count, run_step, [0], parallel_iterations=1)
            return self._objective.get_metrics_result()

        return tf.function(run_epoch, jit_compile=self._objective.jit_compile)
