"""High bit depth pixels, and the file tags that change their interpretation."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from fvr_keras.data import load, load_held_out, pixel_range
from fvr_keras.data.decoding import Decoding
from fvr_keras.data.images import read_images

X = np.random.default_rng(0).integers(0, 256, (20, 24, 24, 3), np.uint8)
Y = np.arange(20) % 2
RANGES = [(0, 4095, "u2"), (7500, 8010, "u2"), (-1024, 3071, "i2"), (273, 310, "f4")]


def scale_pixels(low, high, dtype, x=X):
    values = low + x / 255 * (high - low)
    return (values if dtype == "f4" else np.rint(values)).astype(dtype)


def assert_reads_as(path, expected, tolerance=1):
    split = load_held_out(path)
    actual = split.read(slice(None))[0]
    assert np.abs(actual.astype(int) - expected).max() <= tolerance


def write_class_directories(root, values, write):
    for i, image in enumerate(values):
        (root / "ab"[i // 10]).mkdir(parents=True, exist_ok=True)
        write(root / "ab"[i // 10] / f"{i:02}.tif", image.squeeze())
    return root


@pytest.mark.parametrize(("low", "high", "dtype"), [*RANGES, (-1, 1, "f4"), (0, 1e-4, "f4")])
def test_archive_range_maps_to_all_256_levels(tmp_path, low, high, dtype):
    np.savez(tmp_path / "data.npz", x=scale_pixels(low, high, dtype), y=Y)
    assert_reads_as(tmp_path / "data.npz", X)


@pytest.mark.parametrize(("white", "outlier"), [(1, 1.01), (1, -0.02), (1, 900), (4095, 65535)])
def test_outlier_does_not_affect_other_pixels(tmp_path, white, outlier):
    values, expected = scale_pixels(0, white, "f4"), X.copy()
    values[3, 0, 0, 0], expected[3, 0, 0, 0] = outlier, 255 * (outlier > 0)
    np.savez(tmp_path / "data.npz", x=values, y=Y)
    assert_reads_as(tmp_path / "data.npz", expected, tolerance=0)


@given(st.floats(-1e4, 1e4), st.floats(0.1, 1e5))
def test_scaling_is_monotonic_and_keeps_half_the_levels(low, span):
    values = low + np.arange(256) / 255 * span
    actual = pixel_range.measure_pixel_range(values).apply(values).astype(int)
    assert (np.diff(actual) >= 0).all()
    assert len(set(actual)) >= min(115, span)


@pytest.mark.parametrize(("low", "high", "dtype"), RANGES)
def test_grayscale_file_range_maps_to_all_256_levels(tmp_path, low, high, dtype):
    gray = X[..., :1]
    assert_reads_as(
        write_class_directories(tmp_path, scale_pixels(low, high, dtype, gray), tifffile.imwrite),
        gray,
    )


@pytest.mark.parametrize(
    "write",
    [
        lambda path, x: path.write_bytes(imagecodecs.png_encode(x)),
        lambda path, x: tifffile.imwrite(path, x, compression="lzw"),
        lambda path, x: tifffile.imwrite(
            path, np.moveaxis(x, -1, 0), photometric="rgb", planarconfig="separate"
        ),
        lambda path, x: tifffile.imwrite(path, np.rot90(x), extratags=[(274, "H", 1, 6)]),
    ],
)
def test_12_bit_color_keeps_low_byte(tmp_path, write):
    assert_reads_as(write_class_directories(tmp_path, scale_pixels(0, 4095, "u2"), write), X)


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (65535 - scale_pixels(0, 65535, "u2"), {"photometric": "miniswhite"}),
        (255 - X, {"photometric": "miniswhite"}),
        (scale_pixels(-128, 127, "i1"), {}),
        (np.where(X, scale_pixels(5, 9, "f4"), -9999), {"extratags": [(42113, "s", 0, "-9999")]}),
    ],
)
def test_tiff_sign_inversion_and_no_data_tags_are_applied(tmp_path, values, options):
    write_class_directories(
        tmp_path, values[..., :1], lambda *file: tifffile.imwrite(*file, **options)
    )
    assert_reads_as(tmp_path, X[..., :1])


def test_icc_profile_is_applied(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"_XYZ").replace(b"bXYZ", b"rXYZ").replace(b"_XYZ", b"bXYZ")
    Image.fromarray(X[0, ..., ::-1]).save(tmp_path / "a.png", icc_profile=swapped)
    assert np.abs(read_images([tmp_path / "a.png"], X.shape[1:])[0].astype(int) - X[0]).max() <= 2


@pytest.mark.parametrize(
    ("training_range", "values"),
    [
        ((7500, 8010), X[0, ..., 0]),
        ((7500, 8010), scale_pixels(0, 4095, "u2")[0, ..., 0]),
        ((0, 255), scale_pixels(0, 4095, "u2")[0, ..., 0]),
        ((0, 4095), scale_pixels(0, 1, "f4")[0, ..., 0]),
    ],
)
def test_file_with_different_scale_raises(tmp_path, training_range, values):
    tifffile.imwrite(tmp_path / "a.tif", values)
    with pytest.raises(ValueError, match=r"a\.tif: all pixels must be on one scale"):
        read_images(
            [tmp_path / "a.tif"],
            (24, 24, 1),
            decoding=Decoding(pixel_range.PixelRange(*training_range)),
        )


def test_test_split_uses_training_range(tmp_path):
    values = scale_pixels(7500, 8010, "u2")
    np.savez(tmp_path / "d.npz", x=values, y=Y, x_test=values[:4] // 2 + 3750, y_test=Y[:4])
    actual = load(tmp_path / "d.npz").test.read(slice(None))[0]
    assert np.abs(actual - X[:4] / 2).max() <= 1


@pytest.mark.parametrize("shape", [(100, 6), (6, 100), (128, 9), (50, 20), (200, 3)])
def test_time_series_are_not_read_as_images(tmp_path, shape):
    np.savez(tmp_path / "d.npz", x=np.random.default_rng(0).random((20, *shape)), y=Y)
    with pytest.raises(ValueError, match=rf"series.*vectors, \(20, {shape[0] * shape[1]}\)"):
        load(tmp_path / "d.npz")


@pytest.mark.parametrize("side", [32, 96])
def test_jpeg_matches_its_lossless_copy(tmp_path, side):
    Image.fromarray(X[0]).resize((900, 700), 0).save(tmp_path / "a.jpg")
    Image.open(tmp_path / "a.jpg").save(tmp_path / "a.png")
    np.testing.assert_array_equal(*read_images(list(tmp_path.iterdir()), (side, side, 3)))


def test_heic_orientation_is_applied(tmp_path):
    scene = np.asarray(Image.fromarray(X[0, :2, :3]).resize((96, 64)))
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(scene)).save(tmp_path / "a.HEIC", quality=95, exif=exif.tobytes())
    assert np.abs(read_images([tmp_path / "a.HEIC"], scene.shape)[0] - scene.astype(int)).mean() < 4
