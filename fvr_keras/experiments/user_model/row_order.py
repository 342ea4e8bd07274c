"""Detects examples that overlap their neighbors in a sequence, such as sliding windows.

A random split would put the neighbors of nearly every test example into the training data.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fvr_keras.experiments.user_model.hashing import compute_row_hashes

_MIN_ROWS = 30
_MIN_WINDOW_LENGTH = 4
_MAX_STRIDE = 512
_SAMPLE_ROWS = 200
_SAMPLE_VALUES = 256
_MIN_LINKED_FRACTION = 0.7
_MIN_DISTINCT_VALUES = 16
# Distances are relative to the distance between two random examples of one class.
_NEAR_DISTANCE, _FAR_DISTANCE = 0.25, 0.75
_TREND_OFFSET, _MIN_TREND_RATIO = 8, 2.0
_MAX_GAP_FRACTION = 0.05


@dataclasses.dataclass(frozen=True)
class RowOrder:
    """The sequence that the examples were cut from.

    Attributes:
        positions: The index of each example in the sequence.
        gap: The largest difference in position at which two examples overlap.
    """

    positions: np.ndarray
    gap: int


def find_row_order(arrays: Sequence[Any], strata: np.ndarray) -> RowOrder | None:
    """Returns the order of the examples in the input `arrays`, or None if they are independent."""
    for windows in _iter_window_arrays(arrays):
        if order := _link_windows(windows) or _find_similar_neighbors(windows, strata):
            return order
    return None


def find_window_order(arrays: Sequence[Any]) -> RowOrder | None:
    """Returns the order of windows that overlap exactly, even if they were shuffled."""
    orders = map(_link_windows, _iter_window_arrays(arrays))
    return next(filter(None, orders), None)


def _iter_window_arrays(arrays: Sequence[Any]) -> Iterator[np.ndarray]:
    """Yields each numeric input that is wide enough, and the matrix of the single columns."""
    numeric = [a for a in arrays if isinstance(a, np.ndarray) and a.dtype.kind in "iuf"]
    columns = [array.ravel() for array in numeric if array.size == len(array)]
    for array in [*numeric, *([np.stack(columns, axis=1)] if columns else [])]:
        if array.ndim > 1 and len(array) >= _MIN_ROWS and array.shape[1] >= _MIN_WINDOW_LENGTH:
            yield array


def _link_windows(windows: np.ndarray) -> RowOrder | None:
    """Chains each window to the one that starts with its last steps."""
    stride = _find_exact_stride(windows) if windows.ndim <= 3 else None
    if stride is None:
        return None
    starts = _index_unique_rows(windows[:, :-stride])
    successors = [starts.get(end, -1) for end in compute_row_hashes([windows[:, stride:]])]
    rows, gap = np.arange(len(windows)), windows.shape[1] // stride
    if np.mean(np.abs(successors - rows) == 1) > 0.5:
        return RowOrder(rows, gap)
    positions, next_position = np.full(len(rows), -1), 0
    for row in [*np.setdiff1d(rows, successors), *rows]:  # The second range covers cycles.
        while row >= 0 and positions[row] < 0:
            positions[row], next_position = next_position, next_position + 1
            row = successors[row]
    return RowOrder(positions, gap)


def _find_exact_stride(windows: np.ndarray) -> int | None:
    """Returns the shift after which most windows equal the start of exactly one other window."""
    length = windows.shape[1]
    key_length = length - length // 2
    starts = _index_unique_rows(windows[:, :key_length])
    sample_rows = _sample_indices(len(windows), _SAMPLE_ROWS)
    sample = windows[sample_rows]
    for stride in range(1, min(length // 2, _MAX_STRIDE) + 1):
        keys = compute_row_hashes([sample[:, stride : stride + key_length]])
        linked_count = sum(
            starts.get(key, row) != row
            and np.array_equal(windows[row, stride:], windows[starts[key], :-stride], True)
            for row, key in zip(sample_rows, keys, strict=True)
        )
        if linked_count >= _MIN_LINKED_FRACTION * len(sample):
            return stride
    return None


def _index_unique_rows(array: np.ndarray) -> dict[int, int]:
    """Maps the hash of each row that occurs once to its index."""
    hashes, rows, counts = np.unique(
        compute_row_hashes([array]), return_index=True, return_counts=True
    )
    return dict(zip(hashes[counts == 1].tolist(), rows[counts == 1].tolist(), strict=True))


def _find_similar_neighbors(windows: np.ndarray, strata: np.ndarray) -> RowOrder | None:
    """Detects consecutive rows that nearly match, such as rescaled windows or video frames."""
    distances = _NeighborDistances(windows, strata)
    length = windows.shape[1]
    max_shift = min(length - _MIN_WINDOW_LENGTH, _MAX_STRIDE) if windows.ndim <= 3 else 0
    # Lag columns may run from new to old, which makes the shift negative.
    shifts = sorted(range(-max_shift, max_shift + 1), key=abs)
    shift = min(shifts, key=lambda shift: distances.compute_distance(1, shift))
    distance = distances.compute_distance(1, shift)
    if distance > _NEAR_DISTANCE:
        return None
    if shift:
        return RowOrder(np.arange(len(windows)), length // abs(shift))
    # Rows that are sorted by cluster are near each other too, but equally so at every offset.
    if distances.compute_distance(_TREND_OFFSET, 0) < _MIN_TREND_RATIO * distance:
        return None
    gap = 1
    while gap < _MAX_GAP_FRACTION * len(windows):
        if distances.compute_distance(gap, 0) >= _FAR_DISTANCE:
            break
        gap *= 2
    return RowOrder(np.arange(len(windows)), gap)


class _NeighborDistances:
    """Compares a sample of rows with their neighbors, and with random rows of the same class."""

    def __init__(self, windows: np.ndarray, strata: np.ndarray) -> None:
        self._values = windows.reshape(len(windows), -1)
        self._step_size = self._values.shape[1] // windows.shape[1]
        self._rows = _sample_indices(len(windows) - 1, _SAMPLE_ROWS)
        generator = np.random.default_rng(0)
        partners = [generator.choice(np.flatnonzero(strata == strata[row])) for row in self._rows]
        self._partners = np.array(partners)
        # A table that is sorted by its categories has equal neighbors, but is not a sequence.
        columns = _sample_indices(self._values.shape[1], _SAMPLE_VALUES)
        distinct_counts = [len(np.unique(c)) for c in self._read_values(self._rows, columns).T]
        self._columns = columns[np.array(distinct_counts) >= _MIN_DISTINCT_VALUES]

    def compute_distance(self, row_offset: int, shift: int) -> float:
        """Returns the median over the columns of the neighbors' relative distance."""
        shifted = self._columns - shift * self._step_size
        is_valid = (shifted >= 0) & (shifted < self._values.shape[1])
        values = self._read_values(self._rows, self._columns[is_valid])
        neighbors = np.minimum(self._rows + row_offset, len(self._values) - 1)
        near, far = (
            np.abs(self._read_values(rows, shifted[is_valid]) - values).mean(axis=0)
            for rows in (neighbors, self._partners)
        )
        ratios = near[far > 0] / far[far > 0]
        return float(np.median(ratios)) if len(ratios) >= _MIN_WINDOW_LENGTH else np.inf

    def _read_values(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        values = self._values[np.ix_(rows, columns)].astype(float)
        return np.nan_to_num(values, posinf=0, neginf=0)


def _sample_indices(count: int, sample_size: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).choice(count, min(count, sample_size), replace=False))
