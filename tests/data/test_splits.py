import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fvr_keras.data import Split, load
from fvr_keras.data.splits import hold_out, take_fraction, with_label_noise


def build_split(sizes):
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    return Split.whole(np.zeros((len(labels), 1)), labels)


class_sizes = st.lists(st.integers(1, 40), min_size=1, max_size=8)


@given(class_sizes.filter(lambda sizes: max(sizes) > 1), st.floats(0.01, 0.99), st.integers(0, 9))
def test_hold_out_is_stratified_and_keeps_every_class(sizes, fraction, seed):
    remaining, held_out = hold_out(build_split(sizes), fraction, seed)
    assert sorted([*remaining.rows, *held_out.rows]) == list(range(sum(sizes)))
    assert set(remaining.labels) == set(range(len(sizes)))
    counts = np.bincount(held_out.labels, minlength=len(sizes))
    assert np.abs(counts - fraction * np.array(sizes)).max() <= 1


@given(class_sizes, st.floats(0.01, 1))
def test_take_fraction_is_stratified_and_keeps_every_class(sizes, fraction):
    counts = np.bincount(
        take_fraction(build_split(sizes), fraction, 0).labels, minlength=len(sizes)
    )
    assert counts.min() >= 1
    assert np.abs(counts - fraction * np.array(sizes)).max() <= 1


def test_hold_out_is_determined_by_seed():
    first, again, other = (hold_out(build_split([50, 50]), 0.2, seed)[1].rows for seed in (0, 0, 1))
    assert len(first) == 20
    assert first.tolist() == again.tolist() != other.tolist()


def test_multi_class_group_does_not_empty_a_class():
    split = Split.whole(np.zeros((5, 1)), np.array([0, 0, 0, 0, 1]))
    for seed in range(8):
        remaining, _ = hold_out(split, 0.5, seed, groups=np.array([0, 1, 2, 3, 0]))
        assert {0, 4} <= set(remaining.rows)


def test_label_noise_permutes_only_rows_of_split():
    train, test = hold_out(build_split([200] * 10), 0.5, 0)
    before = train.targets.copy()
    noisy = with_label_noise(train, 0.4, 0)
    np.testing.assert_array_equal(train.targets, before)
    np.testing.assert_array_equal(noisy.targets[test.rows], test.labels)
    assert sorted(noisy.labels) == sorted(train.labels)
    assert (noisy.labels != train.labels).mean() == pytest.approx(0.4 * 0.9, abs=0.03)


@pytest.mark.parametrize("function", [hold_out, take_fraction, with_label_noise])
@pytest.mark.parametrize("fraction", [-0.1, 20, float("nan")])
def test_invalid_fraction_raises(function, fraction):
    with pytest.raises(ValueError, match=f"Received: {fraction}"):
        function(build_split([5, 5]), fraction, 0)


def test_digits_match_scikit_learn():
    from sklearn.datasets import load_digits

    data = load("digits")
    assert (len(data.train), len(data.test), data.augmentation) == (899, 898, ())
    expected = load_digits().images[data.test.rows] / 16 * 255
    np.testing.assert_allclose(data.test.read(slice(None))[0][..., 0], expected, atol=0.5)


def test_moons_test_split_is_rotated_by_30_degrees():
    data = load("moons")
    train, test = (split.inputs @ [1, 1j] for split in (data.train, data.test))
    assert len(train) == 150
    np.testing.assert_allclose(test, train * np.exp(1j * np.pi / 6), atol=1e-5)
