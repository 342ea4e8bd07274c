"""Decodes the pixels and metadata of JPEG, PNG, WebP, GIF and BMP files."""

from typing import NamedTuple

import tensorflow as tf

from fvr_keras.exporting.image_decoding.parsing import (
    STRING,
    assert_supported,
    define_subgraph,
    find_payloads,
    has_prefix,
    is_one_of,
    join_payloads,
    list_offsets,
    read_bytes,
    read_integer,
)
from fvr_keras.internal.constants import Tensor

_JPEG_START_OF_SCAN = 0xFFDA
_JPEG_FRAME_MARKERS = (0xC0, 0xC1, 0xC2, 0xC9, 0xCA)
_PNG_GRAY, _PNG_GRAY_ALPHA, _PNG_RGB_ALPHA = 0, 4, 6
_GIF_EXTENSION, _GIF_GRAPHIC_CONTROL = 0x21, 0x21F9
_BMP_UNCOMPRESSED, _BMP_BIT_FIELDS = 0, 3
_BMP_RGB_MASKS, _BMP_ALPHA_MASK = b"\0\0\xff\0\0\xff\0\0\xff\0\0\0", b"\0\0\0\xff"


class DecodedFile(NamedTuple):
    """Float RGB `pixels` in [0, 255], composited over white, and the file's metadata."""

    pixels: Tensor
    exif: Tensor = b""
    xmp: Tensor = b""
    profile: Tensor = b""
    is_gray: Tensor = False
    has_16_bits: Tensor = False


@define_subgraph(STRING)
def decode_file(content: Tensor) -> DecodedFile:
    decoders = {
        b"\xff\xd8\xff": _decode_jpeg,
        b"\x89PNG": _decode_png,
        b"RIFF": _decode_webp,
        b"GIF8": _decode_gif,
        b"BM": _decode_bmp,
    }
    matches = tf.stack([has_prefix(content, prefix) for prefix in decoders])
    index = assert_supported(
        tf.reduce_any(matches),
        "a file must be a JPEG, PNG, WebP, GIF or BMP image",
        tf.argmax(matches, output_type="int32"),
    )
    branches = [lambda decode=decode: decode(content) for decode in decoders.values()]
    decoded = tf.switch_case(index, branches)
    return decoded._replace(pixels=tf.ensure_shape(decoded.pixels, (None, None, 3)))


def _composite_over_white(pixels: Tensor, has_alpha: Tensor) -> Tensor:
    """Returns RGB values. The last channel of `pixels` is the opacity if `has_alpha` is true."""
    opacity = tf.where(has_alpha, pixels[..., -1:] / 255, 1.0)
    return pixels[..., :3] * opacity + 255 * (1 - opacity)


def _decode_jpeg(content: Tensor) -> DecodedFile:
    def get_segment_size(offset: Tensor) -> Tensor:
        marker = read_integer(content, offset, 2)
        is_padding = (marker < 0xFFC0) | (marker == 0xFFFF)
        size = tf.where(is_padding, 1, 2 + read_integer(content, offset + 2, 2))
        return tf.where(marker == _JPEG_START_OF_SCAN, tf.int32.max, size)

    offsets = list_offsets(content, 2, get_segment_size)
    offsets = tf.gather_nd(offsets, tf.where(read_integer(content, offsets, 2) >= 0xFFC0))
    ones = tf.ones_like(offsets)
    payloads = read_bytes(content, offsets + 4, read_integer(content, offsets + 2, 2) - 2)
    segments = read_bytes(content, offsets + 1, ones) + payloads
    is_frame = tf.equal(read_integer(content, offsets + 1, 1)[:, None], _JPEG_FRAME_MARKERS)
    frame_offset = tf.reduce_max(tf.where(is_frame, offsets[:, None], 0))
    component_count = read_integer(content, frame_offset + 9, 1)
    # Each part of a profile starts with its sequence number and the number of parts.
    parts = find_payloads(segments, b"\xe2ICC_PROFILE\0")
    profile = tf.strings.reduce_join(tf.strings.substr(parts, 2, -1), 0)
    has_adobe_marker = join_payloads(segments, b"\xeeAdobe") != b""
    content = assert_supported(
        (component_count != 4) | (has_adobe_marker & (profile == b"")),
        "a CMYK JPEG must have an Adobe marker and no color profile",
        content,
    )
    return DecodedFile(
        tf.cast(tf.io.decode_jpeg(content, 3, dct_method="INTEGER_ACCURATE"), "float32"),
        exif=join_payloads(segments, b"\xe1Exif\0\0"),
        xmp=join_payloads(segments, b"\xe1http://ns.adobe.com/xap/1.0/\0"),
        profile=profile,
        is_gray=component_count == 1,
    )


