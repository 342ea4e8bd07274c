"""Resizes and crops images to a model's input shape."""

import dataclasses
import math
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from fvr_keras.data.decoding import DecodedImage, convert_to_srgb, to_pixel_array
from fvr_keras.data.pixel_range import PixelRange
from fvr_keras.internal.constants import MAX_SMALL_IMAGE_SIDE

_CROP_MARGIN = 256 / 224
_MAX_ASPECT = 8


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """How an image becomes a model input. `levels` is a nonstandard pixel range, if any."""

    shape: tuple[int, ...]
    stretch: bool = False
    levels: PixelRange | None = None

    def to_json(self) -> dict[str, Any]:
        height, width, channels = self.shape
        return {
            "height": height,
            "width": width,
            "colour": "grey" if channels == 1 else "RGB",
            "range": list(self.levels or (0, 255)),
            "fit": "stretch" if self.stretch else "centre_crop",
            "margin": get_crop_margin(self.shape, self.stretch),
            "resize": "bilinear, antialiased",
        }


def get_crop_margin(shape: tuple[int, ...], stretch: bool) -> float:
    """Returns the ratio of the resized image's side to the cropped input's."""
    return 1 if stretch or max(shape[:2]) <= MAX_SMALL_IMAGE_SIDE else _CROP_MARGIN


def get_longest_side(shape: tuple[int, ...], stretch: bool) -> int:
    return math.ceil(max(shape[:2]) * get_crop_margin(shape, stretch))


def get_max_cached_side(shape: tuple[int, ...]) -> int:
    """Returns the side limit that bounds memory when a very narrow image is upscaled."""
    return _MAX_ASPECT * get_longest_side(shape, stretch=False)


def resize_image(decoded: DecodedImage, shape: tuple[int, ...], stretch: bool) -> np.ndarray:
    """Returns uint8 pixels with the channels of `shape`, just large enough to crop `shape` from.

    With `stretch`, the result has exactly `shape`.
    """
    height, width, channels = shape
    mode = "L" if channels == 1 else "RGB"
    image = to_pil_image(decoded.values)
    if mode == "L" and not decoded.profile:
        image = image.convert(mode)
    if stretch:
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    else:
        min_scale = max(height / image.height, width / image.width)
        scale = max(min_scale, min(1, min_scale * get_crop_margin(shape, stretch)))
        max_side = get_max_cached_side(shape)
        size = min(round(image.width * scale), max_side), min(round(image.height * scale), max_side)
        if max(size) < max_side:
            image = image.resize(size, Image.Resampling.BILINEAR)
        else:
            image = ImageOps.fit(image, size, Image.Resampling.BILINEAR)
    return to_pixel_array(convert_to_srgb(image, decoded.profile).convert(mode))


def to_pil_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def crop_center(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    top, left = (pixels.shape[0] - height) // 2, (pixels.shape[1] - width) // 2
    return pixels[top : top + height, left : left + width]
