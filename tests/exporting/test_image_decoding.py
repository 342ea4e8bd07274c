import io
import json
import struct
import zipfile
import zlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageCms, PngImagePlugin

from fvr_keras.data.decoding import Decoding
from fvr_keras.data.images import read_images
from fvr_keras.data.pixel_range import UINT8_RANGE, UINT16_RANGE, PixelRange
from fvr_keras.data.resize import Preprocessing
from fvr_keras.exporting import export

NOISE = np.random.default_rng(0).integers(0, 256, (5, 7, 4), np.uint8)
RGBA = Image.merge("RGBA", [band.resize((101, 75)) for band in Image.fromarray(NOISE).split()])
RGB, GRAY, PALETTE = RGBA.convert("RGB"), RGBA.convert("L"), RGBA.convert("RGB").quantize(16)
P3_PRIMARIES = [(0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)]
XMP = '<é tiff:Orientation="6"/>'


def encode_image(image, file_format, **options):
    image.save(content := io.BytesIO(), file_format, **options)
    return content.getvalue()


def create_exif(orientation, byte_order="<"):
    tags = Image.Exif()
    tags.endian, tags[271], tags[274] = byte_order, "camera", orientation
    return tags.tobytes()


def create_png_text(keyword, text, international=False, compress=False):
    info = PngImagePlugin.PngInfo()
    (info.add_itxt if international else info.add_text)(keyword, text, zip=compress)
    return info


def pack_fixed_point(*values):
    return struct.pack(f">{len(values)}i", *(round(value * 2**16) for value in values))


def create_parametric_curve(function_type, *parameters):
    return struct.pack(">4s4xH2x", b"para", function_type) + pack_fixed_point(*parameters)


def create_sampled_curve(*samples):
    return struct.pack(f">4s4xI{len(samples)}H", b"curv", len(samples), *samples)


def create_profile(curve, color_space=b"RGB ", description=b"Wide gamut\0", **extra_tags):
    """Returns an ICC version 2 display profile with the Display P3 primaries."""
    tags = {"desc": struct.pack(">4s4xI", b"desc", len(description)) + description + bytes(79)}
    if color_space == b"GRAY":
        tags["kTRC"] = curve
    else:
        for channel, primary in zip("rgb", P3_PRIMARIES, strict=True):
            tags[f"{channel}XYZ"] = b"XYZ \0\0\0\0" + pack_fixed_point(*primary)
            tags[f"{channel}TRC"] = curve
    tags |= extra_tags
    table, data = b"", b""
    for name, tag in tags.items():
        table += struct.pack(">4sII", name.encode(), 132 + 12 * len(tags) + len(data), len(tag))
        data += tag + bytes(-len(tag) % 4)
    size = 132 + len(table + data)
    header = struct.pack(">I4xI4s4s4s12x4s", size, 2 << 24, b"mntr", color_space, b"XYZ ", b"acsp")
    return header.ljust(128, b"\0") + struct.pack(">I", len(tags)) + table + data


def encode_raw_png(rows, width, bit_depth, color_type, **chunks):
    """Encodes the variants that Pillow cannot write. `rows` holds each row's packed samples."""
    header = struct.pack(">IIBB3x", width, len(rows), bit_depth, color_type)
    data = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    content = b"\x89PNG\r\n\x1a\n"
    for name, payload in {"IHDR": header, **chunks, "IDAT": data, "IEND": b""}.items():
        chunk = name.encode() + payload
        content += struct.pack(">I", len(payload)) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return content


def encode_16_bit_png(values, **chunks):
    values = np.atleast_3d(values).astype(">u2")
    color_type = {1: 0, 2: 4, 3: 2, 4: 6}[values.shape[2]]
    return encode_raw_png(values, values.shape[1], 16, color_type, **chunks)


def encode_raw_bmp(width, height, bit_depth, compression=0, masks=(), palette=b""):
    """Encodes random pixels under a version 5 header."""
    size = (width * bit_depth + 31) // 32 * 4 * abs(height)
    header = struct.pack("<IiiHHI20x", 124, width, height, 1, bit_depth, compression)
    header = (header + struct.pack(f"<{len(masks)}I", *masks)).ljust(124, b"\0") + palette
    pixels = np.random.default_rng(0).bytes(size)
    return struct.pack("<2s8xI", b"BM", 14 + len(header)) + header + pixels


