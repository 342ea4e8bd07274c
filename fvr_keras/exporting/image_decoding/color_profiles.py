"""Converts pixels to sRGB by a matrix or grayscale ICC profile."""

import numpy as np
import tensorflow as tf

from fvr_keras.exporting.image_decoding.parsing import (
    BOOLEAN,
    STRING,
    assert_supported,
    define_subgraph,
    has_prefix,
    join_payloads,
    read_bytes,
    read_integer,
)
from fvr_keras.internal.constants import Tensor

_TAG_COUNT_OFFSET = 128
_TAG_ENTRY_SIZE = 12
_MAX_TAG_COUNT = 100
_PARAMETER_COUNTS = (1, 3, 4, 5, 7)  # For each function type of a parametric curve.
# The rows are the sRGB primaries in the profile connection space, XYZ with a D50 white.
_SRGB_PRIMARIES = np.array(
    [[0.43604, 0.22248, 0.01392], [0.38511, 0.71690, 0.09707], [0.14305, 0.06061, 0.71391]],
    "float32",
)
_SRGB_DESCRIPTION_PATTERN = r"(desc\C{8}|mluc\C{25})" + r"\x00?".join("sRGB IEC") + r"\C*"


@define_subgraph(tf.TensorSpec([None, None, 3]), STRING, BOOLEAN)
def convert_to_srgb(pixels: Tensor, profile: Tensor, is_gray: Tensor) -> Tensor:
    """Returns sRGB values in [0, 255]. A profile for another color space is ignored."""
    tag_count = tf.clip_by_value(read_integer(profile, _TAG_COUNT_OFFSET, 4), 0, _MAX_TAG_COUNT)
    entries = _TAG_COUNT_OFFSET + 4 + _TAG_ENTRY_SIZE * tf.range(tag_count)
    offsets, sizes = (read_integer(profile, entries + field, 4) for field in (4, 8))
    tags = read_bytes(profile, entries, tf.fill([tag_count], 4))
    tags += read_bytes(profile, offsets, sizes)
    is_srgb = tf.strings.regex_full_match(join_payloads(tags, b"desc"), _SRGB_DESCRIPTION_PATTERN)
    is_applicable = read_bytes(profile, 16, 4) == tf.where(is_gray, b"GRAY", b"RGB ")

    def convert_pixels() -> Tensor:
        curves = [join_payloads(tags, name) for name in (b"rTRC", b"gTRC", b"bTRC")]
        curves = tf.where(is_gray, join_payloads(tags, b"kTRC"), curves)
        curves = assert_supported(
            (read_bytes(profile, 20, 4) == b"XYZ ")
            & tf.reduce_all(curves != b"")
            & (join_payloads(tags, b"A2B0") == b""),
            "a color profile must consist of tone curves and a matrix, not of lookup tables",
            curves,
        )
        tables = tf.stack([_tabulate_curve(curve) for curve in tf.unstack(curves)], 1)
        indices = 3 * tf.cast(tf.round(pixels), "int32") + [0, 1, 2]
        linear = tf.gather(tf.reshape(tables, [-1]), indices)
        primaries = [
            _read_fixed_point(join_payloads(tags, name), 8, 3)
            for name in (b"rXYZ", b"gXYZ", b"bXYZ")
        ]
        matrix = tf.where(is_gray, _SRGB_PRIMARIES, primaries) @ np.linalg.inv(_SRGB_PRIMARIES)
        linear = tf.clip_by_value(linear @ matrix, 0, 1)
        encoded = tf.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
        return 255 * encoded

    return tf.cond(is_applicable & ~is_srgb, convert_pixels, lambda: pixels)


def _read_fixed_point(tag: Tensor, offset: int, count: int) -> Tensor:
    return (
        tf.cast(read_integer(tag, offset + 4 * np.arange(count, dtype="i4"), 4), "float32") / 2**16
    )


@define_subgraph(STRING)
def _tabulate_curve(tag: Tensor) -> Tensor:
    """Returns the linear intensity of each 8-bit value, with black point compensation."""
    x = np.linspace(0, 1, 256, dtype="float32")
    is_parametric = has_prefix(tag, b"para")

    function_type = tf.where(is_parametric, read_integer(tag, 8, 2), 0)
    is_present = np.arange(7, dtype="i4") < tf.gather(_PARAMETER_COUNTS, function_type)
    defaults = [1.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0]
    g, a, b, c, d, e, f = tf.unstack(tf.where(is_present, _read_fixed_point(tag, 12, 7), defaults))
    offset = tf.where(function_type == 2, c, e)
    parametric = tf.where(x >= d, tf.maximum(a * x + b, 0) ** g + offset, c * x + f)

    # A sampled curve with no entry is the identity, and one with a single entry is a power.
    count = tf.where(is_parametric, 0, read_integer(tag, 8, 4))
    positions = x * tf.cast(count - 1, "float32")
    sample_offsets = 12 + 2 * tf.cast(positions, "int32")
    low, high = (tf.cast(read_integer(tag, sample_offsets + step, 2), "float32") for step in (0, 2))
    interpolated = (low + (high - low) * (positions % 1)) / 65535
    sampled = tf.where(count > 1, interpolated, x ** tf.where(count == 1, low / 256, 1.0))

    values = tf.where(is_parametric, parametric, sampled)
    return (values - values[0]) / (1 - values[0])
