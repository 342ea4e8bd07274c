"""Unread files, the options that resolve them, and Roboflow exports."""

import json
import logging
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from fvr_keras.data import load, load_held_out
from fvr_keras.data.decoding import Decoding
from fvr_keras.data.readers.path_resolution import resolve_image_paths
from fvr_keras.training.data_setup import load_source
from fvr_keras.training.settings import Settings

NAMES = [f"{'ab'[number % 2]}/img_{number:03}.png" for number in range(1, 13)]
TRAIN, TEST = NAMES[:8], NAMES[8:]


def get_numbers(split):
    return sorted(int(Path(split.names[row]).stem[-3:]) for row in split.rows)


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def write_noise(path, seed, shape=(12, 12, 3), high=256):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(high, size=shape, dtype="u1")).save(path)


def write_classes(root):
    for seed, name in enumerate(NAMES):
        write_noise(root / name, seed)
    return root


@pytest.fixture
def root(tmp_path):
    return write_classes(tmp_path / "data")


SPLIT_FILES = {
    "train_test_split.yaml": f"train: {list(range(1, 9))}\ntest: [009, 010, 011, 012]\nseed: 1",
    "config.yml": f"data:\n  train_ids: {TRAIN}\n  test_ids: {TEST}",
    "splits.json": json.dumps({"train": TRAIN, "val": TEST}),
    "info.json": json.dumps(dict.fromkeys(TRAIN, "train") | dict.fromkeys(TEST, "test")),
    "extra/deep/test.txt": "\n".join(TEST),
    "extra/test.csv": "\n".join(["path", *TEST]),
    "test.list": "\n".join(Path(name).stem for name in TEST),
    "assignment.txt": "".join(f"{n} {'test' if n in TEST else 'train'}\n" for n in NAMES),
    "meta.csv": "file,is_test\n" + "".join(f"{name},{name in TEST}\n" for name in NAMES),
}


@pytest.mark.parametrize("name", SPLIT_FILES)
def test_unread_split_file_raises_and_the_option_applies_it(root, name):
    write_text(root / name, SPLIT_FILES[name])
    with pytest.raises(ValueError, match=f"--split-file .*{Path(name).name}"):
        load(root)
    data = load_source(Settings(str(root), split_file=name))
    assert (get_numbers(data.train), get_numbers(data.test)) == ([*range(1, 9)], [9, 10, 11, 12])
    assert load(root, split_file="none").has_random_test_split


@settings(max_examples=10, derandomize=True)
@given(st.sets(st.integers(3, 12), min_size=1), st.sampled_from(["yaml", "json"]))
def test_split_file_selects_exactly_the_listed_numbers(tmp_path_factory, test_numbers, suffix):
    root = write_classes(tmp_path_factory.mktemp("data"))
    write_text(root / f"split.{suffix}", json.dumps({"test": [*test_numbers]}))
    data = load(root, split_file=f"split.{suffix}")
    assert get_numbers(data.test) == sorted(test_numbers)
    assert len(data.train) == 12 - len(test_numbers)


@pytest.mark.parametrize("name", ["setid.mat", "labels.xlsx", "labels.csv", "folds/0_a.txt"])
def test_file_that_may_hold_splits_or_labels_raises(root, name):
    write_text(root / name, "\n".join(["path,label", *(f"{name},x" for name in NAMES)]))
    with pytest.raises(ValueError, match=f"{Path(name).name} may hold splits or labels"):
        load(root)
    released = Decoding.from_json({"levels": None, "legacy": False})
    assert len(load(root, decoding=released).train) == 10


def test_documentation_is_reported_without_a_warning(root, caplog):
    for name in ("README.md", "LICENSE.txt", "classes.txt"):
        write_text(root / name, "\n".join(["train test", *NAMES]))
    with caplog.at_level(logging.INFO, "fvr_keras"):
        load(root)
    message = "Read data: 12 train examples. Not read: 'LICENSE.txt', 'README.md', 'classes.txt'."
    assert [(record.levelname, record.message) for record in caplog.records] == [("INFO", message)]


