"""Assigns examples to splits by their paths, by lists such as train.txt, or by `split_file`."""

import collections
import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fvr_keras.data.files import is_ignored_file
from fvr_keras.data.readers import split_columns, tables
from fvr_keras.data.readers.context import DISABLED, ReaderContext
from fvr_keras.data.readers.labels import Example, infer_splits_from_paths
from fvr_keras.data.readers.name_patterns import (
    normalize_name,
    parse_split_name,
    search_split_name,
    strip_mask_words,
)
from fvr_keras.data.readers.path_resolution import split_path_components
from fvr_keras.data.source import format_items, read_lines

_LIST_SUFFIXES = (".txt", ".lst", ".json", ".csv", ".tsv")
_LIST_DIRECTORIES = ("", "meta", "lists", "splits", "ImageSets", "ImageSets/Segmentation")

Partition = Mapping[str, Sequence[Example]]
_Entry = tuple[list[str], str | None, int | None]
"""The cells that may name an image, its split and its group."""


class ImageIndex:
    """Looks up images by the end of their path, or by the number in a name such as img_007."""

    def __init__(self, images: Sequence[Path]) -> None:
        self.images = images

    @functools.cached_property
    def _rows(self) -> dict[tuple[str, ...] | str, list[int]]:
        rows: dict[tuple[str, ...] | str, list[int]] = collections.defaultdict(list)
        for row, image in enumerate(self.images):
            components = split_path_components(str(image))
            for start in range(len(components)):
                rows[components[start:]].append(row)
            if (number := strip_mask_words(image.stem)).isdecimal():
                rows[number.lstrip("0")].append(row)
        return rows

    def get_rows(self, name: str) -> list[int]:
        rows = self._rows.get(split_path_components(name), [])
        return self._rows.get(name.lstrip("0"), []) if name.isdecimal() and not rows else rows

    def find_row(self, cells: Sequence[str], file: Path) -> int | None:
        """Returns the first image that a cell names. Its leading directories can be different."""
        for cell in cells:
            components = cell.replace("\\", "/").split("/")
            for start in range(len(components)):
                rows = self.get_rows("/".join(components[start:]))
                if len(rows) > 1:
                    raise ValueError(f"{cell!r} in {file} could be any of {len(rows)} images.")
                if rows:
                    return rows[0]
        return None


def partition_examples(
    examples_by_split: Partition, context: ReaderContext, list_root: Path | None = None
) -> Partition:
    """Applies `split_file` or, to unsplit examples, their paths or the lists in `list_root`."""
    examples = [example for members in examples_by_split.values() for example in members]
    split_names = [name for name, members in examples_by_split.items() for _ in members]
    if set(split_names) == {"train"}:
        split_names = infer_splits_from_paths(examples) or split_names
    files = []
    if path := context.get_path("split_file"):
        files = _find_split_lists(path) if path.is_dir() else [path]
        if not files or not path.exists():
            raise FileNotFoundError(
                "--split-file must be a file, or a directory of lists such as test.txt. "
                f"Received: {path}."
            )
    elif list_root and set(split_names) == {"train"}:
        files = _find_split_lists(list_root) or _find_split_lists(context.root)
    assigned = _apply_split_files(files, examples, split_names, context) if files else split_names
    partition = collections.defaultdict(list)
    for example, split_name in zip(examples, assigned, strict=True):
        if split_name:
            partition[split_name].append(example)
    return dict(partition)


def _find_split_lists(root: Path) -> list[Path]:
    """Returns the files that are named after a split, unless all of them are train."""
    lists = {
        path: search_split_name(path.stem)
        for directory in _LIST_DIRECTORIES
        for path in sorted((root / directory).glob("*.*"))
        if path.suffix.lower() in _LIST_SUFFIXES and not is_ignored_file(path.name)
    }
    if "validation" in lists.values():  # Then trainval.txt repeats two other lists.
        lists = {path: name for path, name in lists.items() if path.stem != "trainval"}
    return [path for path in lists if lists[path]] if {*lists.values()} - {"train", None} else []


