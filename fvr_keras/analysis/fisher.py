"""Fisher's criterion between every pair of classes.

Symmetric matrices are stored in LAPACK's rectangular full packed format, which halves their memory
without slowing the Cholesky factorization.
"""

import functools
import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fvr_keras.analysis.moments import Moments
from fvr_keras.analysis.validation import flatten_labeled_features

_RELATIVE_TOLERANCE = 1e-12  # Smaller differences, relative to the mean, are rounding error.
_JITTER = 1e-10  # Makes a scatter matrix of linearly dependent features positive definite.


class Fisher:
    """Accumulates the mean and scatter of each class, batch by batch.

    Args:
        shrinkage: See `fisher_criterion`.
    """

    def __init__(self, shrinkage: float | None = None) -> None:
        if shrinkage is not None and not 0 < shrinkage <= 1:
            raise ValueError(f"shrinkage must be None or in (0, 1]. Received {shrinkage}.")
        self.shrinkage = shrinkage
        self._classes: dict[Any, _ClassScatter] = {}
        self._width: int | None = None

    def update(self, features: ArrayLike, labels: ArrayLike) -> None:
        """Adds features (..., features) and their labels (...)."""
        features, labels = flatten_labeled_features(features, labels, self._width)
        self._width = features.shape[1]
        with _get_blas_controller().limit(limits=1):
            for label in np.unique(labels).tolist():
                self._classes.setdefault(label, _ClassScatter()).add_rows(features[labels == label])

    def pairs(self) -> dict[tuple[Any, Any], float]:
        """Returns the criterion by label pair, omitting pairs with only two samples in total."""
        pairs = itertools.combinations(sorted(self._classes.items()), 2)
        with _get_blas_controller().limit(limits=1):
            return {
                (first, second): _compute_pair_criterion(a, b, self.shrinkage)
                for (first, a), (second, b) in pairs
                if a.moments.count + b.moments.count > 2
            }

    def criterion(self) -> float:
        """Returns the mean over all pairs."""
        pairs = self.pairs()
        if not pairs:
            counts = [group.moments.count for group in self._classes.values()]
            raise ValueError(
                "Fisher's criterion needs two classes, one of them with two samples or more. "
                f"Received {sum(counts)} samples of {len(counts)} classes."
            )
        return math.fsum(pairs.values()) / len(pairs)


def fisher_criterion(
    features: ArrayLike, labels: ArrayLike, shrinkage: float | None = None
) -> float:
    """Returns Fisher's criterion, averaged over all pairs of classes. Higher is more separable.

    For one pair it is d' S^-1 d, where d is the difference of the class means and S is the
    within-class scatter divided by the mean size of the two classes. That is Eq. 7 and 8 of the
    Between-Class supplement times that size, so the value does not fall as data are added. With
    one feature and equal classes it is (m1 - m2)^2 / (s1^2 + s2^2).

    Constant and duplicated features do not change the exact value. If a pair has too few samples to
    span its features, or its means differ along a direction with zero scatter, the exact value is
    infinite regardless of feature quality; S is then the Oracle Approximating Shrinkage estimate
    (Chen et al., 2010). Two distinct classes that both have zero scatter give infinity.

    Args:
        features: An array (samples, features).
        labels: The class of each sample, as numbers or strings.
        shrinkage: If given, every pair uses (1 - shrinkage) * S + shrinkage * mean(diag(S)) * I.
            The exact value is inflated when a pair's sample count approaches the feature count, so
            set this, to 0.1 for example, to compare models on data of that size.

    Example:

    ```python
    fvr.analysis.fisher_criterion([[0], [2], [4], [6]], ["a", "a", "b", "b"])  # 8
    ```
    """
    fisher = Fisher(shrinkage)
    fisher.update(features, labels)
    return fisher.criterion()


class _ClassScatter:
    """Buffers one class's samples, and merges them into a packed scatter matrix when smaller."""

    def __init__(self) -> None:
        self.moments = Moments()
        self._pending: list[np.ndarray] = []
        self._merged_count = 0
        self._merged_mean: np.ndarray | float = 0.0
        self._merged_scatter: np.ndarray | float = 0.0
        self._scatter: np.ndarray | None = None

    def add_rows(self, rows: np.ndarray) -> None:
        self.moments.update(rows)
        self._pending.append(rows)
        self._scatter = None
        if self.moments.count - self._merged_count > rows.shape[1] // 2:
            self._merged_scatter = self.compute_scatter()
            self._merged_count, self._merged_mean = self.moments.count, self.moments.mean
            self._pending = []

    def get_centered_rows(self) -> np.ndarray:
        """Returns the unmerged samples, centered: all samples while count <= features // 2."""
        return np.concatenate(self._pending) - self.moments.mean

    def compute_scatter(self) -> np.ndarray:
        if self._scatter is None:
            # The merged scatter is centered on an earlier mean; an extra row recenters it.
            correction = math.sqrt(self._merged_count) * (self._merged_mean - self.moments.mean)
            rows = np.vstack([self.get_centered_rows(), correction])
            self._scatter = _compute_packed_gram(rows.T) + self._merged_scatter
        return self._scatter


