"""Runs a whole epoch of a model's own `train_step` in one call, on TensorFlow or JAX."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from fvr_keras.experiments.tuning.variable_model import VariableModel
from fvr_keras.internal import private_keras
from fvr_keras.internal.constants import Tensor
from fvr_keras.internal.graph import is_dense_network


class TensorFlowLoop:
    """The traced functions of one model. All arguments keep their shapes, so each traces once."""

    def __init__(self, variable_model: VariableModel, use_xla: bool) -> None:
        import tensorflow as tf

        model = variable_model.model

        def train_epoch(data: Any, rows: Tensor, step_count: Tensor, values: Tensor) -> None:
            def run_step(step: Tensor) -> tuple[Tensor]:
                batch = _map_tensors(lambda array: tf.gather(array, rows[step]), data)
                model.train_step(batch)
                return (step + 1,)

            with variable_model.bind_values(values):
                tf.while_loop(lambda step: step < step_count, run_step, [0], parallel_iterations=1)

        def swap_average() -> None:
            averages = private_keras.get_moving_averages(model.optimizer)
            for variable, average in zip(model.trainable_variables, averages, strict=True):
                value = tf.identity(variable.value)
                variable.assign(average)
                average.assign(value)

        def test_batch(batch: Any, is_first: bool, is_last: bool) -> tuple[Any, Any]:
            if is_first:
                model.reset_metrics()
            if is_first and model.optimizer.use_ema:
                swap_average()
            with private_keras.record_layer_outputs([model]) as record:
                logs = model.test_step(batch)
            if is_last and model.optimizer.use_ema:
                swap_average()
            return logs, record[-1][1]

        self.train_epoch = tf.function(train_epoch, jit_compile=use_xla)
        self._test_batch = tf.function(test_batch, reduce_retracing=True)

    def evaluate_batches(self, batches: list[Any]) -> tuple[dict[str, Any], list[Any]]:
        """Returns the logs and each batch's predictions, with the averaged weights."""
        results = [
            self._test_batch(batch, index == 0, index == len(batches) - 1)
            for index, batch in enumerate(batches)
        ]
        return results[-1][0], [predictions for _, predictions in results]


class JaxLoop:
    """The interface of `TensorFlowLoop`, over the stateless steps of the JAX back end."""

    def __init__(self, variable_model: VariableModel) -> None:
        import jax

        self.model = model = variable_model.model

        @jax.jit
        def train_step(state: Any, data: Any, rows: Any, step: Any, values: Any) -> Any:
            batch = _map_tensors(lambda array: array[rows[step]], data)
            with variable_model.bind_values(values):
                return tuple(map(list, model.train_step(state, batch)[1]))

        def train_in_one_call(state: Any, data: Any, rows: Any, count: Any, values: Any) -> Any:
            return jax.lax.fori_loop(
                0, count, lambda step, state: train_step(state, data, rows, step, values), state
            )

        def train_by_step(state: Any, data: Any, rows: Any, count: Any, values: Any) -> Any:
            for step in range(int(count)):
                state = train_step(state, data, rows, step, values)
            return state

        def test_batch(state: Any, batch: Any) -> tuple[Any, Any, Any]:
            with private_keras.record_layer_outputs([model]) as record:
                logs, state = model.test_step(state, batch)
            return logs, record[-1][1], state

        # XLA's CPU convolutions are several times slower in a loop.
        is_loop_slower = jax.default_backend() == "cpu" and not is_dense_network(model)
        self._train_epoch = train_by_step if is_loop_slower else jax.jit(train_in_one_call)
        self._test_batch = jax.jit(test_batch)

    def train_epoch(self, data: Any, rows: Tensor, step_count: Tensor, values: Tensor) -> None:
        model = self.model
        variables = (
            model.trainable_variables,
            model.non_trainable_variables,
            model.optimizer.variables,
            model.metrics_variables,
        )
        state = tuple([variable.value for variable in group] for group in variables)
        state = self._train_epoch(state, data, rows, step_count, values)
        for group, new_values in zip(variables, state, strict=True):
            for variable, value in zip(group, new_values, strict=True):
                variable.assign(value)

    def evaluate_batches(self, batches: list[Any]) -> tuple[dict[str, Any], list[Any]]:
        model = self.model
        weights = model.trainable_variables
        if model.optimizer.use_ema:
            weights = private_keras.get_moving_averages(model.optimizer)
        state = (
            [variable.value for variable in weights],
            [variable.value for variable in model.non_trainable_variables],
            [np.zeros(variable.shape, variable.dtype) for variable in model.metrics_variables],
        )
        all_predictions = []
        for batch in batches:
            logs, predictions, state = self._test_batch(state, batch)
            all_predictions.append(predictions)
        return logs, all_predictions


def _map_tensors(function: Callable[[Any], Any], structure: Any) -> Any:
    return keras.tree.map_structure(lambda x: None if x is None else function(x), structure)
