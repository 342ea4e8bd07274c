"""Validation losses that do not depend on a classifier's confidence.

FVR and label smoothing make a model underconfident, which raises its raw loss but not its error.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from fvr_keras.analysis.classifier_outputs import convert_predictions
from fvr_keras.internal import outputs
from fvr_keras.internal.array_data import Examples
from fvr_keras.training.regularizers.label_smoothing import to_crossentropy_object

_MIN_SATURATED_LOGIT = 17.0  # In float32, a sigmoid is exactly 1 above this logit.


class CalibratedLosses(NamedTuple):
    """The temperature that minimizes the log loss, and two mean losses at that temperature."""

    temperature: float
    log_loss: float
    brier_score: float


def compute_calibrated_losses(
    model: keras.Model, batches: Sequence[Examples], batch_outputs: Sequence[Any]
) -> CalibratedLosses | None:
    """Returns None unless `model` has one cross-entropy, on one hard label row per example."""
    scores, *other_outputs = keras.tree.flatten(batch_outputs[0])
    loss = outputs.get_compile_argument_per_output(model, [None], "loss")[0]
    is_classifier = to_crossentropy_object(loss) is not None and batches[0].y is not None
    if other_outputs or len(scores.shape) > 2 or not is_classifier:
        return None
    predictions = convert_predictions(model, zip(batches, batch_outputs, strict=True))
    if predictions.has_soft_labels:
        return None
    rows = predictions.flatten_rows()
    if predictions.activation == "sigmoid":
        rows = dataclasses.replace(rows, logits=np.minimum(rows.logits, _MIN_SATURATED_LOGIT))
    temperature, total_weight = rows.fit_temperature(), rows.weights.sum()
    return CalibratedLosses(
        temperature,
        float(rows.compute_losses(temperature).sum() / total_weight),
        float(rows.compute_brier_scores(temperature).sum() / total_weight),
    )
