"""Writes predicted masks and their color overlays, at the size of each image."""

import collections
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fvr_keras.data import pixel_range, resize
from fvr_keras.data.decoding import convert_to_srgb, decode_image
from fvr_keras.experiments import output_files
from fvr_keras.internal import file_io
from fvr_keras.training.run import Run


def plan_mask_paths(image_paths: Sequence[Path], directory: Path) -> dict[Path, Path]:
    """Returns the mask path of each image. Raises `FileExistsError` if one is not free."""
    targets = [directory / f"{path.stem}.png" for path in image_paths]
    for target, count in collections.Counter(targets).items():
        if count > 1 or target.exists():
            raise FileExistsError(
                f"{target} would be overwritten: it exists, or two images share its name."
            )
    return dict(zip(image_paths, targets, strict=True))


def plan_overlay_paths(
    image_paths: Sequence[Path], directory: Path, mask_paths: Mapping[Path, Path]
) -> dict[Path, Path]:
    """Returns the overlay path of each image, keeping the images' relative directories.

    Raises:
        FileExistsError: If a path holds a file other than an earlier overlay.
    """
    # Unlike `Path.resolve`, this keeps the names of symbolic links.
    absolute_paths = {path: Path(os.path.normpath(path.absolute())) for path in image_paths}
    root = os.path.commonpath([path.parent for path in absolute_paths.values()] or [Path()])
    stem_counts = collections.Counter(path.with_suffix("") for path in {*absolute_paths.values()})
    reserved_paths = {path.resolve() for path in mask_paths.values()}
    targets = {}
    for path, absolute_path in absolute_paths.items():
        name = path.name if stem_counts[absolute_path.with_suffix("")] > 1 else path.stem
        target = directory / absolute_path.relative_to(root).with_name(f"{name}_overlay.png")
        if target.resolve() in reserved_paths:
            raise FileExistsError(f"{target} is the path of both a mask and an overlay.")
        output_files.check_replaceable(target, output_files.OVERLAY_MARKER)
        targets[path] = target
    return targets


def write_mask(ids: np.ndarray, values: Sequence[Any], image_path: Path, target: Path) -> None:
    """Maps class `ids` to `values` (numbers or colors), and writes a PNG of the image's size."""
    height, width, _ = decode_image(image_path.read_bytes()).values.shape
    palette = np.array(np.broadcast_arrays(*values), np.uint8)
    mask = Image.fromarray(palette[_resize_mask(ids, (width, height))])
    with file_io.replace_atomically(target) as temporary_path:
        mask.save(temporary_path)


def write_overlay(ids: np.ndarray, run: Run, image_path: Path, target: Path) -> None:
    """Writes the full-size image with the colors of the class `ids`, above a legend."""
    from fvr_keras import overlays

    values, profile = decode_image(image_path.read_bytes())
    training_range = run.decoding.levels or pixel_range.UINT8_RANGE
    pixels = pixel_range.select_image_range(values, training_range).apply(values)
    image = convert_to_srgb(resize.to_pil_image(pixels), profile).convert("RGB")
    mask = _resize_mask(ids, image.size)
    blend = overlays.overlay_mask(np.asarray(image), mask)
    output_files.save_marked_overlay(overlays.append_legend(blend, mask, run.class_names), target)


def _resize_mask(ids: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return np.asarray(Image.fromarray(ids.astype(np.uint8)).resize(size, Image.Resampling.NEAREST))
