"""Content hashes that identify examples and groups independently of their location."""

import collections
import hashlib
from collections.abc import Iterable, Sequence

import numpy as np

_MAX_DUPLICATE_FRACTION = 0.01
_MAX_CHANCE_MATCHES = 0.05


def compute_content_hash(content: np.ndarray | bytes) -> int:
    if isinstance(content, np.ndarray):
        content = np.ascontiguousarray(content, np.uint8 if content.dtype == np.uint8 else "<f4")
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def compute_content_hashes(contents: Iterable[np.ndarray | bytes]) -> np.ndarray:
    return np.fromiter(map(compute_content_hash, contents), np.uint64)


def hash_names(names: Iterable[object]) -> np.ndarray:
    return compute_content_hashes(str(name).encode(errors="backslashreplace") for name in names)


def has_frequent_duplicates(keys: np.ndarray) -> bool:
    """Returns whether duplicates are too common to be copies, as with binary features."""
    return len(np.unique(keys)) < (1 - _MAX_DUPLICATE_FRACTION) * len(keys)


def find_common_vectors(vectors: np.ndarray) -> np.ndarray:
    """Returns a mask of the rows that another row may equal by chance, as with binary features.

    The expected number of such matches is the product of the frequencies of a row's values in the
    other rows, times their count. It is negligible for copies of continuous measurements.
    """
    other_count = max(len(vectors) - 1, 1)
    expected_matches = np.full(len(vectors), float(other_count))
    for column in vectors.T:
        _, inverse, counts = np.unique(column, return_inverse=True, return_counts=True)
        expected_matches *= (counts[inverse] - 1) / other_count
        if expected_matches.max() <= _MAX_CHANCE_MATCHES:
            break
    return expected_matches > _MAX_CHANCE_MATCHES


def make_hashes_unique(keys: np.ndarray, labels: Sequence[str], split_name: str) -> np.ndarray:
    """Returns a distinct hash for each occurrence of a duplicated vector."""
    occurrences: collections.Counter[tuple[int, str]] = collections.Counter()
    identifiers = []
    for example in zip(keys.tolist(), labels, strict=True):
        occurrences[example] += 1
        identifiers.append((*example, occurrences[example], split_name))
    return hash_names(identifiers)


def merge_groups(*keys: np.ndarray) -> np.ndarray:
    """Groups rows that share a value in any array. A group's id is its minimum in the first."""
    count = len(keys[0])
    first_rows = []
    for values in keys:
        _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
        first_rows.append(first[inverse])
    edges = np.array([np.tile(np.arange(count), len(keys)), np.concatenate(first_rows)])
    group_indices = find_components(edges, count)
    min_hashes = np.full(count, np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(min_hashes, group_indices, keys[0])
    return min_hashes[group_indices]


def find_components(edges: np.ndarray, count: int) -> np.ndarray:
    """Returns the connected component of each of `count` nodes, for edges of shape (2, n)."""
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(edges.shape[1]), tuple(edges)), shape=(count, count))
    return csgraph.connected_components(graph, directed=False)[1]


def compute_shuffle_keys(keys: np.ndarray, seed: int) -> np.ndarray:
    """Returns a sort key for each hash that depends only on that hash and `seed`."""
    return keys * (np.random.default_rng(seed).integers(2**64, dtype=np.uint64) | np.uint64(1))
