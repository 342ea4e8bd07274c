"""The data of review.html's label editor: the suspects, and the CSV list that it downloads."""

from pathlib import Path
from typing import Any

import numpy as np

from fvr_keras.data import leakage, splits
from fvr_keras.data.cache import map_in_threads
from fvr_keras.data.dataset import Dataset, Split
from fvr_keras.data.readers.context import READER_OPTIONS, format_flag
from fvr_keras.data.readers.tables import ORIGINAL_LABEL_COLUMN
from fvr_keras.experiments import html_utils
from fvr_keras.experiments.review import MISLABELED_THRESHOLD, Review
from fvr_keras.internal import file_io
from fvr_keras.training.settings import Settings

_MIN_THUMBNAIL_COUNT = 500
_MAX_FULL_SIZE_THUMBNAIL_COUNT = 2000
_REDUCED_THUMBNAIL_SIZE = 128
_MAX_THUMBNAIL_BYTES = 100 * 10**6
_SELECTION_SETTINGS = ("fraction", "first_classes", "label_noise", "test_data", "test_fold")


def build_editor_data(review: Review, has_list: bool) -> dict[str, Any]:
    """Returns the JSON object that review.js reads. Without `has_list`, its "list" is None."""
    class_indices = {name: index for index, name in enumerate(review.run.class_names)}
    thumbnails = _encode_thumbnails(review)
    suspects = [
        {
            "path": _get_absolute_path(suspect.path) if has_list else suspect.path,
            "label": class_indices[suspect.label],
            "suggested": class_indices[suspect.suggested],
            "score": round(suspect.score, 4),
            "isLikely": suspect.score > MISLABELED_THRESHOLD,
            "thumbnail": thumbnails.get(suspect.index),
        }
        for suspect in review.suspects
    ]
    return {
        "fingerprint": review.run.config["data"]["fingerprint"],
        "classNames": review.run.class_names,
        "suspects": suspects,
        "list": _build_list(review.dataset) if has_list else None,
    }


def find_unlistable_example(dataset: Dataset) -> str | None:
    """Returns the name of the first example that is not a file with a UTF-8 path, if any."""
    for split in dataset.splits.values():
        for name in map(split.get_example_name, range(len(split))):
            is_utf8 = name.encode(errors="replace").decode() == name
            if not (split.names and is_utf8 and Path(name).is_file()):
                return name
    return None


def get_applied_flags(settings: Settings) -> list[str]:
    """Returns the flags in `settings` whose effect the list includes, so they must not repeat."""
    defaults = Settings(settings.data)
    names = [name for name in (*_SELECTION_SETTINGS, *READER_OPTIONS) if name != "masks_directory"]
    return [
        format_flag(name) for name in names if getattr(settings, name) != getattr(defaults, name)
    ]


def _build_list(dataset: Dataset) -> dict[str, Any]:
    """Returns the CSV header, and rows of a path, a class index and the cells after the labels."""
    named_splits = dataset.splits
    if dataset.validation is None:  # Transfer learning merges a validation split into training.
        named_splits["train"], named_splits["validation"] = splits.separate_splits(dataset.train)
    has_groups = any(map(_has_named_groups, named_splits.values()))
    group_names: dict[int, str] = {}
    rows = []
    for split_name, split in named_splits.items():
        group_ids = leakage.get_group_ids(split).tolist()
        for index, label in enumerate(split.labels.tolist()):
            row = [_get_absolute_path(split.get_example_name(index)), label, split_name]
            if has_groups:
                row.append(group_names.setdefault(group_ids[index], f"g{len(group_names) + 1}"))
            rows.append(row)
    header = ["path", "label", ORIGINAL_LABEL_COLUMN, "split"]
    return {
        "fileName": f"{dataset.name}_reviewed.csv",
        "header": [*header, "group"] if has_groups else header,
        "classCells": list(map(file_io.escape_formula, dataset.class_names)),
        "rows": rows,
    }


def _has_named_groups(split: Split) -> bool:
    """Returns whether the data assigns groups. A group of duplicates has a content hash as ID."""
    if split.groups is None or split.keys is None:
        return False
    return not np.isin(split.groups, split.keys).all()


def _get_absolute_path(name: str) -> str:
    return Path(name).absolute().as_posix()


def _encode_thumbnails(review: Review) -> dict[int, str]:
    """Returns thumbnails by example index, for the top ranks and for every disputed label."""
    if len(review.run.input_shape) != 3:
        return {}
    indices = [
        suspect.index
        for rank, suspect in enumerate(review.suspects)
        if rank < _MIN_THUMBNAIL_COUNT
        or suspect.suggested != suspect.label
        or suspect.score > MISLABELED_THRESHOLD
    ]
    is_reduced = len(indices) > _MAX_FULL_SIZE_THUMBNAIL_COUNT
    size = _REDUCED_THUMBNAIL_SIZE if is_reduced else html_utils.THUMBNAIL_SIZE

    def encode_example(index: int) -> str:
        (pixels,), _ = review.train.read(np.array([index]))
        return html_utils.encode_thumbnail(pixels, size)

    thumbnails, byte_count = {}, 0
    for index, thumbnail in zip(indices, map_in_threads(encode_example, indices), strict=True):
        byte_count += len(thumbnail)
        if byte_count > _MAX_THUMBNAIL_BYTES:
            break
        thumbnails[index] = thumbnail
    return thumbnails
