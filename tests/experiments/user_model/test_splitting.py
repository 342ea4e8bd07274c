import hypothesis
import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf
from hypothesis import strategies
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.datasets import make_blobs

from fvr_keras.experiments.user_model.cross_validation import Folds
from fvr_keras.training.regularizers.early_stopping import STOPPING_DATA

SEEDS = strategies.integers(0, 2**16)


def create_folds(x, y, test=None, groups=None, arguments=None, **options):
    """Each example's sample weight is its row index, which identifies it in any split."""
    arguments = {"sample_weight": np.arange(len(y)), **(arguments or {})}
    return Folds(x, y, test, groups, arguments, **options)


def list_splits(folds):
    return [
        (
            folds.get_fit_arguments(seed)["sample_weight"],
            folds.get_test_data(seed).chunks[0].weights,
        )
        for seed in range(folds.fold_count)
    ]


COPIED_INPUTS = {
    "images": lambda rng: rng.integers(256, size=(60, 4, 4)),
    "two measurements": lambda rng: rng.normal(size=(60, 2)),
    "counts": lambda rng: rng.integers(100, size=(60, 8)),
    "texts": lambda rng: np.array([f"review number {i}" for i in range(60)]),
    "sparse": lambda rng: scipy.sparse.random(60, 50, 0.3, "csr", rng=rng),
}


@pytest.mark.parametrize("create_inputs", COPIED_INPUTS.values(), ids=COPIED_INPUTS)
@hypothesis.given(seed=SEEDS)
def test_copies_stay_on_one_side(create_inputs, seed):
    rng = np.random.default_rng(seed)
    sources, labels = rng.integers(60, size=150), rng.integers(2, size=60)
    splits = list_splits(create_folds(create_inputs(rng)[sources], labels[sources]))
    assert sorted(np.concatenate([test for _, test in splits])) == list(range(150))
    for train, test in splits:
        assert len(train) + len(test) == 150
        assert not set(sources[train]) & set(sources[test])


DISCRETE_INPUTS = {
    "binary": lambda codes: codes % 2,
    "categories": lambda codes: codes,
    "standardized": lambda codes: (codes - 1.5) / 1.1,
    "one-hot": lambda codes: np.eye(4)[codes].reshape(len(codes), -1),
    "one ID": lambda codes: codes @ [1, 4, 16],
    "sorted": lambda codes: np.eye(4)[codes[np.lexsort(codes.T)]].reshape(len(codes), -1),
}


@pytest.mark.parametrize("encode", DISCRETE_INPUTS.values(), ids=DISCRETE_INPUTS)
def test_discrete_table_is_split_by_row(encode):
    x = encode(np.random.default_rng(0).integers(4, size=(640, 3)))
    patterns = np.unique(x, axis=0, return_inverse=True)[1].ravel()
    for train, test in list_splits(create_folds(x, patterns % 2)):
        assert len(train) + len(test) == 640
        assert np.isin(patterns[test], patterns[train]).mean() > 0.9


def test_equal_inputs_with_different_labels_are_not_copies():
    rng = np.random.default_rng(0)
    stores = rng.integers(30, size=600)
    folds = create_folds(rng.normal(size=(30, 3))[stores], rng.integers(2, size=600))
    for train, test in list_splits(folds):
        assert set(stores[test]) <= set(stores[train])


def test_copies_in_another_group_are_not_trained_on():
    x = np.random.default_rng(0).normal(size=(100, 4))
    x[50:60] = x[:10]
    groups = np.arange(100) // 2
    for train, test in list_splits(create_folds(x, np.zeros(100), groups=groups)):
        assert not set(groups[train]) & set(groups[test])
        assert not set(x[train, 0]) & set(x[test, 0])


def test_training_copies_of_test_examples_are_dropped():
    x, y = np.random.default_rng(0).normal(size=(100, 4)), np.arange(100) % 2
    fixed = create_folds(x[:80], y[:80], test=(x[70:], y[70:]))
    assert fixed.count_examples(0) == {"train": 70, "test": 30}
    rotating = create_folds(x[:80], y[:80], groups=np.arange(80), final_test=(x[70:], y[70:]))
    assert rotating.final_test_data.size == 30
    for folds in (fixed, rotating):
        assert folds.get_fit_arguments(None)["sample_weight"].tolist() == list(range(70))


def standardize_values(values, axis):
    return (values - values.mean(axis, keepdims=True)) / values.std(axis, keepdims=True)


WINDOW_FORMATS = {
    "exact": lambda windows: windows,
    "channels": lambda windows: np.stack([windows, 2 * windows], axis=-1),
    "tokens": lambda windows: (4 * windows).astype(int),
    "lags from new to old": lambda windows: windows[:, ::-1],
    "scaled by column": lambda windows: standardize_values(windows, 0),
    "noisy": lambda windows: windows + np.random.default_rng(0).normal(0, 0.02, windows.shape),
    "dict": lambda windows: {f"lag_{i}": column for i, column in enumerate(windows.T)},
    "data frame": pd.DataFrame,
}


@pytest.mark.parametrize("convert", WINDOW_FORMATS.values(), ids=WINDOW_FORMATS)
@hypothesis.settings(max_examples=4)
@hypothesis.given(seed=SEEDS, length=strategies.integers(12, 24), stride=strategies.integers(1, 6))
def test_no_training_window_overlaps_test_window(convert, seed, length, stride):
    rng = np.random.default_rng(seed)
    windows = sliding_window_view(rng.normal(size=400 * stride + length), length)[::stride][:400]
    splits = list_splits(create_folds(convert(windows), rng.integers(3, size=400)))
    assert sorted(np.concatenate([test for _, test in splits])) == list(range(400))
    for train, test in splits:
        assert stride * np.abs(train[:, None] - test).min() >= length
        assert len(train) >= 320 - 2 * length