def _decode_png(content: Tensor) -> DecodedFile:
    offsets = list_offsets(content, 8, lambda offset: 12 + read_integer(content, offset, 4))
    chunks = read_bytes(content, offsets + 4, 4 + read_integer(content, offsets, 4))
    bit_depth, color_type = tf.unstack(read_integer(content, [24, 25], 1))
    has_color_key = join_payloads(chunks, b"tRNS") != b""
    content = assert_supported(
        ~(has_color_key & (color_type == _PNG_GRAY) & is_one_of(bit_depth, 2, 4, 16)),
        "a grayscale PNG with a transparent color must have 1 or 8 bits",
        content,
    )
    pixels = tf.cast(tf.io.decode_png(content, 4, "uint16"), "float32") / 257
    # Below 8 bits, the alpha channel that TensorFlow adds to an opaque PNG is not opaque.
    has_alpha = has_color_key | is_one_of(color_type, _PNG_GRAY_ALPHA, _PNG_RGB_ALPHA)
    profiles = tf.strings.regex_replace(find_payloads(chunks, b"iCCP"), r"^\C*?\x00\x00", "")
    exif = join_payloads(chunks, b"eXIf")
    return DecodedFile(
        _composite_over_white(pixels, has_alpha),
        exif=tf.where(exif == b"", _read_hexadecimal_exif(chunks), exif),
        xmp=_read_png_text(chunks, b"XML:com.adobe.xmp"),
        profile=tf.where(bit_depth == 16, b"", _decompress_payloads(profiles)),
        is_gray=is_one_of(color_type, _PNG_GRAY, _PNG_GRAY_ALPHA),
        has_16_bits=bit_depth == 16,
    )


def _decompress_payloads(payloads: Tensor) -> Tensor:
    return tf.strings.reduce_join(tf.io.decode_compressed(payloads, "ZLIB"), 0)


def _read_png_text(chunks: Tensor, keyword: bytes) -> Tensor:
    """Returns the text under `keyword`. The language tags of an iTXt chunk must be empty."""
    plain = (b"tEXt" + keyword + b"\0", b"iTXt" + keyword + b"\0\0\0\0\0")
    compressed = (b"zTXt" + keyword + b"\0\0", b"iTXt" + keyword + b"\0\1\0\0\0")
    texts = [join_payloads(chunks, prefix) for prefix in plain]
    texts += [_decompress_payloads(find_payloads(chunks, prefix)) for prefix in compressed]
    return tf.strings.join(texts)


