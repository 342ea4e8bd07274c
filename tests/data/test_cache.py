import os
import threading

import numpy as np
import pytest
from PIL import Image

from fvr_keras.data import images, load, masks
from fvr_keras.data.cache import THREAD_POOL, EncodedFiles, ScanCache, map_in_threads
from fvr_keras.data.splits import fingerprint
from fvr_keras.training.engine import Engine
from fvr_keras.training.settings import Settings


def write_dataset(directory, kind):
    random = np.random.default_rng(0)
    for index in range(10):
        files = {"images" if kind == "masks" else "ab"[index % 2]: random.random((70, 70, 3)) * 255}
        if kind == "masks":
            files["masks"] = np.eye(3)[random.integers(3, size=(70, 70))] * 200
        for name, pixels in files.items():
            (directory / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype("uint8")).save(directory / name / f"{index}.png")
    if kind == "masks":
        (directory / "classes.txt").write_text("200 0 0 red\n0 200 0 green\n0 0 200 blue\n")
    return str(directory)


@pytest.fixture
def scanned_files(monkeypatch):
    files = []
    for decoder in (images._ImageDecoder, masks._MaskDecoder):

        def extract_metadata(self, data, *rest, original=decoder.extract_metadata):
            files.append(data)
            return original(self, data, *rest)

        monkeypatch.setattr(decoder, "extract_metadata", extract_metadata)
    return files


@pytest.mark.parametrize("kind", ["classes", "masks"])
def test_cached_scan_gives_same_data_without_rescanning(tmp_path, scanned_files, kind):
    data, scan_cache = write_dataset(tmp_path / "data", kind), ScanCache()
    with scan_cache.set_active():
        first = load(data)
    scan_cache.save(tmp_path)
    scanned_files.clear()
    with ScanCache([tmp_path]).set_active():
        second = load(data)
    assert not scanned_files
    assert (fingerprint(second), second.class_names) == (fingerprint(first), first.class_names)
    np.testing.assert_equal(second.test.read(slice(None)), first.test.read(slice(None)))


def test_reading_images_in_every_pool_thread_does_not_deadlock(tmp_path, write_image):
    paths = [tmp_path / f"{i}.png" for i in range(8)]
    expected = np.stack([write_image(path) for path in paths])
    thread_count = os.process_cpu_count()
    barrier = threading.Barrier(thread_count)

    def read_all(_):
        barrier.wait(timeout=30)
        pixels = images.Images(EncodedFiles.from_paths(paths))[:]
        return pixels, list(map_in_threads(abs, [-1, -2]))

    for pixels, mapped in THREAD_POOL.map(read_all, range(thread_count), timeout=60):
        np.testing.assert_array_equal(pixels, expected)
        assert mapped == [1, 2]


@pytest.mark.usefixtures("small_networks")
@pytest.mark.parametrize("output_directory", ["run", None])
def test_repeated_run_rescans_only_changed_files(
    tmp_path, scanned_files, monkeypatch, output_directory
):
    monkeypatch.chdir(tmp_path)
    settings = Settings(
        write_dataset(tmp_path / "data", "classes"), "convnet", epochs=1, augmentation=()
    )
    Engine(quiet=True).run_trial(settings, output_directory)
    scanned_files.clear()
    Engine().prepare(settings, output_directory)
    assert not scanned_files
    (tmp_path / "data/a/0.png").write_bytes((tmp_path / "data/a/0.png").read_bytes()[:200])
    with pytest.raises(ValueError, match=r"0\.png"):
        Engine().prepare(settings, output_directory)
