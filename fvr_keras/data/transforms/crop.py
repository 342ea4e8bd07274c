"""Random resized crops in OpenCV, which releases the GIL."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import cv2
import numpy as np

_MAX_ASPECT_JITTER = 4 / 3
_REDUCTIONS = {
    1: 0,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
}


class CropBox(NamedTuple):
    """A rectangle in fractional pixels. It may extend beyond the image."""

    top: float
    left: float
    height: float
    width: float

    @classmethod
    def sample_crop(
        cls, size: Sequence[int], ratio: float, min_area: float, uniforms: Sequence[float]
    ) -> Self:
        """Returns a box inside `size` whose height over width is near `ratio`.

        Four `uniforms` from [0, 1) determine its area, aspect ratio and position.
        """
        area = (min_area + (1 - min_area) * uniforms[0]) * size[0] * size[1]
        ratio *= _MAX_ASPECT_JITTER ** (2 * uniforms[1] - 1)
        height, width = math.sqrt(area * ratio), math.sqrt(area / ratio)
        excess = max(height / size[0], width / size[1], 1)
        return cls._sample_position(size, height / excess, width / excess, uniforms)

    @classmethod
    def sample_zoom(cls, size: Sequence[int], min_area: float, uniforms: Sequence[float]) -> Self:
        """Returns a box with the image's aspect ratio, smaller or larger than the image."""
        scale = min_area ** (uniforms[0] - 0.5)
        return cls._sample_position(size, size[0] * scale, size[1] * scale, uniforms)

    @classmethod
    def _sample_position(
        cls, size: Sequence[int], height: float, width: float, uniforms: Sequence[float]
    ) -> Self:
        return cls(uniforms[2] * (size[0] - height), uniforms[3] * (size[1] - width), height, width)

    @property
    def slices(self) -> tuple[slice, slice]:
        """The slices of all pixels that the box overlaps."""
        top, left, height, width = self
        return np.s_[int(top) : math.ceil(top + height), int(left) : math.ceil(left + width)]

    def crop_into(self, image: np.ndarray, out: np.ndarray, outside: int | None = None) -> None:
        """Resamples the box into `out`: bilinearly, or by nearest neighbor if `outside` is set."""
        y_scale, x_scale = self.height / out.shape[0], self.width / out.shape[1]
        matrix = [
            [x_scale, 0, self.left + x_scale / 2 - 0.5],
            [0, y_scale, self.top + y_scale / 2 - 0.5],
        ]
        interpolation, border = cv2.INTER_LINEAR, cv2.BORDER_REPLICATE
        if outside is not None:
            interpolation, border = cv2.INTER_NEAREST, cv2.BORDER_CONSTANT
        flags, size = interpolation | cv2.WARP_INVERSE_MAP, out.shape[1::-1]
        cv2.warpAffine(image, np.array(matrix), size, out, flags, border, outside or 0)

    def crop_jpeg_into(self, data: bytes, out: np.ndarray) -> None:
        """Decodes at the smallest scale that keeps the resolution of `out`, and crops."""
        downscale = min(self.height / out.shape[0], self.width / out.shape[1])
        factor = 8 if downscale >= 8 else 4 if downscale >= 4 else 2 if downscale >= 2 else 1
        color = cv2.IMREAD_COLOR_RGB if out.shape[2] == 3 else cv2.IMREAD_GRAYSCALE
        flags = color | _REDUCTIONS[factor] | cv2.IMREAD_IGNORE_ORIENTATION
        if (image := cv2.imdecode(np.frombuffer(data, np.uint8), flags)) is None:
            raise ValueError("the file has changed since it was validated")
        CropBox(*(side / factor for side in self)).crop_into(image, out)

    def fill_padding(self, size: Sequence[int], out: np.ndarray, fill: np.ndarray) -> None:
        """Writes `fill` to the pixels of `out` that fall outside an image of `size`."""
        for axis, (start, extent) in enumerate([self[::2], self[1::2]]):
            scale, lines = out.shape[axis] / extent, out.swapaxes(0, axis)
            lines[: max(math.ceil(-start * scale - 0.5), 0)] = fill
            lines[math.ceil((size[axis] - start) * scale - 0.5) :] = fill


def flip_horizontally(image: np.ndarray) -> None:
    cv2.flip(image, 1, image)
