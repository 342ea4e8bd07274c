"""The behavior that differs between classification and segmentation."""

import math
from typing import Any, Protocol

import numpy as np

from fvr_keras.internal.constants import Tensor

IGNORED_LABEL = 255
"""The mask value of pixels that belong to no class."""

_MAX_COUNTED_MASKS = 200


class _Examples(Protocol):
    """The members of a `Split` that tasks read."""

    @property
    def targets(self) -> Any: ...

    @property
    def rows(self) -> np.ndarray: ...


class Classification(str):
    """One class for each example. A task equals its name, which is what a run stores."""

    metrics = ("accuracy", "balanced_accuracy")  # The first is the default.
    has_masks = False

    def require_labels(self, feature: str) -> None:
        pass

    def get_valid_mask(self, targets: Tensor) -> Tensor | None:
        """Returns a mask of the targets that count in the loss and scores; None if all do."""
        return None

    def count_classes(self, split: _Examples, class_count: int) -> np.ndarray:
        """Returns the number of labels of each class."""
        return np.bincount(split.targets[split.rows], minlength=class_count)

    def compute_class_weights(self, class_counts: np.ndarray) -> np.ndarray | None:
        """Returns each class's weight in the cross-entropy; None if they are equal."""
        return None

    def compute_scores(self, counts: np.ndarray) -> dict[str, float]:
        """Computes scores from `counts`: each class's examples, top-1 hits and top-5 hits."""
        examples, hits, top5_hits = counts[counts[:, 0] > 0].T
        scores = {
            "accuracy": hits.sum() / examples.sum(),
            "balanced_accuracy": np.mean(hits / examples),
        }
        if len(counts) > 5:
            scores["top5"] = top5_hits.sum() / examples.sum()
        return {name: float(score) for name, score in scores.items()}

    def compute_majority_accuracy(self, counts: np.ndarray) -> dict[str, float]:
        """Returns the accuracy of always predicting the most frequent class."""
        return {"majority": float(counts[:, 0].max() / counts[:, 0].sum())}


class Segmentation(str):
    """One class for each pixel, with the methods of `Classification`."""

    metrics = ("miou", "accuracy")
    has_masks = True

    def require_labels(self, feature: str) -> None:
        raise ValueError(f"{feature} needs one class per example, and this data has masks.")

    def get_valid_mask(self, targets: Tensor) -> Tensor | None:
        return targets != IGNORED_LABEL

    def count_classes(self, split: _Examples, class_count: int) -> np.ndarray:
        """Returns the number of pixels of each class in an evenly spaced sample of the masks."""
        counts = np.zeros(class_count)
        for row in split.rows[:: math.ceil(len(split.rows) / _MAX_COUNTED_MASKS)]:
            mask = split.targets[np.array([row])]
            counts += np.bincount(mask[self.get_valid_mask(mask)], minlength=class_count)
        return counts

    def compute_class_weights(self, class_counts: np.ndarray) -> np.ndarray | None:
        """Returns ENet's weights, 1 / ln(1.02 + fraction of pixels)."""
        return (1 / np.log(1.02 + class_counts / max(class_counts.sum(), 1))).astype("float32")

    def compute_majority_accuracy(self, counts: np.ndarray) -> dict[str, float]:
        return {}

    def compute_scores(self, counts: np.ndarray) -> dict[str, float]:
        """Computes scores from `counts`: a confusion matrix of true by predicted class."""
        if not counts.any():
            return {"miou": math.nan, "accuracy": math.nan}
        miou, accuracy = np.nanmean(compute_class_iou(counts)), counts.trace() / counts.sum()
        return {"miou": float(miou), "accuracy": float(accuracy)}


Task = Classification | Segmentation
CLASSIFICATION, SEGMENTATION = Classification("classification"), Segmentation("segmentation")
TASKS: dict[str, Task] = {task: task for task in (CLASSIFICATION, SEGMENTATION)}


def compute_class_iou(confusion: np.ndarray) -> np.ndarray:
    """Returns each class's intersection over union; NaN if it is neither present nor predicted."""
    union = confusion.sum(axis=0) + confusion.sum(axis=1) - confusion.diagonal()
    return confusion.diagonal() / np.where(union, union, np.nan)
