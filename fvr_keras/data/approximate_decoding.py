"""Pixel decoding for runs whose `Decoding.uses_exact_pixels` is false."""

import numpy as np
from PIL import ImageOps

from fvr_keras.data.decoding import DecodedImage, convert_to_8_bit, open_image, to_pixel_array
from fvr_keras.data.pixel_range import UINT8_RANGE, UINT16_RANGE, UNIT_RANGE, PixelRange


def decode_reduced_image(data: bytes, side: int, banner_height: int) -> DecodedImage:
    """Decodes a JPEG at a reduced size of at least `side`, and scales dtypes by their range."""
    image = open_image(data)
    full_height = image.height
    image.draft(None, (side, side))
    height = None
    if banner_height:
        height = max((full_height - banner_height) // round(full_height / image.height), 1)
    if image.mode[0] in "IF":
        value_range = UINT16_RANGE if image.mode[0] == "I" else UNIT_RANGE
        pixels = value_range.apply(to_pixel_array(ImageOps.exif_transpose(image)))
        return DecodedImage(pixels[:height])
    return DecodedImage(convert_to_8_bit(image)[:height])


def infer_array_range(values: np.ndarray) -> PixelRange:
    """Returns the smallest standard range that contains the maximum of `values`."""
    maximum = values.max()
    if maximum > 255.001:
        return UINT16_RANGE
    return UINT8_RANGE if maximum > 1.001 else UNIT_RANGE