def _read_hexadecimal_exif(chunks: Tensor) -> Tensor:
    """Returns EXIF data as GIMP and ImageMagick store it: three header lines, then hexadecimal."""
    text = _read_png_text(chunks, b"Raw profile type exif")
    digits = tf.strings.regex_replace(text, r"^(.*\n){3}|\s", "")
    offsets = tf.range(0, tf.strings.length(digits), 2)
    high, low = (read_integer(digits, offsets + index, 1) for index in (0, 1))
    # The ASCII code of a letter is at least 64, and its low bits count from 1 for the value 10.
    values = 16 * (high % 16 + high // 64 * 9) + (low % 16 + low // 64 * 9)
    return tf.strings.reduce_join(tf.gather([bytes([value]) for value in range(256)], values), 0)


def _decode_webp(content: Tensor) -> DecodedFile:
    def get_chunk_size(offset: Tensor) -> Tensor:
        size = read_integer(content, offset + 4, 4, little_endian=True)
        return 8 + size + size % 2

    offsets = list_offsets(content, 12, get_chunk_size)
    sizes = read_integer(content, offsets + 4, 4, little_endian=True)
    chunks = read_bytes(content, offsets, tf.fill(tf.shape(offsets), 4))
    chunks += read_bytes(content, offsets + 8, sizes)
    content = assert_supported(
        join_payloads(chunks, b"ANIM") == b"", "a WebP image must not be animated", content
    )
    pixels = tf.cast(tf.io.decode_image(content, expand_animations=False), "float32")
    return DecodedFile(
        _composite_over_white(pixels, tf.shape(pixels)[-1] == 4),
        exif=join_payloads(chunks, b"EXIF"),
        xmp=join_payloads(chunks, b"XMP "),
        profile=join_payloads(chunks, b"ICCP"),
    )


def _decode_gif(content: Tensor) -> DecodedFile:
    def get_palette_size(flags: Tensor) -> Tensor:
        return flags // 128 * tf.bitwise.left_shift(6, flags % 8)

    def skip_block(offset: Tensor, _: Tensor, control: Tensor, is_inside: Tensor) -> list[Tensor]:
        """Advances past the 2-byte label of an extension, or past one of its sub-blocks."""
        size = read_integer(content, offset, 1)
        is_control = ~is_inside & (read_integer(content, offset, 2) == _GIF_GRAPHIC_CONTROL)
        next_offset = offset + tf.where(is_inside, 1 + size, 2)
        next_byte = read_integer(content, next_offset, 1)
        return [next_offset, next_byte, tf.where(is_control, offset, control), size != 0]

    start = 13 + get_palette_size(read_integer(content, 10, 1))
    frame, _, control, _ = tf.while_loop(
        lambda _, byte, __, is_inside: is_inside | (byte == _GIF_EXTENSION),
        skip_block,
        [start, read_integer(content, start, 1), 0, False],
    )
    content = assert_supported(
        read_bytes(content, frame + 1, 8) == b"\0\0\0\0" + read_bytes(content, 6, 4),
        "the first frame of a GIF must cover the whole image",
        content,
    )
    # TensorFlow decodes the transparent color as black, so make it an opaque white.
    has_transparency = (control > 0) & (read_integer(content, control + 3, 1) % 2 == 1)
    frame_palette_size = get_palette_size(read_integer(content, frame + 9, 1))
    palette_end = tf.where(frame_palette_size > 0, frame + 10 + frame_palette_size, start)
    color = tf.where(frame_palette_size > 0, frame + 10, 13)
    color += 3 * read_integer(content, control + 6, 1)
    opaque = _overwrite_bytes(_overwrite_bytes(content, color, b"\xff\xff\xff"), control + 3, b"\0")
    content = tf.where(has_transparency & (color < palette_end), opaque, content)
    return DecodedFile(tf.cast(tf.io.decode_image(content, 3, expand_animations=False), "float32"))


def _overwrite_bytes(content: Tensor, offset: Tensor, value: bytes) -> Tensor:
    return read_bytes(content, 0, offset) + value + read_bytes(content, offset + len(value), -1)


def _decode_bmp(content: Tensor) -> DecodedFile:
    fields = read_integer(content, [10, 14, 18, 22, 30, 46], 4, little_endian=True)
    pixel_offset, header_size, width, height, compression, color_count = tf.unstack(fields)
    bit_depth = read_integer(content, 28, 2, little_endian=True)
    has_bgra_masks = (compression == _BMP_BIT_FIELDS) & (bit_depth == 32)
    has_bgra_masks &= read_bytes(content, 54, 12) == _BMP_RGB_MASKS
    is_uncompressed = (compression == _BMP_UNCOMPRESSED) & is_one_of(bit_depth, 1, 4, 8, 24, 32)
    bit_depth = assert_supported(
        (header_size >= 40) & (is_uncompressed | has_bgra_masks),
        "a BMP must be an uncompressed Windows bitmap with a palette, or with BGR or BGRA bytes",
        bit_depth,
    )
    row_size = (width * bit_depth + 31) // 32 * 4
    rows = tf.io.decode_raw(read_bytes(content, pixel_offset, tf.abs(height) * row_size), "uint8")
    rows = tf.reshape(rows, [tf.abs(height), row_size])[:: -tf.sign(height)]

    def look_up_palette() -> Tensor:
        size = 4 * tf.where(color_count > 0, color_count, 256)
        palette = tf.io.decode_raw(
            read_bytes(content, 14 + header_size, size), "uint8", fixed_length=4 * 256
        )
        bit_offsets = tf.range(width) * bit_depth
        packed = tf.cast(tf.gather(rows, bit_offsets // 8, axis=1), "int32")
        indices = tf.bitwise.right_shift(packed, 8 - bit_depth - bit_offsets % 8) % 2**bit_depth
        return tf.gather(tf.reshape(palette, [256, 4]), indices)

    def split_channels() -> Tensor:
        return tf.reshape(rows[:, : width * bit_depth // 8], [tf.abs(height), width, -1])

    pixels = tf.cast(tf.cond(bit_depth <= 8, look_up_palette, split_channels), "float32")
    has_alpha = has_bgra_masks & (header_size >= 56)
    has_alpha &= read_bytes(content, 66, 4) == _BMP_ALPHA_MASK
    return DecodedFile(_composite_over_white(pixels, has_alpha)[..., ::-1])
