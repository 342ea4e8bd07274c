"""Reads directories with one subdirectory per class."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from fvr_keras.data.files import iter_image_paths, list_directory, normalize_unicode
from fvr_keras.data.readers import csv_manifest, segmentation
from fvr_keras.data.readers.context import ReaderContext
from fvr_keras.data.readers.labels import Example, build_labeled_source
from fvr_keras.data.readers.mask_detection import exclude_masks
from fvr_keras.data.readers.name_patterns import (
    is_split_column,
    parse_split_name,
    search_split_name,
    strip_split_words,
)
from fvr_keras.data.readers.split_files import partition_examples
from fvr_keras.data.source import Source, format_items

DIRECTORY_LAYOUTS = """\
  DIRECTORY/[train|val|test/]CLASS/*.jpg
  DIRECTORY/[train|val|test/]images/NAME.jpg with masks/NAME.png, and DIRECTORY/classes.txt"""

MAX_PREVIEW_IMAGES = 3


def read_image_folder(root: Path, context: ReaderContext) -> Source:
    """Reads one of `DIRECTORY_LAYOUTS`."""
    manifest = csv_manifest.ROBOFLOW_MANIFEST
    if (root / manifest).is_file():
        return csv_manifest.read_csv(root / manifest, context)
    if any(root.glob(f"*/{manifest}")):
        splits = {
            name: csv_manifest.read_examples(path / manifest, context)["train"]
            for name, path in _find_split_directories(root, has_manifests=True).items()
        }
        return build_labeled_source(root.name, partition_examples(splits, context))
    if pairs := segmentation.find_image_mask_directories(root, context):
        return segmentation.read_segmentation_source(root, pairs, context)
    try:
        return _read_classes(root, _find_split_directories(root), context)
    except ValueError as error:
        tables = [path for path in sorted(root.glob("*.[ct]sv")) if str(path) not in str(error)]
        hint = f"\nIf {format_items(tables)} holds the labels, give that file as the data."
        raise ValueError(f"{error}{hint if tables else ''}") from error


def list_examples_by_class(directory: Path) -> list[Example]:
    """Labels each image with the name of its top-level subdirectory."""
    unlabeled, classes = list_directory(unwrap_nested_directory(directory))
    examples = [
        Example(path, normalize_unicode(child.name))
        for child in classes
        for path in iter_image_paths(child)
    ]
    if len(unlabeled) > min(MAX_PREVIEW_IMAGES, len(examples) / 5):
        raise ValueError(
            f"Every image must be in the directory of its class. {directory} itself holds "
            f"{format_items([path.name for path in unlabeled], 3)}. Expected:\n{DIRECTORY_LAYOUTS}"
        )
    if not examples:
        raise FileNotFoundError(
            f"There are no images in {directory}. Expected:\n{DIRECTORY_LAYOUTS}"
        )
    return examples


def unwrap_nested_directory(directory: Path) -> Path:
    """Returns train/train for train, if extracting an archive has nested it that way."""
    inner = directory / directory.name
    return inner if inner.is_dir() and list_directory(directory) == ([], [inner]) else directory


def _read_classes(root: Path, directories: Mapping[str, Path], context: ReaderContext) -> Source:
    splits = {
        name: exclude_masks(list_examples_by_class(path), context)
        for name, path in directories.items()
    }
    classes = {name: {example.label for example in examples} for name, examples in splits.items()}
    for split_name, names in classes.items():
        if len(names) == 1 and names.isdisjoint(classes.get("train", names)):
            raise ValueError(
                f"Every split needs class directories. {directories[split_name]} holds only "
                f"{format_items([*names])}, which is not a training class. If its images have no "
                f"labels, move it out of {root}."
            )
    if classes.get("train", {""}) <= {"images", "image", "imgs", "img"}:
        raise ValueError(f"{root} has no class directories. Expected:\n{DIRECTORY_LAYOUTS}")
    return build_labeled_source(root.name, partition_examples(splits, context, root))


def _find_split_directories(root: Path, has_manifests: bool = False) -> dict[str, Path]:
    files, directories = list_directory(root)
    if broken := [path for path in files if parse_split_name(path.name) and not path.exists()]:
        raise FileNotFoundError(f"A split links to a missing directory: {format_items(broken)}.")
    splits: dict[str, Path] = {}
    others = []
    for directory in filter(lambda directory: any(iter_image_paths(directory)), directories):
        if not (split_name := parse_split_name(directory.name)):
            others.append(directory)
        elif splits.setdefault(split_name, directory) != directory:
            raise ValueError(
                f"There must be one {split_name} set. Received: {splits[split_name]} and "
                f"{directory}."
            )
    # A class may be called "train" too.
    if (
        not (has_manifests and splits)
        and len(splits) < 2
        and all(list_directory(path)[0] for path in splits.values())
    ):
        _raise_if_misnamed_splits([*splits.values(), *others])
        return {"train": root}
    class_names = {child.name for path in splits.values() for child in list_directory(path)[1]}
    ambiguous = [
        path
        for path in others
        if len(splits) == 1
        or search_split_name(path.name)
        or class_names & {child.name for child in list_directory(path)[1]}
    ]
    if ambiguous:
        raise ValueError(
            f"Cannot tell whether {format_items(ambiguous)} is a split or a class, since "
            f"{format_items([*splits.values()])} is in the same directory. Splits are called "
            "train, val and test."
        )
    return splits


def _raise_if_misnamed_splits(directories: Sequence[Path]) -> None:
    """Raises if names such as seg_train and seg_test, or fold1 and fold2, would be classes."""
    named = [path for path in directories if search_split_name(path.name)]
    nested = [path for path in directories if not list_directory(path)[0]]
    base_names = [strip_split_words(path.name) for path in named]
    ambiguous = []
    for directory in directories:
        has_sibling = base_names.count(strip_split_words(directory.name)) > 1
        is_named_split = directory in named and (directory in nested or has_sibling)
        is_fold = directory in nested and is_split_column(re.sub(r"[ _-].$", "", directory.name))
        if is_named_split or is_fold:
            ambiguous.append(directory)
    if len(ambiguous) > 1:
        raise ValueError(
            f"Cannot tell whether {format_items(ambiguous)} are splits or classes. Splits are "
            "called train, val and test."
        )
