import numpy as np
import pytest
from sklearn.neighbors import NearestNeighbors

from fvr_keras.analysis.embedding import Sample, nearest_neighbor_accuracy, pca, tsne


def make_sample(rows, batches):
    sample = Sample(200)
    for batch in np.array_split(np.arange(rows), batches):
        sample.update(batch[:, None], batch)
    return sample


def test_sample_is_uniform_and_independent_of_batching():
    sample = make_sample(10_000, 37)
    np.testing.assert_array_equal(sample.features[:, 0], make_sample(10_000, 1).labels)
    counts = np.bincount(sample.labels // 2500)
    assert counts.sum() == 200 and counts.min() > 30
    assert make_sample(50, 3).labels.tolist() == list(range(50))


def test_sample_skips_ignored_pixels():
    sample = Sample()
    sample.update(np.arange(4).reshape(1, 2, 2, 1), [[[0, 255], [255, 1]]])
    assert sample.features.tolist() == [[0], [3]]


def test_pca_projects_test_features_on_the_training_axes():
    rng = np.random.default_rng(0)
    train, test = rng.normal(size=(80, 5)) * [5, 4, 3, 2, 1], rng.normal(3, size=(9, 5))
    axes = np.linalg.svd(train - train.mean(axis=0))[2][:3]
    _, projected = pca(train, test, dimensions=3)
    np.testing.assert_allclose(abs(projected), abs((test - train.mean(axis=0)) @ axes.T))


def test_missing_components_are_zero_padded():
    np.testing.assert_allclose(abs(pca([[1], [3]], dimensions=3)[0]), [[1, 0, 0], [1, 0, 0]])
    assert tsne(np.ones((9, 4))).tolist() == [[0, 0]] * 9


def test_tsne_separates_clusters():
    labels = np.arange(45) % 3
    points = tsne(10 * np.eye(8)[labels] + np.random.default_rng(0).normal(size=(45, 8)))
    nearest = NearestNeighbors(n_neighbors=1).fit(points).kneighbors()[1][:, 0]
    assert (labels[nearest] == labels).all()


def test_nearest_neighbor_accuracy_matches_numpy():
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=2500)
    features = np.eye(8)[labels] + rng.normal(size=(2500, 8))
    directions = features / np.linalg.norm(features, axis=1, keepdims=True)
    nearest = (directions @ directions.T - 3 * np.eye(2500)).argmax(axis=1)
    expected = np.mean(labels[nearest] == labels)
    assert nearest_neighbor_accuracy(features, labels) == pytest.approx(expected, abs=1e-3)
