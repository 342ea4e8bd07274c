"""Reads delimited text files that list images."""

import csv
import os
import re
from collections.abc import Sequence
from pathlib import Path

from fvr_keras.data.files import IMAGE_SUFFIXES
from fvr_keras.data.readers.name_patterns import normalize_name
from fvr_keras.data.source import format_items, read_lines
from fvr_keras.internal.file_io import unescape_formula

# The first name of each tuple takes precedence over its aliases.
PATH_COLUMNS = ("path", "file", "filename", "filepath", "image", "imagepath", "imagename", "img")
ORIGINAL_LABEL_COLUMN = "label_before_review"
"""The column that identifies a list from review.html, whose cells are not normalized."""
_ID_COLUMNS = ("imageid", "imgid", "fileid", "idcode", "id", "fname", "name")
_SEPARATORS = ",;\t|"
_MAX_HEADER_LINE = 50

CsvColumns = dict[str, list[str]]


def read_table(path: Path) -> tuple[list[int], CsvColumns]:
    """Returns the line number of each nonempty row, and the cells by column name."""
    lines = read_lines(path)
    start, separator, header = _find_header(path, lines)
    # Without strict=True, an unclosed quote silently consumes every later row.
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    parse_cell = unescape_formula if ORIGINAL_LABEL_COLUMN in header else _normalize_cell
    line, rows = start, {}
    try:
        for row in reader:
            line, cells = start + reader.line_num, list(map(parse_cell, row))
            if any(cells[len(header) :]):
                raise ValueError(
                    f"Line {line} of {path} has more cells than the header's {len(header)}. Put a "
                    f"cell that holds {separator!r} in double quotes."
                )
            if any(cells) and row != header:
                rows[line] = cells + [""] * len(header)
    except csv.Error as error:
        raise ValueError(f"Check the quotes on line {line + 1} of {path} ({error}).") from error
    if not rows:
        raise ValueError(f"{path} lists no images below its header.")
    columns = [cell.strip() for cell in header]
    if repeated := {column for column in columns if column and columns.count(column) > 1}:
        raise ValueError(
            f"Column names must differ. {path} repeats {format_items(sorted(repeated))}."
        )
    table = {column: [row[i] for row in rows.values()] for i, column in enumerate(columns)}
    return list(rows), {column: cells for column, cells in table.items() if column}


def _normalize_cell(cell: str) -> str:
    # A spreadsheet or pandas may write 3 as 3.0.
    return re.sub(r"^(-?\d+)\.0+$", r"\1", cell.strip())


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """Finds the first line that names a path column or directly precedes an image path."""
    limit = csv.field_size_limit()
    candidates = [line if len(line) < limit else "" for line in lines[:_MAX_HEADER_LINE]]
    rows = [
        (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for number, line in enumerate(candidates, start=1)
        for separator in _SEPARATORS
    ]
    rows = [row for row in rows if len(row[2]) > 1]
    for number, separator, cells in rows:
        columns = set(map(normalize_name, cells))
        below = [row[2] for row in rows if row[:2] == (number + 1, separator)]
        precedes_path = below and len(below[0]) == len(cells) and any(map(is_image_name, below[0]))
        if any(map(is_image_name, cells)):
            break
        if columns & {*PATH_COLUMNS, *_ID_COLUMNS} or precedes_path:
            return number, separator, cells
    raise ValueError(
        f"{path} needs a header row with the columns 'path' and 'label' ('split' is optional). It "
        f"begins with {''.join(lines[:1]).strip()[:100]!r}."
    )


def is_image_name(cell: str) -> bool:
    return os.path.splitext(cell.strip())[1].lower() in IMAGE_SUFFIXES  # noqa: PTH122


def find_path_column(path: Path, table: CsvColumns) -> str:
    with_suffix = [column for column, cells in table.items() if is_image_name(cells[0])]
    ids = [column for name in _ID_COLUMNS for column in table if normalize_name(column) == name]
    columns = match_columns(table, PATH_COLUMNS) or with_suffix or ids[:1]
    if len(columns) != 1:
        raise ValueError(
            f"Any of {format_items(columns or [*table])} in {path} could be the path. Name exactly "
            "one column 'path'."
        )
    return columns[0]


def match_columns(table: CsvColumns, names: Sequence[str]) -> list[str]:
    matches = [column for column in table if normalize_name(column) in names]
    return [column for column in matches if normalize_name(column) == names[0]] or matches
