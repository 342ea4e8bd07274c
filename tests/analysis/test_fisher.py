import itertools
import tracemalloc

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
from sklearn.covariance import oas, shrunk_covariance

from fvr_keras.analysis.fisher import Fisher, fisher_criterion


def make_clusters(sizes, width, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    noise = rng.normal(size=(len(labels), width)) * rng.uniform(0.1, 3, width)
    return rng.normal(size=(len(sizes), width))[labels] + noise, labels


def compute_reference(features, labels, covariance=lambda rows: rows.T @ rows / len(rows)):
    values = []
    for first, second in itertools.combinations(np.unique(labels), 2):
        a, b = features[labels == first], features[labels == second]
        difference = a.mean(axis=0) - b.mean(axis=0)
        within = 2 * covariance(np.concatenate([a - a.mean(axis=0), b - b.mean(axis=0)]))
        w = np.linalg.solve(within, difference)
        values.append(w @ np.outer(difference, difference) @ w / (w @ within @ w))
    return np.mean(values)


def estimate_oas_covariance(rows):
    return oas(rows, assume_centered=True)[0]


def test_one_feature_matches_closed_form():
    assert fisher_criterion([[0], [2], [4], [8]], list("aabb")) == pytest.approx(25 / (1 + 4))


@hypothesis.given(st.integers(1, 9), st.integers(1, 40))
def test_any_batching_matches_the_definition(width, batch):
    features, labels = make_clusters([30, 12, 45], width)
    fisher = Fisher()
    for start in range(0, len(labels), batch):
        fisher.update(features[start : start + batch] + 1e4, labels[start : start + batch])
    assert list(fisher.pairs()) == [(0, 1), (0, 2), (1, 2)]
    assert fisher.criterion() == pytest.approx(compute_reference(features, labels))


def test_invariant_to_scale_and_constant_or_duplicated_features():
    features, labels = make_clusters([30, 40, 50], 5)
    constant = np.broadcast_to([0, 0.1], (len(labels), 2))
    padded = np.hstack([constant, features * [1e-6, 1, 1, 1, 1e6], 3 * features[:, :2]])
    assert fisher_criterion(padded, labels) == pytest.approx(compute_reference(features, labels))


@pytest.mark.parametrize("sizes", [[4, 5, 6], [15, 16, 17], [1, 3, 12, 25]])
def test_small_samples_match_sklearn_shrinkage(sizes):
    features, labels = make_clusters(sizes, 41)
    padded = np.pad(features, [(0, 0), (0, 3)])
    assert fisher_criterion(padded, labels) == pytest.approx(
        compute_reference(features, labels, estimate_oas_covariance)
    )
    assert fisher_criterion(padded, labels, shrinkage=0.1) == pytest.approx(
        compute_reference(features, labels, lambda x: shrunk_covariance(x.T @ x / len(x), 0.1))
    )


@pytest.mark.parametrize("rotated", [False, True])
def test_zero_scatter_direction_uses_shrinkage(rotated):
    features, labels = make_clusters([50, 50], 4)
    features[:, 0] = 10 * labels
    if rotated:
        features = features @ np.linalg.qr(np.random.default_rng(0).normal(size=(4, 4)))[0]
    value = fisher_criterion(features, labels)
    assert value == pytest.approx(compute_reference(features, labels, estimate_oas_covariance))
    assert value > 100


def test_zero_scatter_gives_infinity_or_zero():
    assert fisher_criterion([[0.1], [0.1], [0.3], [0.3]], [0, 0, 1, 1]) == np.inf
    assert fisher_criterion(np.full((7, 3), 0.1), [0, 0, 0, 1, 1, 1, 1]) == 0


def test_memory_does_not_grow_with_the_data():
    features, labels = make_clusters([100, 100], 32)
    fisher = Fisher()
    fisher.update(features, labels)
    tracemalloc.start()
    for _ in range(50):
        fisher.update(features, labels)
    allocated, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert allocated < 2 * features.nbytes
    assert fisher.criterion() == pytest.approx(compute_reference(features, labels))


@pytest.mark.parametrize(
    "labels, message", [([0, 0, 0], "two classes"), ([0, 1, 2], "two samples"), ([0], "one label")]
)
def test_invalid_labels_raise(labels, message):
    with pytest.raises(ValueError, match=message):
        fisher_criterion(np.eye(3), labels)