def _compute_pair_criterion(a: _ClassScatter, b: _ClassScatter, shrinkage: float | None) -> float:
    count = a.moments.count + b.moments.count
    tolerance = _RELATIVE_TOLERANCE * np.abs(a.moments.mean)
    difference = a.moments.mean - b.moments.mean
    difference[np.abs(difference) <= tolerance] = 0
    diagonal = a.moments.sum_of_squares + b.moments.sum_of_squares
    has_variance = diagonal > count * tolerance**2
    if not difference.any():
        return 0.0
    if not has_variance.any():
        return math.inf
    width = int(np.count_nonzero(has_variance | (difference != 0)))
    if shrinkage is None and count - 2 >= width and not difference[~has_variance].any():
        jitter = np.where(has_variance, _JITTER * diagonal, 1.0)
        direction = _solve_packed(a.compute_scatter() + b.compute_scatter(), jitter, difference)
        exact = float(difference @ direction)
        if jitter @ direction**2 < 0.01 * exact:  # Otherwise the jitter dominates the value.
            return exact * count / 2
    return _compute_shrunk_distance(a, b, difference, width, shrinkage) * count / 2


def _compute_shrunk_distance(
    a: _ClassScatter, b: _ClassScatter, difference: np.ndarray, width: int, shrinkage: float | None
) -> float:
    """Returns d' ((1 - shrinkage) S + shrinkage (trace / width) I)^-1 d for the scatter S."""
    from scipy.linalg.blas import ddot

    count = a.moments.count + b.moments.count
    trace = float(np.sum(a.moments.sum_of_squares + b.moments.sum_of_squares))
    use_woodbury = count <= len(difference) // 2
    if use_woodbury:
        rows = np.concatenate([a.get_centered_rows(), b.get_centered_rows()])
        matrix, size = _compute_packed_gram(rows), count
    else:
        matrix, size = a.compute_scatter() + b.compute_scatter(), len(difference)
    if shrinkage is None:
        # The samples' Gram matrix and their scatter have the same Frobenius norm.
        diagonal = matrix[_get_diagonal_indices(size)]
        norm = 2 * ddot(matrix, matrix) - ddot(diagonal, diagonal)
        excess = (count + 1) * (norm - trace**2 / width)
        shrinkage = (norm + trace**2) / max(excess, norm + trace**2)
    ridge = shrinkage * trace / width
    matrix *= 1 - shrinkage
    if not use_woodbury:
        return ddot(difference, _solve_packed(matrix, ridge, difference))
    # Woodbury's identity reduces the (features, features) system to (samples, samples).
    projected = np.einsum("ij,j->i", rows, difference)
    explained = (1 - shrinkage) * ddot(projected, _solve_packed(matrix, ridge, projected))
    return (ddot(difference, difference) - explained) / ridge


@functools.cache
def _get_blas_controller() -> Any:
    """Returns the BLAS thread controller. Under CPU load, threads slow small solves 100-fold."""
    import scipy.linalg  # noqa: F401 - threadpoolctl finds only loaded libraries
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def _compute_packed_gram(rows: np.ndarray) -> np.ndarray:
    from scipy.linalg.lapack import dsfrk

    size, depth = rows.shape
    return dsfrk(size, depth, 1.0, rows, 0.0, np.zeros(size * (size + 1) // 2), overwrite_c=True)


@functools.cache
def _get_diagonal_indices(size: int) -> np.ndarray:
    """Returns the indices of the diagonal elements in a packed (size, size) matrix."""
    from scipy.linalg.lapack import dtrttf

    packed, _ = dtrttf(np.diag(np.arange(1.0, size + 1)))
    indices = np.flatnonzero(packed)
    return indices[packed[indices].argsort()]


def _solve_packed(packed: np.ndarray, ridge: np.ndarray | float, vector: np.ndarray) -> np.ndarray:
    """Solves (packed + diag(ridge)) x = vector, overwriting `packed`."""
    from scipy.linalg.lapack import dpftrf, dpftrs

    size = len(vector)
    packed[_get_diagonal_indices(size)] += ridge
    factor, status = dpftrf(size, packed, overwrite_a=True)
    if status:
        raise np.linalg.LinAlgError("The scatter is not positive definite. Increase shrinkage.")
    return dpftrs(size, factor, vector[:, None])[0][:, 0]
