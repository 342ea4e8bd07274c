"""Seeded stratified splitting, subsampling and label noise."""

import dataclasses
import hashlib
import zlib
from collections.abc import Sequence

import numpy as np

from fvr_keras.data import identity
from fvr_keras.data.dataset import Dataset, RowArray, Split
from fvr_keras.internal.constants import FOLD_COUNT


def hold_out(
    split: Split, fraction: float, seed: int, groups: np.ndarray | None = None
) -> tuple[Split, Split]:
    """Divides a split into the remaining and the held-out examples, stratified by class.

    Every class keeps at least one remaining example. A loaded split is divided by content hash, so
    adding data moves only a few examples between the two results.

    Args:
        split: The examples to divide. Segmentation splits are not stratified.
        fraction: The fraction to hold out, above 0 and below 1.
        seed: Determines the held-out examples.
        groups: A group id per example; a group is never divided. Defaults to `split.groups`.
    """
    if not 0 < fraction < 1:
        raise ValueError(
            f"The fraction to hold out must be above 0 and below 1. Received: {fraction}."
        )
    strata = _get_strata(split)
    order = _get_shuffle_keys(split, seed)
    groups = _get_groups(split) if groups is None else groups
    first_rows = np.sort(np.unique(groups, return_index=True)[1])
    ranked = None if order is None else order[first_rows]
    is_selected = _select_stratified(
        strata[first_rows], fraction, seed, min_selected=0, min_remaining=1, order=ranked
    )
    is_held_out = np.isin(groups, groups[first_rows[is_selected]])
    # A group that spans two classes could remove the last remaining example of one.
    is_held_out &= ~np.isin(groups, groups[~np.isin(strata, strata[~is_held_out])])
    if not is_held_out.any():
        raise ValueError(
            "Holding examples out needs a class with two or more different examples, in different "
            f"groups if the data names any. Received: {len(first_rows)} in "
            f"{len(np.unique(strata))} classes."
        )
    return split.subset(~is_held_out), split.subset(is_held_out)


def assign_folds(
    strata: np.ndarray,
    count: int,
    groups: np.ndarray | None = None,
    order: np.ndarray | None = None,
) -> np.ndarray:
    """Returns each example's fold index, for `count` stratified folds that keep groups whole.

    If `order` gives sort keys, each fold is a contiguous range of each stratum in that order.
    """
    groups = np.arange(len(strata)) if groups is None else groups
    _, first_rows, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    if len(first_rows) < count:
        raise ValueError(
            f"Too few different examples or groups for {count} folds. Received: {len(first_rows)}"
        )
    folds, strata = np.arange(len(first_rows)) % count, strata[first_rows]
    if order is None:
        ranked = np.lexsort((np.random.default_rng(0).random(len(first_rows)), strata))
    else:
        ranked = np.lexsort((order[first_rows], strata))
        folds = folds[np.lexsort((folds, strata[ranked]))]
    return folds[np.argsort(ranked)][group_indices]


def select_test_fold(dataset: Dataset, fold: int) -> Dataset:
    """Replaces a randomly drawn test split, which is fold 0, with another fold."""
    if fold == 0:
        return dataset
    if not dataset.has_random_test_split:
        raise ValueError(f"{dataset.name} has its own test split. Received: test_fold={fold}")
    train = dataset.train
    folds = assign_folds(
        _get_strata(train), FOLD_COUNT - 1, _get_groups(train), _get_shuffle_keys(train, 0)
    )
    is_held_out = folds == fold - 1
    remaining = dataclasses.replace(
        train, rows=np.union1d(train.rows[~is_held_out], dataset.test.rows)
    )
    return dataclasses.replace(dataset, train=remaining, test=train.subset(is_held_out))


def concatenate_splits(first: Split, second: Split) -> Split:
    """Returns the examples of two classification splits as one."""
    if first.inputs is second.inputs:
        return dataclasses.replace(first, rows=np.concatenate([first.rows, second.rows]))
    row_attributes = {
        name: np.concatenate([getattr(first, name), getattr(second, name)])
        for name in ("targets", "keys", "groups")
        if getattr(first, name) is not None
    }
    return Split(
        _ConcatenatedArray(first.inputs, second.inputs),
        rows=np.concatenate([first.rows, first.inputs.shape[0] + second.rows]),
        names=[*_get_example_names(first, "train"), *_get_example_names(second, "validation")],
        **row_attributes,
    )


