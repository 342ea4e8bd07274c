"""Loads and validates the data set that a DATA argument names."""

import dataclasses
import os
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from fvr_keras.data import conversion, identity, near_duplicates, pixel_range
from fvr_keras.data.dataset import Dataset, Split
from fvr_keras.data.decoding import Decoding
from fvr_keras.data.images import Images, measure_file_pixel_range
from fvr_keras.data.leakage import remove_cross_split_duplicates
from fvr_keras.data.masks import Masks
from fvr_keras.data.readers.context import ReaderContext
from fvr_keras.data.readers.dispatch import find_source
from fvr_keras.data.readers.unread_files import report_unread_files
from fvr_keras.data.source import Source, format_items, raise_if_invalid
from fvr_keras.data.splits import hold_out
from fvr_keras.internal.constants import FOLD_COUNT

MAX_INPUT_SIDE = 8192

ImageSize = int | Sequence[int]


def load(
    spec: str | os.PathLike[str],
    *,
    image_size: ImageSize | None = None,
    channels: int | None = None,
    class_names: Sequence[str] | None = None,
    decoding: Decoding | None = None,
    split_file: str | None = None,
    masks_directory: str | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
    group_column: str | None = None,
) -> Dataset:
    """Reads and validates a data set.

    Without a test split, the validation split becomes the test split. Without either, a fixed,
    stratified fifth is held out. Duplicates of held-out examples are removed from training.

    Args:
        spec: "digits", "moons", a tensorflow-datasets name, an .npz file, a CSV of paths and
            labels, or a directory of classes, of images and masks, or in an official layout.
        image_size: A side or (height, width). By default the native size, or 224 for large images.
        channels: 1 or 3. By default that of the data.
        class_names: A trained model's classes. Labels are matched to them by name, whatever the
            case and spacing; "3", "03" and "three" are one name.
        decoding: A run's `decoding`. By default the range of the pixels is measured.
        split_file: A file that assigns images to splits or groups, relative to the data.
        masks_directory: The directory of the segmentation masks, relative to the data.
        label_column: The CSV column of labels.
        split_column: The column or array that holds train, val or test.
        group_column: The column or array of group ids. A group stays in one split.

    Each of the last five, except `label_column`, can be "none" to state that there is none.

    Raises:
        FileNotFoundError: If there is no such data.
        ValueError: If it is malformed or ambiguous. One error lists all invalid files.

    Example:

    ```python
    images, labels = fvr.data.load("digits").train.read(slice(32))
    ```
    """
    context = ReaderContext(split_file, masks_directory, label_column, split_column, group_column)
    source = _read_source(spec, context, decoding, is_training=True)
    names = source.class_names if class_names is None else tuple(class_names)
    if "train" not in source.splits:
        raise ValueError(
            f"Training needs a train split. {spec} has {format_items([*source.splits])}."
        )
    if len(names) < 2:
        raise ValueError(
            f"Training needs two or more classes. {spec} has only {format_items(names)}."
        )
    decoding = decoding or _measure_decoding(source)
    splits = prepare_splits(source, source.splits, image_size, channels, class_names, decoding)
    if decoding.splits_by_content and not source.is_published:
        splits = remove_cross_split_duplicates(splits, source.name)
        _require_training_examples(splits, names)
    train, validation, test = splits["train"], splits.get("validation"), splits.get("test")
    if test is None:
        validation, test = None, validation
    is_drawn = test is None
    if test is None:
        train, test = hold_out(train, 1 / FOLD_COUNT, seed=0)
    return Dataset(
        source.name,
        names,
        train,
        test,
        validation,
        is_drawn,
        decoding,
        source.has_natural_images,
    )


def load_held_out(
    spec: str | os.PathLike[str],
    *,
    image_size: ImageSize | None = None,
    channels: int | None = None,
    class_names: Sequence[str] | None = None,
    decoding: Decoding | None = None,
    **reader_options: Any,
) -> Split:
    """Reads the test split, or all examples if there is none. Takes the arguments of `load`."""
    source = _read_source(spec, ReaderContext(**reader_options), decoding, is_training=False)
    name = next(name for name in ("test", "validation", "train") if name in source.splits)
    decoding = decoding or _measure_decoding(source)
    return prepare_splits(source, [name], image_size, channels, class_names, decoding)[name]


def _read_source(
    spec: str | os.PathLike[str],
    context: ReaderContext,
    decoding: Decoding | None,
    is_training: bool,
) -> Source:
    context.is_strict = decoding is None or decoding.is_strict
    source = find_source(spec, context)
    context.raise_if_option_unused(spec)
    report_unread_files(source, context, may_raise=is_training and context.is_strict)
    return source


