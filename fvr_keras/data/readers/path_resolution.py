"""Resolves the abbreviated or platform-specific image paths of a manifest."""

import collections
import functools
import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath

from fvr_keras.data.files import IMAGE_SUFFIXES, is_ignored_file, normalize_unicode
from fvr_keras.data.readers.name_patterns import contains_mask_word, search_split_name

_MAX_SEARCH_DEPTH = 3
_NOT_A_MASK = "/"  # An index key that no file or directory name equals.


def split_path_components(cell: str) -> tuple[str, ...]:
    """Returns the normalized components of a path, without an image suffix."""
    path = PurePosixPath(normalize_unicode(cell.replace("\\", "/")))
    has_suffix = path.suffix.lower() in IMAGE_SUFFIXES
    return (path.with_suffix("") if has_suffix else path).parts


def resolve_image_paths(
    table: Path, cells: Sequence[str], hints: Sequence[tuple[str, ...]]
) -> list[Path | str]:
    """Returns the image path for each cell, or an error message if it cannot be resolved.

    A cell can omit the suffix and leading directories. `hints` holds each row's label and split,
    which disambiguate files of the same name.
    """
    root, default_split = table.parent, search_split_name(table.stem) or "train"
    get_index = functools.cache(functools.partial(_build_file_index, root))

    @functools.cache
    def resolve_cell(raw_cell: str, row_hints: tuple[str, ...]) -> Path | str:
        cell = raw_cell.replace("\\", "/")
        # The last form is for a POSIX file name that contains a backslash.
        for form in (cell, normalize_unicode(cell), unicodedata.normalize("NFD", cell), raw_cell):
            if os.path.isfile(root / form):  # noqa: PTH113
                return root / form
        index = get_index()
        matches = index[split_path_components(cell)]
        for key in (*row_hints, _NOT_A_MASK, default_split, normalize_unicode(Path(cell).name)):
            matches = matches & index[key] or matches
        if len(matches) == 1:
            return min(matches)
        if matches:
            return f"{cell} could be {min(matches)} or {max(matches)}; give its full path"
        if PureWindowsPath(cell).drive:
            return f"{cell} is on a Windows drive; use a path relative to {table.name}"
        return f"{root / cell}: No such file"

    return list(map(resolve_cell, cells, hints, strict=True))


def _build_file_index(root: Path) -> dict[str | tuple[str, ...], set[Path]]:
    """Maps each path ending, file name, directory name and split to the images that have it."""
    index = collections.defaultdict(set)
    for directory, children, names in os.walk(root, followlinks=True):
        parents = tuple(map(normalize_unicode, Path(directory).relative_to(root).parts))
        should_descend = len(parents) < _MAX_SEARCH_DEPTH
        children[:] = [name for name in children if should_descend and not is_ignored_file(name)]
        keys: list[str | tuple[str, ...]] = [
            *parents,
            *filter(None, map(search_split_name, parents)),
        ]
        if not any(map(contains_mask_word, parents)):
            keys.append(_NOT_A_MASK)
        for name in names:
            path = Path(directory, name)
            if path.suffix.lower() in IMAGE_SUFFIXES and not is_ignored_file(name):
                components = (*parents, normalize_unicode(path.stem))
                endings = [components[start:] for start in range(len(components))]
                for key in (*keys, *endings, normalize_unicode(name)):
                    index[key].add(path)
    return index