def overwrite_bytes(content, offset, value):
    return content[:offset] + value + content[offset + len(value) :]


GAMMA_CURVE = create_parametric_curve(0, 1.8)
CURVES = {
    "identity": create_sampled_curve(),
    "power": create_sampled_curve(563),
    "table": create_sampled_curve(0, 3000, 20000, 30000, 65535),
    "raised_black": create_sampled_curve(800, 3000, 20000, 30000, 65535),
    "type_0": GAMMA_CURVE,
    "type_1": create_parametric_curve(1, 2, 1.1, -0.1),
    "type_2": create_parametric_curve(2, 2, 1.095, -0.1, 0.01),
    "type_3": create_parametric_curve(3, 2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045),
    "type_4": create_parametric_curve(4, 2, 0.9, 0, 0.75, 0.4, 0.19, 0),
}
PROFILE, GRAY_PROFILE = create_profile(GAMMA_CURVE), create_profile(GAMMA_CURVE, b"GRAY")
HEXADECIMAL_EXIF = f"\nexif\n{len(create_exif(6))}\n{create_exif(6).hex('\n', 36)}\n"
RGBA_16_BIT = np.asarray(RGBA, int) * 256 + 100
BGRA_MASKS = (0xFF0000, 0xFF00, 0xFF, 0xFF000000)

