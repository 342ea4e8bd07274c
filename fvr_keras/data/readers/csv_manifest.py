"""Reads CSV files that list image paths and labels."""

import collections
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from fvr_keras.data.files import normalize_unicode
from fvr_keras.data.readers import name_patterns, tables
from fvr_keras.data.readers.context import ReaderContext
from fvr_keras.data.readers.labels import Example, build_labeled_source, validate_labels
from fvr_keras.data.readers.mask_detection import exclude_masks
from fvr_keras.data.readers.path_resolution import resolve_image_paths
from fvr_keras.data.readers.split_columns import read_split_columns
from fvr_keras.data.readers.split_files import partition_examples
from fvr_keras.data.source import Source, format_items, raise_if_invalid

_LABEL_COLUMNS = ("label", "labels", "class", "classname", "category", "target")
ROBOFLOW_MANIFEST = "_classes.csv"


def read_csv(path: Path, context: ReaderContext) -> Source:
    """Reads paths, labels, and optional splits and groups. Paths are relative to the file."""
    splits = partition_examples(read_examples(path, context), context)
    return build_labeled_source(path.stem, splits)


def read_examples(path: Path, context: ReaderContext) -> dict[str, list[Example]]:
    """Returns the examples of each split of a manifest."""
    lines, table = tables.read_table(path)
    context.read_files.append(path)
    cells = table.pop(tables.find_path_column(path, table))
    # A run has trained on these classes. Class directories allow names such as "None".
    known_labels = set(table.pop(tables.ORIGINAL_LABEL_COLUMN, ()))
    labels = list(map(normalize_unicode, _extract_labels(path, table, context)))
    rule = f"Each row of {path} must give one image one label."
    incomplete = [line for line, *row in zip(lines, cells, labels, strict=True) if not all(row)]
    raise_if_invalid([f"line {line}: needs both a path and a label" for line in incomplete], rule)
    validate_labels(sorted(set(labels) - known_labels), len(labels))
    split_names, groups = read_split_columns(table, path, context)
    hints = list(zip(labels, split_names or labels, strict=True))
    images = resolve_image_paths(path, cells, hints)
    resolved = zip(lines, images, strict=True)
    raise_if_invalid(
        [f"line {line}: {image}" for line, image in resolved if isinstance(image, str)], rule
    )
    examples = [
        Example(Path(image), label, None if groups is None else groups[row])
        for row, (image, label) in enumerate(zip(images, labels, strict=True))
    ]
    split_names = split_names or ["train"] * len(examples)
    raise_if_invalid(list(_find_conflicts(lines, examples, split_names)), rule)
    kept, splits = set(exclude_masks(examples, context)), collections.defaultdict(list)
    for example, split_name in zip(examples, split_names, strict=True):
        if example in kept:
            splits[split_name].append(example)
    return splits


def _extract_labels(path: Path, table: tables.CsvColumns, context: ReaderContext) -> list[str]:
    """Removes the label column from `table`, or its one-hot columns, and returns the labels."""
    if path.name == ROBOFLOW_MANIFEST:
        return _extract_one_hot_labels(path, table, [*table])
    for column, cells in table.items():
        if (
            name_patterns.contains_mask_word(column)
            and tables.is_image_name(cells[0])
            and not context.label_column
        ):
            raise ValueError(
                f"A CSV lists one class for each image, and {column!r} in {path} names masks. Give "
                "the directory of the images and masks as the data, or pass --label-column."
            )
    option = context.get_column("label_column", table, path)
    matches = [option] if option else tables.match_columns(table, _LABEL_COLUMNS)
    others = [
        column for column in table if column not in (context.split_column, context.group_column)
    ]
    binary = [column for column in others if set(table[column]) <= {"0", "1"}]
    rows = zip(*map(table.__getitem__, binary), strict=True)
    if len(binary) < 3 or any(row.count("1") != 1 for row in rows):  # A class can be "train".
        binary = [column for column in binary if not name_patterns.search_split_name(column)]
    if not matches and len(binary) > 1:
        return _extract_one_hot_labels(path, table, binary)
    matches = (
        matches
        or [column for column in others if _is_label_candidate(column, table[column])]
        or others
    )
    if len(matches) != 1:
        raise ValueError(
            f"Any of {format_items(matches) or 'no column'} in {path} could be the label. Name one "
            "with --label-column."
        )
    context.read_columns.append(f"labels from {matches[0]!r}")
    return table.pop(matches[0])


def _extract_one_hot_labels(path: Path, table: tables.CsvColumns, columns: list[str]) -> list[str]:
    rows = list(zip(*map(table.pop, columns), strict=True))
    for number, row in enumerate(rows, start=1):
        if row.count("1") != 1:
            raise ValueError(
                f"Each row of {path} must have a 1 in exactly one of {format_items(columns)}. Row "
                f"{number} has {row.count('1')}. Several labels for one example need "
                "`fvr.compare`. If one column holds the labels, pass --label-column."
            )
    return [columns[row.index("1")] for row in rows]


def _is_label_candidate(column: str, cells: Sequence[str]) -> bool:
    is_split = name_patterns.is_split_column(column) or bool(
        name_patterns.search_split_name(column)
    )
    is_split = is_split or all(map(name_patterns.parse_split_name, set(cells)))
    return not (is_split or name_patterns.is_group_column(column)) and len(set(cells)) < len(cells)


def _find_conflicts(
    lines: list[int], examples: list[Example], split_names: list[str]
) -> Iterator[str]:
    first_rows: dict[str, tuple[int, str, str]] = {}
    for line, (image, label, _), split_name in zip(lines, examples, split_names, strict=True):
        first = first_rows.setdefault(os.path.normpath(image.absolute()), (line, label, split_name))
        if first[1:] != (label, split_name):
            yield f"line {line}: {image} has another label or split on line {first[0]}"