@hypothesis.settings(max_examples=5)
@hypothesis.given(seed=SEEDS)
def test_shuffled_and_repeated_windows_are_reordered(seed):
    rng = np.random.default_rng(seed)
    starts = rng.permutation(np.r_[:300, :50])
    windows = sliding_window_view(rng.normal(size=309).cumsum(), 10)[starts]
    for train, test in list_splits(create_folds(windows, starts % 2)):
        assert np.abs(starts[train, None] - starts[test]).min() >= 10


def test_each_fold_has_range_of_each_recording():
    frames = np.random.default_rng(0).normal(size=(600, 4, 4, 1)).cumsum(axis=0)
    labels = np.arange(600) // 200
    for train, test in list_splits(create_folds(frames[:, :1].repeat(4, 1), labels)):
        assert np.bincount(labels[test]).tolist() == [40, 40, 40]
        assert np.count_nonzero(np.diff(test) > 1) == 2
        assert set(labels[train]) == {0, 1, 2}


@hypothesis.given(seed=SEEDS, width=strategies.integers(1, 30))
def test_independent_rows_sorted_by_class_lose_no_examples(seed, width):
    labels = np.arange(150) // 50
    x = np.random.default_rng(seed).normal(size=(150, width)) + 100 * labels[:, None]
    x[:, 0] = np.arange(150)  # A row ID.
    for train, test in list_splits(create_folds(x, labels)):
        assert (len(train), np.bincount(labels[test]).tolist()) == (120, [10, 10, 10])


def test_regression_rows_sorted_by_cluster_lose_no_examples():
    x, _ = make_blobs(600, 10, centers=6, shuffle=False, random_state=0)
    assert create_folds(x, x[:, 0]).count_examples(0) == {"train": 480, "test": 120}


def test_interleaved_test_windows_raise():
    windows = sliding_window_view(np.random.default_rng(0).normal(size=209), 10)
    y, rows = np.zeros(200), np.random.default_rng(0).permutation(200)
    with pytest.raises(ValueError, match="Split the series contiguously"):
        create_folds(windows[rows[:150]], y[:150], test=(windows[rows[150:]], y[150:]))
    folds = create_folds(windows[:150], y[:150], test=(windows[150:], y[150:]))
    assert folds.count_examples(0) == {"train": 150, "test": 50}


@pytest.mark.parametrize("fraction", [0.1, 0.25, 0.33])
def test_counts_match_keras_validation_split(fraction):
    x, y = np.random.default_rng(0).normal(size=(103, 4)), np.arange(103) % 2
    folds = create_folds(x, y, arguments={"validation_split": fraction})
    arguments = folds.get_fit_arguments(0)
    rows = create_folds(x, y).get_fit_arguments(0)["sample_weight"]
    train_validation_split = keras.src.trainers.data_adapters.array_slicing.train_validation_split
    train, validation = train_validation_split(rows, fraction)
    np.testing.assert_array_equal(arguments["sample_weight"], train)
    np.testing.assert_array_equal(arguments["validation_data"][2], validation)
    expected = {"train": len(train), "validation": len(validation), "test": 21}
    assert folds.count_examples(0) == expected


@pytest.mark.parametrize("arguments", [{}, {"shuffle": False}, {"validation_split": 0.17}], ids=str)
@pytest.mark.parametrize("has_test_data", [False, True])
@pytest.mark.parametrize("dependency", ["groups", "copies", "windows"])
def test_early_stopping_monitors_independent_examples(dependency, has_test_data, arguments):
    rng = np.random.default_rng(0)
    sources = rng.permutation(300) // (1 if dependency == "windows" else 5)
    x = {
        "groups": rng.normal(size=(300, 10)),
        "copies": rng.normal(size=(60, 10))[sources % 60],
        "windows": sliding_window_view(rng.normal(size=309), 10)[sources],
    }[dependency]
    test = (rng.normal(size=(20, 10)), np.zeros(20)) if has_test_data else None
    groups = sources if dependency == "groups" else None
    folds = create_folds(x, sources % 2, test, groups, arguments)
    actual = folds.get_fit_arguments(1, stops_early=True)
    train, held_out = actual["sample_weight"], actual[STOPPING_DATA][2]
    min_distance = 10 if dependency == "windows" else 1
    assert np.abs(sources[train, None] - sources[held_out]).min() >= min_distance
    assert 0.12 < len(held_out) / (len(train) + len(held_out)) < 0.2
    if not has_test_data:
        assert not {*train, *held_out} & {*folds.get_test_data(1).chunks[0].weights}


def test_holdout_tests_every_seed_on_one_fold():
    folds = create_folds(np.arange(100.0)[:, None], np.arange(100) % 2).with_fold_count(10, True)
    assert len({tuple(test) for _, test in list_splits(folds)}) == 1
    assert folds.count_examples(3) == {"train": 90, "test": 10}


def test_shuffled_dataset_that_drops_its_remainder_is_split():
    x = np.random.default_rng(0).normal(size=(70, 4)).astype("float32")
    dataset = tf.data.Dataset.from_tensor_slices((x, np.arange(70) % 2)).shuffle(70)
    folds = Folds(dataset.batch(16, drop_remainder=True), None, None, None, {})
    assert sorted(folds.get_fit_arguments(None)["x"][:, 0]) == sorted(x[:, 0])
