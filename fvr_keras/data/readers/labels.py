"""Validates labels and assigns class ids."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fvr_keras.data.cache import EncodedFiles
from fvr_keras.data.dataset import Split
from fvr_keras.data.images import Images
from fvr_keras.data.readers.name_patterns import search_split_name, split_words
from fvr_keras.data.source import Source, format_items, normalize_class_name

# Missing values in spreadsheets, R, pandas and databases. "na" and "none" can be real classes.
_MISSING = re.compile(r"NA|<NA>|#?(?i:n/a)|(?i:nan|null)|None|NaT|\\N|[-?.]+|#[A-Z/0]+[!?]")
_UNLABELED = re.compile(r"un(labell?ed|sorted)|no[ _]?label", re.IGNORECASE)
_NEGATIVE = re.compile(r"-\d+")
_FRACTION = re.compile(r"-?\d*[.,]\d+(e-?\d+)?")
_MAX_ORDINAL_CLASSES = 12
_TARGETS_HINT = "The commands take one class for each example; `fvr.compare` takes any targets."


def assign_class_ids(
    labels: Mapping[str, Sequence[str] | np.ndarray],
) -> tuple[tuple[str, ...], dict[str, np.ndarray]]:
    """Returns the sorted class names of all splits, and each split's class ids."""
    classes = np.unique(np.concatenate(list(labels.values())))
    ids = {name: np.searchsorted(classes, values) for name, values in labels.items()}
    names = tuple(str(name) for name in classes)
    spelling: dict[str, str] = {}
    for name in names:
        if (other := spelling.setdefault(normalize_class_name(name), name)) != name:
            raise ValueError(
                f"The classes {other!r} and {name!r} differ only in case, spacing or leading "
                "zeros. Use one spelling if they are one class, or rename one."
            )
    _raise_if_missing([name for name in names if _UNLABELED.fullmatch(name)])
    return names, ids


def validate_labels(names: Sequence[str], example_count: int) -> None:
    """Raises if the distinct labels suggest missing values, regression or multi-label data."""
    _raise_if_missing([name for name in names if _MISSING.fullmatch(name)])
    numbers = [name for name in names if re.fullmatch(r"-?\d+", name) or _FRACTION.fullmatch(name)]
    fractions = [name for name in numbers if _FRACTION.fullmatch(name)]
    if len(numbers) > _MAX_ORDINAL_CLASSES and (fractions or len(numbers) > example_count / 2):
        raise ValueError(
            f"The labels look like measurements: {len(names):,} different numbers for "
            f"{example_count:,} examples, such as {format_items(fractions or numbers, 3)}. "
            f"{_TARGETS_HINT}"
        )
    negative = [name for name in names if _NEGATIVE.fullmatch(name)]
    if len(negative) == 1 and set(names) != {"-1", "1"}:
        _raise_if_missing(negative)
    if multi_labels := _find_multi_labels(names):
        raise ValueError(
            f"{format_items(multi_labels, 3)} looks like several labels for one example. "
            f"{_TARGETS_HINT} If it is one class, join its words with underscores."
        )


def _raise_if_missing(names: Sequence[str]) -> None:
    if names:
        raise ValueError(
            f"{format_items(names)} looks like a missing label. Remove those examples or, if it is "
            "a class, rename it."
        )


def _find_multi_labels(names: Sequence[str]) -> list[str]:
    tags = {name: frozenset(re.findall(r"[^\s,;|+/&\[\]'\"]+", name)) for name in names}
    single_tags = {tag for tag_set in tags.values() if len(tag_set) == 1 for tag in tag_set}
    multi_labels = [name for name, tag_set in tags.items() if len(tag_set) > 1]
    # More distinct tag sets than tags, with one a subset of another, indicates multi-label data.
    tag_sets = set(tags.values())
    if len(tag_sets) > len(frozenset().union(*tag_sets)) and any(
        tag_set - {tag} in tag_sets for tag_set in tag_sets for tag in tag_set
    ):
        return multi_labels
    return [
        name
        for name in multi_labels
        if tags[name] <= single_tags
        or (re.search(r"[;|]|^\[.*,", name) and tags[name] & single_tags)
    ]


class Example(NamedTuple):
    path: Path
    label: str
    group: int | None = None


def get_group_ids(examples: Sequence[Example]) -> np.ndarray | None:
    groups = [example.group for example in examples]
    return None if None in groups else np.array(groups, np.uint64)


def build_labeled_source(name: str, examples_by_split: Mapping[str, Sequence[Example]]) -> Source:
    """Builds a source whose splits share one class numbering."""
    labels = {key: [x.label for x in examples] for key, examples in examples_by_split.items()}
    names, ids = assign_class_ids(labels)
    splits = {}
    for split_name, examples in sorted(examples_by_split.items()):
        images = Images(EncodedFiles.from_paths([example.path for example in examples]))
        splits[split_name] = Split.whole(images, ids[split_name], groups=get_group_ids(examples))
    return Source(name, names, splits)


def infer_splits_from_paths(examples: Sequence[Example]) -> list[str] | None:
    """Returns each example's split, if paths such as cat/test/1.jpg or cat/test_1.jpg give it."""
    common_path = Path(os.path.commonpath({x.path.parent.absolute() for x in examples}))
    directory_splits = {
        (path, label): _find_split_name(
            [f for f in path.absolute().relative_to(common_path).parts if f != label], label
        )
        for path, label in {(x.path.parent, x.label) for x in examples}
    }
    split_names = [directory_splits[x.path.parent, x.label] for x in examples]
    if set(split_names) - {None, "train"}:
        if None in split_names:
            marked = next(x for x, name in zip(examples, split_names, strict=True) if name)
            raise ValueError(
                f"{marked.path} appears to be in the directory of a split, and "
                f"{examples[split_names.index(None)].path} in none. Put every image in one, or "
                "rename it."
            )
    elif _find_split_name([examples[0].path.stem], examples[0].label):
        split_names = [_find_split_name([x.path.stem], x.label) for x in examples]
    is_split = None not in split_names and "train" in split_names and len(set(split_names)) > 1
    return list(map(str, split_names)) if is_split else None


def _find_split_name(names: Sequence[str], label: str) -> str | None:
    label_words = split_words(label)  # A class can be "bullet train".
    words = [word for name in names for word in split_words(name) if word not in label_words]
    return search_split_name(" ".join(words))
