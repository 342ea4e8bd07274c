"""Rotates and flips an image by its EXIF or XMP orientation."""

import tensorflow as tf

from fvr_keras.exporting.image_decoding.parsing import has_prefix, is_one_of, read_integer
from fvr_keras.internal.constants import Tensor

_ORIENTATION_TAG = 274
_LONG_TYPE = 4
_ENTRY_SIZE = 12
_XMP_ORIENTATION_PATTERN = r'^\C*?tiff:Orientation(?:="|>)(\d)\C*'


def apply_orientation(pixels: Tensor, exif: Tensor, xmp: Tensor) -> Tensor:
    orientation = _read_orientation(exif, xmp)
    flips = [is_one_of(orientation, 3, 4, 6, 7), is_one_of(orientation, 2, 3, 7, 8)]
    pixels = tf.reverse(pixels, tf.reshape(tf.where(flips), [-1]))
    permutation = tf.where(is_one_of(orientation, 5, 6, 7, 8), [1, 0, 2], [0, 1, 2])
    return tf.ensure_shape(tf.transpose(pixels, permutation), (None, None, 3))


def _read_orientation(exif: Tensor, xmp: Tensor) -> Tensor:
    """Returns the value in the first EXIF directory, or else that in `xmp`, as Pillow does."""
    exif = tf.strings.regex_replace(exif, r"^(Exif\x00\x00)+", "")
    little_endian = has_prefix(exif, b"II")
    directory = read_integer(exif, 4, 4, little_endian)
    entry_count = read_integer(exif, directory, 2, little_endian)
    entries = directory + 2 + _ENTRY_SIZE * tf.range(entry_count)
    is_orientation = read_integer(exif, entries, 2, little_endian) == _ORIENTATION_TAG
    entry = tf.reduce_max(tf.where(is_orientation, entries, 0))
    size = tf.where(read_integer(exif, entry + 2, 2, little_endian) == _LONG_TYPE, 4, 2)
    exif_value = read_integer(exif, entry + 8, size, little_endian)
    # The appended default makes the pattern match, which reduces the text to one digit.
    digit = tf.strings.regex_replace(xmp + b"tiff:Orientation>1", _XMP_ORIENTATION_PATTERN, r"\1")
    return tf.where(entry > 0, exif_value, tf.strings.to_number(digit, "int32"))
