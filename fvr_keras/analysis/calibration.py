"""Expected calibration error, and fitting of the softmax temperature."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fvr_keras.analysis.validation import flatten_logits, iter_row_chunks, to_logits_and_class_ids

DEFAULT_BIN_COUNT = 15

_MAX_FIT_VALUES = 1 << 22
_MAX_LOG_TEMPERATURE = math.log(1000)


class Calibration:
    """Accumulates expected calibration error and negative log-likelihood, batch by batch.

    Args:
        bins: The number of equal-width confidence bins. Each includes its upper edge.
    """

    def __init__(self, bins: int = DEFAULT_BIN_COUNT) -> None:
        if bins < 1:
            raise ValueError(f"bins must be at least 1. Received {bins}.")
        self.counts = np.zeros(bins, np.int64)
        self._confidence = np.zeros(bins)
        self._correct = np.zeros(bins)
        self._nll = 0.0

    def update(self, logits: ArrayLike, labels: ArrayLike) -> None:
        """Adds logits (..., classes) and class ids (...). Ignored mask pixels are skipped."""
        logits, labels = flatten_logits(logits, labels)
        for rows in iter_row_chunks(logits):
            self._add_chunk(logits[rows], labels[rows])

    def add(self, bin_totals: np.ndarray, nll: float) -> None:
        """Adds per-bin (count, confidence sum, correct count) of shape (3, bins), and total NLL."""
        self.counts += bin_totals[0].astype(np.int64)
        self._confidence += bin_totals[1]
        self._correct += bin_totals[2]
        self._nll += float(nll)

    @property
    def error(self) -> float:
        """The absolute difference of confidence and accuracy, averaged over bins by their count."""
        return float(np.abs(self._confidence - self._correct).sum()) / self._get_example_count()

    @property
    def nll(self) -> float:
        """The mean negative log-likelihood of the true class."""
        return self._nll / self._get_example_count()

    @property
    def accuracy(self) -> float:
        return float(self._correct.sum()) / self._get_example_count()

    def reliability(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the mean confidence and the accuracy of each non-empty bin."""
        mask = self.counts > 0
        return self._confidence[mask] / self.counts[mask], self._correct[mask] / self.counts[mask]

    def _add_chunk(self, logits: np.ndarray, labels: np.ndarray) -> None:
        rows, bins = np.arange(len(labels)), len(self.counts)
        predicted = logits.argmax(axis=1)
        max_logits = logits[rows, predicted]
        if not np.isfinite(max_logits).all():
            raise ValueError("Logits must be finite. Received NaN or infinity.")
        shifted = logits - max_logits[:, None]
        true_logits = shifted[rows, labels]
        # einsum sums short rows several times faster than sum(axis=1).
        normalizer = np.einsum("ij->i", np.exp(shifted, out=shifted))
        confidence = 1 / normalizer
        bin_indices = compute_bin_indices(confidence, bins).astype(np.intp)
        weights = (None, confidence, predicted == labels)
        bin_totals = [np.bincount(bin_indices, weight, bins) for weight in weights]
        self.add(np.array(bin_totals), (np.log(normalizer) - true_logits).sum(dtype=np.float64))

    def _get_example_count(self) -> int:
        if not self.counts.any():
            raise ValueError("Calibration needs at least one labeled example. Received none.")
        return int(self.counts.sum())


def compute_bin_indices(confidence: Any, bin_count: int, namespace: ModuleType = np) -> Any:
    """Returns each confidence's bin as a float. For tensors, `namespace` is `keras.ops`."""
    return namespace.clip(namespace.ceil(confidence * bin_count) - 1, 0, bin_count - 1)


def calibration_error(logits: ArrayLike, labels: ArrayLike, bins: int = DEFAULT_BIN_COUNT) -> float:
    """Returns the expected calibration error. `logits` and `labels` are as in `fit_temperature`.

    Example:

    ```python
    fvr.analysis.calibration_error([[0.9, 0.1], [0.9, 0.1]], [0, 1])  # 0.4
    ```
    """
    calibration = Calibration(bins)
    calibration.update(*to_logits_and_class_ids(logits, labels))
    return calibration.error


def fit_temperature(logits: ArrayLike, labels: ArrayLike) -> float:
    """Returns the T for which `softmax(logits / T)` best fits held-out labels.

    Plain maximum likelihood sends T to zero when every example is classified correctly. Here the
    true class gets Platt's target (n + 1) / (n + 2), the highest confidence that n examples
    support, and log T has a standard normal prior. Both effects vanish as n grows. For n = 0,
    T is 1.

    Args:
        logits: Logits or probabilities, of a softmax (..., classes) or of sigmoids.
        labels: Class ids or one-hot rows; for sigmoids, a 0 or a 1 for each score.

    Example:

    ```python
    fvr.analysis.fit_temperature(np.eye(3).repeat(9, axis=0), np.arange(3).repeat(9))  # below 1
    ```
    """
    logits, labels = to_logits_and_class_ids(logits, labels)
    return fit_weighted_temperature(logits, labels, np.ones(len(labels), "float32"))


def fit_weighted_temperature(logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> float:
    """As `fit_temperature`, for logits (samples, classes), class IDs and positive weights.

    The sample count n is Kish's effective sample size, so the scale of `weights` has no effect.
    """
    class_count = logits.shape[1]
    if len(logits) == 0:
        return 1.0
    if logits.size > _MAX_FIT_VALUES:
        generator = np.random.default_rng(0)
        rows = generator.choice(len(logits), _MAX_FIT_VALUES // class_count, replace=False)
        logits, labels, weights = logits[rows], labels[rows], weights[rows]
    if not np.isfinite(logits).all():
        raise ValueError("Logits must be finite. Received NaN or infinity.")
    weights = weights.astype(np.float64)
    weights *= weights.sum() / (weights @ weights)
    count = weights.sum()
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    true_logits = weights @ shifted[np.arange(len(labels)), labels]
    other_logits = ((weights @ shifted).sum() - true_logits) / (class_count - 1)
    target = ((count + 1) * true_logits + other_logits) / (count + 2)

    def compute_loss(temperature: float) -> float:
        normalizers = np.einsum("ij->i", np.exp(shifted / temperature))
        return weights @ np.log(normalizers) - target / temperature

    return minimize_over_temperature(compute_loss)


def minimize_over_temperature(compute_loss: Callable[[float], float]) -> float:
    """Returns the T that minimizes a loss summed over samples, with a normal prior on log T."""
    from scipy.optimize import minimize_scalar

    def compute_objective(log_temperature: float) -> float:
        return compute_loss(math.exp(log_temperature)) + log_temperature**2 / 2

    bounds = (-_MAX_LOG_TEMPERATURE, _MAX_LOG_TEMPERATURE)
    return math.exp(minimize_scalar(compute_objective, bounds=bounds, options={"xatol": 1e-4}).x)