SUPPORTED_FILES = {
    **{
        f"jpeg_orientation_{n}": encode_image(RGB, "JPEG", exif=create_exif(n, "<>"[n % 2]))
        for n in range(10)
    },
    **{f"jpeg_{mode}": encode_image(RGB.convert(mode), "JPEG") for mode in ("L", "CMYK")},
    "jpeg_progressive": encode_image(RGB, "JPEG", progressive=True),
    "jpeg_large": encode_image(RGB.resize((400, 300)), "JPEG"),
    "jpeg_exif_in_comment": encode_image(RGB, "JPEG", comment=create_exif(6)),
    "jpeg_padding": encode_image(RGB, "JPEG", exif=create_exif(6)).replace(
        b"\xff\xe1", b"\xff\xff\xff\xe1", 1
    ),
    "jpeg_exif_before_xmp": encode_image(RGB, "JPEG", exif=create_exif(1), xmp=XMP.encode()),
    **{f"{f}_xmp": encode_image(RGB, f, xmp=XMP.encode()) for f in ("jpeg", "webp")},
    **{f"{f}_exif": encode_image(RGB, f, exif=create_exif(8)) for f in ("png", "webp")},
    **{f"{f}_profile": encode_image(RGB, f, icc_profile=PROFILE) for f in ("png", "webp")},
    **{
        f"profile_{name}": encode_image(RGB, "JPEG", icc_profile=create_profile(curve))
        for name, curve in CURVES.items()
    },
    "profile_in_two_segments": encode_image(
        RGB, "JPEG", icc_profile=create_profile(GAMMA_CURVE, description=b"a" * 70000)
    ),
    "profile_named_srgb": encode_image(
        RGB, "JPEG", icc_profile=create_profile(GAMMA_CURVE, description=b"sRGB IEC61966\0")
    ),
    "profile_version_4": encode_image(
        RGB, "JPEG", icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    ),
    "profile_invalid": encode_image(RGB, "JPEG", icc_profile=b"invalid"),
    "profile_gray_jpeg": encode_image(GRAY, "JPEG", icc_profile=GRAY_PROFILE),
    "profile_gray_png": encode_image(RGBA.convert("LA"), "PNG", icc_profile=GRAY_PROFILE),
    "profile_gray_for_rgb": encode_image(RGB, "JPEG", icc_profile=GRAY_PROFILE),
    "profile_rgb_for_gray": encode_image(GRAY, "JPEG", icc_profile=PROFILE),
    **{
        f"{file_format}_{image.mode}": encode_image(image, file_format)
        for file_format in ("png", "bmp", "gif")
        for image in (GRAY.convert("1"), GRAY, RGB.quantize(), RGB, RGBA)
    },
    "png_LA": encode_image(RGBA.convert("LA"), "PNG"),
    "png_strip": encode_image(RGB.resize((3000, 9)), "PNG"),
    "png_2_bit_palette": encode_image(RGB.quantize(4), "PNG"),
    "png_4_bit_gray": encode_raw_png(np.asarray(GRAY), 202, 4, 0),
    "png_transparent_index": encode_image(PALETTE, "PNG", transparency=3),
    "png_transparent_gray": encode_image(
        PALETTE.convert("L"), "PNG", transparency=PALETTE.convert("L").getpixel((50, 40))
    ),
    "png_transparent_bit": encode_image(GRAY.convert("1"), "PNG", transparency=0),
    "png_transparent_color": encode_image(
        PALETTE.convert("RGB"), "PNG", transparency=PALETTE.convert("RGB").getpixel((50, 40))
    ),
    **{f"png_16_bit_{n}": encode_16_bit_png(RGBA_16_BIT[..., :n]) for n in (1, 2, 3, 4)},
    "png_16_bit_transparent_color": encode_16_bit_png(
        RGBA_16_BIT[..., :3] // 2**15 * 50000, tRNS=bytes(6)
    ),
    "png_16_bit_profile": encode_16_bit_png(
        RGBA_16_BIT[..., :3], iCCP=b"P3\0\0" + zlib.compress(PROFILE)
    ),
    **{
        f"png_{name}_compress_{compress}": encode_image(
            RGB, "PNG", pnginfo=create_png_text(*arguments, compress=compress)
        )
        for compress in (False, True)
        for name, arguments in {
            "xmp": ("XML:com.adobe.xmp", XMP, True),
            "hexadecimal_exif": ("Raw profile type exif", HEXADECIMAL_EXIF),
        }.items()
    },
    "png_animated": encode_image(RGB, "PNG", save_all=True, append_images=[RGB.rotate(90)]),
    "gif_animated": encode_image(RGB, "GIF", save_all=True, append_images=[RGB.rotate(90)], loop=0),
    "gif_transparent": encode_image(PALETTE, "GIF", transparency=3, comment="a" * 300),
    "gif_local_palette": encode_image(PALETTE, "GIF", transparency=3, include_color_table=True),
    "webp_alpha": encode_image(RGBA, "WEBP"),
    "webp_lossless": encode_image(RGBA, "WEBP", lossless=True),
    "bmp_short_palette": encode_image(PALETTE, "BMP"),
    "bmp_4_bit": encode_raw_bmp(31, 50, 4, palette=NOISE.tobytes()[:64]),
    "bmp_top_down": encode_raw_bmp(31, -50, 24),
    "bmp_alpha_mask": encode_raw_bmp(31, 50, 32, 3, BGRA_MASKS),
    "bmp_no_alpha_mask": encode_raw_bmp(31, 50, 32, 3, BGRA_MASKS[:3]),
}

UNSUPPORTED_FILES = {
    "empty": (b"", "must be a JPEG"),
    "tiff": (encode_image(RGB, "TIFF"), "must be a JPEG"),
    "cmyk_profile": (encode_image(RGB.convert("CMYK"), "JPEG", icc_profile=PROFILE), "CMYK"),
    "cmyk_no_marker": (
        encode_image(RGB.convert("CMYK"), "JPEG").replace(b"Adobe", b"Other"),
        "CMYK",
    ),
    "lookup_table_profile": (
        encode_image(RGB, "JPEG", icc_profile=create_profile(GAMMA_CURVE, A2B0=b"mft2")),
        "lookup tables",
    ),
    "transparent_4_bit_gray": (encode_raw_png(NOISE[0], 8, 4, 0, tRNS=b"\0\1"), "1 or 8 bits"),
    "webp_animated": (
        encode_image(RGB, "WEBP", save_all=True, append_images=[RGB.rotate(90)]),
        "animated",
    ),
    "gif_partial_frame": (overwrite_bytes(encode_image(RGB, "GIF"), 6, b"\xff"), "whole image"),
    "bmp_run_length": (encode_raw_bmp(4, 4, 8, 1), "uncompressed"),
    "bmp_16_bit": (encode_raw_bmp(4, 4, 16), "uncompressed"),
    "bmp_other_masks": (encode_raw_bmp(4, 4, 32, 3, BGRA_MASKS[::-1]), "BGRA"),
    **{
        f"truncated_{file_format}": (encode_image(RGB, file_format)[:400], None)
        for file_format in ("jpeg", "png", "webp", "gif", "bmp")
    },
}


