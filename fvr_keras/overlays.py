"""Renders Grad-CAM heatmaps and segmentation masks over images, and labeled image grids."""

import functools
import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import cv2
import matplotlib
import numpy as np
import numpy.typing as npt
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont

from fvr_keras.data.tasks import IGNORED_LABEL
from fvr_keras.internal.console import sanitize_text

_COLORMAP = "inferno"
_HEATMAP_OPACITY = 0.6
_MASK_OPACITY = 0.55
_FIRST_CLASS_COLOR = (0, 102, 255)
_MIN_CLASS_LIGHTNESS = 30  # CIELAB. Darker colors resemble the black of ignored pixels.
_LEGEND_FONT = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
_MIN_LEGEND_FONT_PIXELS = 11
_LEGEND_FONT_FRACTION = 0.02  # Of the image's width.
_CELL_INCHES = 1.6
_GAP_INCHES = 0.06
_LINE_INCHES = 0.17
_FONT_POINTS = 9
_CHARACTERS_PER_INCH = 12
_MAX_TITLE_LINES = 3


def overlay(images: npt.ArrayLike, maps: npt.ArrayLike) -> npt.NDArray[np.uint8]:
    """Blends each heatmap over its image, colored from black (0) to yellow (1).

    Args:
        images: Grayscale or RGB pixels from 0 to 255, `(..., height, width, channels)`.
        maps: Values from 0 to 1, `(..., height, width)`. Leading axes broadcast, so one image
            can have several heatmaps.

    Returns:
        RGB images, `(..., height, width, 3)`.
    """
    heatmaps = np.asarray(maps, np.float32)
    colors = matplotlib.colormaps[_COLORMAP](heatmaps, bytes=True)[..., :3]
    return _blend_colors(images, colors, _HEATMAP_OPACITY)


def get_class_colors(class_count: int) -> npt.NDArray[np.uint8]:
    """Returns one RGB color per class, `(class_count, 3)`.

    The color of a class index does not depend on `class_count`.
    """
    if not 0 <= class_count <= IGNORED_LABEL:
        raise ValueError(
            f"`class_count` must be from 0 to {IGNORED_LABEL}. Received: {class_count}"
        )
    return _build_palette()[:class_count].copy()


def color_mask(masks: npt.ArrayLike) -> npt.NDArray[np.uint8]:
    """Maps class indices `(..., height, width)` to RGB images with `get_class_colors`.

    Ignored pixels, which have the value 255, are black.
    """
    indices = np.asarray(masks)
    if indices.dtype.kind not in "iu" or indices.min() < 0 or indices.max() > IGNORED_LABEL:
        raise ValueError(
            f"Masks must be integers from 0 to {IGNORED_LABEL}. "
            f"Received: {indices.dtype} values from {indices.min()} to {indices.max()}"
        )
    return _build_palette()[indices]


def overlay_mask(images: npt.ArrayLike, masks: npt.ArrayLike) -> npt.NDArray[np.uint8]:
    """Blends the class colors of each mask over its image. Ignored pixels keep the image's color.

    Args:
        images: Grayscale or RGB pixels from 0 to 255, `(..., height, width, channels)`.
        masks: Class indices, or 255 for ignored pixels, `(..., height, width)`.

    Returns:
        RGB images, `(..., height, width, 3)`.
    """
    is_labeled = np.asarray(masks)[..., None] != IGNORED_LABEL
    return _blend_colors(images, color_mask(masks), is_labeled * np.float32(_MASK_OPACITY))


