"""Statistics of a confusion matrix whose rows are the true classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def compute_class_scores(
    confusion: np.ndarray, class_names: Sequence[str], count_key: str
) -> list[dict[str, Any]]:
    """Returns each class's "label", "recall" and "precision", and its size under `count_key`."""
    correct_counts = confusion.diagonal().tolist()
    true_counts, predicted_counts = (confusion.sum(axis).tolist() for axis in (1, 0))
    rows = zip(class_names, correct_counts, true_counts, predicted_counts, strict=True)
    return [
        {
            "label": name,
            count_key: true,
            "recall": correct / true if true else None,
            "precision": correct / predicted if predicted else None,
        }
        for name, correct, true, predicted in rows
    ]


def find_largest_errors(
    confusion: np.ndarray, class_names: Sequence[str], count: int
) -> list[tuple[str, str, Any]]:
    """Returns the `count` largest off-diagonal entries, as (true class, predicted class, value)."""
    errors = confusion * ~np.eye(len(class_names), dtype=bool)
    flat_indices = np.argsort(-errors, axis=None, kind="stable")[:count]
    pairs = zip(*np.unravel_index(flat_indices, errors.shape), strict=True)
    return [
        (class_names[true], class_names[predicted], errors.item(true, predicted))
        for true, predicted in pairs
        if errors[true, predicted]
    ]
