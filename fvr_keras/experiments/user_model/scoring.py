"""Scores a user-defined model with one of its compiled metrics."""

import copy
from typing import Any

import keras
import numpy as np

from fvr_keras.analysis.classifier_outputs import collect_predictions, is_log_loss
from fvr_keras.analysis.intervals import compute_jackknife_scores
from fvr_keras.experiments.user_model.held_out import HeldOutData
from fvr_keras.internal import private_keras
from fvr_keras.internal.array_data import Examples, predict_batch
from fvr_keras.internal.constants import FOLD_COUNT

_LIBRARIES = ("keras", "keras_hub", "keras_cv", "tensorflow", "jax", "torch", "numpy", "fvr_keras")
_NON_ADDITIVE_BLOCK_COUNT = 10


def is_library_code(definition: Any) -> bool:
    """Returns whether a class or function comes from a known library rather than the user."""
    return (getattr(definition, "__module__", None) or "").partition(".")[0] in _LIBRARIES


class Scorer:
    """Scores `model` with `metric`: by default its first compiled metric, or else its loss."""

    def __init__(self, model: keras.Model, metric: Any, sample: Examples) -> None:
        self.model = model
        self.name, self.metric = _select_metric(model, metric, sample)
        compiled_metrics = private_keras.get_compiled_metrics(model)
        is_loss = self.name.endswith("loss") and self.name not in compiled_metrics
        self.is_loss = is_loss
        self.lower_is_better = True if is_loss else private_keras.is_lower_better(self.metric)
        losses = keras.tree.flatten(private_keras.get_compile_arguments(model)["loss"])
        definitions = losses if is_loss else [private_keras.get_metric_definition(self.metric)]
        # A custom function, such as a Dice coefficient, may not be a sum over examples.
        self._is_additive = all(isinstance(d, str) or is_library_code(d) for d in definitions)
        self._is_weighted = is_loss or _is_weighted_metric(model, self.metric)
        self.is_log_loss = len(keras.tree.flatten(sample.y)) == 1 and all(
            is_log_loss(_get_definition_name(definition)) for definition in definitions
        )
        if np.size(self.metric.result()) != 1:
            raise ValueError(
                f"The metric {self.name} must return a scalar. Set its `average`, or select "
                "another with `metric=`."
            )

    def __call__(self, test_data: HeldOutData, batch_size: int) -> tuple[float, list[float]]:
        """Returns the score and the jackknife scores."""
        if test_data.fixed_batch_size:
            test_data = self._replace_inputs_with_predictions(test_data)
        if not self._is_additive:
            blocks = test_data.blocks % _NON_ADDITIVE_BLOCK_COUNT
            masks = [blocks >= 0, *(blocks != block for block in np.unique(blocks))]
            score, *others = (self._evaluate_rows(test_data, mask, batch_size) for mask in masks)
            return score, others
        variables = self.metric.variables
        sizes = [int(np.prod(variable.shape)) for variable in variables]
        block_states = np.zeros((test_data.blocks.max() + 1, sum(sizes)))
        for block, state in enumerate(block_states):
            for batch in test_data.iter_batches(test_data.blocks == block, batch_size):
                self._score_batch(test_data, batch)
                state += np.concatenate([variable.numpy().ravel() for variable in variables])

        def compute_score(state: np.ndarray) -> float:
            for variable, values in zip(variables, np.split(state, np.cumsum(sizes)), strict=False):
                variable.assign(values.reshape(variable.shape).astype(variable.dtype))
            return float(np.squeeze(self.metric.result()))

        score = compute_score(block_states.sum(axis=0))
        return score, compute_jackknife_scores(block_states, compute_score)

    def compute_calibrated_loss(
        self, test_data: HeldOutData, batch_size: int
    ) -> tuple[float, list[float]] | None:
        """Returns the log loss after temperature scaling, and its jackknife scores.

        Each fifth of the test examples is scored at the temperature that fits the other four.
        Returns None unless the metric is a log loss and the labels are classes.
        """
        if not self.is_log_loss:
            return None
        size = test_data.fixed_batch_size
        batches = (b for chunk in test_data.chunks for b in chunk.iter_batches(size or batch_size))
        batches = (b if self._is_weighted else b._replace(weights=None) for b in batches)
        try:
            predictions = collect_predictions(self.model, batches, size)
            rows = predictions.flatten_rows()
        except ValueError:  # The targets are not one label for each prediction.
            return None
        if predictions.has_soft_labels:
            return None
        blocks = test_data.blocks[rows.example_indices]
        folds = blocks % FOLD_COUNT
        temperatures = np.array([rows.fit_temperature(folds != fold) for fold in range(FOLD_COUNT)])
        losses = rows.compute_losses(temperatures[folds])
        block_count = test_data.blocks.max() + 1
        sums = np.stack([np.bincount(blocks, v, block_count) for v in (losses, rows.weights)], 1)

        def compute_mean(totals: np.ndarray) -> float:
            return float(totals[0] / totals[1])

        return compute_mean(sums.sum(axis=0)), compute_jackknife_scores(sums, compute_mean)

    def _replace_inputs_with_predictions(self, test_data: HeldOutData) -> HeldOutData:
        """Predicts in order and in padded batches. `test_on_batch` would score the padding."""
        size = test_data.fixed_batch_size
        assert size is not None
        result = copy.copy(test_data)
        result.chunks = [
            batch._replace(x=(batch.x, predict_batch(self.model, batch, size)))
            for chunk in test_data.chunks
            for batch in chunk.iter_batches(size)
        ]
        merged = Examples.concatenate_batches(result.chunks)
        result.chunks = result.chunks if merged is None else [merged]
        # An eager call replaces the symbolic tensors in `model.losses`.
        self.model(test_data.chunks[0].resize(size).to_tensors().x)
        return result

    def _score_batch(self, test_data: HeldOutData, batch: Examples) -> None:
        """Sets the model's metrics to their state for `batch` alone."""
        if test_data.fixed_batch_size:
            self.model.reset_metrics()
            self._update_metrics(batch)
        else:
            self.model.test_on_batch(*batch)

    def _update_metrics(self, batch: Examples) -> None:
        """Does what Keras's `test_step` does after predicting. `batch.x` includes predictions."""
        (inputs, predictions), targets, weights = batch.to_tensors()
        loss = self.model.compute_loss(inputs, targets, predictions, weights, training=False)
        loss_metric = next(metric for metric in self.model.metrics if metric.name == "loss")
        loss_metric.update_state(loss, sample_weight=batch.size)
        self.model.compute_metrics(inputs, targets, predictions, weights)

    def _evaluate_rows(self, test_data: HeldOutData, mask: np.ndarray, batch_size: int) -> float:
        batches = list(test_data.iter_batches(mask, batch_size))
        if test_data.fixed_batch_size:
            self.model.reset_metrics()
            for batch in batches:
                self._update_metrics(batch)
            return float(np.squeeze(self.metric.result()))
        packed = (keras.utils.pack_x_y_sample_weight(*batch) for batch in batches)
        packed = (batch if isinstance(batch, tuple) else (batch,) for batch in packed)
        logs = self.model.evaluate(packed, steps=len(batches), verbose=0, return_dict=True)
        return float(logs[self.name])


