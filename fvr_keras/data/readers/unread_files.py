"""Reports what a read used and skipped, and rejects skipped files that may hold splits."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from fvr_keras.data.files import is_ignored_file
from fvr_keras.data.images import Images
from fvr_keras.data.masks import Masks
from fvr_keras.data.readers.context import ReaderContext
from fvr_keras.data.readers.name_patterns import parse_split_name, split_words
from fvr_keras.data.readers.split_files import ImageIndex
from fvr_keras.data.source import Source, format_items

_DOCUMENTATION = re.compile(
    r"read_?me|licen[cs]e|copying|copyright|citation|credits|attribution|authors|changelog"
    r"|checksum|md5|sha\d|^(class(es|_?names|_?dict|_?map)|label_?map)\.",
    re.IGNORECASE,
)
_TEXT_SUFFIX = re.compile(r"(\.(txt|li?st|[ct]sv|jsonl?|ya?ml|toml|xml|ini|cfg|dat))?")
_BINARY_TABLE_SUFFIX = re.compile(r"\.(xlsx?|ods|parquet|feather|mat|np[yz]|pkl|pickle)")
_SPLIT_WORD = re.compile(r"(split|k?fold|partition)s?")
_MAX_INSPECTED_BYTES = 2**20


def report_unread_files(source: Source, context: ReaderContext, may_raise: bool) -> None:
    """Logs what was read: as a warning if more than documentation was skipped.

    Raises:
        ValueError: If `may_raise`, and an unread file may define a split that `source` lacks.
    """
    images = _get_paths([split.inputs for split in source.splits.values()], source)
    masks = _get_paths([split.targets for split in source.splits.values()], source)
    used = {*context.read_files, *images, *masks}
    parents = {path.parent for path in used if context.is_directory}
    parents.update(*(path.parents for path in parents))
    unread = list(_iter_unread(context.root, used, parents)) if images else []
    if may_raise and context.split_file is None and "test" not in source.splits:
        for path in _iter_split_candidates(unread, ImageIndex(images), source, context):
            raise ValueError(
                f"{path} may hold splits or labels, and was not read. For splits or groups, pass "
                f"--split-file {path.relative_to(context.root)}. For labels, give a CSV file as "
                "the data. If it holds neither, pass --split-file none."
            )
    read = [f"{len(split):,} {name} examples" for name, split in source.splits.items()]
    read += [os.path.relpath(path, context.root) for path in context.read_files]
    skipped = [str(path.relative_to(context.root)) for path in unread if context.is_directory]
    skipped += dict.fromkeys(context.unread_columns)
    message = f"Read {source.name}: {', '.join(dict.fromkeys(read + context.read_columns))}."
    if skipped:
        message += f" Not read: {format_items(skipped, 6)}."
    level = logging.INFO if all(map(_DOCUMENTATION.search, skipped)) else logging.WARNING
    logging.getLogger(__name__).log(level, message)


def _get_paths(arrays: Sequence[object], source: Source) -> list[Path]:
    files = [array.files for array in arrays if isinstance(array, Images | Masks)]
    return [] if source.is_published else [Path(name) for group in files for name in group.names]


def _iter_unread(directory: Path, used: set[Path], parents: set[Path]) -> Iterator[Path]:
    """Yields the outermost entries that are not `used`. Descends only into `parents`."""
    for path in sorted(directory.iterdir()):
        if path in parents:
            yield from _iter_unread(path, used, parents)
        elif path not in used and not is_ignored_file(path.name):
            yield path


def _iter_split_candidates(
    unread: Sequence[Path], index: ImageIndex, source: Source, context: ReaderContext
) -> Iterator[Path]:
    """Yields the files that may hold splits or labels.

    In an unsplit directory, a file's name, format or content suffices. Otherwise its name must
    denote a missing split, and it must list images that were read.
    """
    is_unsplit = context.is_directory and len(source.splits) == 1
    missing_splits = {"validation", "test"} - source.splits.keys()
    for entry in unread:
        for path in (entry, *sorted(entry.rglob("*") if context.is_directory else ())):
            relative, suffix = path.relative_to(entry.parent), path.suffix.lower()
            if _DOCUMENTATION.search(path.name) or any(map(is_ignored_file, relative.parts)):
                continue
            is_named = any(
                _SPLIT_WORD.fullmatch(word) or parse_split_name(word) in missing_splits
                for word in split_words(str(relative))
            )
            is_text = _TEXT_SUFFIX.fullmatch(suffix) and (is_named or is_unsplit)
            is_table = _BINARY_TABLE_SUFFIX.fullmatch(suffix) and is_unsplit
            # A file that is named after an image describes only that image.
            if not (is_text or is_table) or not path.is_file() or index.get_rows(path.stem):
                continue
            if is_table or (is_named and is_unsplit) or _lists_images(path, index):
                yield path


def _lists_images(path: Path, index: ImageIndex) -> bool:
    """Returns whether the file has the names of two images, or the numbers of half of them."""
    with path.open("rb") as file:  # Dropping zero bytes makes ASCII names in UTF-16 readable.
        text = file.read(_MAX_INSPECTED_BYTES).replace(b"\0", b"").decode(errors="replace")
    tokens = {*re.findall(r"[\w./\\-]+", text), *re.findall(r"[^,;\t\r\n\"']+", text)}
    matches = [token for token in map(str.strip, tokens) if index.get_rows(token)]
    numbers = {int(token) for token in matches if token.isdecimal()}
    names = {token for token in matches if not token.isdecimal()}
    return len(names) > 1 or len(numbers) > min(len(index.images) / 2, 1000)