def prepare_splits(
    source: Source,
    split_names: Collection[str],
    image_size: ImageSize | None,
    channels: int | None,
    class_names: Sequence[str] | None,
    decoding: Decoding,
) -> dict[str, Split]:
    """Validates the named splits and converts them to a model's input shape and classes."""
    shape = _resolve_input_shape(_get_reference_inputs(source).shape[1:], image_size, channels)
    prepared, problems = {}, []
    has_thumbnails = decoding.is_strict and not (source.is_published and len(source.splits) > 1)
    for split_name in split_names:
        split = source.splits[split_name]
        if class_names is not None:
            split = conversion.map_class_ids(split, source.class_names, class_names)
        try:
            prepared[split_name] = split = conversion.convert_images(
                split, shape, decoding, has_thumbnails
            )
        except ValueError as error:
            raise ValueError(f"In the {split_name} split of {source.name}, {error}.") from None
        if isinstance(split.inputs, Images):
            problems += split.inputs.cache.scan_result.problems
        if isinstance(split.targets, Masks):
            problems += split.targets.find_problems()
    raise_if_invalid(problems, f"Every file of {source.name} must be valid.")
    return {
        name: conversion.load_into_memory_if_small(
            _add_content_hashes(split, source, name, decoding)
        )
        for name, split in prepared.items()
    }


def _get_reference_inputs(source: Source) -> Any:
    return source.splits.get("train", next(iter(source.splits.values()))).inputs


def _measure_decoding(source: Source) -> Decoding:
    inputs = _get_reference_inputs(source)
    if isinstance(inputs, Images):
        return Decoding(measure_file_pixel_range(inputs.files))
    return Decoding(pixel_range.measure_pixel_range(inputs) if len(inputs.shape) > 2 else None)


def _add_content_hashes(split: Split, source: Source, split_name: str, decoding: Decoding) -> Split:
    """Adds each example's content hash, and merges duplicates into one group."""
    stored: Any = source.splits[split_name]
    if isinstance(images := split.inputs, Images):
        keys, thumbnails = images.keys, images.thumbnails if images.has_thumbnails else None
        split = dataclasses.replace(split, names=images.files.names, thumbnails=thumbnails)
    else:
        keys = identity.compute_content_hashes(stored.inputs)
    if len(split.inputs.shape) == 2:
        labels = [source.class_names[i] for i in stored.targets]
        is_common = (
            _find_common_rows(source, split_name)
            if decoding.is_strict
            else identity.has_frequent_duplicates(keys)
        )
        if np.any(is_common):
            keys = np.where(is_common, identity.make_hashes_unique(keys, labels, split_name), keys)
    links = [keys] if split.groups is None else [split.groups, keys]
    if split.thumbnails is not None:
        links.append(near_duplicates.cluster_near_duplicates(split.thumbnails))
    groups = identity.merge_groups(*links)
    return dataclasses.replace(
        split, keys=keys, groups=groups if decoding.splits_by_content else None
    )


def _find_common_rows(source: Source, split_name: str) -> np.ndarray:
    """Applies `find_common_vectors` to all splits together, and returns the mask of one."""
    inputs = source.splits[split_name].inputs
    others = [split.inputs[:] for split in source.splits.values() if split.inputs is not inputs]
    return identity.find_common_vectors(np.concatenate([inputs[:], *others]))[: inputs.shape[0]]


def _require_training_examples(splits: dict[str, Split], class_names: Sequence[str]) -> None:
    train = splits["train"]
    if isinstance(masks := train.targets, Masks):
        values = {
            masks.get_value(pixel) for palette in masks.palettes for pixel in palette.values()
        }
        if len(values) < 2:
            raise ValueError(
                "Training needs two or more classes. Every mask holds only "
                f"{format_items([*values])}."
            )
        return
    for split_name, split in splits.items():
        if unseen_classes := [class_names[i] for i in np.setdiff1d(split.labels, train.labels)]:
            training_classes = [class_names[i] for i in np.unique(train.labels)]
            raise ValueError(
                f"The {split_name} split has {format_items(unseen_classes)}, which no training "
                f"example has. The training classes are {format_items(training_classes)}. Use the "
                "same names in every split, or remove these examples."
            )


def _resolve_input_shape(
    native_shape: tuple[int, ...], image_size: ImageSize | None, channels: int | None
) -> tuple[int, ...]:
    if len(native_shape) == 1:
        if image_size is None and channels is None:
            return native_shape
        raise ValueError(
            f"image_size and channels need images. Received: vectors of {native_shape[0]} features."
        )
    if channels not in (None, 1, 3):
        raise ValueError(f"channels must be 1 or 3. Received: {channels}.")
    size = native_shape[:2] if image_size is None else image_size
    sides = tuple(size) if isinstance(size, Sequence) else (size, size)
    if len(sides) != 2 or not all(side in range(1, MAX_INPUT_SIDE + 1) for side in sides):
        raise ValueError(
            f"image_size must be a side or (height, width), from 1 to {MAX_INPUT_SIDE}. Received: "
            f"{size}."
        )
    return *map(int, sides), channels or native_shape[2]
