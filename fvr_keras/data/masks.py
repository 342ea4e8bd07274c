"""Mask files as a lazily decoded array of class ids."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image, ImageOps

from fvr_keras.data.cache import EncodedFiles, ImageCache
from fvr_keras.data.decoding import decode_high_bit_depth, has_high_bit_depth, open_image
from fvr_keras.data.images import Images
from fvr_keras.data.source import format_items
from fvr_keras.data.tasks import IGNORED_LABEL

_ASPECT_TOLERANCE = 0.03
_OPAQUE = 255

Color = tuple[int, int, int]
MaskValue = int | Color
"""The number or color that encodes a class. A gray is represented by its level."""


class MaskPixel(NamedTuple):
    """A distinct pixel of a mask file. Which field is the label depends on the whole data set."""

    palette_index: int | None
    color: MaskValue
    alpha: int = _OPAQUE

    def get_index(self) -> MaskValue:
        return self.get_visible_color() if self.palette_index is None else self.palette_index

    def get_visible_color(self) -> MaskValue:
        return self.color if self.alpha else 0

    def get_alpha(self) -> MaskValue:
        return self.alpha


ValueGetter = Callable[[MaskPixel], MaskValue]


def to_mask_value(red: int, green: int, blue: int) -> MaskValue:
    return red if red == green == blue else (red, green, blue)


class Masks:
    """Mask files that index like a uint8 array of (n, height, width).

    Args:
        files: The encoded masks.
        images: The corresponding images, which determine the height and width.
        ids: The class id, or `IGNORED_LABEL`, for each value that a file may hold.
        get_value: Extracts that value from a pixel.
    """

    def __init__(
        self,
        files: EncodedFiles,
        images: Images,
        ids: Mapping[MaskValue, int],
        get_value: ValueGetter = MaskPixel.get_index,
    ) -> None:
        self.files = files
        self.images = images
        self.ids = ids
        self.get_value = get_value
        self.cache = ImageCache(files, _MaskDecoder(images))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.images.shape[:3]

    @property
    def checksums(self) -> np.ndarray:
        return self.cache.scan_result.checksums

    @functools.cached_property
    def palettes(self) -> list[dict[int, MaskPixel]]:
        """For each file, the pixel that each cached uint8 code represents."""
        return [
            {
                code: MaskPixel(index, tuple(color) if isinstance(color, list) else color, alpha)
                for code, (index, color, alpha) in entries or ()
            }
            for entries in self.cache.scan_result.metadata
        ]

    def __getitem__(self, rows: Any, /) -> np.ndarray:
        masks = self.cache.gather_rows(rows, self.shape[1:], lambda codes: codes)
        tables = self._lookup_tables[rows].reshape(-1, 256)
        for mask, table in zip(masks.reshape(-1, *self.shape[1:]), tables, strict=True):
            mask[:] = table.take(mask)
        return masks

    @functools.cached_property
    def _lookup_tables(self) -> np.ndarray:
        tables = np.full((len(self.files), 256), IGNORED_LABEL, np.uint8)
        for table, palette in zip(tables, self.palettes, strict=True):
            table[list(palette)] = [self.ids[self.get_value(pixel)] for pixel in palette.values()]
        return tables

    def with_ids(self, ids: Mapping[MaskValue, int], get_value: ValueGetter | None = None) -> Self:
        """Returns a copy with other class ids that shares the decoded masks."""
        masks = copy.copy(self)
        vars(masks).pop("_lookup_tables", None)
        masks.ids, masks.get_value = ids, get_value or self.get_value
        return masks

    @property
    def class_values(self) -> list[MaskValue]:
        """The mask value of each class."""
        values_by_id = {i: value for value, i in self.ids.items() if i != IGNORED_LABEL}
        return [values_by_id.get(i, i) for i in range(max(values_by_id) + 1)]

    def find_problems(self) -> list[str]:
        """Describes each mask that is unreadable, has a wrong aspect ratio or an unknown value."""
        scan, names = self.cache.scan_result, self.files.names
        ratios = scan.aspect_ratios / self.images.cache.scan_result.aspect_ratios
        unknown_values = [
            set(map(self.get_value, palette.values())) - set(self.ids) for palette in self.palettes
        ]
        return [
            *scan.problems,
            *(
                f"{names[row]}: a mask must have the aspect ratio of its upright image"
                for row in np.flatnonzero(abs(ratios - 1) > _ASPECT_TOLERANCE).tolist()
            ),
            *(
                f"{name}: no class in classes.txt has the value "
                f"{format_items(sorted(values, key=str))}"
                for name, values in zip(names, unknown_values, strict=True)
                if values
            ),
        ]


@dataclasses.dataclass(frozen=True)
class _MaskDecoder:
    images: Images
    name = "masks"

    def decode_file(self, data: bytes) -> tuple[np.ndarray, dict[int, MaskPixel]]:
        image = open_image(data)
        if image.format == "JPEG":
            raise ValueError("a mask must be lossless, such as a PNG; JPEG alters its values")
        if (page_count := getattr(image, "n_frames", 1)) > 1:
            raise ValueError(f"a mask must hold all its classes on one page; received {page_count}")
        image = (
            _convert_to_uint8(image, data)
            if has_high_bit_depth(image)
            else ImageOps.exif_transpose(image)
        )
        return _encode_pixels(image)

    def resize_values(self, codes: np.ndarray, _: Any) -> np.ndarray:
        _, height, width, _ = self.images.shape
        return np.asarray(Image.fromarray(codes).resize((width, height), Image.Resampling.NEAREST))

    def extract_metadata(
        self, data: bytes, codes: np.ndarray, palette: dict[int, MaskPixel]
    ) -> Any:
        return list(palette.items())


def _convert_to_uint8(image: Image.Image, data: bytes) -> Image.Image:
    values = decode_high_bit_depth(image, data)
    if values.shape[-1] in (2, 4):
        values[..., -1] = np.where(values[..., -1] > 255, values[..., -1] >> 8, values[..., -1])
    as_bytes = values.astype(np.uint8)
    if (invalid := values[as_bytes != values]).size:
        raise ValueError(f"mask values must be whole numbers from 0 to 255; received {invalid[0]}")
    return Image.fromarray(as_bytes[..., 0] if values.shape[-1] == 1 else as_bytes)


def _encode_pixels(image: Any) -> tuple[np.ndarray, dict[int, MaskPixel]]:
    if image.mode in ("1", "L"):
        gray = image.convert("L")
        return np.asarray(gray), {level: MaskPixel(None, level) for _, level in gray.getcolors()}
    if image.mode == "P":
        palette = np.zeros((256, 3), int)
        palette.flat[: len(image.getpalette())] = image.getpalette()
        entries = [i for _, i in image.getcolors()]
        pixels_by_code = {i: MaskPixel(i, to_mask_value(*palette[i].tolist())) for i in entries}
        return np.asarray(image), pixels_by_code
    image = image.convert("RGBA")
    pixels = np.asarray(image)
    if (colors := image.getcolors(256)) is None:
        raise ValueError("a mask may have 256 colors at most, so its edges must not be smoothed")
    packed = np.sort(np.array([color for _, color in colors], np.uint8).view(np.uint32)[:, 0])
    codes = np.searchsorted(packed, pixels.view(np.uint32)[..., 0]).astype(np.uint8)
    rgba_values = packed[:, None].view(np.uint8).tolist()
    return codes, {
        i: MaskPixel(None, to_mask_value(*rgb), a) for i, (*rgb, a) in enumerate(rgba_values)
    }
