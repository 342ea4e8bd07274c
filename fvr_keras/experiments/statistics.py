"""Confidence intervals over seeds and test examples, for scores and paired differences."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from fvr_keras.analysis import intervals
from fvr_keras.internal.constants import FOLD_COUNT

Verdict = Literal["better", "worse", "no clear difference"]
Remedy = Literal["seeds", "data"]

_ALPHA = 0.05
_MAX_ADVISED_SEEDS = 100
_RELATIVE_STD_TOLERANCE = 1e-7  # A smaller standard deviation is floating-point error.


@dataclasses.dataclass(frozen=True)
class RunScore:
    """A run's test score, and that score with each block of test examples left out in turn.

    Runs with the same `fold` share their test examples. Different folds are disjoint.
    """

    score: float
    jackknife_scores: Sequence[float]
    fold: int = 0

    def __sub__(self, other: RunScore) -> RunScore:
        jackknife_scores = np.subtract(self.jackknife_scores, other.jackknife_scores).tolist()
        return RunScore(self.score - other.score, jackknife_scores, self.fold)


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A mean and its interval. The bounds are None for a single seed or zero variance.

    Attributes:
        needs: If the interval contains zero, what could resolve a difference of this size.
    """

    mean: float
    low: float | None = None
    high: float | None = None
    needs: Remedy | None = None

    def get_verdict(self, lower_is_better: bool = False) -> Verdict:
        if self.low is None or self.high is None or self.low <= 0 <= self.high:
            return "no clear difference"
        return "better" if (self.mean < 0) == lower_is_better else "worse"


def compute_sample_std(scores: Sequence[float]) -> float | None:
    """Returns the sample standard deviation, or None for a single score."""
    return float(np.std(scores, ddof=1)) if len(scores) > 1 else None


def estimate_paired_difference(
    runs: Sequence[RunScore], baseline: Sequence[RunScore], comparison_count: int = 1
) -> Estimate:
    """Estimates `runs - baseline` by seed, with the Šidák correction for `comparison_count`."""
    differences = [run - reference for run, reference in zip(runs, baseline, strict=False)]
    scale = max(abs(run.score) for run in baseline)
    return estimate_mean(differences, 1 - (1 - _ALPHA) ** (1 / comparison_count), scale)


def estimate_mean(runs: Sequence[RunScore], alpha: float = _ALPHA, scale: float = 0.0) -> Estimate:
    """Returns the mean score, with an interval over both seeds and test examples.

    Seeds that share test examples are correlated, so the variance of the mean is the variance
    between seeds divided by their count, plus their mean covariance. The degrees of freedom come
    from Satterthwaite's approximation.
    """
    from scipy.special import stdtrit

    scores = [run.score for run in runs]
    if not scores or not np.isfinite(scores).all():
        raise ValueError(f"There must be scores, and all must be finite. Received: {scores}")
    mean, seed_count = float(np.mean(scores)), len(scores)
    if seed_count == 1:
        return Estimate(mean, needs="seeds")
    run_variance, covariance, limit_variance = _compute_example_variances(runs)
    # A few seeds can agree by chance, so the jackknife bounds their variance from below.
    seed_variance = max(float(np.var(scores, ddof=1)), run_variance - covariance) / seed_count
    variance = seed_variance + covariance
    if not variance > (_RELATIVE_STD_TOLERANCE * scale) ** 2:
        return Estimate(mean, needs="data")
    block_count = min(len(run.jackknife_scores) for run in runs)
    dof = variance**2 / (seed_variance**2 / (seed_count - 1) + covariance**2 / (block_count - 1))
    margin = float(stdtrit(dof, 1 - alpha / 2)) * math.sqrt(variance)
    min_variance = limit_variance + seed_variance * min(seed_count / _MAX_ADVISED_SEEDS, 1)
    min_margin = stdtrit(block_count - 1, 1 - alpha / 2) * math.sqrt(min_variance)
    needs: Remedy = "seeds" if abs(mean) > min_margin else "data"
    return Estimate(mean, mean - margin, mean + margin, needs if abs(mean) <= margin else None)


def _compute_example_variances(runs: Sequence[RunScore]) -> tuple[float, float, float]:
    """Returns a run's variance, two runs' covariance, and the variance for infinite seeds."""
    folds = sorted({run.fold for run in runs})
    matrices = [
        intervals.compute_jackknife_covariance([r.jackknife_scores for r in runs if r.fold == fold])
        for fold in folds
    ]
    seed_count, pair_count = len(runs), sum(len(m) * (len(m) - 1) for m in matrices)
    run_variance = sum(m.trace() for m in matrices) / seed_count
    covariance_sum = float(np.maximum(sum(m.sum() - m.trace() for m in matrices), 0))
    fold_variance = covariance_sum / pair_count if pair_count else run_variance
    limit_variance = fold_variance / FOLD_COUNT if len(folds) > 1 else fold_variance
    return run_variance, covariance_sum / (seed_count * (seed_count - 1)), limit_variance
