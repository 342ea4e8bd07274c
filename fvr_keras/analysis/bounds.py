"""The paper's confidence bounds, Eq. 5, 6 and 11, exactly as printed.

They are stated for values in [0, 1]. Values are mapped there from `value_range`, by default the
range that was observed, and the deviation bounds are mapped back to the features' units.
"""

import dataclasses
import math

import numpy as np
from numpy.typing import ArrayLike

from fvr_keras.analysis.moments import Moments


@dataclasses.dataclass(frozen=True)
class Bound:
    """An upper bound.

    Attributes:
        value: The bound.
        trivial: The bound implied by the value range alone.
        assumptions: A description of the conditions under which `value` holds.
    """

    value: float
    trivial: float
    assumptions: str

    @property
    def vacuous(self) -> bool:
        """Whether the bound is no tighter than the trivial bound."""
        return self.value >= self.trivial


def deviation_bound(
    features: ArrayLike | Moments,
    delta: float = 0.05,
    hypotheses: int = 1,
    value_range: tuple[float, float] | None = None,
) -> Bound:
    """Bounds the deviation of the feature with the highest variance (Eq. 5).

    Args:
        features: Training features (samples, features), or their moments.
        delta: The failure probability of the bound.
        hypotheses: |F|, the number of feature extractors that training could have selected. The
            default gives the tightest bound: one extractor, fixed before seeing the data.
        value_range: The minimum and maximum possible feature values.
    """
    terms = _BoundTerms(features, delta, hypotheses, value_range)
    variances = terms.moments.variances
    alpha, beta = terms.compute_coefficients(delta)
    value = alpha * math.sqrt(variances.max()) + beta
    return Bound(value, float(terms.max_deviations[variances.argmax()]), terms.format_assumptions())


def total_deviation_bound(
    features: ArrayLike | Moments,
    delta: float = 0.05,
    hypotheses: int = 1,
    value_range: tuple[float, float] | None = None,
) -> Bound:
    """Bounds the deviation of all M features together (Eq. 6).

    The arguments are those of `deviation_bound`. Each feature may fail with probability
    `delta / M`, so that the whole bound fails with probability `delta` at most.
    """
    terms = _BoundTerms(features, delta, hypotheses, value_range)
    variances = terms.moments.variances
    alpha, beta = terms.compute_coefficients(delta / len(variances))
    # The radicand in Eq. 6 is the square of this sum.
    value = alpha * math.sqrt(variances.sum()) + beta * math.sqrt(len(variances))
    return Bound(value, math.hypot(*terms.max_deviations), terms.format_assumptions())


def risk_bound(
    logits: ArrayLike | Moments,
    delta: float = 0.05,
    hypotheses: int = 1,
    value_range: tuple[float, float] | None = None,
) -> Bound:
    """Bounds the gap between the expected and the training loss of a binary classifier (Eq. 11).

    Each column of `logits` counts as one classifier, its class against the rest, and the largest
    bound is returned. The other arguments are those of `deviation_bound`. It is always vacuous:
    it exceeds 1.5, and the sigmoid losses of scores in [0, 1] differ by 1 at most.
    """
    terms = _BoundTerms(logits, delta, hypotheses, value_range)
    count, log = terms.moments.count, terms.compute_log_term(delta)
    variance = terms.moments.variances.max() / ((terms.high - terms.low) ** 2 or 1)
    variance_term = math.sqrt(8 * (count - 1) * variance * log) / count
    value = (7 * log + 3 * count) / (2 * count) + variance_term
    loss_description = " The loss is the sigmoid loss of one logit mapped to [0, 1]."
    return Bound(value, 1.0, terms.format_assumptions() + loss_description)


class _BoundTerms:
    """The validated arguments of a bound, and the terms that the bounds share."""

    def __init__(
        self,
        values: ArrayLike | Moments,
        delta: float,
        hypotheses: int,
        value_range: tuple[float, float] | None,
    ) -> None:
        if not 0 < delta < 1:
            raise ValueError(f"delta must be between 0 and 1. Received {delta}.")
        if not hypotheses >= 1:
            raise ValueError(f"hypotheses must be at least 1. Received {hypotheses}.")
        moments = Moments.from_features(values)
        low, high = value_range or (moments.low, moments.high)
        if not low <= moments.low <= moments.high <= high:
            raise ValueError(
                f"value_range must cover the values, {moments.low:g} to {moments.high:g}. "
                f"Received {value_range}."
            )
        self.moments, self.delta, self.hypotheses = moments, delta, hypotheses
        self.low, self.high = low, high
        # The maximum distance from each training mean to a value in the range.
        self.max_deviations = np.maximum(moments.mean - low, high - moments.mean)

    def compute_log_term(self, delta: float) -> float:
        return math.log(3 * self.hypotheses) - math.log(delta)

    def compute_coefficients(self, delta: float) -> tuple[float, float]:
        """Returns (alpha, beta): Eq. 5 is alpha * sqrt(variance) + beta, in feature units."""
        count, log = self.moments.count, self.compute_log_term(delta)
        alpha = math.sqrt(4 * (count - 1) * log) / count
        return alpha, (self.high - self.low) * (5 * log + count) / (2 * count)

    def format_assumptions(self) -> str:
        selection = (
            "was fixed before these data were seen, which rules out training on them"
            if self.hypotheses == 1
            else f"is one of {self.hypotheses} fixed before these data were seen"
        )
        return (
            f"Holds with probability {1 - self.delta:g} if the {self.moments.count:,} samples are "
            f"independent, every value lies in [{self.low:.3g}, {self.high:.3g}], and the network "
            f"{selection}."
        )
