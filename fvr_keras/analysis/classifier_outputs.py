"""Collects a classifier's predictions on held-out data, and fits a temperature to them."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, Literal

import keras
import numpy as np
import scipy.special

from fvr_keras.analysis.calibration import fit_weighted_temperature, minimize_over_temperature
from fvr_keras.analysis.validation import is_categorical_distribution, is_probability_array
from fvr_keras.data.tasks import IGNORED_LABEL
from fvr_keras.internal import graph, heads, outputs, private_keras
from fvr_keras.internal.array_data import Examples, predict_batch
from fvr_keras.internal.constants import MIN_SELECTION_EXAMPLES

Activation = Literal["softmax", "sigmoid", "log_softmax"]

MIN_PROBABILITY = 1e-37
_LOG_LOSSES = (
    *("binarycrossentropy", "categoricalcrossentropy", "sparsecategoricalcrossentropy"),
    *("bce", "cce", "scce", "crossentropy", "ce"),
)


@dataclasses.dataclass(frozen=True)
class LabeledLogits:
    """One row for each labeled sample. A sigmoid unit is a row with two classes.

    Attributes:
        example_indices: The example that each row comes from.
    """

    logits: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    example_indices: np.ndarray

    def fit_temperature(self, mask: np.ndarray | slice = slice(None)) -> float:
        return fit_weighted_temperature(self.logits[mask], self.labels[mask], self.weights[mask])

    def compute_losses(self, temperature: float | np.ndarray) -> np.ndarray:
        """Returns each row's weighted log loss. `temperature` may have one value for each row."""
        scaled = self.logits / np.reshape(temperature, (-1, 1))
        true_logits = scaled[np.arange(len(scaled)), self.labels]
        return self.weights * (scipy.special.logsumexp(scaled, axis=1) - true_logits)

    def compute_brier_scores(self, temperature: float) -> np.ndarray:
        """Returns each row's weighted squared error of the class probabilities."""
        errors = scipy.special.softmax(self.logits / temperature, axis=1)
        errors[np.arange(len(errors)), self.labels] -= 1
        return self.weights * np.square(errors).sum(axis=1)


