"""Split stability as data grows, and removal of held-out duplicates from training."""

import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from fvr_keras.data import load
from fvr_keras.data.splits import hold_out, select_test_fold
from fvr_keras.training.data_setup import load_source
from fvr_keras.training.settings import Settings

X = np.random.default_rng(0).integers(0, 256, (200, 6, 6, 1), np.uint8)
Y = np.arange(200) % 4


def get_contents(split):
    return {x.tobytes() for x in split.read(slice(None))[0]}


def load_arrays(directory, **arrays):
    np.savez(directory / "data.npz", **arrays)
    return load(directory / "data.npz")


@given(st.integers(0, 99), st.booleans())
def test_adding_one_example_barely_changes_splits(tmp_path_factory, seed, as_vectors):
    order = np.random.default_rng(seed).permutation(161)
    x = X.reshape(200, -1) if as_vectors else X
    before, after = (
        load_arrays(tmp_path_factory.mktemp("data"), x=x[rows], y=Y[rows])
        for rows in (np.arange(160), order)
    )
    assert len(before.test) == 32
    assert len(get_contents(before.test) - get_contents(after.test)) <= 1
    first, second = (hold_out(data.train, 0.25, seed)[1] for data in (before, after))
    assert len(get_contents(first) - get_contents(second)) <= 2
    first, second = (select_test_fold(data, 2).test for data in (before, after))
    assert len(get_contents(first) - get_contents(second)) <= 5


def test_split_is_independent_of_names_format_and_size(tmp_path, write_image):
    for i in range(40):
        write_image(tmp_path / f"one/{i % 2}/{i}.png", X[i, ..., 0])
        write_image(tmp_path / f"two/{i % 2}/{99 - i}.bmp", X[i, ..., 0], format="BMP")
    one, two = load(tmp_path / "one").test, load(tmp_path / "two", image_size=70).test
    assert set(one.keys[one.rows]) == set(two.keys[two.rows])


@pytest.mark.parametrize("name", ["groups", "subject_id"])
def test_groups_are_never_divided_between_splits(tmp_path, name):
    subjects = np.arange(200) // 5
    data = load_arrays(tmp_path, x=X, y=subjects % 4, **{name: subjects})
    for fold in range(5):
        rotated = select_test_fold(data, fold)
        splits = [*hold_out(rotated.train, 0.2, fold), rotated.test]
        assert sum(len(set(subjects[split.rows])) for split in splits) == 40


def test_group_in_two_given_splits_raises(tmp_path):
    split_names = np.where(np.arange(200) < 148, "train", "test")
    with pytest.raises(ValueError, match="group must be in one split"):
        load_arrays(tmp_path, x=X, y=Y, split=split_names, patient=np.arange(200) // 5)


@pytest.mark.parametrize("as_vectors", [False, True])
def test_held_out_duplicates_are_removed_from_training(tmp_path, caplog, as_vectors):
    x = X.reshape(200, -1) if as_vectors else X
    held_out = {"x_val": x[150:170], "y_val": Y[150:170], "x_test": x[165:], "y_test": Y[165:]}
    data = load_arrays(tmp_path, x_train=x[:180], y_train=Y[:180], **held_out)
    assert [len(split) for split in data.splits.values()] == [150, 15, 35]
    assert "copies of test examples: 15" in caplog.text


def test_duplicate_table_rows_are_kept(tmp_path):
    x = X[:, 0, :2, 0] > 128
    data = load_arrays(tmp_path, x_train=x[:150], y_train=Y[:150], x_test=x[150:], y_test=Y[150:])
    assert len(data.train) == 150


@pytest.mark.parametrize("resave", [False, True])
def test_test_directory_duplicating_train_raises(tmp_path, write_image, resave):
    for i in range(6):
        write_image(tmp_path / f"train/{i % 2}/{i}.png")
    for path in shutil.copytree(tmp_path / "train", tmp_path / "test").glob("*/*"):
        if resave:
            Image.open(path).save(path, "TIFF")
    with pytest.raises(ValueError, match=r"6 of the 6 training examples .* in the test split too"):
        load(tmp_path)


@pytest.mark.parametrize(
    "arrays",
    [{"split": np.where(Y.cumsum() > 250, "test", "train")}, {"is_test": Y.cumsum() > 250}],
)
def test_archive_split_array_is_used(tmp_path, arrays):
    assert load_arrays(tmp_path, x=X, y=Y, **arrays).test.rows.tolist() == list(range(167, 200))


@pytest.mark.parametrize("arrays", [{"test_idx": np.arange(40)}, {"fold": Y}, {"dev": X[:9]}])
def test_ambiguous_archive_split_raises(tmp_path, arrays):
    with pytest.raises(ValueError, match="looks like a split"):
        load_arrays(tmp_path, x=X, y=Y, **arrays)


@settings(max_examples=15, derandomize=True)
@given(st.integers(0, 99), st.integers(2, 12), st.integers(1, 100))
def test_repeated_rows_keep_the_leak_check_on(tmp_path_factory, seed, width, repeat_count):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(200, width))
    train = np.r_[:160, rng.integers(150, size=repeat_count)]
    test = np.r_[150:200, 190:200]
    directory = tmp_path_factory.mktemp("data")
    data = load_arrays(
        directory, x_train=x[train], y_train=Y[train], x_test=x[test], y_test=Y[test]
    )
    assert len(data.train) == 150 + repeat_count
    assert not get_contents(data.train) & get_contents(data.test)


def test_oversampled_rows_stay_in_one_drawn_split(tmp_path):
    rows = np.r_[:200, np.arange(0, 20, 4).repeat(30)]
    data = load_arrays(tmp_path, x=X.reshape(200, -1)[rows], y=Y[rows])
    assert not get_contents(data.train) & get_contents(data.test)


def test_one_hot_rows_of_separate_test_data_are_not_copies(tmp_path):
    x = np.eye(10)[X[:, 0, 0, 0] % 10]
    np.savez(tmp_path / "train.npz", x=x[:150], y=Y[:150])
    np.savez(tmp_path / "test.npz", x=x[150:], y=Y[150:])
    data = load_source(Settings(str(tmp_path / "train.npz"), test_data=str(tmp_path / "test.npz")))
    assert (len(data.train), len(data.test)) == (len(load(tmp_path / "train.npz").train), 50)
