import os
import shutil
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest

from fvr_keras.data import load, load_held_out
from fvr_keras.data.images import find_images, read_images
from fvr_keras.data.splits import fingerprint


@pytest.fixture
def write_tree(write_image):
    def write_tree(root, counts, **options):
        for directory, count in counts.items():
            for i in range(count):
                write_image(root / directory / f"{i}.png", **options)
        return root

    return write_tree


def test_unsplit_directory_gets_stratified_test_split(tmp_path, write_tree, get_label_names):
    data = load(write_tree(tmp_path, {"car": 10, "train": 5, "tram": 1}))
    assert get_label_names(data, data.test) == ["car", "car", "train"]
    assert (len(data.train), data.validation, data.input_shape) == (13, None, (12, 12, 3))
    assert len(load_held_out(tmp_path)) == 16


@pytest.mark.parametrize("name", ["val", "valid", "Validation", "test"])
def test_class_missing_from_split_keeps_ids(tmp_path, write_tree, name):
    data = load(write_tree(tmp_path, {"train/a": 1, "train/b": 1, "train/c": 1, f"{name}/c": 2}))
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == ([0, 1, 2], [2, 2])
    assert data.validation is None


def test_train_validation_and_test_directories_are_read(tmp_path, write_tree):
    data = load(write_tree(tmp_path, {"train/a": 2, "train/b": 1, "val/a": 2, "test/b": 1}))
    assert (len(data.train), len(data.validation), len(data.test)) == (3, 2, 1)


def test_fingerprint_ignores_system_files_links_and_location(tmp_path, write_tree, write_image):
    clean = write_tree(tmp_path / "clean", {"café au lait": 5, "猫": 5})
    messy = tmp_path / "unzipped/messy"
    shutil.copytree(clean / "café au lait", messy / unicodedata.normalize("NFD", "café au lait"))
    (messy / "猫").symlink_to(clean / "猫")
    expected = fingerprint(load(clean))
    for name in (".DS_Store", "猫/._0.png", "猫/Thumbs.db", "README.md"):
        (messy / name).write_text("ignored")
    for name in ("../__MACOSX/a/0.png", ".ipynb_checkpoints/0.png", "猫/.ipynb_checkpoints/0.png"):
        write_image(messy / name)
    assert fingerprint(load(messy.parent)) == expected


def test_fingerprint_detects_replaced_file(tmp_path, write_tree, write_image):
    before = fingerprint(load(write_tree(tmp_path / "here", {"a": 3, "b": 3}), image_size=80))
    moved = (tmp_path / "here").rename(tmp_path / "there")
    assert fingerprint(load(moved, image_size=80)) == before
    write_image(moved / "a/0.png")
    assert fingerprint(load(moved, image_size=80)) != before


@pytest.mark.parametrize("size", [12, 80])
def test_duplicates_stay_in_one_split(tmp_path, write_tree, size):
    for path in find_images([write_tree(tmp_path, {"a": 10, "b": 10})]):
        shutil.copy(path, path.with_stem(f"{path.stem} copy"))
    data = load(tmp_path, image_size=size)
    train, test = ({x.tobytes() for x in s.read(slice(None))[0]} for s in (data.train, data.test))
    assert len(data.test) == 8
    assert not train & test


def test_read_images_matches_evaluation_for_mixed_sizes(tmp_path, write_tree):
    write_tree(tmp_path, {"a": 2}, size=(300, 400), format="JPEG")
    write_tree(tmp_path, {"b": 1}, size=(90, 50))
    inputs, _ = load_held_out(tmp_path).read(slice(None))
    np.testing.assert_array_equal(inputs, read_images(find_images([tmp_path]), (224, 224, 3)))


def test_single_class_is_matched_by_name(tmp_path, write_tree):
    write_tree(tmp_path, {"test/dog": 2})
    assert load_held_out(tmp_path, class_names=["cat", "dog"]).labels.tolist() == [1, 1]


