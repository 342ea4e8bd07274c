"""Assigns examples to folds so that no test example has a copy or a neighbor in training."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import scipy.ndimage

from fvr_keras.analysis.intervals import MAX_JACKKNIFE_BLOCKS
from fvr_keras.data.splits import assign_folds
from fvr_keras.experiments.user_model.duplicates import find_originals
from fvr_keras.experiments.user_model.row_order import RowOrder, find_row_order, find_window_order
from fvr_keras.internal.array_data import Examples

_LOGGER = logging.getLogger(__name__)
_MAX_STRATIFIED_CLASSES = 1000
_MIN_JACKKNIFE_BLOCKS = 10

HELD_OUT_HINT = "Pass held-out data as `test=` to `compare`, or as `validation_data=` to `tune`."


class Splitter:
    """Finds the dependencies between examples once, and splits them into any number of folds.

    Args:
        examples: The data to split.
        inputs: The arrays of `examples.x` that the model reads.
        groups: The user's group of each example. It replaces the detection of a sequence.

    Attributes:
        groups: A key for each example, equal for those that must stay on one side of a split.
        order: The sequence that the examples form, or None.
    """

    def __init__(self, examples: Examples, inputs: list[Any], groups: np.ndarray | None) -> None:
        labels = _get_class_labels(examples)
        self._strata = np.zeros(examples.size) if labels is None else labels
        self._originals = find_originals([inputs], [Examples(None, examples.y).arrays])
        self.groups = self._originals if groups is None else groups
        self.order: RowOrder | None = None
        distinct, indices = np.unique(self._originals, return_inverse=True)
        if copy_count := examples.size - len(distinct):
            _LOGGER.warning(
                "%d of %d examples are duplicates. All copies stay on one side of each split.",
                *(copy_count, examples.size),
            )
            inputs = [array[distinct] for array in inputs]
        if groups is None and (order := find_row_order(inputs, self._strata[distinct])):
            self.order = RowOrder(order.positions[indices], order.gap)
            _LOGGER.warning(
                "The examples overlap like sliding windows, so each fold is a contiguous range, "
                "and the examples next to it are not trained on. Pass `groups=` to override this."
            )

    def assign_folds(self, fold_count: int) -> np.ndarray:
        count = len(np.unique(self.groups))
        if count < 2 * fold_count:
            raise ValueError(
                f"Folds need {2 * fold_count} or more examples or groups. Received: {count}"
            )
        return self._assign_row_folds(np.arange(len(self.groups)), fold_count)

    def hold_out_fold(self, rows: np.ndarray, fold_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Splits `rows` into training rows and the last of at most `fold_count` folds."""
        fold_count = min(fold_count, len(np.unique(self.groups[rows])))
        return self._hold_out_groups(
            rows, self._assign_row_folds(rows, fold_count) == fold_count - 1
        )

    def hold_out_last_rows(
        self, rows: np.ndarray, fraction: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Splits `rows` like Keras's `validation_split`, but never within a group."""
        rows = self._sort_rows(rows)
        train_count = math.floor(len(rows) * (1.0 - fraction))
        return self._hold_out_groups(rows, np.arange(len(rows)) >= train_count)

    def get_training_rows(self, is_test: np.ndarray) -> np.ndarray:
        """Returns the other rows, without the copies and the neighbors of test examples."""
        is_excluded = np.isin(self._originals, self._originals[is_test])
        if self.order is not None:
            is_test_position = np.zeros(self.order.positions.max() + 1, bool)
            is_test_position[self.order.positions[is_test]] = True
            window = 2 * self.order.gap + 1
            is_near = scipy.ndimage.maximum_filter1d(is_test_position, window, mode="constant")
            is_excluded |= is_near[self.order.positions]
        rows = np.flatnonzero(~is_excluded)
        if len(rows) < np.count_nonzero(~is_test) / 4:
            raise ValueError(
                f"Only {len(rows)} of {len(is_test)} examples do not repeat or overlap a test "
                f"fold. {HELD_OUT_HINT} Independent `groups=` also prevent this."
            )
        return rows

    def get_jackknife_groups(self, rows: np.ndarray) -> np.ndarray:
        """Returns a key for each of `rows`, equal for examples whose errors are correlated."""
        if self.order is None:
            return self.groups[rows]
        _, ranks = np.unique(self.order.positions[rows], return_inverse=True)
        min_size = math.ceil(len(rows) / MAX_JACKKNIFE_BLOCKS)
        return ranks // max(
            min(self.order.gap, int(ranks.max()) // _MIN_JACKKNIFE_BLOCKS), min_size
        )

    def _assign_row_folds(self, rows: np.ndarray, fold_count: int) -> np.ndarray:
        strata, groups = self._strata[rows], self.groups[rows]
        if self.order is None:
            return assign_folds(strata, fold_count, groups)
        # If each class is one recording, a fold needs a range of each. Otherwise one range
        # has fewer boundaries, at which examples are lost.
        positions = self.order.positions[rows]
        sequence = strata[np.argsort(positions)]
        run_count = 1 + np.count_nonzero(sequence[1:] != sequence[:-1])
        is_sorted = run_count <= 2 * len(np.unique(sequence)) <= len(np.unique(groups)) / fold_count
        strata = strata if is_sorted else np.zeros(len(sequence))
        return assign_folds(strata, fold_count, groups, positions)

    def _hold_out_groups(
        self, rows: np.ndarray, is_selected: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Holds out every group that has a selected row, and drops its copies and neighbors."""
        is_held_out = np.isin(self.groups, self.groups[rows[is_selected]])
        train_rows = rows[np.isin(rows, self.get_training_rows(is_held_out))]
        if not len(train_rows):
            raise ValueError(
                f"Holding out validation data leaves none of {len(rows)} examples to train on. "
                "Pass `validation_data=`."
            )
        return train_rows, rows[is_held_out[rows]]

    def _sort_rows(self, rows: np.ndarray) -> np.ndarray:
        """Returns `rows` in the order of their sequence, or else with each group adjacent."""
        if self.order is not None:
            return rows[np.argsort(self.order.positions[rows], kind="stable")]
        _, first_rows, indices = np.unique(
            self.groups[rows], return_index=True, return_inverse=True
        )
        return rows[np.argsort(first_rows[indices], kind="stable")]


def exclude_test_examples(
    train: Examples, test: Examples, inputs: Sequence[list[Any]]
) -> np.ndarray:
    """Returns the training rows without a copy in the user's `test` data.

    Args:
        train, test: The two splits.
        inputs: For each split, the arrays of its `x` that the model reads.
    """
    rows = np.arange(train.size)
    if _list_row_sizes(inputs[0]) != _list_row_sizes(inputs[1]):
        return rows
    targets = [Examples(None, split.y).arrays for split in (train, test)]
    has_targets = _list_row_sizes(targets[0]) == _list_row_sizes(targets[1])
    originals = find_originals(inputs, targets if has_targets else [[], []])
    is_copy = np.isin(originals[: train.size], originals[train.size :])
    if is_copy.all():
        _LOGGER.warning("`test` contains every training example, so its score is optimistic.")
        return rows
    if is_copy.any():
        message = "%d of %d training examples have a duplicate in `test`, and are not trained on."
        _LOGGER.warning(message, is_copy.sum(), train.size)
    else:
        _raise_if_windows_interleave(*inputs)
    return rows[~is_copy]


def _get_class_labels(examples: Examples) -> np.ndarray | None:
    """Returns class labels if the first target holds class IDs or one-hot rows."""
    targets = keras.tree.flatten(examples.y)[0]
    if isinstance(targets, np.ndarray) and targets.ndim < 3 and targets.dtype != object:
        targets = targets.reshape(len(targets), -1)
        labels = targets[:, 0] if targets.shape[1] == 1 else targets.argmax(axis=1)
        is_integer = (
            np.array_equal(targets, np.round(targets)) if targets.dtype.kind == "f" else True
        )
        if is_integer and len(np.unique(labels)) <= _MAX_STRATIFIED_CLASSES:
            return labels
    return None


def _list_row_sizes(arrays: Sequence[Any]) -> list[tuple[int, bool]]:
    return [(math.prod(array.shape[1:]), array.dtype == object) for array in arrays]


def _raise_if_windows_interleave(train_inputs: list[Any], test_inputs: list[Any]) -> None:
    combined = [
        np.concatenate([train, test.reshape(-1, *train.shape[1:])])
        for train, test in zip(train_inputs, test_inputs, strict=True)
        if isinstance(train, np.ndarray) and isinstance(test, np.ndarray) and train.ndim <= 3
    ]
    if order := find_window_order(combined):
        is_test = np.argsort(order.positions) >= train_inputs[0].shape[0]
        boundary_count = np.count_nonzero(is_test[1:] != is_test[:-1])
        if boundary_count > max(min(is_test.sum(), (~is_test).sum()) / 2, _MIN_JACKKNIFE_BLOCKS):
            raise ValueError(
                "`test` must not overlap the training data. Received sliding windows that "
                f"alternate between them {boundary_count} times. Split the series contiguously, "
                "or pass all windows as `x` and omit `test`."
            )
