"""Resized and recompressed copies of photos, and images that only resemble each other."""

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from fvr_keras.data import leakage, load, load_held_out, near_duplicates
from fvr_keras.data.cache import ScanCache
from fvr_keras.data.decoding import Decoding
from fvr_keras.data.splits import fingerprint, hold_out, select_test_fold
from fvr_keras.training.data_setup import load_source
from fvr_keras.training.settings import Settings


def create_photo(seed, size=(160, 120)):
    """Returns a sum of noise at three scales, whose spectrum resembles a photo's."""
    rng = np.random.default_rng(seed)
    layers = [
        cv2.resize(rng.normal(0, std, (side, side, 3)), size, interpolation=cv2.INTER_CUBIC)
        for side, std in ((4, 50), (12, 30), (40, 10))
    ]
    return Image.fromarray(np.clip(128 + sum(layers), 0, 255).astype(np.uint8))


def save_photo(path, seed, scale=1.0, quality=95):
    path.parent.mkdir(parents=True, exist_ok=True)
    create_photo(seed).resize((round(160 * scale), round(120 * scale))).save(path, quality=quality)


def count_clusters(images):
    thumbnails = [near_duplicates.create_thumbnail(np.atleast_3d(image)) for image in images]
    return len(set(near_duplicates.cluster_near_duplicates(np.array(thumbnails))))


@settings(max_examples=20, derandomize=True)
@given(
    st.integers(0, 999),
    st.floats(0.5, 2),
    st.integers(50, 100),
    st.sampled_from(["jpg", "webp", "png"]),
)
def test_copy_matches_only_its_original(tmp_path_factory, seed, scale, quality, suffix):
    path = tmp_path_factory.mktemp("copy") / f"copy.{suffix}"
    save_photo(path, seed, scale, quality)
    copy = np.asarray(Image.open(path))
    assert count_clusters([create_photo(seed), copy]) == 1
    assert count_clusters([create_photo(seed + 1), copy]) == 2


@pytest.fixture
def leaky_directory(tmp_path):
    """Ten training photos, and in train also copies of three of the four test photos."""
    for seed in range(14):
        save_photo(tmp_path / f"data/{'test' if seed < 4 else 'train'}/{seed % 2}/{seed}.jpg", seed)
    for seed, (scale, quality) in enumerate([(0.5, 90), (1, 50), (1.5, 75)]):
        save_photo(tmp_path / f"data/train/{seed % 2}/copy{seed}.jpg", seed, scale, quality)
    return tmp_path / "data"


def test_copies_of_test_photos_are_removed_from_training(leaky_directory, caplog):
    data = load(leaky_directory)
    assert (len(data.train), len(data.test)) == (10, 4)
    assert not any("copy" in data.train.names[row][-10:] for row in data.train.rows)
    assert "copies of test examples: 3" in caplog.text


def test_copies_of_separate_test_data_are_removed_from_training(leaky_directory):
    data = load_source(Settings(str(leaky_directory / "train"), test_data=str(leaky_directory)))
    assert not any("copy" in data.train.names[row][-10:] for row in data.train.rows)


def test_copies_of_seen_photos_are_excluded(leaky_directory):
    seen, split = load_held_out(leaky_directory), load_held_out(leaky_directory / "train")
    unseen = leakage.exclude_seen_examples(split, seen.keys, leakage.get_thumbnails(seen))
    assert (len(split), len(unseen)) == (13, 10)


def test_cached_scan_finds_the_same_copies(leaky_directory, tmp_path, monkeypatch):
    with (scan_cache := ScanCache()).set_active():
        expected = fingerprint(load(leaky_directory))
    scan_cache.save(tmp_path)
    monkeypatch.delattr(near_duplicates, "create_thumbnail")
    with ScanCache([tmp_path]).set_active():
        assert fingerprint(load(leaky_directory)) == expected


def test_decoding_of_a_released_run_keeps_copies(leaky_directory):
    decoding = Decoding.from_json({"levels": None, "legacy": False})
    assert len(load(leaky_directory, decoding=decoding).train) == 13


def test_copies_stay_in_one_drawn_split(tmp_path):
    for seed in range(20):
        save_photo(tmp_path / f"{seed % 2}/{seed:02}.jpg", seed)
        save_photo(tmp_path / f"{seed % 2}/{seed:02}.webp", seed, 0.7, 80)
    data = load(tmp_path)
    for fold in range(5):
        rotated = select_test_fold(data, fold)
        splits = [*hold_out(rotated.train, 0.25, fold), rotated.test]
        stems = [{split.names[row].rpartition(".")[0] for row in split.rows} for split in splits]
        assert sum(map(len, stems)) == 20


def test_copies_in_an_archive_are_removed_from_training(tmp_path):
    x = np.array([create_photo(seed, (64, 64)) for seed in range(12)]) / 255
    blurred = np.array(
        [cv2.blur(image, (2, 1), anchor=(0, 0)) / 8 + image * 7 / 8 for image in x[:4]]
    )
    y = np.arange(12) % 2
    np.savez(tmp_path / "data.npz", x_train=x, y_train=y, x_test=blurred, y_test=y[:4])
    assert load(tmp_path / "data.npz").train.rows.tolist() == list(range(4, 12))


def add_noise(pixels, std, seed):
    noise = np.random.default_rng(seed).normal(0, std, pixels.shape)
    return np.clip(pixels + noise, 0, 255).astype(np.uint8)


@pytest.mark.parametrize(
    ("pixels", "std", "count"),
    [
        (np.asarray(create_photo(0, (28, 28))), 1, 10),
        (np.full((64, 64), 100), 2, 10),
        (np.pad(np.full((23, 17), 120), ((9, 32), (30, 17))) + 60, 10, 10),
        (np.asarray(create_photo(0)), 3, 30),
    ],
    ids=["small", "flat", "noisy drawing", "fixed camera"],
)
def test_similar_images_are_not_copies(pixels, std, count):
    assert count_clusters([add_noise(pixels, std, seed) for seed in range(count)]) == count


def test_comparison_count_is_linear_when_all_hashes_are_equal(monkeypatch):
    counts = []

    def count_pairs(pairs):
        counts.append(pairs.shape[1])
        return np.zeros(pairs.shape[1], bool)

    monkeypatch.setattr(near_duplicates, "_is_same_photo", count_pairs)
    near_duplicates.find_similar_pairs(np.zeros((2000, 16, 16), np.uint8))
    assert 2000 <= sum(counts) <= 100 * 2000
