"""Validates arrays and flattens them to one row per sample."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from fvr_keras.data.tasks import IGNORED_LABEL

_VALUES_PER_CHUNK = 1 << 17  # Keeps a chunk's temporary arrays in the CPU cache.


def iter_row_chunks(rows: np.ndarray) -> Iterator[slice]:
    chunk_size = max(1, _VALUES_PER_CHUNK // rows.shape[1])
    return (slice(start, start + chunk_size) for start in range(0, len(rows), chunk_size))


def flatten_features(features: ArrayLike, width: int | None = None) -> np.ndarray:
    """Returns shape (samples, features). `width`, if given, is the expected feature count."""
    features = np.asarray(features)
    if features.ndim < 2 or features.shape[-1] == 0:
        raise ValueError(
            f"Features must have shape (samples, features). Received {features.shape}."
        )
    if width not in (None, features.shape[-1]):
        raise ValueError(f"Expected {width} features. Received {features.shape[-1]}.")
    if not np.isfinite(features).all():
        raise ValueError("Features must be finite. Received NaN or infinity.")
    return features.reshape(-1, features.shape[-1])


def flatten_labeled_features(
    features: ArrayLike, labels: ArrayLike, width: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns (samples, features) and (samples,). Drops ignored pixels of masks (n, h, w)."""
    features, labels = np.asarray(features), np.asarray(labels)
    rows = flatten_features(features, width)
    if labels.shape != features.shape[:-1]:
        raise ValueError(
            "There must be one label for each sample. "
            f"Received features {features.shape} and labels {labels.shape}."
        )
    if labels.ndim == 3:
        valid_mask = labels.ravel() != IGNORED_LABEL
        return rows[valid_mask], labels.ravel()[valid_mask]
    return rows, labels.ravel()


def is_probability_array(scores: np.ndarray) -> bool:
    return bool(scores.any() and scores.min() >= 0 and scores.max() <= 1)


def is_categorical_distribution(scores: np.ndarray) -> bool:
    """Returns whether `scores` are probabilities that sum to 1 over the last axis."""
    if scores.ndim < 2 or scores.shape[-1] < 2:
        return False
    return is_probability_array(scores) and np.allclose(scores.sum(-1), 1, atol=0.01)


def to_logits_and_class_ids(scores: ArrayLike, labels: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Converts classifier outputs as `flatten_logits` does. A sigmoid becomes two classes."""
    scores, labels = np.asarray(scores), np.asarray(labels)
    if labels.shape == (*scores.shape[:-1], 1) and scores.shape[-1] > 1:
        labels = labels[..., 0]
    is_sigmoid = is_probability_array(scores) and not is_categorical_distribution(scores)
    if labels.shape == scores.shape and is_categorical_distribution(labels) and not is_sigmoid:
        labels = labels.argmax(axis=-1)
    if labels.dtype.kind == "f" and not (labels % 1).any():
        labels = labels.astype(int)
    if labels.size == scores.size:  # Each score is an independent binary prediction.
        scores, labels = scores.reshape(-1, 1), labels.ravel()
        scores = np.hstack([1 - scores if is_probability_array(scores) else 0 * scores, scores])
    if is_categorical_distribution(scores):
        scores = np.log(np.maximum(scores, np.finfo(np.float32).tiny, dtype=float))
    return flatten_logits(scores, labels)


def flatten_logits(logits: ArrayLike, labels: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Returns float (samples, classes) and class ids (samples,), without ignored pixels."""
    logits, labels = np.asarray(logits), np.asarray(labels)
    if logits.ndim < 2 or labels.shape != logits.shape[:-1]:
        raise ValueError(
            "Logits must have the shape of the labels plus an axis of classes. "
            f"Received logits {logits.shape} and labels {labels.shape}."
        )
    if labels.size and labels.dtype.kind not in "iub":
        raise ValueError(f"Labels must be integer class ids. Received {labels.dtype}.")
    class_count = logits.shape[-1]
    logits, labels = logits.reshape(-1, class_count), labels.ravel().astype(np.intp)
    out_of_range = (labels < 0) | (labels >= class_count)
    if out_of_range.any():
        invalid = labels[out_of_range & (labels != IGNORED_LABEL)]
        if invalid.size:
            raise ValueError(f"Labels must be from 0 to {class_count - 1}. Received {invalid[0]}.")
        logits, labels = logits.compress(~out_of_range, axis=0), labels[~out_of_range]
    return logits.astype(np.promote_types(logits.dtype, np.float32), copy=False), labels
