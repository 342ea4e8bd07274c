import itertools

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

from fvr_keras import analysis


@hypothesis.given(st.lists(st.integers(0, 60), max_size=5), st.sampled_from([0, 1e8]))
def test_any_batching_gives_the_trace_of_the_covariance(split_indices, offset):
    features = np.random.default_rng(0).normal(size=(60, 4)) + offset
    moments = analysis.Moments()
    for batch in np.split(features, sorted(split_indices)):
        moments.update(batch)
    assert analysis.feature_variance(moments) == pytest.approx(np.trace(np.cov(features.T)))
    assert (moments.low, moments.high) == (features.min(), features.max())
    np.testing.assert_allclose(moments.mean, features.mean(axis=0))


def test_pixels_are_samples_and_half_precision_does_not_overflow():
    maps = np.random.default_rng(0).normal(0, 500, (4, 64, 64, 16)).astype("float16")
    expected = maps.astype(float).reshape(-1, 16).var(axis=0, ddof=1).sum()
    assert analysis.feature_variance(maps) == pytest.approx(expected)


def test_deviation_is_the_distance_between_means():
    assert analysis.feature_deviation([[0, 0], [2, 2]], [[4, 5]]) == 5
    assert analysis.feature_variance([[4, 5]]) == 0


def test_class_logit_matrix_has_logits_in_rows_and_classes_in_columns():
    logits, labels = np.random.default_rng(0).normal(size=(20, 3)), np.arange(20) % 2
    matrix = analysis.class_logit_matrix(logits, labels)
    for logit, label in itertools.product(range(3), range(2)):
        assert matrix[logit, label] == pytest.approx(logits[labels == label, logit].mean())
    assert np.isnan(matrix[:, 2]).all()


@pytest.mark.parametrize(
    "held_out, message",
    [([1, 2], "shape"), ([[1]], "same"), ([[1, np.nan]], "finite"), (np.empty((0, 2)), "none")],
)
def test_invalid_features_raise(held_out, message):
    with pytest.raises(ValueError, match=message):
        analysis.feature_deviation([[0, 1]], held_out)
