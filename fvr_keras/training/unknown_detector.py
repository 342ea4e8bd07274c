"""Detects inputs of no known class by the distance to the nearest training example's features."""

import dataclasses
import zipfile
from pathlib import Path
from typing import Self

import numpy as np
from keras import ops
from scipy.special import bdtr

from fvr_keras.data.dataset import Split
from fvr_keras.internal import file_io
from fvr_keras.internal.constants import MIN_SELECTION_EXAMPLES, Tensor

_MAX_FLAGGED_FRACTION = 0.05
_MAX_FLAGGED_FRACTION_IF_TRAINED_ON = 0.01
_CONFIDENCE = 0.95
_ROUNDING_MARGIN = 1.001  # Keeps an example that lies exactly at the threshold below it.
_MIN_THRESHOLD = 1e-5  # Above the rounding error of a float32 distance.
_EPSILON = 1e-12
_MIN_REFERENCES = 100
_MIN_REFERENCES_PER_CLASS = 4
_MAX_REFERENCE_VALUES = 2**22


@dataclasses.dataclass(frozen=True, eq=False)
class UnknownDetector:
    """Flags features that are far from every reference.

    Attributes:
        references: The float32 features of training examples, one row each.
        threshold: The distance above which an input is unknown.
    """

    references: np.ndarray
    threshold: float

    def __call__(self, features: Tensor) -> dict[str, Tensor]:
        """Returns "unknown_score", the distance divided by the threshold, and "is_unknown"."""
        scores = _compute_nearest_distances(features, self.references) / self.threshold
        # The negation also flags a score of NaN.
        return {"unknown_score": scores, "is_unknown": ops.logical_not(scores <= 1)}

    def save(self, path: Path) -> None:
        with file_io.replace_atomically(path) as temporary_path:
            np.savez(temporary_path, references=self.references, threshold=self.threshold)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with np.load(path) as stored:
                return cls(stored["references"], float(stored["threshold"]))
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise ValueError(f"{path} is damaged.") from error


def select_references(train: Split, count: int, feature_count: int) -> Split:
    """Returns about `count` examples, taken from each class in turn to include the rare ones.

    The count rises to give each class several references, and falls to bound their total size.
    """
    shuffled = train.subset(np.random.default_rng(0).permutation(len(train)))
    by_class = np.argsort(shuffled.labels, kind="stable")
    sorted_labels = shuffled.labels[by_class]
    ranks_in_class = np.arange(len(train)) - np.searchsorted(sorted_labels, sorted_labels)
    count = max(count, _MIN_REFERENCES_PER_CLASS * len(np.unique(sorted_labels)))
    count = min(count, max(_MAX_REFERENCE_VALUES // feature_count, _MIN_REFERENCES))
    return shuffled.subset(by_class[np.argsort(ranks_in_class, kind="stable")[:count]])


def fit_unknown_detector(
    references: np.ndarray,
    groups: np.ndarray | None = None,
    validation_features: np.ndarray | None = None,
    is_trained_on: bool = False,
) -> UnknownDetector | None:
    """Fits a threshold that flags at most 5% of new known inputs, with 95% confidence.

    It must hold for each reference's distance to the references of other groups, and for the
    validation distances. Returns None if there is only one group, so that none can be held out.

    Args:
        references: The features of training examples, one row each.
        groups: Their group ids. By default, equal rows form a group.
        validation_features: The features of examples that the network did not train on.
        is_trained_on: Whether the layers that compute the features were trained on the references.
            These are then closer to each other than to new inputs, so unless there are enough
            `validation_features` to correct that, the limit is 1% instead of 5%.
    """
    references = np.asarray(references, "float32")
    if groups is None:
        groups = np.unique(references, axis=0, return_inverse=True)[1]
    is_same_group = groups[:, None] == groups
    if is_same_group.all():
        return None
    thresholds, max_fraction = [], _MAX_FLAGGED_FRACTION
    if validation_features is not None:
        distances = _compute_nearest_distances(validation_features, references)
        thresholds.append(_select_threshold(distances, max_fraction))
    validation_count = 0 if validation_features is None else len(validation_features)
    if is_trained_on and validation_count < MIN_SELECTION_EXAMPLES:
        max_fraction = _MAX_FLAGGED_FRACTION_IF_TRAINED_ON
    distances = _compute_nearest_distances(references, references, is_same_group)
    thresholds.append(_select_threshold(distances, max_fraction))
    return UnknownDetector(references, max(thresholds))


def _compute_nearest_distances(
    features: Tensor, references: np.ndarray, is_excluded: np.ndarray | None = None
) -> Tensor:
    """Returns the minimum over references r of |f - r|^2 / (|f|^2 + |r|^2), for each row f.

    For equal norms this is the cosine distance. Unlike that, it grows as the norms diverge.
    """
    features = ops.cast(features, "float32")
    squared_norms = ops.sum(ops.square(features), axis=1, keepdims=True)
    norm_sums = squared_norms + np.square(references).sum(axis=1)
    distances = (norm_sums - 2 * ops.matmul(features, references.T)) / (norm_sums + _EPSILON)
    if is_excluded is not None:
        distances = ops.where(is_excluded, np.inf, distances)
    return ops.maximum(ops.min(distances, axis=1), 0)


def _select_threshold(distances: Tensor, max_flagged_fraction: float) -> float:
    """Returns the distribution-free upper tolerance limit, or the maximum of too small a sample."""
    sorted_distances = np.sort(ops.convert_to_numpy(distances))
    count = len(sorted_distances)
    risks = bdtr(np.arange(count), count, max_flagged_fraction)
    rank = max(int(np.sum(risks <= 1 - _CONFIDENCE)), 1)
    return max(float(sorted_distances[-rank]) * _ROUNDING_MARGIN, _MIN_THRESHOLD)