def _apply_split_files(
    files: list[Path], examples: list[Example], split_names: list[str], context: ReaderContext
) -> Sequence[str | None]:
    """Returns each example's split, or None to skip it. Sets the groups of `examples` in place."""
    index = ImageIndex([example.path for example in examples])
    is_explicit = context.get_path("split_file") is not None
    listed: dict[int, str | None] = {}
    for file in files:
        unmatched = []
        for cells, split_name, group in _read_entries(file, context):
            row = index.find_row(cells, file)
            if row is None or (split_name is None and group is None):
                unmatched.append(cells[0])
            elif listed.setdefault(row, split_name) != split_name:
                raise ValueError(
                    f"{examples[row].path} must be in one split. {file} lists it in a second."
                )
            elif group is not None:
                examples[row] = examples[row]._replace(group=group)
        if is_explicit and unmatched:
            raise ValueError(
                f"Each entry of {file} must name an image and its split. Received: "
                f"{format_items(unmatched, 3)}."
            )
    if not (listed if is_explicit else {*listed.values()} - {"train"}):
        if context.split_file == DISABLED:
            return split_names
        raise ValueError(
            f"{format_items(files)} must list the images of val or test, and none was found. Pass "
            "--split-file with another file, or with none."
        )
    context.read_files += files
    skips_unlisted = not {"train", None}.isdisjoint(listed.values())
    unlisted = [None if skips_unlisted and name == "train" else name for name in split_names]
    return [
        listed[row] or split_names[row] if row in listed else unlisted[row]
        for row in range(len(examples))
    ]


def _read_entries(file: Path, context: ReaderContext) -> Iterator[_Entry]:
    suffix, file_split = file.suffix.lower(), search_split_name(file.stem)
    lines = read_lines(file)
    is_table = suffix in (".csv", ".tsv") and context.get_path("split_file")
    if suffix in (".json", ".yaml", ".yml"):
        import yaml

        text = "".join(lines)
        try:  # BaseLoader returns only strings, so 010 is not octal.
            document = json.loads(text) if suffix == ".json" else yaml.load(text, yaml.BaseLoader)
        except (ValueError, yaml.YAMLError) as error:
            raise ValueError(f"{file} must be valid JSON or YAML ({error}).") from error
        yield from _iter_document_entries(document, file_split)
    elif is_table and any(re.search(r"[,;\t|]", line) for line in lines):
        table = tables.read_table(file)[1]
        cells = table.pop(tables.find_path_column(file, table))
        split_names, groups = split_columns.read_split_columns(table, file, context)
        for row, cell in enumerate(cells):
            yield (
                [cell],
                split_names[row] if split_names else file_split,
                None if groups is None else groups[row],
            )
    else:
        for line in filter(None, map(str.strip, lines)):
            if is_table and normalize_name(line) in (*tables.PATH_COLUMNS, "id"):
                continue
            # A label, a mask path or the split can follow the image path.
            cells = [re.split(r"[,;\t]", line)[0].strip(), line.rpartition(" ")[0], line.split()[0]]
            split_name = file_split or parse_split_name(re.split(r"[\s,;]", line)[-1])
            yield re.findall(r'"([^"]+)"', line) or cells, split_name, None


def _iter_document_entries(node: Any, split_name: str | None) -> Iterator[_Entry]:
    """Reads {split: [image, ...]} or {image: split}, at any depth."""
    if isinstance(node, dict):
        for key, value in node.items():
            if isinstance(value, str) and parse_split_name(value):
                yield [key], parse_split_name(value), None
            elif isinstance(value, dict | list):
                key_split = parse_split_name(key) or split_name or search_split_name(key)
                yield from _iter_document_entries(value, key_split)
            else:
                yield from _iter_document_entries(value, split_name)
    elif isinstance(node, list):
        for item in node:
            yield from _iter_document_entries(item, split_name)
    elif split_name:
        yield [str(node)], split_name, None
