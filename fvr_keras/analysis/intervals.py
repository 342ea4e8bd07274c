"""Confidence intervals of test scores: the Wilson interval and the block jackknife.

The jackknife also applies to scores that are not a mean over examples, such as mIoU.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

MAX_JACKKNIFE_BLOCKS = 40


def assign_jackknife_blocks(groups: ArrayLike) -> np.ndarray:
    """Returns a deterministic pseudorandom block index per example, the same within a group."""
    unique_groups, group_indices = np.unique(groups, return_inverse=True)
    shuffled_groups = np.random.default_rng(0).permutation(len(unique_groups))
    return shuffled_groups[group_indices] % MAX_JACKKNIFE_BLOCKS


def compute_jackknife_scores(counts: np.ndarray, score: Callable[[Any], float]) -> list[float]:
    """Returns the leave-one-block-out scores, given additive `counts` of shape (blocks, ...)."""
    total = counts.sum(axis=0)
    return [score(total - block) for block in counts] if len(counts) > 1 else []


def compute_jackknife_covariance(jackknife_scores: ArrayLike) -> np.ndarray:
    """Returns the sampling covariance of scores, given jackknife scores (scores, blocks)."""
    scores = np.asarray(jackknife_scores, float)
    scores = scores[:, np.isfinite(scores).all(axis=0)]
    if (block_count := scores.shape[1]) < 2:
        return np.full((len(scores),) * 2, np.nan)
    return np.atleast_2d(np.cov(scores, bias=True)) * (block_count - 1)


def compute_wilson_interval(proportion: float, count: int) -> tuple[float, float]:
    """Returns the 95% Wilson interval of a `proportion` of `count` trials. Its width is never 0."""
    from scipy.stats import binomtest

    interval = binomtest(round(proportion * count), count).proportion_ci(method="wilson")
    return float(interval.low), float(interval.high)


def compute_jackknife_interval(
    score: float, jackknife_scores: Sequence[float]
) -> tuple[float, float]:
    """Returns the 95% interval of `score`, clipped to [0, 1]."""
    from scipy.special import stdtrit

    standard_error = math.sqrt(compute_jackknife_covariance([jackknife_scores])[0, 0])
    margin = stdtrit(len(jackknife_scores) - 1, 0.975) * standard_error
    return (max(score - margin, 0), min(score + margin, 1)) if margin >= 0 else (0, 1)
