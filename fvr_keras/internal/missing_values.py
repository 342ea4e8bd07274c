"""Finds and describes missing and infinite values in `Examples`."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import scipy.sparse

from fvr_keras.internal.array_data import Examples, is_string_array
from fvr_keras.internal.data_frames import Columns

_MAX_LISTED_COLUMNS = 10


@dataclasses.dataclass(frozen=True)
class MissingValues:
    """The missing or infinite values in one array.

    Attributes:
        description: Names the array, its affected columns and its first affected row.
        sample_rows: The first affected row of each affected column.
        is_string: Whether the array holds strings, in which no model accepts a missing value.
    """

    description: str
    sample_rows: np.ndarray
    is_string: bool


def find_missing_values(examples: Examples, layouts: Examples) -> Iterator[MissingValues]:
    """Yields the missing values of each array. `layouts` holds the results of `infer_layout`."""
    for part, values, layout in zip(examples._fields, examples, layouts, strict=True):
        for path, array in keras.tree.flatten_with_path(values):
            rows, columns = _locate_missing_values(array)
            if len(rows):
                label = "sample_weight" if part == "weights" else part
                label += "".join(f"[{key!r}]" for key in path)
                distinct_columns, first_indices = np.unique(columns, return_index=True)
                if len(array.shape) == 2 and array.shape[1] > 1:
                    names = _get_column_names(layout, path) or range(array.shape[1])
                    listed = [names[index] for index in distinct_columns[:_MAX_LISTED_COLUMNS]]
                    label += f", columns {listed}"
                counts = f"{len(np.unique(rows))} of {array.shape[0]} rows, first row {rows.min()}"
                yield MissingValues(
                    f"{label} ({counts})", rows[first_indices], is_string_array(array)
                )


def create_missing_value_error(name: str, missing: list[MissingValues]) -> ValueError:
    """Returns the error for the split `name`, such as "test"."""
    locations = "; ".join(values.description for values in missing)
    return ValueError(
        f"The {name} data has missing (NaN) or infinite values that the model does not handle. "
        f"Impute them or drop their rows. Received them in: {locations}"
    )


def _locate_missing_values(array: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns row indices, and indices along the last axis."""
    if array is None or array.dtype.kind not in "fO":
        return np.zeros(0, int), np.zeros(0, int)
    if scipy.sparse.issparse(array):
        entries = array.tocoo()
        is_missing = ~np.isfinite(entries.data)
        return entries.row[is_missing], entries.col[is_missing]
    is_missing = np.equal(array, np.array(None)) if is_string_array(array) else ~np.isfinite(array)
    inner_axes = tuple(range(1, array.ndim - 1))
    rows, columns = np.nonzero(is_missing.any(axis=inner_axes).reshape(len(array), -1))
    return rows, columns


def _get_column_names(layout: Any, path: tuple[Any, ...]) -> Columns | None:
    for key in path:
        layout = dict(enumerate(layout)) if isinstance(layout, list) else layout
        layout = layout.get(key) if isinstance(layout, dict) else None
    return layout if isinstance(layout, Columns) else None