def _get_definition_name(definition: Any) -> str:
    name = getattr(definition, "__name__", type(definition).__name__)
    return (definition if isinstance(definition, str) else name).lower().replace("_", "")


def _is_weighted_metric(model: keras.Model, metric: keras.Metric) -> bool:
    weighted = keras.tree.flatten(private_keras.get_compile_arguments(model)["weighted_metrics"])
    return any(item is metric or item == metric.name.removeprefix("weighted_") for item in weighted)


def _build_metrics(model: keras.Model, sample: Examples) -> dict[str, keras.Metric]:
    model.test_on_batch(*sample)
    return private_keras.get_compiled_metrics(model)


def _select_metric(model: keras.Model, metric: Any, sample: Examples) -> tuple[str, keras.Metric]:
    """Returns the log name and the metric, which is compiled into `model` if it is missing."""
    candidates = _build_metrics(model, sample)
    candidates |= {m.name: m for m in model.metrics if m.name not in ("compile_metrics", "fvr")}
    for name, candidate in candidates.items():
        if metric in (None, name):
            return name, candidate
    arguments = private_keras.get_compile_arguments(model)
    compiled = arguments["metrics"] or []
    try:
        if len(keras.tree.flatten(sample.y)) > 1 or isinstance(compiled, dict):
            raise ValueError("With several outputs, it must be compiled into the model.")
        keras.Model.compile(model, **arguments | {"metrics": [*compiled, metric]})
        return list(_build_metrics(model, sample).items())[len(compiled)]
    except ValueError as error:
        raise ValueError(
            f"`metric` must be one of {list(candidates)}, or a metric that `compile` accepts. "
            f"Received: {metric!r}. {error}"
        ) from error
