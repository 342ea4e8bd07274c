"""Reads prepared tensorflow-datasets data with random access by row."""

import contextlib
import struct
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds

from fvr_keras.data import cityscapes
from fvr_keras.data.cache import EncodedFiles
from fvr_keras.data.dataset import Split
from fvr_keras.data.images import Images
from fvr_keras.data.readers.name_patterns import SPLIT_ALIASES
from fvr_keras.data.source import Source, format_items

# A TFRecord is its length and a checksum, the payload, and another checksum.
_HEADER = struct.Struct("<Q4x")
_FOOTER_BYTES = 4

ExampleReader = Callable[[int], Any]


def read_tfds_by_name(name: str) -> Source:
    """Reads a data set of the catalog, downloading it first if it is not prepared."""
    try:
        builder = tfds.builder(name)
    except AssertionError as error:  # Raised for an unknown version.
        raise ValueError(str(error)) from error
    _get_feature_keys(builder)
    if not builder.is_prepared():
        try:
            with contextlib.redirect_stdout(sys.stderr):
                builder.download_and_prepare()
        except Exception as error:  # Each builder and transport raises different exceptions.
            raise FileNotFoundError(
                f"tensorflow-datasets could not prepare {name} in {builder.data_dir}: {error}"
            ) from error
    return _read_builder(builder)


def read_tfds_directory(directory: Path) -> Source:
    """Reads the directory that holds a prepared data set's dataset_info.json."""
    return _read_builder(tfds.builder_from_directory(directory))


def _read_builder(builder: Any) -> Source:
    image_key, target_key = _get_feature_keys(builder)
    is_cityscapes = builder.name == "cityscapes"
    splits = {}
    for name, info in builder.info.splits.items():
        is_unlabeled = is_cityscapes and name == "test"
        if name not in SPLIT_ALIASES or SPLIT_ALIASES[name] in splits or is_unlabeled:
            continue
        if not info.num_examples:
            continue
        read_example = _build_example_reader(builder, name)
        names = [f"{row} of {builder.name} {name}" for row in range(info.num_examples)]
        images = _build_encoded_files(read_example, image_key, names)
        if is_cityscapes:
            masks = _build_encoded_files(read_example, target_key, names)
            splits[SPLIT_ALIASES[name]] = cityscapes.build_cityscapes_split(images, masks)
            continue
        labels = np.array(
            [read_example(i)[target_key].int64_list.value[0] for i in range(len(images))]
        )
        if (labeled_rows := np.flatnonzero(labels >= 0)).size:  # Withheld labels are stored as -1.
            splits[SPLIT_ALIASES[name]] = Split(Images(images), labels.clip(0), labeled_rows)
    if not splits:
        raise ValueError(
            f"{builder.name} needs a labeled split called train, validation or test. It has "
            f"{format_items(list(builder.info.splits))}."
        )
    classes = cityscapes.CLASS_NAMES if is_cityscapes else builder.info.features[target_key].names
    return Source(builder.name, tuple(classes), splits)


def _get_feature_keys(builder: Any) -> tuple[str, str]:
    features = builder.info.features
    if builder.name == "cityscapes" and "segmentation_label" in features:
        return "image_left", "segmentation_label"
    candidates: list[Sequence[Any]] = [builder.info.supervised_keys or (), ("image", "label")]
    for keys in candidates:
        feature_types = [
            type(features[key]) for key in keys if isinstance(key, str) and key in features
        ]
        if feature_types == [tfds.features.Image, tfds.features.ClassLabel]:
            return keys[0], keys[1]
    raise ValueError(
        f"A data set must pair an image with a class label. {builder.name} has "
        f"{format_items(list(features.keys()))}."
    )


def _build_encoded_files(read_example: ExampleReader, key: str, names: list[str]) -> EncodedFiles:
    file_names = [f"{key} {name}" for name in names]
    return EncodedFiles(file_names, lambda row: read_example(row)[key].bytes_list.value[0])


def _build_example_reader(builder: Any, split: str) -> ExampleReader:
    """Returns a function from a row to its stored features, with images still encoded."""
    if builder.info.file_format in (None, tfds.core.FileFormat.TFRECORD):
        read_record = _build_tfrecord_reader(builder.info.splits[split].filepaths)
    else:
        raw = tfds.decode.DeserializeMethod.RAW_BYTES
        read_record = builder.as_data_source(split, deserialize_method=raw).__getitem__
    return lambda row: tf.train.Example.FromString(read_record(row)).features.feature


def _build_tfrecord_reader(shards: Sequence[Any]) -> Callable[[int], bytes]:
    """Builds an offset index from the TFRecord headers, and returns a reader by row."""
    offsets = []
    for shard in shards:
        with shard.open("rb") as file:
            while len(header := file.read(_HEADER.size)) == _HEADER.size:
                (length,) = _HEADER.unpack(header)
                offsets.append((shard, file.tell(), length))
                file.seek(file.tell() + length + _FOOTER_BYTES)

    def read_record(row: int) -> bytes:
        shard, start, length = offsets[row]
        with shard.open("rb") as file:
            file.seek(start)
            return file.read(length)

    return read_record