def append_legend(
    image: npt.ArrayLike, mask: npt.ArrayLike, class_names: Sequence[str]
) -> Image.Image:
    """Returns an RGB `image` above a legend of the classes in `mask` and their fractions of it.

    The image is not scaled. It is padded on the right if a legend entry is wider.
    """
    rgb_image = Image.fromarray(np.asarray(image, np.uint8))
    counts = np.bincount(np.ravel(mask), minlength=len(class_names))[: len(class_names)]
    entries = {
        index: f"{sanitize_text(class_names[index])} {counts[index] / np.size(mask):.1%}"
        for index in np.flatnonzero(counts).tolist()
    }
    font_size = max(round(rgb_image.width * _LEGEND_FONT_FRACTION), _MIN_LEGEND_FONT_PIXELS)
    font, gap = ImageFont.truetype(_LEGEND_FONT, font_size), font_size // 2
    text_width = math.ceil(max(map(font.getlength, entries.values()), default=0))
    cell_width, cell_height = font_size + text_width + 3 * gap, font_size + gap
    column_count = max(rgb_image.width // cell_width, 1)
    legend_height = math.ceil(len(entries) / column_count) * cell_height + gap
    size = max(rgb_image.width, cell_width), rgb_image.height + legend_height
    canvas = Image.new("RGB", size, "white")
    canvas.paste(rgb_image)
    draw, colors = ImageDraw.Draw(canvas), get_class_colors(len(class_names)).tolist()
    for position, (class_index, text) in enumerate(entries.items()):
        row, column = divmod(position, column_count)
        x, y = column * cell_width + gap, rgb_image.height + row * cell_height + gap
        draw.rectangle((x, y, x + font_size, y + font_size), tuple(colors[class_index]), "black")
        draw.text((x + font_size + gap, y + font_size / 2), text, "black", font, anchor="lm")
    return canvas


def draw_grid(
    rows: Mapping[str, Sequence[npt.ArrayLike] | npt.NDArray[Any]],
    column_titles: Sequence[str] = (),
) -> Figure:
    """Draws a grid of images, with row titles on the left and column titles at the top.

    Args:
        rows: Maps each row title to its grayscale or RGB images, with pixels from 0 to 255.
        column_titles: One title for each column, or none.
    """
    images = [[_convert_to_rgb(np.asarray(image)) for image in row] for row in rows.values()]
    column_count = max(map(len, images), default=0)
    if not column_count or len(column_titles) not in (0, column_count):
        raise ValueError(
            "A grid requires at least one image, and either no titles or one per column. "
            f"Received: {column_count} columns, {len(column_titles)} titles"
        )
    aspect = max(image.shape[0] / image.shape[1] for row in images for image in row)
    cell_height = _CELL_INCHES * min(max(aspect, 0.5), 2)
    row_titles = [_wrap_title(title, cell_height) for title in rows]
    top_titles = [_wrap_title(title, _CELL_INCHES) for title in column_titles]
    left, top = _compute_margin(row_titles), _compute_margin(top_titles)
    width = left + column_count * (_CELL_INCHES + _GAP_INCHES)
    height = top + len(rows) * (cell_height + _GAP_INCHES)

    figure = Figure(figsize=(width, height), dpi=150)
    style: dict[str, Any] = {"fontsize": _FONT_POINTS, "parse_math": False, "usetex": False}
    for row, (title, row_images) in enumerate(zip(row_titles, images, strict=True)):
        y = height - top - row * (cell_height + _GAP_INCHES) - cell_height
        anchor = (left - _GAP_INCHES) / width, (y + cell_height / 2) / height
        figure.text(*anchor, title, rotation=90, ha="right", va="center", ma="center", **style)
        for column, image in enumerate(row_images):
            x = left + column * (_CELL_INCHES + _GAP_INCHES)
            axes = figure.add_axes(
                (x / width, y / height, _CELL_INCHES / width, cell_height / height)
            )
            axes.imshow(image.clip(0, 255).astype(np.uint8))
            axes.set_axis_off()
    for column, title in enumerate(top_titles):
        x = left + column * (_CELL_INCHES + _GAP_INCHES) + _CELL_INCHES / 2
        anchor = x / width, (height - top + _GAP_INCHES) / height
        figure.text(*anchor, title, ha="center", va="bottom", **style)
    return figure


@functools.cache
def _build_palette() -> npt.NDArray[np.uint8]:
    """Returns a color per mask value, each the farthest in CIELAB from all earlier colors."""
    levels = np.arange(0, 256, 17, dtype=np.uint8)
    candidates = np.stack(np.meshgrid(levels, levels, levels, indexing="ij"), -1).reshape(-1, 3)
    lab = cv2.cvtColor(candidates[None] / np.float32(255), cv2.COLOR_RGB2Lab)[0]
    distances = np.where(lab[:, 0] < _MIN_CLASS_LIGHTNESS, 0, np.linalg.norm(lab, axis=1))
    palette = np.zeros((IGNORED_LABEL + 1, 3), np.uint8)
    selected = candidates.tolist().index(list(_FIRST_CLASS_COLOR))
    for class_index in range(IGNORED_LABEL):
        palette[class_index] = candidates[selected]
        distances = np.minimum(distances, np.linalg.norm(lab - lab[selected], axis=1))
        selected = int(distances.argmax())
    return palette


def _blend_colors(
    images: npt.ArrayLike, colors: npt.NDArray[Any], opacity: npt.ArrayLike
) -> npt.NDArray[np.uint8]:
    pixels, weights = _convert_to_rgb(np.asarray(images)), np.asarray(opacity, np.float32)
    if pixels.shape[-3:-1] != colors.shape[-3:-1]:
        raise ValueError(
            "Images and maps must have the same height and width. "
            f"Received: images of {np.shape(images)}, maps of {colors.shape[:-1]}"
        )
    blend = colors * weights + pixels * (1 - weights)
    return blend.round().clip(0, 255).astype(np.uint8)


def _convert_to_rgb(images: npt.NDArray[Any]) -> npt.NDArray[Any]:
    if images.ndim < 3 or images.shape[-1] not in (1, 3):
        raise ValueError(
            f"Images must end in height, width and 1 or 3 channels. Received: {images.shape}"
        )
    return np.broadcast_to(images, (*images.shape[:-1], 3))


def _wrap_title(title: str, inches: float) -> str:
    width = int(inches * _CHARACTERS_PER_INCH)
    paragraphs = str(title).splitlines()
    return "\n".join(
        textwrap.fill(text, width, max_lines=_MAX_TITLE_LINES, placeholder="…")
        for text in paragraphs
    )


def _compute_margin(titles: list[str]) -> float:
    line_count = max((len(title.splitlines()) for title in titles), default=0)
    return line_count * _LINE_INCHES + 2 * _GAP_INCHES
