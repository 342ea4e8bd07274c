"""Detects runs in which class imbalance turned `gamma="auto"` off."""

from collections.abc import Sequence

import numpy as np

from fvr_keras.data.tasks import IGNORED_LABEL
from fvr_keras.training.run import Run

# With balanced classes, "auto" reaches 0.005 on features and 0.02 on logits.
_MAX_NEGLIGIBLE_GAMMA = 5e-4
_MAX_IMBALANCED_FACTOR = 0.1


def has_negligible_auto_gamma(runs: Sequence[Run]) -> bool:
    """Returns whether `runs` used "auto", and the mean gamma that each site logged is near zero."""
    if not all(run.rule for run in runs):
        return False
    columns = [item for run in runs for item in run.history.items()]
    gammas = [float(np.nanmean(values)) for name, values in columns if name.endswith("_gamma")]
    return bool(gammas) and max(gammas) < _MAX_NEGLIGIBLE_GAMMA


def is_imbalanced(class_counts: Sequence[np.ndarray]) -> bool:
    """Returns whether "auto" is reduced tenfold or more for any of these label distributions."""
    from fvr_keras.penalty.class_balance import compute_balance_factor

    factors = [float(compute_balance_factor(counts)) for counts in class_counts]
    return min(factors, default=1.0) < _MAX_IMBALANCED_FACTOR


def count_run_classes(run: Run) -> list[np.ndarray]:
    """Returns the training class counts of a run of the commands."""
    dataset = run.dataset()
    return [dataset.task.count_classes(dataset.train, len(dataset.class_names))]


def count_target_classes(targets: np.ndarray) -> list[np.ndarray]:
    """Returns the counts of class IDs or one-hot rows, or those of each binary label."""
    if targets.dtype == object or not np.array_equal(targets, np.round(targets.astype(float))):
        return []
    if targets.ndim == 1 or targets.shape[-1] == 1 or targets.min() < 0 or targets.max() > 1:
        labels, counts = np.unique(targets, return_counts=True)
        return [counts[(labels >= 0) & (labels != IGNORED_LABEL)]]
    rows = targets.reshape(-1, targets.shape[-1])
    positives = rows.sum(axis=0)
    if (rows.sum(axis=1) == 1).all():
        return [positives]
    return [np.array([count, len(rows) - count]) for count in positives]