def separate_splits(split: Split) -> tuple[Split, Split]:
    """Reverses `concatenate_splits` for splits with different inputs.

    For any other `split`, the second result is empty.
    """
    inputs = split.inputs
    boundary = (inputs.first if isinstance(inputs, _ConcatenatedArray) else inputs).shape[0]
    return split.subset(split.rows < boundary), split.subset(split.rows >= boundary)


def _get_example_names(split: Split, split_name: str) -> Sequence[str]:
    return split.names or [f"{split_name} row {row}" for row in range(split.inputs.shape[0])]


@dataclasses.dataclass(frozen=True, eq=False)
class _ConcatenatedArray:
    first: RowArray
    second: RowArray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.first.shape[0] + self.second.shape[0], *self.first.shape[1:]

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray:
        is_second = rows >= self.first.shape[0]
        pieces = self.first[rows[~is_second]], self.second[rows[is_second] - self.first.shape[0]]
        return np.concatenate(pieces)[np.argsort(np.argsort(is_second, kind="stable"))]


def take_fraction(split: Split, fraction: float, seed: int) -> Split:
    """Returns `fraction` of each class, and at least one example of it."""
    if not 0 < fraction <= 1:
        raise ValueError(
            f"The fraction to take must be above 0 and at most 1. Received: {fraction}."
        )
    return split.subset(
        _select_stratified(_get_strata(split), fraction, seed, min_selected=1, min_remaining=0)
    )


def with_label_noise(split: Split, fraction: float, seed: int) -> Split:
    """Returns the split with the labels of a random `fraction` permuted among themselves."""
    if not 0 <= fraction <= 1:
        raise ValueError(f"Label noise must be from 0 to 1. Received: {fraction}.")
    if fraction == 0:
        return split
    split.task.require_labels("Label noise")
    rng = np.random.default_rng(seed)
    rows = rng.choice(split.rows, round(fraction * len(split)), replace=False)
    targets = split.targets[:].copy()
    targets[rows] = targets[rng.permutation(rows)]
    return dataclasses.replace(split, targets=targets)


def compute_row_checksums(values: RowArray, rows: np.ndarray) -> np.ndarray:
    """Returns a checksum of the content of each row."""
    if hasattr(values, "checksums"):
        return values.checksums[rows]
    if len(values.shape) == 1:
        return values[rows].astype(np.int64)
    return np.array([zlib.crc32(values[row].tobytes()) for row in rows], np.int64)


def _get_strata(split: Split) -> np.ndarray:
    return np.zeros(len(split), int) if split.task.has_masks else split.labels


def _get_groups(split: Split) -> np.ndarray:
    if split.groups is not None:
        return split.groups[split.rows]
    are_images = len(split.inputs.shape) > 2  # Equal vectors need not be copies.
    return compute_row_checksums(split.inputs, split.rows) if are_images else np.arange(len(split))


def _get_shuffle_keys(split: Split, seed: int) -> np.ndarray | None:
    if split.groups is None:
        return None
    return identity.compute_shuffle_keys(split.groups[split.rows], seed)


def fingerprint(dataset: Dataset) -> str:
    """Returns a hash of the examples, their order and their classes, independent of file paths."""
    digest = hashlib.sha256(ascii((dataset.class_names, dataset.input_shape)).encode())
    for split in (dataset.train, dataset.validation, dataset.test):
        digest.update(b"|")
        if split is not None:
            digest.update(compute_row_checksums(split.inputs, split.rows).tobytes())
            digest.update(compute_row_checksums(split.targets, split.rows).tobytes())
    return digest.hexdigest()[:16]


def _select_stratified(
    strata: np.ndarray,
    fraction: float,
    seed: int,
    min_selected: int,
    min_remaining: int,
    order: np.ndarray | None = None,
) -> np.ndarray:
    """Selects `fraction` of each stratum, within `min_selected` and `min_remaining` per stratum.

    scikit-learn's stratified splitters reject singleton classes and guarantee no minimum per class.
    """
    rng = np.random.default_rng(seed)
    _, stratum, sizes = np.unique(strata, return_inverse=True, return_counts=True)
    quotas = np.clip((fraction * sizes).astype(int), min_selected, sizes - min_remaining)
    missing = max(round(fraction * len(strata)), 1) - quotas.sum()
    by_deficit = np.lexsort((rng.random(len(sizes)), quotas - fraction * sizes))
    quotas[by_deficit[(quotas < sizes - min_remaining)[by_deficit]][: max(missing, 0)]] += 1

    ranked = np.lexsort((rng.random(len(strata)) if order is None else order, stratum))
    ranks = np.empty(len(strata), int)
    ranks[ranked] = np.arange(len(strata)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return ranks < quotas[stratum]
