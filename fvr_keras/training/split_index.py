"""The content hashes of the examples in each split of a run."""

import dataclasses
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from fvr_keras.data import leakage, loading, splits
from fvr_keras.data.dataset import Dataset, Split
from fvr_keras.data.readers.context import ReaderContext
from fvr_keras.data.readers.dispatch import find_source
from fvr_keras.data.source import Source, normalize_class_name
from fvr_keras.internal import file_io

SPLITS_FILE = "splits.npz"
_SEEN_KEYS = ("met", "thumbnails")

SplitHashes = dict[str, np.ndarray]


def compute_split_hashes(dataset: Dataset) -> SplitHashes:
    """Returns the hashes of each split, and what identifies the non-test examples.

    That is their hashes and group IDs under "met", and their "thumbnails".
    """
    hashes = {name: leakage.get_content_hashes(split) for name, split in dataset.splits.items()}
    seen, thumbnails = [], []
    for name in hashes.keys() - {"test"}:
        seen += [hashes[name], leakage.get_group_ids(dataset.splits[name])]
        thumbnails.append(leakage.get_thumbnails(dataset.splits[name]))
    if dataset.decoding.is_strict:
        hashes["thumbnails"] = np.unique(np.hstack(thumbnails))
    return hashes | {"met": np.unique(np.hstack(seen))}


def save_split_index(directory: Path, dataset: Dataset, inherited: SplitHashes) -> None:
    hashes = compute_split_hashes(dataset)
    for key in hashes.keys() & _SEEN_KEYS:
        hashes[key] = np.union1d(hashes[key], inherited.get(key, hashes[key]))
    with file_io.replace_atomically(directory / SPLITS_FILE) as temporary_path:
        np.savez(temporary_path, allow_pickle=False, **hashes)


def read_split_index(directory: Path) -> SplitHashes:
    path = directory / SPLITS_FILE
    try:
        with np.load(path) as stored:
            return dict(stored)
    except (zipfile.BadZipFile, EOFError, ValueError) as error:
        raise ValueError(f"{path} is damaged.") from error


def restore_splits(
    data: str, stored: SplitHashes, load_arguments: dict[str, Any], context: ReaderContext
) -> dict[str, Split]:
    """Returns the examples of each `stored` split that `data` still contains."""
    source = _filter_classes(find_source(data, context), load_arguments["class_names"])
    current = loading.prepare_splits(source, source.splits, **load_arguments)
    restored = {}
    for name in stored.keys() - _SEEN_KEYS:
        candidates = list(current.values())
        was_merged = name == "train" and "validation" not in stored and len(current) == 3
        if was_merged and not current["train"].task.has_masks:
            candidates = [splits.concatenate_splits(current["train"], current["validation"])]
        matches = [
            split.subset(np.isin(leakage.get_content_hashes(split), stored[name]))
            for split in candidates
        ]
        restored[name] = max(matches, key=len)
    return restored


def _filter_classes(source: Source, class_names: tuple[str, ...]) -> Source:
    if any(split.task.has_masks for split in source.splits.values()):
        return source
    is_known = np.isin(
        list(map(normalize_class_name, source.class_names)),
        list(map(normalize_class_name, class_names)),
    )
    current = {name: split.subset(is_known[split.labels]) for name, split in source.splits.items()}
    return dataclasses.replace(source, splits=current)