def export_preprocessing(directory, config):
    """Returns a function from an encoded file to the model input that `serve_encoded` computes."""
    inputs = keras.Input(config.shape)
    model = keras.Model(inputs, {"pixels": keras.layers.Identity()(inputs)})
    export(model, directory / "saved", preprocessing=config)
    exported = tf.saved_model.load(directory / "saved")
    return lambda content: exported.serve_encoded([content])["pixels"].numpy()


def read_reference(content, directory, config):
    (directory / "image").write_bytes(content)
    return read_images([directory / "image"], config.shape, config.stretch, Decoding(config.levels))


@pytest.fixture(scope="module", params=[((70, 90, 3), False), ((20, 20, 1), True)], ids=str)
def served(request, tmp_path_factory):
    config = Preprocessing(*request.param, UINT8_RANGE)
    return config, export_preprocessing(tmp_path_factory.mktemp("export"), config)


@pytest.mark.parametrize("name", SUPPORTED_FILES)
def test_serve_encoded_matches_read_images(served, name, tmp_path):
    config, preprocess = served
    content = SUPPORTED_FILES[name]
    errors = np.abs(preprocess(content) - read_reference(content, tmp_path, config))
    assert errors.mean() < 0.6


@pytest.mark.parametrize("name", UNSUPPORTED_FILES)
def test_serve_encoded_rejects_unsupported_files(served, name):
    content, message = UNSUPPORTED_FILES[name]
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        served[1](content)


def test_12_bit_values_are_rejected_after_training_on_8_bits(served):
    with pytest.raises(tf.errors.InvalidArgumentError, match="0 to 255"):
        served[1](encode_16_bit_png(RGBA_16_BIT[..., 0] // 16))


def test_12_bit_values_are_dark_after_training_on_16_bits(tmp_path):
    config = Preprocessing((20, 20, 1), True, UINT16_RANGE)
    content = encode_16_bit_png(RGBA_16_BIT[..., 0] // 16)
    actual = export_preprocessing(tmp_path, config)(content)
    np.testing.assert_allclose(actual, read_reference(content, tmp_path, config), atol=1)
    assert json.loads((tmp_path / "saved/assets.extra/preprocessing.json").read_text())[
        "range"
    ] == [0, 255]


def test_nonstandard_range_is_clipped_before_resizing(tmp_path):
    config = Preprocessing((20, 20, 1), True, PixelRange(1000.0, 3000.0))
    preprocess = export_preprocessing(tmp_path, config)
    values = RGBA_16_BIT[..., 0] // 16
    values[::9, ::9] = 65535
    content = encode_16_bit_png(values)
    actual = (preprocess(content) - 1000) * 255 / 2000
    np.testing.assert_allclose(actual, read_reference(content, tmp_path, config), atol=1.01)
    for content in (encode_image(GRAY, "PNG"), encode_16_bit_png(RGBA_16_BIT[..., 0])):
        with pytest.raises(tf.errors.InvalidArgumentError, match="1000 to 3000"):
            preprocess(content)


def test_litert_stores_preprocessing_config(tmp_path):
    model = keras.Sequential([keras.Input((224, 224, 3)), keras.layers.GlobalMaxPooling2D()])
    export(model, tmp_path / "m.tflite", preprocessing=Preprocessing((224, 224, 3)))
    config = json.loads(zipfile.ZipFile(tmp_path / "m.tflite").read("preprocessing.json"))
    assert (config["fit"], config["height"] * config["margin"]) == ("centre_crop", 256)
