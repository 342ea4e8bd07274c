"""Maps pixel values of any dtype and range to uint8."""

from typing import NamedTuple

import numpy as np

_MAX_SAMPLED_VALUES = 2**20
_TAIL_QUANTILE = 0.001
_OVERSHOOT = 0.05  # Resampling and rounding move a few values slightly out of range.
_MAX_SCALE_RATIO = 8


class PixelRange(NamedTuple):
    """The stored values that are read as 0 and as 255."""

    black: float
    white: float

    @property
    def span(self) -> float:
        return self.white - self.black

    @property
    def is_standard(self) -> bool:
        """Whether this is 0 to 1, 0 to 255 or 0 to 65535, which are interconvertible."""
        return self in _STANDARD_RANGES

    def __str__(self) -> str:
        return f"{self.black:g} to {self.white:g}"

    def apply(self, values: np.ndarray) -> np.ndarray:
        if values.dtype == np.uint8 and self == UINT8_RANGE:
            return values
        shifted = values - self.black if self.black else values  # Before the lossy cast.
        scaled = shifted.astype(np.float32) * np.float32(255 / self.span)
        return np.rint(scaled.clip(0, 255)).astype(np.uint8)


UNIT_RANGE, UINT8_RANGE, UINT16_RANGE = _STANDARD_RANGES = (
    PixelRange(0, 1),
    PixelRange(0, 255),
    PixelRange(0, 65535),
)


def measure_pixel_range(values: np.ndarray) -> PixelRange:
    """Returns the range of `values`, excluding outliers such as a sensor's stuck pixel."""
    minimum, maximum = float(values.min()), float(values.max())
    if values.dtype.kind in "biu" and minimum >= 0 and maximum <= 255:
        return UNIT_RANGE if maximum == 1 else UINT8_RANGE
    sample = sample_values(values, _MAX_SAMPLED_VALUES).astype(float)
    low, high = np.quantile(sample, [_TAIL_QUANTILE, 1 - _TAIL_QUANTILE])
    if width := high - low:
        minimum = minimum if minimum >= low - width else sample[sample >= low - width].min()
        maximum = maximum if maximum <= high + width else sample[sample <= high + width].max()
    for standard in _STANDARD_RANGES:
        if minimum >= -_OVERSHOOT * standard.white and maximum <= (1 + _OVERSHOOT) * standard.white:
            steps = sample * (255 / standard.white)
            is_scaled_uint8 = (
                np.allclose(steps, np.rint(steps), atol=0.01) and not 0 < np.ptp(steps) < 0.9
            )
            if is_scaled_uint8 or maximum - minimum >= standard.white / 2:
                return standard
    return PixelRange(float(minimum), float(maximum if maximum > minimum else minimum + 1))


def sample_values(values: np.ndarray, count: int) -> np.ndarray:
    """Returns all the values, or `count` random ones."""
    if values.size <= count:
        return values.ravel()
    return values.flat[np.random.default_rng(0).integers(values.size, size=count)]


def select_array_range(values: np.ndarray, reference: PixelRange) -> PixelRange:
    """Returns the range to scale an image array by. `reference` is that of the training images."""
    measured = measure_pixel_range(values)
    if measured.is_standard and reference.is_standard:
        return measured
    overlap = measured.black < reference.white and reference.black < measured.white
    if not (overlap and 1 / _MAX_SCALE_RATIO < measured.span / reference.span < _MAX_SCALE_RATIO):
        raise _build_scale_error(values, reference)
    return reference


def select_image_range(values: np.ndarray, reference: PixelRange) -> PixelRange:
    """Like `select_array_range` for one image, which may span a small part of the range."""
    if values.dtype == np.uint8:
        if reference.is_standard:
            return UINT8_RANGE
        raise _build_scale_error(values, reference, "has 8 bits and ")
    is_near_range = (
        abs(np.median(sample_values(values, 4096)) - np.mean(reference)) < 1.5 * reference.span
    )
    is_unit_scaled = (
        values.dtype.kind == "f" and 0 < values.max() <= 1 + _OVERSHOOT < reference.span / 16
    )
    if is_near_range and not is_unit_scaled and reference != UINT8_RANGE:
        return reference
    if reference.is_standard and (measured := measure_pixel_range(values)).is_standard:
        return measured
    raise _build_scale_error(values, reference)


def _build_scale_error(values: np.ndarray, reference: PixelRange, depth: str = "") -> ValueError:
    return ValueError(
        f"all pixels must be on one scale, but this {depth}ranges from {values.min():g} to "
        f"{values.max():g}, and the training images from {reference}"
    )
