"""The factor that turns `gamma="auto"` down on imbalanced classes.

The penalty shrinks each example's logits toward the batch mean, which holds the class prior, so it
moves the decision boundary toward rare classes and lowers their recall.

A layer receives no labels, and JAX cannot update a variable in the backward pass. The class
frequencies are therefore estimated from the predicted classes. They match the label frequencies
once the model fits its training data, which is when the penalty on the logits becomes active.
"""

from typing import Literal, NamedTuple

import numpy as np
from keras import ops

from fvr_keras.internal.constants import Tensor

Activation = Literal["softmax", "sigmoid"]

UNKNOWN_BALANCE_FACTOR = 0.2
"""The factor in a model where no site can count predictions."""

_MIN_BALANCED_RATIO = 0.7
_RATIO_EXPONENT = 4
_WINDOW_SAMPLES_PER_CLASS = 100
_MIN_DECAY = 0.95
_PIXEL_STRIDE = 4


class RunningCounts(NamedTuple):
    """Exponentially decayed counts of one output's predictions on one replica.

    Attributes:
        values: The number of positive predictions for each unit, followed by the sample count.
        activation: "softmax" if the units are classes, "sigmoid" if each is a binary label.
    """

    values: Tensor
    activation: Activation


def update_counts(
    logits: Tensor, mask: Tensor | None, counts: RunningCounts, replica_count: int
) -> Tensor:
    """Returns `counts.values` after a batch of `logits`, whose last axis holds the units."""
    unit_count = logits.shape[-1]
    logits = ops.reshape(subsample_pixels(logits), (-1, unit_count))
    if mask is None:
        weights = ops.ones_like(logits[:, 0], "float32")
    else:
        weights = ops.cast(ops.reshape(subsample_pixels(mask[..., None]), (-1,)), "float32")
    if counts.activation == "softmax":
        positives = ops.segment_sum(weights, ops.argmax(logits, axis=-1), unit_count)
    else:
        positives = ops.matmul(weights, ops.cast(logits > 0, "float32"))
    # The decay ignores the mask, so that it is equal on all replicas and their counts can be added.
    global_batch_size = ops.cast(ops.shape(weights)[0], "float32") * replica_count
    decay = 1 - global_batch_size / (_WINDOW_SAMPLES_PER_CLASS * unit_count)
    batch_counts = ops.concatenate([positives, ops.sum(weights, keepdims=True)])
    return ops.maximum(decay, _MIN_DECAY) * counts.values + batch_counts


def estimate_balance_factor(counts: RunningCounts) -> Tensor:
    """Returns the factor for counts that have been summed over all replicas."""
    positives, sample_count = counts.values[:-1], counts.values[-1]
    if counts.activation == "softmax":
        return _compute_factor(positives)
    return ops.min(_compute_factor(ops.stack([positives, sample_count - positives])))


def compute_balance_factor(class_counts: np.ndarray) -> Tensor:
    """Returns the factor for known label counts. Classes without examples are ignored."""
    return _compute_factor(ops.convert_to_tensor(class_counts[class_counts > 0], "float32"))


def _compute_factor(class_counts: Tensor) -> Tensor:
    """Compares the smallest class with the class of an average example, along axis 0."""
    mean_class_size = ops.divide_no_nan(ops.sum(class_counts**2, 0), ops.sum(class_counts, 0))
    ratio = ops.divide_no_nan(ops.min(class_counts, 0), mean_class_size)
    return ops.minimum(ratio / _MIN_BALANCED_RATIO, 1.0) ** _RATIO_EXPONENT


def subsample_pixels(x: Tensor) -> Tensor:
    """Keeps every fourth position on each spatial axis of a channels-last image or volume.

    Classifying every pixel would take longer than the penalty itself.
    """
    for axis in range(1, len(x.shape) - 1) if len(x.shape) > 3 else ():
        # A gather is several times faster than a strided slice.
        x = ops.take(x, ops.arange(0, ops.shape(x)[axis], _PIXEL_STRIDE, dtype="int32"), axis)
    return x
