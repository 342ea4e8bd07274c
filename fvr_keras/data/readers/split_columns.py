"""Reads splits and groups from the extra columns of a table or archive."""

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from fvr_keras.data import identity
from fvr_keras.data.readers.context import DISABLED, ReaderContext
from fvr_keras.data.readers.name_patterns import (
    is_group_column,
    is_split_column,
    normalize_name,
    parse_split_name,
    search_split_name,
)
from fvr_keras.data.source import format_items

Columns = Mapping[str, Sequence[str]]

_BOOLEANS = dict.fromkeys(["1", "true", "yes", "y", "t", "x", "wahr", "vrai"], True)
_BOOLEANS |= dict.fromkeys(["0", "false", "no", "n", "f", "", "falsch", "faux"], False)
_AMBIGUOUS_SPLIT_COLUMNS = ("usage", "use", "phase", "stage", "mode", "role", "dataset")
_MAX_SPLIT_COUNT = 5


def read_split_columns(
    columns: Columns, source: Path, context: ReaderContext
) -> tuple[list[str] | None, np.ndarray | None]:
    """Returns each row's split and group id, or None for either if no column gives it."""
    split_columns: Columns = {} if context.split_column == DISABLED else columns
    if split_option := context.get_column("split_column", columns, source):
        split_columns = {split_option: columns[split_option]}
    group_columns = [
        column
        for column, cells in columns.items()
        if is_group_column(column) and not any(map(parse_split_name, set(cells)))
    ]
    if context.group_column:
        group_option = context.get_column("group_column", columns, source)
        group_columns = [group_option] if group_option else []
        split_columns = {
            name: cells for name, cells in split_columns.items() if name != group_option
        }
    used, split_names = _find_split_names(split_columns, source, bool(split_option))
    context.read_columns += [f"splits from {column!r}" for column in used]
    context.read_columns += [f"groups from {column!r}" for column in group_columns]
    context.unread_columns += [
        f"column {name}" for name in columns if name not in (*used, *group_columns)
    ]
    keys = [
        identity.hash_names(
            (normalize_name(column), cell.casefold() or row)
            for row, cell in enumerate(columns[column])
        )
        for column in group_columns
    ]
    return split_names, identity.merge_groups(*keys) if keys else None


def _find_split_names(
    columns: Columns, source: Path, is_explicit: bool
) -> tuple[list[str], list[str] | None]:
    """Returns the columns whose name or values identify them as splits, and each row's split."""
    candidates, flags, invalid = {}, {}, []
    for column, cells in columns.items():
        values = set(cells)
        parse_name = search_split_name if len(values) <= _MAX_SPLIT_COUNT else parse_split_name
        splits = {value: name for value in values if (name := parse_name(value))}
        is_named = is_explicit or is_split_column(column)
        has_splits = len({*splits.values()}) > 1 or (is_named and bool(splits))
        if search_split_name(column) and {value.lower() for value in values} <= _BOOLEANS.keys():
            flags[column] = [_BOOLEANS[cell.lower()] for cell in cells]
        elif has_splits and len(splits) == len(values):
            candidates[column] = [splits[cell] for cell in cells]
        elif has_splits or (splits and values - splits.keys() == {""}):
            raise _build_split_error(column, values - splits.keys(), source)
        elif is_explicit or (is_named and any(values)) or _is_numbered_split(column, values):
            invalid.append(column)
    choices: dict[tuple[str, ...], list[str]] = {
        (column,): names
        for column, names in candidates.items()
        if normalize_name(column) == "split"
    }
    if not choices:
        choices = {(column,): names for column, names in candidates.items()}
        if flags:
            choices[tuple(flags)] = _parse_flag_columns(flags, source)
        choices = {key: names for key, names in choices.items() if set(names) != {"train"}}
    used = [column for key in choices for column in key]
    if len(set(map(tuple, choices.values()))) > 1:
        raise ValueError(
            f"Any of {format_items(used)} in {source} could be the split. Name one with "
            "--split-column."
        )
    if invalid and not choices:
        raise _build_split_error(invalid[0], set(columns[invalid[0]]), source)
    return used, next(iter(choices.values()), None)


def _parse_flag_columns(flags: Mapping[str, list[bool]], source: Path) -> list[str]:
    """Returns each row's split from boolean columns such as is_valid."""
    names = [str(search_split_name(column)) for column in flags]
    default = [name for name in ("train", "test", "validation") if name not in names][:1]
    rows = [
        set(itertools.compress(names, row)) or set(default)
        for row in zip(*flags.values(), strict=True)
    ]
    if any(len(row) != 1 for row in rows):
        raise ValueError(
            f"{format_items([*flags])} in {source} must give each example one split. Name one with "
            "--split-column."
        )
    return [row.pop() for row in rows]


def _is_numbered_split(column: str, values: set[str]) -> bool:
    is_named = normalize_name(column) in _AMBIGUOUS_SPLIT_COLUMNS or bool(search_split_name(column))
    is_numeric = all(re.fullmatch(r"-?\d*", value) for value in values)
    return is_named and is_numeric and 1 < len(values) <= _MAX_SPLIT_COUNT


def _build_split_error(column: str, values: set[str], source: Path) -> ValueError:
    return ValueError(
        f"{column!r} in {source} looks like a split, which must be train, val or test; received "
        f"{format_items(sorted(values), 5)}. Use those values, or pass --split-column with another "
        "column or none."
    )
