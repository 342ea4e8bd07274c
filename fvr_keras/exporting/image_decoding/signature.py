"""Builds the `serve_encoded` signature, with the same preprocessing as `fvr predict`."""

from typing import Any

import tensorflow as tf

from fvr_keras.data import resize
from fvr_keras.data.pixel_range import UINT8_RANGE, UINT16_RANGE, PixelRange
from fvr_keras.exporting.image_decoding.color_profiles import convert_to_srgb
from fvr_keras.exporting.image_decoding.file_formats import DecodedFile, decode_file
from fvr_keras.exporting.image_decoding.orientation import apply_orientation
from fvr_keras.exporting.image_decoding.parsing import assert_supported
from fvr_keras.internal.constants import Tensor

_LUMA_WEIGHTS = [[0.299], [0.587], [0.114]]
_UINT16_SCALE = UINT16_RANGE.white / UINT8_RANGE.white


def build_encoded_image_signature(module: tf.Module, config: resize.Preprocessing) -> Any:
    """Returns a function that calls `module.serve` on a batch of encoded images of any size."""

    def preprocess_image(content: Tensor) -> Tensor:
        decoded = decode_file(content)
        pixels = _scale_pixels(decoded, config.levels)
        pixels = _resize_image(apply_orientation(pixels, decoded.exif, decoded.xmp), config)
        pixels = convert_to_srgb(pixels, decoded.profile, decoded.is_gray)
        if config.shape[2] == 1:
            pixels = tf.tensordot(pixels, _LUMA_WEIGHTS, 1)
        pixels = tf.ensure_shape(tf.round(pixels), config.shape)
        if config.levels and not config.levels.is_standard:  # The model takes stored values.
            return config.levels.black + pixels * (config.levels.span / 255)
        return pixels

    def serve_encoded(images: Tensor) -> dict[str, Tensor]:
        spec = tf.TensorSpec(config.shape)
        return module.serve(tf.map_fn(preprocess_image, images, fn_output_signature=spec))

    signature = [tf.TensorSpec([None], "string", "images")]
    return tf.function(serve_encoded, input_signature=signature, autograph=False)


def _scale_pixels(decoded: DecodedFile, levels: PixelRange | None) -> Tensor:
    """Returns values in [0, 255], by the rules of `pixel_range.select_image_range`."""
    if levels is None or levels == UINT16_RANGE:
        return decoded.pixels
    stored = tf.round(decoded.pixels * _UINT16_SCALE)
    rule = f"pixels must be on the scale of the training images, {levels}"
    if levels.is_standard:
        spans_16_bits = tf.reduce_max(stored) - tf.reduce_min(stored) >= UINT16_RANGE.white / 2
        is_scaled_uint8 = tf.reduce_all(stored % _UINT16_SCALE == 0)
        is_valid = ~decoded.has_16_bits | spans_16_bits | is_scaled_uint8
        return assert_supported(is_valid, rule, decoded.pixels)
    scaled = (stored - levels.black) / levels.span
    # The median must lie within one span of the range.
    below, above = (tf.reduce_mean(tf.cast(x, "float32")) for x in (scaled <= -1, scaled >= 2))
    is_valid = decoded.has_16_bits & (tf.maximum(below, above) < 0.5)
    return assert_supported(is_valid, rule, 255 * tf.clip_by_value(scaled, 0, 1))


def _resize_image(pixels: Tensor, config: resize.Preprocessing) -> Tensor:
    target_size = size = tf.constant(config.shape[:2])
    if not config.stretch:
        source_size = tf.cast(tf.shape(pixels)[:2], "float64")
        min_scale = tf.reduce_max(config.shape[:2] / source_size)
        margin = resize.get_crop_margin(config.shape, False)
        scale = tf.maximum(min_scale, tf.minimum(min_scale * margin, 1))
        # Crop before resizing: upscaling an extreme aspect ratio would use unbounded memory.
        max_side = resize.get_max_cached_side(config.shape)
        crop_size = tf.minimum(source_size, tf.math.ceil(max_side / scale))
        pixels = _crop_center(pixels, tf.cast(crop_size, "int32"))
        size = tf.cast(tf.round(crop_size * scale), "int32")
    return _crop_center(tf.image.resize(pixels, size, antialias=True), target_size)


def _crop_center(pixels: Tensor, size: Tensor) -> Tensor:
    top, left = tf.unstack((tf.shape(pixels)[:2] - size) // 2)
    return pixels[top : top + size[0], left : left + size[1]]
