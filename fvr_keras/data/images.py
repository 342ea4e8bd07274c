"""Image files as a lazily decoded pixel array."""

import base64
import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from fvr_keras.data import cache, near_duplicates, pixel_range, resize
from fvr_keras.data.approximate_decoding import decode_reduced_image
from fvr_keras.data.cache import EncodedFiles, ImageCache, map_in_threads
from fvr_keras.data.decoding import (
    DECODING_ERRORS,
    DecodedImage,
    Decoding,
    decode_image,
    has_high_bit_depth,
    is_plain_jpeg,
    open_image,
)
from fvr_keras.data.files import find_images
from fvr_keras.data.identity import compute_content_hash
from fvr_keras.data.pixel_range import UINT8_RANGE
from fvr_keras.data.source import raise_if_invalid
from fvr_keras.data.transforms.crop import CropBox

__all__ = ["Images", "find_images", "read_images"]

_SAMPLE_SIZE = 64
_MAX_MEASURED_FILES = 2000
_MAX_MEASURED_VALUES = 2**22
_CACHE_OVERHEAD = 1.75  # Cached size over input size, for a 4:3 image with its crop margin.
_DEFAULT_SIDE = 224
_MAX_NATIVE_SIDE = 256
_MAX_SEGMENTATION_SIDE = 512


class Images:
    """Image files that index like a uint8 array of (n, height, width, channels).

    Args:
        files: The encoded images.
        input_shape: The shape of a row. By default it is chosen from a sample of the files.
        stretch: Whether to resize each whole image rather than crop its center.
        decoding: A run's `Decoding`. By default the pixel range of the files is measured.
        has_thumbnails: Whether the scan records `thumbnails`.
    """

    def __init__(
        self,
        files: EncodedFiles,
        input_shape: tuple[int, ...] | None = None,
        stretch: bool = False,
        decoding: Decoding | None = None,
        has_thumbnails: bool = False,
    ) -> None:
        self.has_thumbnails = has_thumbnails
        self.files = files
        self.stretch = stretch
        self._input_shape = input_shape
        self._decoding = decoding

    @functools.cached_property
    def cache(self) -> ImageCache:
        return ImageCache(self.files, self._decoder)

    @functools.cached_property
    def _decoder(self) -> _ImageDecoder:
        decoding = self._decoding or Decoding(measure_file_pixel_range(self.files))
        return _ImageDecoder(
            self.shape[1:], self.stretch, self.files.banner_height, decoding, self.has_thumbnails
        )

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return len(self.files), *(self._input_shape or _infer_input_shape(self.files, self.stretch))

    @property
    def checksums(self) -> np.ndarray:
        return self.cache.scan_result.checksums

    @property
    def keys(self) -> np.ndarray:
        return np.array([entry[0] for entry in self.cache.scan_result.metadata], np.uint64)

    @property
    def thumbnails(self) -> np.ndarray:
        return np.array([base64.b64decode(entry[2]) for entry in self.cache.scan_result.metadata])

    @property
    def fits_in_memory(self) -> bool:
        """Whether the cache is estimated to hold every resized image."""
        return math.prod(self.shape) * _CACHE_OVERHEAD <= cache.CACHE_BYTES

    def __getitem__(self, rows: Any, /) -> np.ndarray:
        _, height, width, _ = self.shape
        crop = functools.partial(resize.crop_center, height=height, width=width)
        return self.cache.gather_rows(rows, self.shape[1:], crop)

    def crop_into(
        self, row: int, get_box: Callable[[Sequence[int]], CropBox], out: np.ndarray
    ) -> None:
        """Fills `out` with the box that `get_box(image_size)` selects in the full-size image."""
        scan, decoder = self.cache.scan_result, self._decoder
        if scan.metadata[row][1] and decoder.preserves_uint8_values:
            box = get_box(scan.sizes[row].tolist())
            self.cache.process_file(row, lambda data: box.crop_jpeg_into(data, out))
        else:
            values, profile = self.cache.process_file(row, decoder.decode_file)
            region = values[get_box(values.shape).slices]
            out[:] = dataclasses.replace(decoder, stretch=True).resize_values(region, profile)


