"""Finds examples that are copies of each other, which must stay on one side of a split.

In a table of a few discrete columns, distinct examples often have equal inputs. New data repeats
those inputs too, so separating them would test the model on a harder task than the user's.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import scipy.sparse

from fvr_keras.experiments.user_model.hashing import compute_row_hashes

# A row is a copy if the chance of another example matching it is below 2 ** -_MIN_EXCESS_BITS.
_MIN_EXCESS_BITS = 10
_CONTINUOUS_VALUE_BITS = 16
_MAX_TABLE_BITS = 128
_MAX_CONFLICT_FRACTION = 0.2
_MAX_GROUP_FRACTION = 0.1
_MAX_COLUMNS = 512
_MAX_CATEGORY_LENGTH = 20


def find_originals(
    input_chunks: Sequence[Sequence[Any]], target_chunks: Sequence[Sequence[Any]]
) -> np.ndarray:
    """Returns the index of the first copy of each example. For most examples it is their own.

    Args:
        input_chunks: The input arrays of consecutive ranges of examples.
        target_chunks: The target arrays of the same ranges.
    """
    dtypes = [
        np.result_type(*(a.dtype for a in arrays)) for arrays in zip(*input_chunks, strict=True)
    ]
    hashes = [
        compute_row_hashes(
            [a.astype(dtype, copy=False) for a, dtype in zip(chunk, dtypes, strict=True)]
        )
        for chunk in input_chunks
    ]
    _, first_rows, groups, sizes = np.unique(
        np.concatenate(hashes), return_index=True, return_inverse=True, return_counts=True
    )
    rows = np.arange(len(groups))
    if len(first_rows) == len(rows):
        return rows
    # A very large group is a placeholder, such as an empty text or a blank image.
    is_copied = (sizes > 1) & (sizes <= max(_MAX_GROUP_FRACTION * len(rows), 2))
    if all(len(array.shape) <= 2 for array in input_chunks[0]):
        inputs = [_concatenate_rows(arrays) for arrays in zip(*input_chunks, strict=True)]
        bits = _compute_information([array[first_rows] for array in inputs])
        min_bits = math.log2(len(first_rows)) + _MIN_EXCESS_BITS
        targets = [_concatenate_rows(arrays) for arrays in zip(*target_chunks, strict=True)]
        if targets:
            # Copies share their targets. Examples that are equal by chance often do not.
            target_hashes = np.array(compute_row_hashes(targets))
            conflicts = np.unique(groups[target_hashes != target_hashes[first_rows[groups]]])
            if len(conflicts) > _MAX_CONFLICT_FRACTION * np.count_nonzero(sizes > 1):
                min_bits = _MAX_TABLE_BITS
        is_copied &= bits > min_bits
    return np.where(is_copied[groups], first_rows[groups], rows)


def _concatenate_rows(arrays: Sequence[Any]) -> Any:
    if len(arrays) == 1:
        return arrays[0]
    if any(map(scipy.sparse.issparse, arrays)):
        return scipy.sparse.vstack([scipy.sparse.csr_matrix(array) for array in arrays], "csr")
    return np.concatenate([array.reshape(-1, *arrays[0].shape[1:]) for array in arrays])


def _compute_information(arrays: Sequence[Any]) -> np.ndarray:
    """Returns the information content of each row in bits, if the columns were independent."""
    bits = np.zeros(arrays[0].shape[0])
    for column in (column for array in arrays for column in _iter_columns(array)):
        values, indices, counts = np.unique(column, return_inverse=True, return_counts=True)
        is_unique_sample = (counts == 1) & _is_continuous(values)
        bits += (np.log2(len(column) / counts) + _CONTINUOUS_VALUE_BITS * is_unique_sample)[indices]
    return bits


def _iter_columns(array: Any) -> Iterator[np.ndarray]:
    """Yields the columns with the most nonzero values."""
    is_sparse = scipy.sparse.issparse(array)
    matrix = array.tocsc() if is_sparse else array.reshape(len(array), -1)
    nonzero_counts = np.asarray((matrix != 0).sum(axis=0)).ravel()
    for index in np.argsort(-nonzero_counts, kind="stable")[:_MAX_COLUMNS]:
        yield matrix[:, [index]].toarray().ravel() if is_sparse else matrix[:, index]


def _is_continuous(values: np.ndarray) -> np.ndarray:
    """Returns which values are measurements or free text, rather than categories or counts."""
    if values.dtype == object:
        return np.array([len(v) > _MAX_CATEGORY_LENGTH or len(v.split()) > 1 for v in values])
    return values != np.round(values) if values.dtype.kind == "f" else np.zeros(len(values), bool)
