"""Decodes image files to upright arrays of their stored values."""

import dataclasses
import functools
import io
from typing import Any, NamedTuple, Self

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms, ImageOps

from fvr_keras.data.pixel_range import UINT16_RANGE, PixelRange

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)

MAX_PIXELS = 120_000_000
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "PPM")

DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError)

_TAG = ExifTags.Base
_WHITE_IS_ZERO, _PLANAR, _SIGNED, _NO_DATA_TAG = 0, 2, 2, 42113


@dataclasses.dataclass(frozen=True)
class Decoding:
    """How a run decodes pixels and draws splits.

    Attributes:
        levels: The pixel range of the training images, or None if it is not measured.
        legacy: Whether the run uses approximate decoding and index-based splits. This is a stored
            key; read it through `uses_exact_pixels` and `splits_by_content`.
        lenient: Whether the run has no near-duplicate detection and no check of unread files.
            This is a stored key; read it through `is_strict`.
    """

    levels: PixelRange | None = None
    legacy: bool = False
    lenient: bool = False

    @property
    def is_strict(self) -> bool:
        return not (self.lenient or self.legacy)

    @property
    def uses_exact_pixels(self) -> bool:
        """Whether images are decoded at full size and scaled by the measured pixel range."""
        return not self.legacy

    @property
    def splits_by_content(self) -> bool:
        """Whether splits are drawn by content hash and deduplicated, rather than by row index."""
        return not self.legacy

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        levels = stored["levels"] and PixelRange(*stored["levels"])
        return cls(levels, stored["legacy"], stored.get("lenient", True))


class DecodedImage(NamedTuple):
    """Values of any dtype with shape (height, width, 1 or 3), and their ICC profile."""

    values: np.ndarray
    profile: bytes | None = None


def open_image(data: bytes) -> Image.Image:
    """Reads an image header, detecting the format from the content."""
    try:
        image = Image.open(io.BytesIO(data), formats=IMAGE_FORMATS)
    except Image.UnidentifiedImageError:
        raise ValueError(f"not an image in one of the formats {', '.join(IMAGE_FORMATS)}") from None
    except Image.DecompressionBombError as error:
        raise ValueError(f"an image may have at most {MAX_PIXELS:,} pixels") from error
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(
            f"an image may have at most {MAX_PIXELS:,} pixels; received "
            f"{image.width}x{image.height}"
        )
    return image


def decode_image(data: bytes, banner_height: int = 0) -> DecodedImage:
    """Decodes a file at full size and bit depth, without its last `banner_height` rows."""
    image = open_image(data)
    profile = image.info.get("icc_profile")
    if has_high_bit_depth(image):
        values, profile = decode_high_bit_depth(image, data), None
        if values.shape[-1] in (2, 4):
            opacity = values[..., -1:] / UINT16_RANGE.white
            values = np.rint(
                values[..., :-1] * opacity + UINT16_RANGE.white * (1 - opacity)
            ).astype("u2")
    else:
        if image.mode == "CMYK":
            image, profile = convert_to_srgb(image, profile), None
        values = convert_to_8_bit(image)
    return DecodedImage(values[: max(len(values) - banner_height, 1)], profile)


def has_high_bit_depth(image: Image.Image) -> bool:
    """Returns whether the samples are anything other than unsigned integers of up to 8 bits."""
    is_signed = _SIGNED in getattr(image, "tag_v2", {}).get(_TAG.SampleFormat, ())
    return image.mode[0] in "IF" or is_signed or _has_16_bit_color(image)


def is_plain_jpeg(data: bytes) -> bool:
    """Returns whether `data` is an upright sRGB JPEG, which needs no conversion after decoding."""
    if not data.startswith(b"\xff\xd8") or (image := open_image(data)).mode == "CMYK":
        return False
    profile = image.info.get("icc_profile")
    is_upright = image.getexif().get(_TAG.Orientation, 1) == 1
    return is_upright and not (profile and _build_srgb_transform(profile, image.mode))


def decode_high_bit_depth(image: Image.Image, data: bytes) -> np.ndarray:
    """Returns (height, width, bands), with the sign, inversion and no-data tags applied."""
    tags = dict(getattr(image, "tag_v2", {}))
    if _has_16_bit_color(image):  # Pillow keeps only the high byte.
        import imagecodecs

        values = imagecodecs.imread(data, str(image.format).lower())
        if tags.get(_TAG.PlanarConfiguration) == _PLANAR:
            values = np.moveaxis(values, 0, -1)
        values = _apply_orientation(values, image.getexif().get(_TAG.Orientation, 1))
    else:
        values = to_pixel_array(ImageOps.exif_transpose(image))
        values = values.view(np.int8) if values.dtype == np.uint8 else values
    if _NO_DATA_TAG in tags:
        missing = np.isclose(values, float(tags[_NO_DATA_TAG]), equal_nan=True)
        values = np.where(missing, values[~missing].min(), values)
    if not np.isfinite(values).all():
        raise ValueError("pixels must be finite numbers; received NaN or infinity")
    if tags.get(_TAG.PhotometricInterpretation) == _WHITE_IS_ZERO:
        return (1 if values.dtype.kind == "f" else 2 ** tags[_TAG.BitsPerSample][0] - 1) - values
    return values


def to_pixel_array(image: Image.Image) -> np.ndarray:
    return np.atleast_3d(np.asarray(image))


def convert_to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if not profile or (transform := _build_srgb_transform(profile, image.mode)) is None:
        return image
    converted = transform.apply(image)
    converted.info = image.info
    return converted


@functools.lru_cache(maxsize=16)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source_profile = ImageCms.getOpenProfile(io.BytesIO(profile))
        if ImageCms.getProfileDescription(source_profile).startswith("sRGB IEC"):
            return None
        srgb, flags = ImageCms.createProfile("sRGB"), ImageCms.Flags.NOCACHE
        # NOCACHE makes the transform thread-safe.
        return ImageCms.buildTransform(source_profile, srgb, mode, "RGB", flags=flags)
    except ImageCms.PyCMSError:  # Ignore an invalid profile, as image viewers do.
        return None


def _has_16_bit_color(image: Any) -> bool:
    if image.mode not in ("RGB", "RGBA"):
        return False
    if image.format == "TIFF":
        return 16 in image.tag_v2[_TAG.BitsPerSample]
    return image.format == "PNG" and any(";16" in tile.args for tile in image.tile)


def _apply_orientation(values: np.ndarray, orientation: int) -> np.ndarray:
    row_step, column_step = (
        -1 if orientation in flips else 1 for flips in ((3, 4, 6, 7), (2, 3, 7, 8))
    )
    values = values[::row_step, ::column_step]
    return values.swapaxes(0, 1) if orientation in range(5, 9) else values


def convert_to_8_bit(image: Image.Image) -> np.ndarray:
    ImageOps.exif_transpose(image, in_place=True)
    mode = "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    if image.has_transparency_data:
        # The color of a transparent pixel is arbitrary, so composite over white.
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return to_pixel_array(image if image.mode == mode else image.convert(mode))