@pytest.mark.parametrize("name", ["labels.txt", "train.py", "train_config.yaml", "a/img_002.xml"])
def test_unrelated_file_is_reported_but_accepted(root, caplog, name):
    write_text(root / name, "0 a\n1 b\nepochs: 10")
    assert len(load(root).train) == 10
    assert Path(name).name in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("test: [0, 1]", "must name an image and its split. Received: '0'"),
        ("train: [1, 2]\ntest: [2]", "must be in one split"),
        ("query: [1, 2]", "must list the images of val or test"),
        ("test: [1", "valid JSON or YAML"),
    ],
)
def test_invalid_split_file_raises(root, text, message):
    with pytest.raises(ValueError, match=message):
        load(root, split_file=str(write_text(root / "split.yaml", text)))


def test_misspelled_split_in_a_list_raises(root):
    write_text(root / "list.txt", "img_001 test\nimg_002 tset")
    with pytest.raises(ValueError, match="and its split"):
        load(root, split_file="list.txt")


def test_images_outside_a_train_list_are_not_trained_on(root):
    write_text(root / "train.txt", "\n".join(TRAIN))
    data = load(root, split_file="train.txt")
    assert sorted(get_numbers(data.train) + get_numbers(data.test)) == [*range(1, 9)]


def test_split_file_divides_a_train_directory(tmp_path):
    write_classes(tmp_path / "train")
    write_noise(tmp_path / "test/a/100.png", 100)
    write_text(tmp_path / "split.yaml", "val: [1, 2]")
    data = load(tmp_path, split_file="split.yaml")
    assert [len(split) for split in data.splits.values()] == [10, 2, 1]


def test_split_file_can_give_only_groups(root):
    rows = (f"{name},{row % 2}{row // 6}\n" for row, name in enumerate(NAMES))
    write_text(root / "meta.csv", "file,farm\n" + "".join(rows))
    data = load(root, split_file="meta.csv", group_column="farm")
    assert get_numbers(data.test) in ([1, 3, 5], [2, 4, 6], [7, 9, 11], [8, 10, 12])


def test_split_file_beside_a_manifest_raises_and_applies(root):
    path = write_text(root / "all.csv", "path,label\n" + "".join(f"{n},{n[0]}\n" for n in NAMES))
    write_text(root / "test.txt", "\n".join(TEST))
    with pytest.raises(ValueError, match=r"--split-file test\.txt"):
        load(path)
    assert get_numbers(load(path, split_file="test.txt").test) == [9, 10, 11, 12]


@pytest.fixture
def manifest(root):
    rows = [
        f"{name},{name[0]},{'xy'[row % 4 // 2]},{'test' if row > 7 else 'train'},"
        f"{'test' if row < 2 else 'train'},{row % 2}{row // 6}\n"
        for row, name in enumerate(NAMES)
    ]
    return write_text(root / "list.csv", "path,breed,coat,first,second,farm\n" + "".join(rows))


def test_column_options_resolve_each_ambiguity(manifest, caplog):
    with pytest.raises(ValueError, match=r"list\.csv .* --label-column"):
        load(manifest)
    with pytest.raises(ValueError, match=r"list\.csv .* --split-column"):
        load(manifest, label_column="coat")
    data = load(manifest, label_column="coat", split_column="second")
    assert (data.class_names, get_numbers(data.test)) == (("x", "y"), [1, 2])
    assert "labels from 'coat', splits from 'second'. Not read: 'column breed'" in caplog.text
    data = load(manifest, label_column="Breed", split_column="none", group_column="farm")
    assert get_numbers(data.test) in ([1, 3, 5], [2, 4, 6], [7, 9, 11], [8, 10, 12])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label_column": "bred"}, "--label-column must be .*'breed'.*Received: 'bred'"),
        ({"label_column": "coat", "split_column": "farm"}, "must be train, val or test"),
        ({"label_column": "coat", "split_column": "first", "masks_directory": "a"}, "not apply"),
    ],
)
def test_invalid_option_raises(manifest, options, message):
    with pytest.raises(ValueError, match=message):
        load(manifest, **options)


def test_archive_arrays_are_selected_by_the_column_options(tmp_path):
    x, sites = np.random.default_rng(0).normal(size=(50, 3)), np.arange(50) // 5
    np.savez(tmp_path / "data.npz", x=x, y=sites % 2, site=sites, fold=sites % 3)
    data = load(tmp_path / "data.npz", split_column="none", group_column="site")
    assert not set(sites[data.test.rows]) & set(sites[data.train.rows])


def write_scenes(root, images, class_counts):
    """Writes masks of independent random pixels, with `class_counts[directory]` values."""
    for number in range(5):
        write_noise(root / images / f"{number}.png", [number, *images.encode()])
        for directory, count in class_counts.items():
            write_noise(root / directory / f"{number}.png", number, (12, 12), count)


