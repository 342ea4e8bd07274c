"""Loads and splits a run's data, and builds its registered network."""

import dataclasses
from pathlib import Path
from typing import Any

import keras
import numpy as np

from fvr_keras import models
from fvr_keras.data import identity, leakage, load, load_held_out, splits
from fvr_keras.data.dataset import Dataset, Split
from fvr_keras.data.decoding import Decoding
from fvr_keras.data.readers.context import DISABLED, ReaderContext
from fvr_keras.data.readers.dispatch import find_source
from fvr_keras.training.settings import READER_OPTIONS, Settings


def build_registered_network(settings: Settings, source: Dataset, statistics: Any) -> keras.Model:
    """Builds the network that `settings` names."""
    return models.create(
        str(settings.model),
        source.num_classes,
        source.input_shape,
        None if settings.weights == "none" else settings.weights,
        dropout=settings.dropout,
        statistics=statistics,
        remove_image_mean=settings.removes_image_mean,
    )


def load_source(settings: Settings, decoding: Decoding | None = None) -> Dataset:
    """Loads the data. It is independent of `seed`, so the runs of a comparison can share it."""
    size: Any = settings.image_size
    size = size[0] if size and len(size) == 1 else size
    options = get_reader_options(settings, settings.data)
    source = load(
        settings.data, image_size=size, channels=settings.channels, decoding=decoding, **options
    )
    if settings.first_classes is not None:
        source = _select_first_classes(source, settings.first_classes)
    if settings.test_data is None:
        return source
    options = get_reader_options(settings, settings.test_data)
    test = load_held_out(settings.test_data, **_get_load_arguments(source), **options)
    if source.decoding.is_strict and len(source.input_shape) == 1:
        test = _rehash_common_vectors(test)
    named_splits: dict[str, Any] = source.splits | {"test": test}
    if source.decoding.splits_by_content:
        named_splits = leakage.remove_cross_split_duplicates(named_splits, source.name)
    named_splits.setdefault("validation", None)
    return dataclasses.replace(source, **named_splits, has_random_test_split=False)


def _rehash_common_vectors(test: Split) -> Split:
    """Hashes occurrence numbers again. They start at 1 in every file, so they would collide."""
    content_hashes = identity.compute_content_hashes(test.inputs[:])
    is_common = test.keys != content_hashes
    keys = np.where(is_common, identity.hash_names(np.asarray(test.keys)), content_hashes)
    groups = np.where(test.groups == test.keys, keys, np.asarray(test.groups))
    return dataclasses.replace(test, keys=keys, groups=groups)


def get_reader_options(settings: Settings, data: str) -> dict[str, Any]:
    """Returns the reader options in `settings` that apply to `data`.

    All apply to the training data. Other data of the same kind gets those that select the labels,
    and those that are "none".
    """
    path, training_path = Path(data).resolve(), Path(settings.data).resolve()
    options = {name: getattr(settings, name) for name in READER_OPTIONS}
    if path == training_path:
        return options
    is_same_kind = path.exists() and (path.is_dir(), path.suffix) == (
        training_path.is_dir(),
        training_path.suffix,
    )
    shared = ["label_column"] if is_same_kind else []
    if is_same_kind and not Path(settings.masks_directory or "").is_absolute():
        shared.append("masks_directory")
    return {name: value for name, value in options.items() if name in shared or value == DISABLED}


def _select_first_classes(source: Dataset, count: int) -> Dataset:
    source.task.require_labels("first_classes")
    subsets: dict[str, Any] = {
        name: split.subset(split.labels < count) for name, split in source.splits.items()
    }
    return dataclasses.replace(source, class_names=source.class_names[:count], **subsets)


def load_target_domain(test_data: str, settings: Settings, source: Dataset) -> Split:
    """Returns the training images of `test_data`, without their labels."""
    options = get_reader_options(settings, test_data)
    if set(find_source(test_data, ReaderContext(**options)).splits) == {"train"}:
        raise ValueError(
            "ddc trains on the images of test_data, so that needs a train split and a test split. "
            f"Received: {test_data}, which is not split"
        )
    target = load(test_data, **_get_load_arguments(source), **options)
    dummy_labels = np.zeros(target.train.inputs.shape[0], "int32")
    return dataclasses.replace(target.train, targets=dummy_labels)


def make_load_arguments(
    input_shape: tuple[int, ...], class_names: tuple[str, ...], decoding: Decoding
) -> dict[str, Any]:
    """Returns the arguments of `load` that convert other data to a model's input and classes."""
    size, channels = (input_shape[:2], input_shape[2]) if len(input_shape) == 3 else (None, None)
    return {
        "image_size": size,
        "channels": channels,
        "class_names": class_names,
        "decoding": decoding,
    }


def _get_load_arguments(source: Dataset) -> dict[str, Any]:
    return make_load_arguments(source.input_shape, source.class_names, source.decoding)


def create_splits(source: Dataset, settings: Settings) -> Dataset:
    """Holds out the validation split, then subsamples and adds label noise to the training split.

    With `unfreeze="auto"`, the search holds out its own examples and the final model uses all.
    A segmenter keeps the validation split, because it is not trained again after its search.
    """
    source = splits.select_test_fold(source, settings.test_fold)
    train, validation = source.train, source.validation
    if settings.unfreeze == "auto" and not source.task.has_masks:
        train = splits.concatenate_splits(train, validation) if validation else train
        validation = None
    elif validation is None and settings.validation_fraction:
        train, validation = splits.hold_out(train, settings.validation_fraction, settings.seed)
    train = splits.take_fraction(train, settings.fraction, settings.seed)
    train = splits.with_label_noise(train, settings.label_noise, settings.seed)
    return dataclasses.replace(source, train=train, validation=validation)