def test_all_invalid_files_are_reported_together(tmp_path, write_tree):
    write_tree(tmp_path, {"train/a": 2, "train/b": 2, "test/a": 2}, size=(64, 64), format="JPEG")
    truncated = tmp_path / "test/a/1.png"
    truncated.write_bytes(truncated.read_bytes()[:1200])
    (tmp_path / "train/a/empty.jpg").touch()
    (tmp_path / "train/b/page.jpg").write_text("<html>")
    (tmp_path / "train/b/link.jpg").symlink_to("gone")
    with pytest.raises(ValueError, match="Found 4") as error:
        load(tmp_path)
    for name in ("1.png: image file is truncated", "empty.jpg", "page.jpg", "link.jpg"):
        assert name in str(error.value)


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({".": 1, "a": 2, "b": 2}, "directory of its class"),
        ({"train/a": 2, "train/b": 2, "test": 2}, "directory of its class"),
        ({"train/a": 1, "val/a": 1, "valid/a": 1}, "one validation set"),
        ({"train/steam": 1, "car/red": 1}, "a split or a class"),
        ({"seg_train/a": 2, "seg_test/a": 2}, "splits or classes"),
        ({"fold1/a": 2, "fold2/a": 2}, "splits or classes"),
        ({"train/a": 1, "test/a": 1, "later/a": 1}, "a split or a class"),
        ({"a": 2, "a/test": 1, "b": 2}, "directory of a split"),
        ({"a": 2, "b": 2, "unlabeled": 2}, "missing label"),
        ({"train/a": 1, "train/b": 1, "test/unknown": 1}, "not a training class"),
        ({"train/Cat": 1, "train/dog": 1, "test/cat": 1, "test/dog": 1}, "'Cat' and 'cat'"),
        ({"train/0": 1, "train/1": 1, "test/00": 1, "test/01": 1}, "'0' and '00'"),
        ({"a": 1, "b": 1}, "two or more different examples"),
    ],
)
def test_ambiguous_directory_layout_raises(tmp_path, write_tree, counts, message):
    with pytest.raises(ValueError, match=message):
        load(write_tree(tmp_path, counts))


def test_mistyped_path_gets_suggestions(tmp_path, write_tree):
    write_tree(tmp_path, {"flowers/a": 1})
    with pytest.raises(FileNotFoundError, match=r"Did you mean '.*flowers'"):
        load(tmp_path / "flowrs/train")


def test_class_names_can_contain_split_words(tmp_path, write_tree):
    assert load(write_tree(tmp_path, {"bullet train": 3, "test tube": 3})).num_classes == 2


def test_skipped_files_and_directories_are_reported(tmp_path, write_tree, write_image, caplog):
    write_tree(tmp_path, {"train/a": 3, "train/b": 3})
    (tmp_path / "train/c").mkdir()
    load(tmp_path)
    assert f"Not read: {str(Path('train/c'))!r}" in caplog.text
    write_image(tmp_path / "train/a/old.tga", format="TGA")
    with pytest.raises(ValueError, match=r"old\.tga: not an image in one of"):
        load(tmp_path)
    (tmp_path / "test").symlink_to("unmounted")
    with pytest.raises(FileNotFoundError, match="links to a missing directory"):
        load(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such a name")
def test_non_utf8_class_name_raises(tmp_path, write_tree):
    with pytest.raises(ValueError, match="UTF-8"):
        load(write_tree(tmp_path, {os.fsdecode(b"caf\xe9"): 3, "tea": 3}))


def test_class_absent_from_training_raises(tmp_path, write_tree):
    with pytest.raises(ValueError, match=r"'birds', which no training example has.*'bird'"):
        load(
            write_tree(tmp_path, {"train/bird": 2, "train/cat": 2, "test/birds": 1, "test/cat": 1})
        )


@pytest.mark.parametrize(
    "pattern",
    [
        "{split_name}/{split_name}/{label}/{i}",
        "{label}/{split_name}/{i}",
        "{label}/{split_name}_{i}",
        "{split_name}Set/{label}/{i}",
    ],
)
def test_splits_are_inferred_from_paths(tmp_path, write_image, get_label_names, pattern):
    for i in range(8):
        name = pattern.format(split_name="train" if i < 5 else "test", label="ab"[i % 2], i=i)
        write_image(tmp_path / f"{name}.png")
    data = load(tmp_path)
    assert (get_label_names(data, data.test), data.has_random_test_split) == (
        ["a", "b", "b"],
        False,
    )


@pytest.mark.parametrize(
    "lists",
    [
        {"test.txt": "a/0.png 0\nb/4.png 1\n"},
        {"meta/train.txt": "a/1\na/2\na/3\na/4\nb/0\nb/1\nb/2\nb/3", "meta/test.txt": "a/0\nb/4"},
        {"val.json": '{"a": ["a/0"], "b": ["b/4"]}'},
    ],
)
def test_split_files_are_used(tmp_path, write_tree, lists):
    write_tree(tmp_path, {"a": 5, "b": 5})
    (tmp_path / "meta").mkdir()
    for name, text in lists.items():
        (tmp_path / name).write_text(text)
    data = load(tmp_path)
    assert data.test.names == [str(tmp_path / "a/0.png"), str(tmp_path / "b/4.png")]
    assert len(data.train) == 8


def test_split_table_in_directory_raises(tmp_path, write_tree):
    write_tree(tmp_path, {"a": 5, "b": 5})
    (tmp_path / "info.csv").write_text("file,set\na/0.png,train\nb/0.png,test")
    with pytest.raises(ValueError, match=r"info\.csv may hold splits"):
        load(tmp_path)


@pytest.mark.parametrize("subdirectory", ["", "pets"])
def test_preview_image_is_skipped(tmp_path, write_tree, write_image, subdirectory):
    expected = fingerprint(load(write_tree(tmp_path / subdirectory, {"a": 5, "b": 5})))
    write_image(tmp_path / "preview.jpg")
    assert fingerprint(load(tmp_path)) == expected
