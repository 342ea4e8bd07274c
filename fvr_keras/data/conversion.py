"""Converts a split to a model's input shape and class ids."""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from fvr_keras.data import approximate_decoding, cache, near_duplicates, pixel_range, resize
from fvr_keras.data.dataset import RowArray, Split
from fvr_keras.data.decoding import DecodedImage, Decoding
from fvr_keras.data.images import Images
from fvr_keras.data.masks import Masks
from fvr_keras.data.source import format_items, normalize_class_name
from fvr_keras.data.splits import compute_row_checksums
from fvr_keras.data.tasks import IGNORED_LABEL
from fvr_keras.internal.constants import MAX_SMALL_IMAGE_SIDE

_DIGIT_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_DIGIT_ALIASES = {
    spelling: str(digit)
    for digit, word in enumerate(_DIGIT_WORDS)
    for spelling in (word, f"{digit} - {word}", f"digit {digit}")
}


@dataclasses.dataclass(frozen=True, eq=False)
class ResizedArray:
    """An image array that converts rows to another size or channel count as they are read."""

    pixels: RowArray
    shape: tuple[int, ...]

    @functools.cached_property
    def checksums(self) -> np.ndarray:
        return compute_row_checksums(self.pixels, np.arange(self.shape[0]))

    def __getitem__(self, rows: Any, /) -> np.ndarray:
        originals = self.pixels[rows]
        _, height, width, _ = self.shape
        batch = np.empty((*originals.shape[:-3], *self.shape[1:]), np.uint8)
        for index in np.ndindex(originals.shape[:-3]):
            scaled = resize.resize_image(
                DecodedImage(originals[index]), self.shape[1:], stretch=False
            )
            batch[index] = resize.crop_center(scaled, height, width)
        return batch


def convert_images(
    split: Split, input_shape: tuple[int, ...], decoding: Decoding, has_thumbnails: bool
) -> Split:
    """Returns a split whose images read as uint8 pixels of `input_shape`."""
    inputs, targets = split.inputs, split.targets
    if isinstance(inputs, Images):
        images = Images(inputs.files, input_shape, inputs.stretch, decoding, has_thumbnails)
        if isinstance(targets, Masks) and inputs.shape[1:3] == input_shape[:2]:
            targets = targets.with_ids(targets.ids)  # Reuses the decoded masks.
            targets.images = images
        elif isinstance(targets, Masks):
            targets = Masks(targets.files, images, targets.ids, targets.get_value)
        return dataclasses.replace(split, inputs=images, targets=targets)
    if len(inputs.shape) > 2:
        values = inputs[:]
        if decoding.levels:
            inputs = pixel_range.select_array_range(values, decoding.levels).apply(values)
        else:
            inputs = approximate_decoding.infer_array_range(values).apply(values)
        if has_thumbnails:
            thumbnails = np.array(list(map(near_duplicates.create_thumbnail, inputs[:])))
            split = dataclasses.replace(split, thumbnails=thumbnails)
    if inputs.shape[1:] != input_shape:
        inputs = ResizedArray(inputs, (inputs.shape[0], *input_shape))
    return dataclasses.replace(split, inputs=inputs)


def map_class_ids(split: Split, source_names: Sequence[str], class_names: Sequence[str]) -> Split:
    """Converts targets from indices into `source_names` to indices into `class_names`."""
    class_ids = _match_class_names(source_names, class_names)
    targets = split.targets
    used = (
        source_names if isinstance(targets, Masks) else [source_names[i] for i in set(split.labels)]
    )
    if unknown := sorted(set(used) - set(class_ids)):
        hint = _get_numeric_name_hint(source_names, class_names)
        raise ValueError(
            f"Classes are matched by name, and the model does not know {format_items(unknown)}. "
            f"Its classes are {format_items(class_names)}.{hint}"
        )
    table = np.array([class_ids.get(name, 0) for name in source_names])
    if isinstance(targets, Masks):
        ids = {value: i if i == IGNORED_LABEL else table[i] for value, i in targets.ids.items()}
        return dataclasses.replace(split, targets=targets.with_ids(ids))
    return dataclasses.replace(split, targets=table[targets[:]])


def load_into_memory_if_small(split: Split) -> Split:
    """Decodes small images into one array, which is the fastest to batch."""
    shape = split.inputs.shape
    if max(shape[1:]) <= MAX_SMALL_IMAGE_SIDE and math.prod(shape) <= cache.CACHE_BYTES:
        return dataclasses.replace(split, inputs=split.inputs[:])
    return split


def _match_class_names(source_names: Sequence[str], class_names: Sequence[str]) -> dict[str, int]:
    """Maps each name that equals a class, or is a spelling of exactly one, to that class's id."""
    exact = {name: i for i, name in enumerate(class_names)}
    canonical_names = [_get_canonical_name(name) for name in class_names]
    counts = Counter(canonical_names)
    canonical_ids = {name: i for i, name in enumerate(canonical_names) if counts[name] == 1}
    matched_ids = {name: canonical_ids.get(_get_canonical_name(name)) for name in source_names}
    return {name: i for name, i in matched_ids.items() if i is not None} | exact


def _get_canonical_name(name: str) -> str:
    return _DIGIT_ALIASES.get(normalize_class_name(name), normalize_class_name(name))


def _get_numeric_name_hint(source_names: Sequence[str], class_names: Sequence[str]) -> str:
    is_source_numeric = all(map(str.isdecimal, source_names))
    if is_source_numeric == all(map(str.isdecimal, class_names)):
        return ""
    advice = (
        "Name the data's classes: in its directory names, label column, class_names or classes.txt."
        if is_source_numeric
        else "Give the data's classes the numbers that they had in training."
    )
    return f" A bare number does not identify a class, because class orders differ. {advice}"
