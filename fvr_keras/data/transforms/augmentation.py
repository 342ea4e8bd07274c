"""Augmentation whose parameters are drawn in NumPy and applied per batch in `keras.ops`."""

import functools
import math
from collections.abc import Sequence

import keras
import numpy as np
from keras import ops

from fvr_keras.data.dataset import Split
from fvr_keras.data.images import Images
from fvr_keras.data.tasks import IGNORED_LABEL
from fvr_keras.data.transforms import rand_augment
from fvr_keras.data.transforms.crop import CropBox, flip_horizontally
from fvr_keras.internal.constants import Tensor

AUGMENTATION_STEPS = ("resized_crop", "rand_augment", "crop", "flip", "cutout")

_DEFAULT_MIN_AREA = 0.35
_OUT_OF_BOUNDS = -1


class Augmentation:
    """Draws random parameters, reads the examples, and applies the transforms, in three stages.

    A resized crop is applied while reading. Otherwise, shift and flip only select the source row
    and column of each output pixel, so together they cost one gather.

    Args:
        split: The examples.
        steps: Names from `AUGMENTATION_STEPS`, in any order. "resized_crop:0.08" sets the minimum
            area fraction.
        fill: The value of padding and cutout, per channel.
        is_fill_centered: Whether `fill` is relative to each image's mean.
    """

    def __init__(
        self, split: Split, steps: Sequence[str], fill: np.ndarray, is_fill_centered: bool = False
    ) -> None:
        self._steps, self._min_area = _parse_steps(steps)
        self._shape = tuple(split.inputs.shape[1:])
        if self._steps and len(self._shape) != 3:
            raise ValueError(
                f"Augmentation ({', '.join(steps)}) needs images of shape (height, width, "
                f"channels). Received inputs of shape {self._shape}"
            )
        self._split = split
        self._fill = fill
        self._is_fill_centered = is_fill_centered
        self._has_masks = split.task.has_masks
        self.resizes = "resized_crop" in self._steps
        if "rand_augment" in self._steps:
            self._rand_augment = rand_augment.build_rand_augment(self._shape, not self._has_masks)
        if "cutout" in self._steps:
            self._cutout = rand_augment.build_cutout(self._shape)

    def draw_parameters(
        self, indices: np.ndarray, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """Returns the random parameters of the examples at `indices`, one row per example."""
        count = len(indices)
        parameters = {"examples": self._split.rows[indices].astype("int32")}
        if self.resizes:
            parameters["boxes"] = rng.random((count, 5))
        flips = "flip" in self._steps and not self.resizes
        if flips or "crop" in self._steps:
            parameters["rows"] = self._draw_source_indices(self._shape[0], count, rng, flips=False)
            parameters["columns"] = self._draw_source_indices(self._shape[1], count, rng, flips)
        if "rand_augment" in self._steps:
            parameters["rand_augment"] = rng.random(
                (count, rand_augment.RAND_AUGMENT_ROUNDS, 3), "float32"
            )
        if "cutout" in self._steps:
            parameters["cutout"] = rng.integers(self._shape[:2], size=(count, 2), dtype="int32")
        return parameters

    def read_examples(self, parameters: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Returns "inputs" and "targets", with the parameters of the remaining transforms."""
        parameters = dict(parameters)
        rows = parameters.pop("examples")
        targets = self._split.targets[rows]
        if not self.resizes:
            inputs = cast_inputs(self._split.inputs[rows])
        elif self._has_masks:
            inputs, targets = self._read_zoomed(rows, targets, parameters.pop("boxes").tolist())
        else:
            inputs = self._read_resized_crops(rows, parameters.pop("boxes").tolist())
        return parameters | {"inputs": inputs, "targets": targets.astype("int32")}

    def apply_transforms(self, parameters: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Returns uint8 or float32 inputs and int32 targets. Deterministic and traceable."""
        images, targets = parameters["inputs"], parameters["targets"]
        if "rand_augment" in parameters:
            images = self._rand_augment(ops.cast(images, "float32"), parameters["rand_augment"])
        fill = ops.tile(self._fill[None], [images.shape[0], 1])
        if self._is_fill_centered:
            fill += ops.mean(ops.cast(images, "float32"), axis=(1, 2, 3))[:, None]
        if "rows" in parameters:
            sources = parameters["rows"], parameters["columns"]
            images = _gather_pixels(images, *sources, fill)
            if self._has_masks:
                ignored = ops.full((images.shape[0], 1), IGNORED_LABEL, "int32")
                targets = _gather_pixels(targets[..., None], *sources, ignored)[..., 0]
        if "cutout" in parameters:
            holes = self._cutout(parameters["cutout"])
            images = ops.where(holes, fill[:, None, None], ops.cast(images, "float32"))
        return images, targets

    def _read_resized_crops(self, rows: np.ndarray, uniforms: list[list[float]]) -> np.ndarray:
        source, ratio = self._split.inputs, self._shape[0] / self._shape[1]
        sample_box = functools.partial(CropBox.sample_crop, ratio=ratio, min_area=self._min_area)
        if isinstance(source, Images):
            # The cached, resized image is faster, but lacks the detail for a small crop.
            uses_cache = self._min_area >= _DEFAULT_MIN_AREA and source.fits_in_memory
            images = np.empty((len(rows), *self._shape), np.uint8)
            for row, image, sample in zip(rows.tolist(), images, uniforms, strict=True):
                if uses_cache:
                    original = source.cache.get(row)
                    sample_box(original.shape, uniforms=sample).crop_into(original, image)
                else:
                    source.crop_into(row, functools.partial(sample_box, uniforms=sample), image)
        else:
            originals = cast_inputs(source[rows])
            images = np.empty(originals.shape, originals.dtype)
            for original, image, sample in zip(originals, images, uniforms, strict=True):
                sample_box(original.shape, uniforms=sample).crop_into(original, image)
        return self._flip_images(images, uniforms)

    def _read_zoomed(
        self, rows: np.ndarray, targets: np.ndarray, uniforms: list[list[float]]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Zooms images and their masks in or out, preserving the aspect ratio."""
        originals, size = cast_inputs(self._split.inputs[rows]), self._shape[:2]
        images = np.empty(originals.shape, originals.dtype)
        masks = np.empty(targets.shape, np.uint8)
        fill = self._fill.round().clip(0, 255) if images.dtype == np.uint8 else self._fill
        for index, sample in enumerate(uniforms):
            box = CropBox.sample_zoom(size, self._min_area, sample)
            box.crop_into(originals[index], images[index])
            box.fill_padding(size, images[index], fill)
            box.crop_into(targets[index].astype(np.uint8), masks[index], IGNORED_LABEL)
        return self._flip_images(images, uniforms), self._flip_images(masks, uniforms)

    def _flip_images(self, images: np.ndarray, uniforms: list[list[float]]) -> np.ndarray:
        """Flips each image in place if its fifth uniform, unused by the crop, is below 0.5."""
        for image, sample in zip(images, uniforms, strict=True):
            if "flip" in self._steps and sample[4] < 0.5:
                flip_horizontally(image)
        return images

    def _draw_source_indices(
        self, side: int, count: int, rng: np.random.Generator, flips: bool
    ) -> np.ndarray:
        """Returns the source index of each output row or column, with shape (count, side)."""
        padding = math.ceil(side / 8) if "crop" in self._steps else 0
        is_flipped = rng.random(count) < 0.5 if flips else np.zeros(count, bool)
        shifts = rng.integers(-padding, padding + 1, count)
        return _build_source_index_table(side, padding)[is_flipped.astype(int), shifts + padding]


@functools.cache
def _build_source_index_table(side: int, padding: int) -> np.ndarray:
    """Returns the source indices without and with a flip, for each shift from -`padding` on."""
    indices = np.stack([np.arange(side), np.arange(side)[::-1]])
    sources = indices[:, None] + np.arange(-padding, padding + 1)[:, None]
    return np.where((sources >= 0) & (sources < side), sources, _OUT_OF_BOUNDS).astype("int32")


def cast_inputs(inputs: np.ndarray) -> np.ndarray:
    return inputs if inputs.dtype == np.uint8 else inputs.astype("float32", copy=False)


def _parse_steps(steps: Sequence[str]) -> tuple[set[str], float]:
    """Returns the step names and the minimum area fraction of a resized crop."""
    if isinstance(steps, str):
        raise ValueError(f"Augmentation must be a list of step names. Received: {steps!r}")
    names, min_area = set(), _DEFAULT_MIN_AREA
    for step in steps:
        if step.startswith("resized_crop:"):
            step, _, text = step.partition(":")
            min_area = float(text) if text.replace(".", "", 1).isdecimal() else math.nan
            if not 0 < min_area <= 1:
                raise ValueError(
                    "The minimum area of a resized crop must be above 0 and at most 1, as in "
                    f"resized_crop:0.08. Received: {text!r}"
                )
        if step not in AUGMENTATION_STEPS:
            raise ValueError(
                f"An augmentation step must be one of {', '.join(AUGMENTATION_STEPS)}. Received: "
                f"{step!r}"
            )
        names.add(step)
    return names, min_area


def _gather_pixels(images: Tensor, rows: Tensor, columns: Tensor, fill: Tensor) -> Tensor:
    """Returns each image's pixels at `rows` x `columns` by one gather, in its own dtype."""
    count, height, width, channels = images.shape
    area = height * width
    dtype = keras.backend.standardize_dtype(images.dtype)
    if dtype == "uint8":
        fill = ops.clip(ops.round(fill), 0, 255)
    # Append one fill pixel to each image. Every out-of-bounds index is clamped to it.
    pixels = [ops.reshape(images, (count, area, channels)), ops.cast(fill, dtype)[:, None]]
    table = ops.reshape(ops.concatenate(pixels, axis=1), (-1, channels))
    starts = ops.arange(count, dtype="int32")[:, None, None] * (area + 1)
    rows = ops.where(rows < 0, area, rows * width)[:, :, None] + starts
    columns = ops.where(columns < 0, area, columns)[:, None, :]
    return ops.take(table, ops.minimum(rows + columns, starts + area), axis=0)
