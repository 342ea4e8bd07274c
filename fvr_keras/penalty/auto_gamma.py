"""The rule for `gamma="auto"`, which docs/gamma.md explains."""

from typing import NamedTuple

from keras import ops

from fvr_keras.internal.constants import Tensor
from fvr_keras.penalty.class_balance import subsample_pixels
from fvr_keras.penalty.config import Role


class Bounds(NamedTuple):
    """Upper bounds on gamma, on the penalty, and on its gradient norm over the upstream one."""

    gamma: float
    penalty: float
    gradient_fraction: float


BOUNDS: dict[Role, Bounds] = {
    "features": Bounds(0.005, 0.03, 0.1),
    "logits": Bounds(0.02, 3.0, 1.0),
    "outputs": Bounds(0.0, 0.0, 0.0),
}
_KAPPA_EXPONENT = 3
# Reducing the variance of many logits uses network capacity, so the bound falls above 100 classes.
_MAX_LOGIT_PENALTY, _MANY_CLASSES = 0.5, 100
# In the shared weights, the task gradients of a feature map's positions mostly cancel, whereas the
# penalty gradients accumulate.
_FEATURE_MAP_FACTOR = 0.1
_MIN_VARIANCE = 1e-30


def estimate_penalty(role: Role, variance: Tensor) -> Tensor:
    """Returns the value for the logged loss, since gamma is known only in the backward pass."""
    return ops.minimum(BOUNDS[role].gamma * variance, BOUNDS["features"].penalty)


def compute_auto_gamma(
    role: Role,
    variance: Tensor,
    gradient_norm_ratio: Tensor,
    agreement_counts: Tensor | None,
    is_feature_map: bool,
) -> Tensor:
    """Returns gamma for one batch, before the class balance factor.

    Args:
        role: The role of the site.
        variance: The variance at the site.
        gradient_norm_ratio: The norm of the upstream gradient over that of the variance's gradient.
        agreement_counts: For logits, the result of `count_agreement`.
        is_feature_map: Whether the site has a height and a width.
    """
    bounds, variance = BOUNDS[role], ops.maximum(variance, _MIN_VARIANCE)
    gamma = ops.minimum(bounds.gamma, bounds.penalty / variance)
    gradient_bound = bounds.gradient_fraction * gradient_norm_ratio
    # `ops.minimum` would propagate the NaN of an overflowed step into the logs.
    gamma = ops.where(gradient_bound < gamma, gradient_bound, gamma)
    if agreement_counts is None:
        return gamma * _FEATURE_MAP_FACTOR if is_feature_map else gamma
    max_penalty = _MAX_LOGIT_PENALTY * min(_MANY_CLASSES / agreement_counts.shape[-1], 1) ** 2
    kappa = _compute_cohen_kappa(agreement_counts)
    return ops.minimum(gamma * kappa**_KAPPA_EXPONENT, max_penalty / variance)


def count_agreement(logits: Tensor, upstream: Tensor) -> Tensor:
    """Returns the per-class counts of predictions, labels and correct predictions, as three rows.

    The label of a sample is the class at which its cross-entropy gradient is lowest. Samples with
    a zero gradient, such as padding, are not counted.
    """
    class_count = logits.shape[-1]
    logits, upstream = (
        ops.reshape(subsample_pixels(x), (-1, class_count)) for x in (logits, upstream)
    )
    predictions, labels = ops.argmax(logits, axis=-1), ops.argmin(upstream, axis=-1)
    is_valid = ops.cast(ops.max(upstream, axis=-1) > 0, logits.dtype)
    is_correct = is_valid * ops.cast(predictions == labels, logits.dtype)
    rows = (is_valid, predictions), (is_valid, labels), (is_correct, labels)
    return ops.stack([ops.segment_sum(*row, num_segments=class_count) for row in rows])


def _compute_cohen_kappa(agreement_counts: Tensor) -> Tensor:
    """Returns 1 if every prediction is correct, and 0 at or below chance agreement."""
    predicted, labeled, correct = ops.unstack(agreement_counts)
    sample_count, chance = ops.sum(predicted), ops.sum(predicted * labeled)
    kappa = (sample_count * ops.sum(correct) - chance) / ops.maximum(sample_count**2 - chance, 1)
    return ops.clip(kappa, 0, 1)
