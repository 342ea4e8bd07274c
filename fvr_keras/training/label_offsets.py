"""Per-class logit offsets that keep rare classes predicted.

The predicted label is `argmax(logits + offsets)`. The probabilities are `softmax(logits)`.
"""

from collections.abc import Callable

import numpy as np

_IMBALANCE_RATIO = 1.5  # By default, a smaller ratio of class sizes gets no offsets.
_RARE_CLASS_RATIO = 3


def select_labels(logits: np.ndarray, label_offsets: np.ndarray | None) -> np.ndarray:
    """Returns the predicted class index for each row of `logits`."""
    return (logits if label_offsets is None else logits + label_offsets).argmax(axis=-1)


def compute_label_offsets(
    class_counts: np.ndarray,
    metric: str | None,
    get_held_out_logits: Callable[[], np.ndarray | None],
) -> np.ndarray | None:
    """Returns one offset per class, or None if the label is the most probable class.

    Args:
        class_counts: The number of training examples of each class.
        metric: The `metric` setting.
        get_held_out_logits: Returns calibrated logits of examples that were not trained on.
    """
    ratios = class_counts.max() / np.where(class_counts, class_counts, class_counts.max())
    max_balanced_ratio = 1 if metric == "balanced_accuracy" else _IMBALANCE_RATIO
    if metric == "accuracy" or ratios.max() <= max_balanced_ratio:
        return None
    log_ratios = np.log(ratios)
    if metric == "balanced_accuracy":
        return log_ratios
    offsets, rare = log_ratios / 2, np.flatnonzero(ratios > _RARE_CLASS_RATIO)
    logits = get_held_out_logits() if len(rare) else None
    if logits is None:
        return offsets
    # Increase the offset until each rare class is predicted at least half as often as it occurs.
    scores = logits + offsets
    margins = scores.max(axis=1, keepdims=True) - scores[:, rare]
    quantiles = class_counts[rare] / class_counts.sum() / 2
    increments = list(map(np.quantile, margins.T, quantiles, strict=True))
    offsets[rare] = np.minimum(offsets[rare] + increments, log_ratios[rare])
    return offsets
