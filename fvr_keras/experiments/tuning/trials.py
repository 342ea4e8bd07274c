"""The definition of a search, and the scores of its trials. Importable without Keras."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d

Configuration = dict[str, Any]
"""A value for each hyperparameter: a number, a string, a bool or None."""

_SMOOTHING_WIDTH = 0.05  # The standard deviation of the kernel, as a fraction of the curve length.


class CurvePoint(NamedTuple):
    """The validation result after one epoch.

    Attributes:
        score: The user's metric.
        selection_loss: A less noisy value to rank by, where lower is better. Defaults to `score`.
    """

    score: float
    selection_loss: float | None = None


class JackknifeScores(NamedTuple):
    """A run's validation score without each block of its `example_count` examples in turn."""

    scores: Sequence[float]
    example_count: int


@dataclasses.dataclass(frozen=True)
class SearchTask:
    """What to search, and how to evaluate a configuration.

    Attributes:
        space: The values of each hyperparameter. Numbers are sampled as an ordered scale.
        default: The user's own configuration. It need not lie in `space`.
        initial: Configurations to try first. A missing hyperparameter takes its default, and a
            value outside `space` the nearest one inside.
        evaluate: Trains a configuration on a fold, and gives `curve_length` points. A generator
            can be pruned between points. `FloatingPointError` marks the trial as diverged.
        evaluate_jackknife: Returns the scores of a configuration on a fold, after a number of
            points. The blocks of a fold must be the same for all configurations.
        metric: The name of the score.
        example_count: The number of distinct validation examples over all folds.
        epoch_counts: The epoch counts to choose from, if a curve has one point for each epoch.
            If empty, every trial is scored at the end of its curve.
        first_pruning_step: The number of points, counted over folds, after which half of the
            trials are pruned; this repeats at each doubling. Defaults to one curve.
        is_exhaustive: Whether to evaluate only `initial`, each on every fold.
    """

    space: Mapping[str, Sequence[Any]]
    default: Configuration
    initial: Sequence[Configuration]
    evaluate: Callable[[Configuration, int], Iterable[CurvePoint]]
    evaluate_jackknife: Callable[[Configuration, int, int], JackknifeScores]
    metric: str
    lower_is_better: bool
    example_count: int
    fold_count: int = 1
    curve_length: int = 1
    epoch_counts: Sequence[int] = ()
    first_pruning_step: int | None = None
    is_exhaustive: bool = False

    def get_loss(self, point: CurvePoint) -> float:
        if point.selection_loss is not None:
            return point.selection_loss
        return point.score if self.lower_is_better else -point.score


class Estimate(NamedTuple):
    """A trial's smoothed results after `epochs` points of its curves."""

    epochs: int
    score: float
    loss: float
    fold_scores: list[float]


@dataclasses.dataclass
class Trial:
    """A configuration and its validation curves, one for each fold that it reached."""

    configuration: Configuration
    curves: list[list[CurvePoint]] = dataclasses.field(default_factory=list)
    state: Literal["complete", "pruned", "diverged", "timed out"] = "complete"

    def estimate_score(self, task: SearchTask, epochs: int | None = None) -> Estimate:
        """Returns the results after `epochs`, by default where the mean of the folds is best.

        The best epoch of each run would favor configurations with noisy curves.
        """
        curves = [curve for curve in self.curves if len(curve) == len(self.curves[0])]
        values = np.array([[(p.score, task.get_loss(p)) for p in curve] for curve in curves], float)
        length = values.shape[1]
        if task.epoch_counts:
            values = gaussian_filter1d(values, _SMOOTHING_WIDTH * length, axis=1, mode="nearest")
        scores, losses = values.mean(axis=0).T
        if epochs is None:
            counts = [count for count in task.epoch_counts if count <= length] or [length]
            epochs = min(reversed(counts), key=lambda count: losses[count - 1])
        index = epochs - 1
        fold_scores = values[:, index, 0].tolist()
        return Estimate(epochs, float(scores[index]), float(losses[index]), fold_scores)
