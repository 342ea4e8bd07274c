"""Per-sample analysis: reservoir sampling, PCA, t-SNE and nearest neighbors."""

import numpy as np
from numpy.typing import ArrayLike

from fvr_keras.analysis.validation import flatten_features, flatten_labeled_features

_PCA_FIT_SAMPLES = 10_000


class Sample:
    """Keeps a uniform random sample of at most `size` labeled rows from a stream of batches.

    The selected indices depend on the stream length and `seed`, not on the batch sizes.
    """

    def __init__(self, size: int = 2000, seed: int = 0) -> None:
        if size < 1:
            raise ValueError(f"size must be at least 1. Received {size}.")
        self.size = size
        self.features, self.labels = np.empty((0, 0)), np.empty(0)
        self._keys = np.empty(0)
        self._rng = np.random.default_rng(seed)

    def update(self, features: ArrayLike, labels: ArrayLike) -> None:
        """Adds features (..., features) and their labels (...)."""
        width = self.features.shape[1] or None
        features, labels = flatten_labeled_features(features, labels, width)
        keys = np.concatenate([self._keys, self._rng.random(len(labels))])
        if len(self._keys):
            features = np.concatenate([self.features, features])
            labels = np.concatenate([self.labels, labels])
        indices = np.sort(keys.argsort()[: self.size])
        self.features, self.labels, self._keys = features[indices], labels[indices], keys[indices]


def pca(train: ArrayLike, *others: ArrayLike, dimensions: int = 2) -> list[np.ndarray]:
    """Projects `train`, and each of `others`, on the principal axes of `train`.

    The axes are fitted on at most 10,000 random training rows. If there are fewer axes than
    `dimensions`, the results are padded with zero columns.
    """
    from sklearn.decomposition import PCA

    rows = flatten_features(train)
    arrays = [rows, *(flatten_features(other, rows.shape[1]) for other in others)]
    fit_indices = np.random.default_rng(0).permutation(len(rows))[:_PCA_FIT_SAMPLES]
    fit_rows = rows[fit_indices].astype(float)
    if not np.ptp(fit_rows, axis=0).any():
        return [np.zeros((len(points), dimensions)) for points in arrays]
    projection = PCA(min(dimensions, *fit_rows.shape), random_state=0).fit(fit_rows)
    padding = dimensions - projection.n_components_
    return [np.pad(projection.transform(points), [(0, 0), (0, padding)]) for points in arrays]


def tsne(features: ArrayLike, seed: int = 0) -> np.ndarray:
    """Returns a t-SNE embedding (samples, 2). Pass a few thousand rows, such as a `Sample`'s."""
    from sklearn.manifold import TSNE

    [points] = pca(features, dimensions=50)
    if len(points) < 4 or not points.any():
        return points[:, :2]
    perplexity = min(30, (len(points) - 1) / 3)
    return TSNE(perplexity=perplexity, max_iter=500, random_state=seed).fit_transform(points)


def nearest_neighbor_accuracy(features: ArrayLike, labels: ArrayLike) -> float:
    """Returns the leave-one-out 1-nearest-neighbor accuracy under cosine distance.

    It needs no training and is invariant to the feature scale, which FVR reduces, so it can score
    features on classes that the model was not trained on.
    """
    from sklearn.neighbors import NearestNeighbors

    rows, labels = flatten_labeled_features(features, labels)
    if len(rows) < 2:
        raise ValueError(f"features must have at least two samples. Received {len(rows)}.")
    _, neighbors = NearestNeighbors(n_neighbors=1, metric="cosine").fit(rows).kneighbors()
    return float(np.mean(labels[neighbors[:, 0]] == labels))
