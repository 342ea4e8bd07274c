"""Matches the columns of data frames with a model's inputs and with the training data, by name."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras

from fvr_keras.internal.array_data import convert_to_array, is_array_sequence, is_string_array


class Columns(tuple):
    """The names of the columns that form one matrix."""


def is_data_frame(values: Any) -> bool:
    return hasattr(values, "columns") and hasattr(values, "dtypes")


def get_input_names(model: keras.Model) -> list[Any]:
    """Returns the keys of the dict that `model` accepts, or [] if it takes one matrix."""
    if isinstance(model, keras.Function) and isinstance(model.input, dict):
        return list(model.input)
    inputs = getattr(model, "inputs", None) or ()
    return [tensor.name for tensor in inputs] if len(inputs) > 1 else []


def infer_input_layout(x: Any, input_names: Sequence[Any], models: Sequence[keras.Model]) -> Any:
    """Returns the layout in which `models` accept `x`. See `get_input_names` and `infer_layout`."""
    layout = infer_layout(x, input_names)
    inputs = [tensor for model in models for tensor in getattr(model, "inputs", None) or ()]
    if not is_data_frame(x) or input_names or not inputs:
        return layout
    tensor = inputs[0]
    is_one_column = tuple(tensor.shape[1:]) in ((), (1,))
    if is_one_column and len(x.columns) > 1 and tensor.name in x.columns:
        return {tensor.name: None}
    if tensor.dtype != "string" and (string_columns := list_string_columns(x)):
        raise ValueError(
            f"The model takes one {tensor.dtype} matrix, so `x` must be numeric. Encode these "
            f"columns, or give the model a named input for each column: {string_columns}"
        )
    return layout


def infer_layout(values: Any, keys: Sequence[Any] = ()) -> Any:
    """Returns the structure of `values`, with `Columns` for a data frame and None for an array.

    A data frame becomes a dict of columns if `keys` names them, or if it mixes strings and numbers.
    """
    if isinstance(values, Mapping):
        return {key: infer_layout(value) for key, value in values.items()}
    if is_array_sequence(values):
        return [infer_layout(value) for value in values]
    if not is_data_frame(values):
        return None
    if keys or 0 < len(list_string_columns(values)) < len(values.columns):
        return dict.fromkeys(keys or values.columns)
    return Columns(values.columns)


def apply_layout(values: Any, layout: Any, name: str) -> Any:
    """Returns `values` with the columns of `layout`, in its order. `name` names the split."""
    if isinstance(layout, Columns) and is_data_frame(values):
        return _select_columns(values, layout, name)
    if isinstance(layout, Columns) and isinstance(values, Mapping):
        raise ValueError(f"The {name} data must be a data frame. Received: a dict")
    if isinstance(layout, dict) and (is_data_frame(values) or isinstance(values, Mapping)):
        _raise_if_columns_missing(values.columns if is_data_frame(values) else values, layout, name)
        return {key: apply_layout(values[key], item, name) for key, item in layout.items()}
    if isinstance(layout, list) and is_array_sequence(values) and len(values) == len(layout):
        pairs = zip(values, layout, strict=True)
        return type(values)(apply_layout(value, item, name) for value, item in pairs)
    return values


def list_string_columns(frame: Any) -> list[Any]:
    """Returns the names of the columns that hold strings, and validates the other columns."""
    names = []
    for name, dtype in zip(frame.columns, frame.dtypes, strict=True):
        try:
            is_numeric = getattr(dtype, "kind", "O") in "biuf"
            if not is_numeric and is_string_array(convert_to_array(frame[name])):
                names.append(name)
        except ValueError as error:
            raise ValueError(f"The column {name!r} cannot be converted. {error}") from error
    return names


def _select_columns(frame: Any, columns: Columns, name: str) -> Any:
    actual, unnamed = tuple(frame.columns), tuple(range(len(columns)))
    # A frame that was created from an array has the labels 0, 1, ..., which are not names.
    is_positional = unnamed in (actual, columns) and set(actual) != set(columns)
    if actual == columns or (is_positional and len(actual) == len(columns)):
        return frame
    _raise_if_columns_missing(actual, columns, name)
    if len(set(actual)) < len(actual) or len(set(columns)) < len(columns):
        raise ValueError(
            f"Reordering the {name} data needs unique column names. Received: {actual}"
        )
    return frame[list(columns)]


def _raise_if_columns_missing(actual: Iterable[Any], expected: Iterable[Any], name: str) -> None:
    available = list(actual)
    if missing := [column for column in expected if column not in available]:
        raise ValueError(f"The {name} data must have the columns {missing}. Received: {available}")
