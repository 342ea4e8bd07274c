"""Means and variances of features: the paper's Eq. 1 to 4, and the class-by-logit matrix."""

import math

import numpy as np
from numpy.typing import ArrayLike

from fvr_keras.analysis.validation import flatten_features, flatten_logits, iter_row_chunks


class Moments:
    """Accumulates per-feature means and variances and the overall range, batch by batch."""

    def __init__(self) -> None:
        self.count = 0
        self.mean = np.zeros(1)
        self.low, self.high = math.inf, -math.inf
        self.sum_of_squares = np.zeros(1)

    @classmethod
    def from_features(cls, features: ArrayLike | Moments) -> Moments:
        """Returns the moments of an array, or `features` if it is `Moments`. Raises if empty."""
        if isinstance(features, Moments):
            moments = features
        else:
            moments = cls()
            moments.update(features)
        if moments.count == 0:
            raise ValueError("Features must have at least one sample. Received none.")
        return moments

    def update(self, features: ArrayLike) -> None:
        """Adds a batch (..., features), treating all leading axes as samples."""
        rows = flatten_features(features, len(self.mean) if self.count else None)
        for chunk in iter_row_chunks(rows):
            self._add_chunk(rows[chunk])

    @property
    def variances(self) -> np.ndarray:
        """The unbiased variance of each feature (Eq. 1); zero for a single sample."""
        return self.sum_of_squares / max(self.count - 1, 1)

    def _add_chunk(self, rows: np.ndarray) -> None:
        self.low, self.high = min(self.low, float(rows.min())), max(self.high, float(rows.max()))
        centered = rows.astype(np.float64)
        mean = centered.mean(axis=0)
        centered -= mean
        # Merging centered sums (Chan, Golub and LeVeque) is numerically stable for large means.
        mean_shift, fraction = mean - self.mean, len(rows) / (self.count + len(rows))
        chunk_squares = np.einsum("ij,ij->j", centered, centered)
        between_squares = self.count * fraction * mean_shift**2
        self.sum_of_squares = self.sum_of_squares + chunk_squares + between_squares
        self.mean = self.mean + fraction * mean_shift
        self.count += len(rows)


class ClassMeans:
    """Accumulates the mean of each logit over the examples of each class, batch by batch."""

    def __init__(self, num_classes: int) -> None:
        self._sums = np.zeros((num_classes, num_classes))
        self._counts = np.zeros(num_classes, np.int64)

    def update(self, logits: ArrayLike, labels: ArrayLike) -> None:
        """Adds logits (..., classes) and class ids (...). Ignored mask pixels are skipped."""
        logits, labels = flatten_logits(logits, labels)
        class_count = len(self._counts)
        columns = flatten_features(logits, class_count).T
        self._sums += [np.bincount(labels, column, class_count) for column in columns]
        self._counts += np.bincount(labels, minlength=class_count)

    @property
    def matrix(self) -> np.ndarray:
        """Element (i, j) is the mean of logit i over class j; NaN for a class without examples."""
        return self._sums / np.where(self._counts, self._counts, np.nan)


def feature_variance(features: ArrayLike | Moments) -> float:
    """Returns the sum of the features' unbiased variances (Eq. 2)."""
    return float(Moments.from_features(features).variances.sum())


def feature_deviation(train: ArrayLike | Moments, held_out: ArrayLike | Moments) -> float:
    """Returns the distance between two mean features (Eq. 3, 4).

    The held-out mean estimates the population mean, so the result includes its sampling error,
    about sqrt(feature variance / held-out samples).
    """
    means = Moments.from_features(train).mean, Moments.from_features(held_out).mean
    if len(means[0]) != len(means[1]):
        raise ValueError(
            f"Feature counts must be the same. Received {len(means[0])} and {len(means[1])}."
        )
    return math.dist(*means)


def class_logit_matrix(logits: ArrayLike, labels: ArrayLike) -> np.ndarray:
    """Returns the matrix whose element (i, j) is the mean of logit i over class j."""
    logits, labels = flatten_logits(logits, labels)
    means = ClassMeans(logits.shape[1])
    means.update(logits, labels)
    return means.matrix