@dataclasses.dataclass(frozen=True)
class _ImageDecoder:
    shape: tuple[int, ...]
    stretch: bool
    banner_height: int
    decoding: Decoding
    has_thumbnails: bool

    @property
    def name(self) -> str:
        # Saved scans are keyed by this string.
        name = f"pictures at {self._reduced_side or 'full'} size, less {self.banner_height} rows"
        return f"{name}, with thumbnails" if self.has_thumbnails else name

    @functools.cached_property
    def _reduced_side(self) -> int | None:
        """The target side of approximate decoding, or None to decode at full size."""
        if self.decoding.uses_exact_pixels:
            return None
        return resize.get_longest_side(self.shape, self.stretch)

    @functools.cached_property
    def preserves_uint8_values(self) -> bool:
        return self.decoding.uses_exact_pixels and self.decoding.levels in (None, UINT8_RANGE)

    def decode_file(self, data: bytes) -> DecodedImage:
        if self._reduced_side:
            return decode_reduced_image(data, self._reduced_side, self.banner_height)
        return decode_image(data, self.banner_height)

    def resize_values(self, values: np.ndarray, profile: bytes | None) -> np.ndarray:
        training_range = self.decoding.levels or UINT8_RANGE
        values = pixel_range.select_image_range(values, training_range).apply(values)
        return resize.resize_image(DecodedImage(values, profile), self.shape, self.stretch)

    def extract_metadata(
        self, data: bytes, values: np.ndarray, _: bytes | None
    ) -> tuple[int, bool, str]:
        thumbnail = near_duplicates.create_thumbnail(values) if self.has_thumbnails else b""
        return (
            compute_content_hash(values),
            is_plain_jpeg(data),
            base64.b64encode(thumbnail).decode(),
        )


def read_images(
    paths: Sequence[str | os.PathLike[str]],
    input_shape: Sequence[int],
    stretch: bool = False,
    decoding: Decoding | None = None,
) -> np.ndarray:
    """Reads files exactly as evaluation does.

    Args:
        paths: Image files.
        input_shape: The model's (height, width, channels).
        stretch: Resize the whole image, as for segmentation, rather than crop its center.
        decoding: A run's `decoding`, which files of more than 8 bits need.

    Returns:
        A uint8 array of shape (len(paths), *input_shape).

    Raises:
        ValueError: If any file is unreadable. The message lists them.
    """
    if len(input_shape) != 3 or input_shape[-1] not in (1, 3):
        raise ValueError(
            "Reading image files needs an input shape of (height, width, 1 or 3). Received: "
            f"{tuple(input_shape)}."
        )
    images = Images(EncodedFiles.from_paths(paths), tuple(input_shape), stretch, decoding)
    raise_if_invalid(images.cache.scan_result.problems, "Every image must be readable.")
    return images[:]


def measure_file_pixel_range(files: EncodedFiles) -> pixel_range.PixelRange:
    """Returns the pixel range of the files: 0 to 255 unless most have a high bit depth."""
    is_high_bit_depth = []
    for row in _sample_rows(files, _SAMPLE_SIZE):
        with contextlib.suppress(*DECODING_ERRORS):  # The scan reports these.
            is_high_bit_depth.append(has_high_bit_depth(open_image(files.read(row))))
    if sum(is_high_bit_depth) * 2 <= len(is_high_bit_depth):
        return UINT8_RANGE
    rows = _sample_rows(files, _MAX_MEASURED_FILES)

    def sample_file_values(row: int) -> np.ndarray:
        with contextlib.suppress(*DECODING_ERRORS):
            if (values := decode_image(files.read(row)).values).dtype != np.uint8:
                return pixel_range.sample_values(values, _MAX_MEASURED_VALUES // len(rows))
        return np.zeros(0, np.uint8)

    values = np.concatenate(list(map_in_threads(sample_file_values, rows)))
    return pixel_range.measure_pixel_range(values.astype(float)) if values.size else UINT8_RANGE


def _sample_rows(files: EncodedFiles, count: int) -> list[int]:
    return np.unique(np.linspace(0, len(files) - 1, count, dtype=int)).tolist()


def _infer_input_shape(files: EncodedFiles, stretch: bool) -> tuple[int, int, int]:
    sizes, channels = [], 1
    for row in _sample_rows(files, _SAMPLE_SIZE):
        with contextlib.suppress(*DECODING_ERRORS):
            image = open_image(files.read(row))
            short, long = sorted(image.size)
            image.draft(None, (_MAX_NATIVE_SIDE,) * 2)
            ImageOps.exif_transpose(image, in_place=True)
            sizes.append((short, long) if image.height < image.width else (long, short))
            if Image.getmodebase(image.mode) != "L":
                channels = 3
    sizes = sizes or [(_DEFAULT_SIDE, _DEFAULT_SIDE)]
    if stretch:
        height, width = max(sizes, key=sizes.count)
        scale = min(1, _MAX_SEGMENTATION_SIDE / max(height, width))
        return max(round(height * scale), 1), max(round(width * scale), 1), channels
    if len(set(sizes)) == 1 and max(sizes[0]) <= _MAX_NATIVE_SIDE:
        return *sizes[0], channels
    side = min(_DEFAULT_SIDE, int(np.median(np.min(sizes, axis=1))))
    return side, side, channels
