import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from fvr_keras.data import cache
from fvr_keras.data.cache import EncodedFiles
from fvr_keras.data.images import Images, find_images, read_images

ROWS, COLUMNS = np.mgrid[:24, :32]
SCENE = np.stack([ROWS * 10, COLUMNS * 8, ROWS * 4 + COLUMNS * 4], -1).astype(np.uint8)
GRAY = SCENE[..., 2]


@pytest.mark.parametrize(
    ("mode", "options", "tolerance"),
    [
        ("RGBA", {"format": "PNG"}, 0),
        ("RGB", {"format": "BMP"}, 0),
        ("RGB", {"format": "TIFF"}, 0),
        ("RGB", {"format": "WEBP", "lossless": True}, 0),
        ("RGB", {"format": "JPEG", "progressive": True, "quality": 95}, 3),
        ("CMYK", {"format": "JPEG", "quality": 95}, 3),
    ],
)
def test_color_formats_are_detected_by_content(tmp_path, mode, options, tolerance):
    Image.fromarray(SCENE).convert(mode).save(tmp_path / "a.JPG", **options)
    (pixels,) = read_images([tmp_path / "a.JPG"], SCENE.shape)
    assert np.abs(pixels.astype(int) - SCENE).mean() <= tolerance


@pytest.mark.parametrize(
    ("image", "suffix"),
    [
        (Image.fromarray(GRAY).convert("P"), "png"),
        (Image.fromarray(GRAY).convert("LA"), "png"),
        (Image.fromarray(GRAY.astype(np.uint16) * 257), "png"),
        (Image.fromarray((GRAY.astype(np.uint16) * 257).astype(">u2")), "tiff"),
        (Image.fromarray(GRAY / np.float32(255)), "tiff"),
    ],
)
@pytest.mark.parametrize("channels", [1, 3])
def test_grayscale_decodes_at_any_bit_depth(tmp_path, image, suffix, channels):
    image.save(tmp_path / f"a.{suffix}")
    (pixels,) = read_images([tmp_path / f"a.{suffix}"], (24, 32, channels))
    np.testing.assert_array_equal(pixels, np.dstack([GRAY] * channels))


@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "JPEG"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(2, SCENE[:, ::-1]), (3, SCENE[::-1, ::-1]), (6, np.rot90(SCENE)), (8, np.rot90(SCENE, -1))],
)
def test_exif_orientation_is_applied(tmp_path, write_image, image_format, orientation, stored):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    write_image(tmp_path / "a", stored, format=image_format, exif=exif)
    images = Images(EncodedFiles.from_paths([tmp_path / "a"]))
    assert images.shape == (1, 24, 32, 3)
    assert np.abs(images[0].astype(int) - SCENE).mean() < 4


def test_lab_color_converts_to_grayscale(tmp_path):
    Image.new("LAB", (4, 4), (255, 128, 128)).save(tmp_path / "white.tiff")
    assert read_images([tmp_path / "white.tiff"], (4, 4, 1)).min() > 250


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "TIFF", "WEBP", "BMP", "GIF", "AVIF"])
@pytest.mark.filterwarnings("ignore")
def test_scan_reports_corrupt_files_without_raising(image_format):
    file = io.BytesIO()
    Image.fromarray(SCENE).save(file, image_format)
    original = file.getvalue()
    damaged = [
        original[:i] + b"\0" + original[i + 1 :] for i in range(0, min(len(original), 300), 3)
    ]
    damaged.append(original[: len(original) // 2])
    files = EncodedFiles([*["changed"] * (len(damaged) - 1), "cut"], damaged.__getitem__)
    assert Images(files, (8, 8, 3)).cache.scan_result.problems[-1].startswith("cut: ")


def test_transparency_is_composited_over_white(tmp_path, write_image):
    write_image(tmp_path / "a.png", np.dstack([SCENE, np.zeros_like(GRAY)]))
    assert read_images([tmp_path / "a.png"], (8, 8, 3)).min() == 255


def test_classification_crops_center_and_segmentation_stretches(tmp_path, write_image):
    write_image(tmp_path / "a.png", np.tile(np.repeat([0, 100, 200], 20), (20, 1)))
    assert np.unique(read_images([tmp_path / "a.png"], (20, 20, 1))).tolist() == [100]
    original = read_images([tmp_path / "a.png"], (20, 20, 1), stretch=True)
    assert original[0, 0, [0, 10, 19], 0].tolist() == [0, 100, 200]


def test_large_images_resize_to_256_and_crop_to_224(tmp_path, write_image):
    photo = Image.fromarray(SCENE).resize((800, 600), Image.Resampling.BILINEAR)
    write_image(tmp_path / "a.jpg", np.asarray(photo), format="JPEG", quality=95)
    images = Images(EncodedFiles.from_paths([tmp_path / "a.jpg"]))
    assert images.cache.get(0).shape[:2] == (256, 341)
    expected = np.asarray(photo.resize((341, 256)))[16:240, 58:282]
    assert np.abs(images[0].astype(int) - expected).mean() < 1.5


def test_upscaling_of_narrow_image_is_bounded(tmp_path, write_image):
    write_image(tmp_path / "a.png", size=(1, 50_000))
    images = Images(EncodedFiles.from_paths([tmp_path / "a.png"]), (224, 224, 3))
    assert images.cache.get(0).shape[:2] == (224, 2048)


def test_scan_fills_cache_up_to_byte_limit(tmp_path, write_image, monkeypatch):
    monkeypatch.setattr(cache, "CACHE_BYTES", 4 * 12 * 12 * 3)
    pixels = np.stack([write_image(tmp_path / f"{i}.png") for i in range(10)])
    files, reads = EncodedFiles.from_paths(find_images([tmp_path])), []
    images = Images(
        EncodedFiles(files.names, lambda i: reads.append(i) or files.read(i)), (12, 12, 3)
    )
    assert not images.cache.scan_result.problems
    for _ in range(2):
        reads.clear()
        np.testing.assert_array_equal(images[np.arange(10)[::-1]], pixels[::-1])
        assert len(reads) == 6


def test_find_images_detects_content_and_skips_symlink_cycles(tmp_path, write_image):
    for name in ("b/2.PNG", "a/1.dat", "a/.hidden.png", "__MACOSX/1.png"):
        write_image(tmp_path / name)
    (tmp_path / "a/notes.txt").write_text("BMW photos")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert find_images([tmp_path]) == [tmp_path / "a/1.dat", tmp_path / "b/2.PNG"]
    with pytest.raises(FileNotFoundError, match="nothing"):
        find_images([tmp_path / "nothing"])


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
@pytest.mark.parametrize("side", [12_000, 100_000])
def test_oversized_image_raises_under_memory_limit(tmp_path, write_image, side):
    path = tmp_path / "huge.png"
    write_image(path)
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    script = """
import resource, sys
from fvr_keras.data.images import read_images
assert not {"keras", "tensorflow", "sklearn"} & set(sys.modules)
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 300_000_000,) * 2)
read_images(sys.argv[1:], (32, 32, 3))
"""
    result = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert "huge.png: an image may have at most 120,000,000 pixels" in result.stderr
