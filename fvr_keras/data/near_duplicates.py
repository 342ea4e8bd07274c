"""Finds resized and recompressed copies of photos in O(n log n) time."""

import numpy as np

from fvr_keras.data.identity import find_components

_THUMBNAIL_SIDE = 16
_MIN_PHOTO_SIDE = 48
_MIN_PHOTO_STD = 4
_MAX_HASH_DISTANCE = 10
_MAX_DIFFERENCE_IN_STDS = 0.25
_MAX_DETAIL = 8
_MAX_CLUSTER_SIZE = 20
_PERMUTATION_COUNT, _WINDOW_SIZE = 24, 4


def create_thumbnail(pixels: np.ndarray) -> bytes:
    """Returns the luma of a photo at 16x16. It is empty for a small, flat or non-uint8 image."""
    import cv2

    if pixels.dtype != np.uint8 or min(pixels.shape[:2]) < _MIN_PHOTO_SIDE:
        return b""
    luma = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) if pixels.shape[-1] == 3 else pixels
    thumbnail = cv2.resize(luma, (_THUMBNAIL_SIDE,) * 2, interpolation=cv2.INTER_AREA)
    return thumbnail.tobytes() if thumbnail.std() >= _MIN_PHOTO_STD else b""


def cluster_near_duplicates(thumbnails: np.ndarray) -> np.ndarray:
    """Returns a cluster id per row of `thumbnails`, a bytes array. Copies of a photo share one.

    More than `_MAX_CLUSTER_SIZE` different thumbnails in a cluster indicate a fixed camera, whose
    images differ only in details. They are not merged.
    """
    cluster_ids = np.arange(len(thumbnails))
    rows = np.flatnonzero(thumbnails != b"")
    if not len(rows):
        return cluster_ids
    distinct, inverse = np.unique(thumbnails[rows], return_inverse=True)
    pixels = distinct.astype(f"S{_THUMBNAIL_SIDE**2}").view(np.uint8)
    pairs = find_similar_pairs(pixels.reshape(-1, _THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    components = find_components(pairs, len(distinct))
    is_copy = (np.bincount(components)[components] <= _MAX_CLUSTER_SIZE)[inverse]
    cluster_ids[rows[is_copy]] = len(thumbnails) + components[inverse][is_copy]
    return cluster_ids


def find_similar_pairs(pixels: np.ndarray) -> np.ndarray:
    """Returns the row indices, of shape (2, n), of thumbnails that show the same photo.

    Candidates are neighbors when the 64-bit DCT hashes (pHash) are sorted under random bit
    permutations (Charikar, 2002), which bounds their number. Their pixels are then compared.
    """
    from scipy.fft import dct

    basis = dct(np.eye(_THUMBNAIL_SIDE, dtype=np.float32), axis=0)[:8]
    coefficients = (basis @ pixels @ basis.T).reshape(-1, 64)
    bits = coefficients > np.median(coefficients, axis=1, keepdims=True)
    rng, candidates = np.random.default_rng(0), []
    for _ in range(_PERMUTATION_COUNT):
        hashes = np.packbits(bits.take(rng.permutation(64), axis=1)).view(">u8")
        order = np.argsort(hashes, kind="stable")
        for offset in range(1, _WINDOW_SIZE + 1):
            pairs = np.sort([order[:-offset], order[offset:]], axis=0)
            distances = np.bitwise_count(hashes[pairs[0]] ^ hashes[pairs[1]])
            candidates.append(pairs[:, distances <= _MAX_HASH_DISTANCE])
    chunks = np.array_split(np.unique(np.hstack(candidates), axis=1), len(pixels) // 1000 + 1, 1)
    return np.hstack([pairs[:, _is_same_photo(pixels[pairs])] for pairs in chunks])


def _is_same_photo(pairs: np.ndarray) -> np.ndarray:
    """Compares thumbnails of shape (2, n, 16, 16), relative to their contrast and their detail."""
    pairs, axes = pairs.astype(np.float32), (-2, -1)
    differences = np.abs(pairs[0] - pairs[1])
    is_close = differences.max(axes) <= _MAX_DIFFERENCE_IN_STDS * pairs.std(axes).min(0)
    # One drawing under different noise differs by as much as its adjacent pixels do.
    detail = np.abs(np.diff(pairs)).clip(max=_MAX_DETAIL).mean(axes).min(0)
    return is_close & (differences.mean(axes) <= detail / 2)