@pytest.mark.parametrize(
    ("images", "masks"),
    [("train_images", "train_masks"), ("images", "masks_v2"), ("photos", "ground_truth")],
)
def test_noisy_masks_are_not_a_class(tmp_path, images, masks):
    write_scenes(tmp_path, images, {masks: 60})
    assert load(tmp_path).task == "segmentation"


@pytest.mark.parametrize(
    ("first", "second"),
    [("masks", "labels"), ("masks", "expert"), ("masks_a", "masks_b"), ("alice", "bob")],
)
@pytest.mark.parametrize("pattern", ["{name}", "{split}/{name}", "{split}_{name}"])
def test_two_mask_directories_need_the_option(tmp_path, first, second, pattern):
    for split in ("test", "train"):
        images, coarse, fine = (
            pattern.format(split=split, name=n) for n in ("images", first, second)
        )
        write_scenes(tmp_path, images, {coarse: 2, fine: 3})
    with pytest.raises(ValueError, match=r"may hold the masks .* --masks-directory"):
        load(tmp_path)
    assert load(tmp_path, masks_directory=coarse).num_classes == 2
    assert load(tmp_path, masks_directory=fine).num_classes == 3


def test_nested_mask_directory_is_selected_by_its_path(tmp_path):
    write_scenes(tmp_path, "images", {"masks": 2, "annotations/masks": 3})
    with pytest.raises(ValueError, match="annotations' may hold the masks"):
        load(tmp_path)
    assert load(tmp_path, masks_directory="annotations/masks").num_classes == 3


def test_masks_in_a_directory_of_any_name_need_the_option(tmp_path):
    write_scenes(tmp_path, "a", {"b": 3})
    with pytest.raises(ValueError, match="--masks-directory"):
        load(tmp_path)
    assert load(tmp_path, masks_directory="b").class_names == ("0", "1", "2")
    assert load(tmp_path, masks_directory="none").class_names == ("a", "b")


def write_roboflow_export(root, class_names):
    for split, numbers in {"train": range(6), "valid": (6, 7), "test": (8, 9, 10)}.items():
        rows = [f"filename, {', '.join(class_names)}"]
        for number in numbers:
            write_noise(root / split / f"x_jpg.rf.{number:03}.jpg", number)
            rows.append(f"x_jpg.rf.{number:03}.jpg, {number % 2}, {1 - number % 2}, 0")
        write_text(root / split / "_classes.csv", "\n".join(rows))
    write_text(root / "README.roboflow.txt", "train valid test")


@pytest.mark.parametrize("class_names", [("ripe", "unripe", "Unlabeled"), ("train", "target", "x")])
def test_roboflow_export_is_read(tmp_path, get_label_names, class_names):
    write_roboflow_export(tmp_path / "export", class_names)
    data = load(tmp_path)
    assert [len(split) for split in data.splits.values()] == [6, 2, 3]
    assert get_label_names(data, data.test) == [class_names[i] for i in (1, 0, 1)]
    assert len(load_held_out(tmp_path / "export/test")) == 3
    shutil.rmtree(tmp_path / "export/valid")
    shutil.rmtree(tmp_path / "export/test")
    assert load(tmp_path / "export").has_random_test_split


def test_roboflow_row_with_two_labels_raises(tmp_path):
    write_roboflow_export(tmp_path, "abc")
    write_text(tmp_path / "valid/_classes.csv", "filename,a,b\nx_jpg.rf.006.jpg,1,1")
    with pytest.raises(ValueError, match=r"_classes\.csv must have a 1 in exactly one"):
        load(tmp_path)


@pytest.mark.parametrize("pattern", ["p{}/scan.png", "scan.png"])
def test_shared_file_name_resolves_in_linear_time(tmp_path, pattern):
    seconds = []
    for count in (250, 2000):
        root = tmp_path / str(count)
        expected = [write_text(root / f"images/p{row}/scan.png", "") for row in range(count)]
        cells, hints = map(pattern.format, range(count)), [(f"p{row}",) for row in range(count)]
        start = time.process_time()
        assert resolve_image_paths(root / "list.csv", list(cells), hints) == expected
        seconds.append(time.process_time() - start)
    assert seconds[1] < 24 * max(seconds[0], 0.02)  # Quadratic growth is a factor of 64.