@dataclasses.dataclass(frozen=True)
class Predictions:
    """The predictions of a classifier with one output.

    Attributes:
        chunks: Examples whose `x` holds logits. Their weights have the shape of the logits without
            the last axis, and are zero for padding.
        activation: The function that maps the logits to the model's output, if any.
        is_binary: Whether each unit is an independent label, rather than one class of several.
        loss: The compiled loss, or None.
    """

    chunks: list[Examples]
    activation: Activation | None
    is_binary: bool
    loss: Any

    @property
    def size(self) -> int:
        return sum(chunk.size for chunk in self.chunks)

    @property
    def has_soft_labels(self) -> bool:
        targets = (chunk.y for chunk in self.chunks if chunk.y.dtype.kind == "f")
        return any(np.nanmax(y % 1) > 0 for y in targets)

    def flatten_rows(self) -> LabeledLogits:
        """Returns the samples with a nonzero weight. A soft label becomes its likeliest class."""
        offsets = np.cumsum([0, *(chunk.size for chunk in self.chunks)])
        parts = map(self._flatten_chunk, self.chunks, offsets[:-1], strict=True)
        return LabeledLogits(*map(np.concatenate, zip(*parts, strict=True)))

    def fit_temperature(self, loss_name: str) -> float:
        """Returns the temperature that minimizes the loss, or 1 if that is no improvement."""
        is_smoothed = outputs.get_loss_argument(self.loss, "label_smoothing")
        if self.loss is None or (
            is_log_loss(loss_name) and not (is_smoothed or self.has_soft_labels)
        ):
            rows = self.flatten_rows()
            temperature = rows.fit_temperature()
            losses = [rows.compute_losses(value).sum() for value in (temperature, 1.0)]
        else:
            temperature = minimize_over_temperature(self._compute_compiled_loss)
            losses = [self._compute_compiled_loss(value) for value in (temperature, 1.0)]
        return temperature if losses[0] < losses[1] else 1.0

    def _compute_compiled_loss(self, temperature: float) -> float:
        """Returns the sum over samples, with weights that average 1."""
        loss = keras.losses.get(self.loss)
        compute_losses = loss.call if isinstance(loss, keras.Loss) else loss
        total = 0.0
        for logits, targets, weights in self.chunks:
            scores = keras.ops.convert_to_tensor(logits / temperature, "float32")
            scores = getattr(keras.ops, self.activation)(scores) if self.activation else scores
            targets = targets.reshape(logits.shape) if targets.size == logits.size else targets
            losses = compute_losses(keras.ops.cast(targets, "float32"), scores)
            losses = keras.ops.convert_to_numpy(losses).astype(float)
            if losses.shape == logits.shape:
                losses = losses.mean(axis=-1)
            # A loss such as Dice has one value for each example, or one for the whole batch.
            weights = weights.reshape(*losses.shape, -1).sum(axis=-1)
            total += np.where(weights > 0, losses * weights, 0).sum()
        sample_count = sum(np.count_nonzero(chunk.weights) for chunk in self.chunks)
        return total * sample_count / sum(chunk.weights.sum() for chunk in self.chunks)

    def _flatten_chunk(self, chunk: Examples, offset: int) -> tuple[np.ndarray, ...]:
        width = chunk.x.shape[-1]
        logits, weights = chunk.x.reshape(-1, width), chunk.weights.ravel()
        targets = chunk.y.reshape(len(logits), -1)
        indices = offset + np.arange(chunk.size).repeat(len(logits) // chunk.size)
        valid_mask = weights > 0
        if targets.shape[1] < width <= IGNORED_LABEL:
            valid_mask &= targets[:, 0] != IGNORED_LABEL
        logits, targets, weights, indices = (
            a[valid_mask] for a in (logits, targets, weights, indices)
        )
        if self.is_binary:
            if targets.shape[1] < width:
                targets = targets == np.arange(width)
            logits = np.stack([np.zeros(logits.size, logits.dtype), logits.ravel()], axis=1)
            return (
                logits,
                (targets.ravel() > 0.5).astype(int),
                *(a.repeat(width) for a in (weights, indices)),
            )
        labels = targets.argmax(axis=1) if targets.shape[1] == width else targets[:, 0].astype(int)
        if len(invalid := labels[(labels < 0) | (labels >= width)]):
            raise ValueError(f"Labels must be from 0 to {width - 1}. Received {invalid[0]}.")
        return logits, labels, weights, indices


def is_log_loss(name: str) -> bool:
    """Returns whether a loss or metric name, lowercase without underscores, is a cross-entropy."""
    return name in _LOG_LOSSES


def is_binary_loss(loss_name: str) -> bool:
    return loss_name.startswith(("binary", "bce"))


def find_output_head(model: keras.Model) -> heads.Head | None:
    output = graph.traverse_graph(model).outputs[0] if graph.is_graph(model) else None
    return heads.find_head(output) if output else None


def has_linear_kernel(head: heads.Head) -> bool:
    """Returns whether the logits come from a layer that is linear in its weights, like Dense."""
    layer = head.logits.operation
    is_linear = head.fused or getattr(layer, "activation", None) is keras.activations.linear
    names = [weight.name for weight in getattr(layer, "weights", ())]
    return is_linear and names in (["kernel"], ["kernel", "bias"])


def infer_activation(model: keras.Model, scores: np.ndarray) -> Activation | None:
    """Returns the function that ends `model`: from its graph, or else from its output `scores`."""
    head = find_output_head(model)
    if head and head.output_activation:
        return "log_softmax" if scores.min() < 0 else head.output_activation
    if head and has_linear_kernel(head):
        return None
    loss = outputs.get_compile_argument_per_output(model, [None], "loss")[0]
    if outputs.get_loss_argument(loss, "from_logits") and scores.size < MIN_SELECTION_EXAMPLES:
        return None  # A few logits can lie between 0 and 1 by chance.
    if is_categorical_distribution(scores):
        return "softmax"
    if is_probability_array(scores):
        return "sigmoid"
    return (
        "log_softmax" if scores.max() <= 0 and is_categorical_distribution(np.exp(scores)) else None
    )


def collect_predictions(
    model: keras.Model, batches: Iterable[Examples], fixed_batch_size: int | None = None
) -> Predictions:
    """Predicts `batches`, whose targets must be numeric."""
    pairs = ((batch, predict_batch(model, batch, fixed_batch_size)) for batch in batches)
    return convert_predictions(model, pairs, fixed_batch_size)


def convert_predictions(
    model: keras.Model, pairs: Iterable[tuple[Examples, Any]], fixed_batch_size: int | None = None
) -> Predictions:
    """As `collect_predictions`, for pairs of a batch and the outputs of `model` on it."""
    loss = outputs.get_compile_argument_per_output(model, [None], "loss")[0]
    chunks = [_create_chunk(model, *pair, fixed_batch_size, loss) for pair in pairs]
    merged = Examples.concatenate_batches(chunks)
    chunks = chunks if merged is None else [merged]
    if not all(np.isfinite(chunk.x).all() for chunk in chunks):
        raise FloatingPointError("The model's outputs must be finite. Received NaN or infinity.")
    if not any(chunk.weights.any() for chunk in chunks):
        raise ValueError("At least one sample must have a nonzero weight. Received none.")
    largest = max(chunks, key=lambda chunk: chunk.size)
    activation = infer_activation(model, largest.x)
    loss_name = outputs.get_loss_names(model, [None])[0]
    # Multi-label targets can resemble one-hot rows, so the loss decides before they do.
    is_binary = activation == "sigmoid" or (
        activation is None and (is_binary_loss(loss_name) or _is_multi_label(largest, loss_name))
    )
    chunks = [chunk._replace(x=_invert_activation(chunk.x, activation)) for chunk in chunks]
    return Predictions(chunks, activation, is_binary, loss)


def _create_chunk(
    model: keras.Model, batch: Examples, batch_outputs: Any, fixed_batch_size: int | None, loss: Any
) -> Examples:
    scores, *other_outputs = keras.tree.flatten(batch_outputs)
    if other_outputs or batch.y is None:
        raise ValueError("Calibration needs a model with one output, and that output's labels.")
    scores = np.asarray(scores, "float32").reshape(batch.size, *(scores.shape[1:] or (1,)))
    targets, sample_shape = np.asarray(keras.tree.flatten(batch.y)[0]), scores.shape[:-1]
    if targets.size not in (scores.size, math.prod(sample_shape)):
        raise ValueError(
            "There must be one label for each prediction. "
            f"Received outputs {scores.shape} and labels {targets.shape}."
        )
    mask = None
    if scores.ndim == 3:
        inputs = batch.resize(max(fixed_batch_size or 0, batch.size)).to_step_data().x
        mask = private_keras.get_tensor_mask(model(inputs))
    first_targets = targets.reshape(*sample_shape, -1)[..., 0]
    weights = first_targets != outputs.get_loss_argument(loss, "ignore_class")
    weights = weights.reshape(batch.size, -1).astype("float32")
    for factor in (keras.tree.flatten(batch.weights)[0], mask):
        if factor is not None:
            weights = weights * np.asarray(factor)[: batch.size].reshape(batch.size, -1)
    if not (weights >= 0).all():
        raise ValueError(f"Sample weights must be 0 or more. Received: {weights.min()}")
    return Examples(scores, targets, weights.reshape(sample_shape))


def _is_multi_label(chunk: Examples, loss_name: str) -> bool:
    if chunk.x.shape[-1] == 1:
        return True
    if "categorical" in loss_name or chunk.y.size != chunk.x.size:
        return False
    label_sums = chunk.y.reshape(chunk.x.shape).sum(axis=-1)[chunk.weights > 0]
    return not np.allclose(label_sums, 1, atol=0.01)


def _invert_activation(scores: np.ndarray, activation: Activation | None) -> np.ndarray:
    if activation in (None, "log_softmax"):
        return scores
    logits = np.log(np.maximum(scores, MIN_PROBABILITY))
    if activation == "sigmoid":
        logits -= np.log(np.maximum(1 - scores, MIN_PROBABILITY))
    return logits
