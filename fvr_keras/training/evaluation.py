"""Evaluates a model on a split, counting every example once."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from fvr_keras.analysis import intervals
from fvr_keras.analysis.calibration import Calibration, fit_temperature
from fvr_keras.data.dataset import Split
from fvr_keras.data.tasks import compute_class_iou
from fvr_keras.internal.constants import Tensor
from fvr_keras.training.predictor import Predictor
from fvr_keras.training.segmentation_ops import compute_pixel_counts

_MAX_CALIBRATION_PIXELS = 200_000


@dataclasses.dataclass
class TrainingResult:
    """A trained model, before calibration and export.

    Attributes:
        predict: Computes the logits of a split that has passed through `prepare_split`.
        get_network: Returns the equivalent float32 network.
        temperature: The calibration temperature, if training has already fitted one.
        out_of_fold: Training examples, and their logits from models that did not train on them.
        held_out_logits: Calibrated logits of a model trained like this one, on unseen examples.
        choices: The content of `choices.json`.
        retrain: Trains a model like this one on another training split, given a progress title.
        preserve_weights: Returns a context in which `retrain` may overwrite this model's weights.
    """

    predict: Predictor
    get_network: Callable[[], keras.Model]
    prepare_split: Callable[[Split], Split] = lambda split: split
    temperature: float | None = None
    out_of_fold: tuple[Split, np.ndarray] | None = None
    held_out_logits: np.ndarray | None = None
    choices: dict[str, Any] | None = None
    retrain: Callable[[Split, str], TrainingResult] | None = None
    preserve_weights: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext

    def compute_logits(self, split: Split) -> np.ndarray:
        return np.concatenate([logits for logits, _ in self.predict(self.prepare_split(split))])


class Scores:
    """Accumulates the task's scores, likelihood and calibration over a split, in its order.

    `label_offsets` affect the accuracies, and not the likelihood or the calibration error.
    """

    def __init__(
        self, split: Split, metric: str | None = None, label_offsets: np.ndarray | None = None
    ) -> None:
        self.task = split.task
        self._label_offsets = label_offsets
        self.metric = metric or self.task.metrics[0]
        self._blocks = intervals.assign_jackknife_blocks(np.arange(len(split)))
        self._block_counts: Any = None  # Indexed by jackknife block.
        self._example_count = 0
        self._calibration = Calibration()

    def add_labels(self, logits: np.ndarray, labels: np.ndarray) -> None:
        self._calibration.update(logits, labels)
        if self._label_offsets is not None:
            logits = logits + self._label_offsets
        true_logits = np.take_along_axis(logits, labels[:, None], axis=1)
        # A tie counts against the true class, or constant logits would always be right.
        in_top_five = (logits >= true_logits).sum(axis=1) <= 5
        counts = np.stack(
            [np.ones(len(true_logits)), logits.argmax(axis=1) == labels, in_top_five], 1
        )
        self._add_counts((logits.shape[1], 3), counts, labels)

    def add_pixels(self, confusions: np.ndarray, bin_sums: np.ndarray, losses: np.ndarray) -> None:
        """Adds the outputs of `compute_pixel_counts`."""
        self._calibration.add(bin_sums.sum(axis=0, dtype=float), losses.sum(dtype=float))
        self._add_counts(confusions.shape[1:], confusions)

    def _add_counts(self, shape: tuple[int, ...], counts: np.ndarray, *rows: np.ndarray) -> None:
        if self._block_counts is None:
            self._block_counts = np.zeros((self._blocks.max() + 1, *shape))
        np.add.at(
            self._block_counts, (self._blocks[self._example_count :][: len(counts)], *rows), counts
        )
        self._example_count += len(counts)

    @property
    def counts(self) -> np.ndarray:
        return self._block_counts.sum(axis=0)

    def result(self) -> dict[str, float]:
        calibration = self._calibration
        return self.task.compute_scores(self.counts) | {
            "nll": calibration.nll,
            "ece": calibration.error,
        }

    def compute_jackknife_scores(self) -> list[float]:
        """Returns the main score without each block of examples in turn."""
        return intervals.compute_jackknife_scores(
            self._block_counts, lambda counts: self.task.compute_scores(counts)[self.metric]
        )

    def summarize_with_interval(self, class_names: Sequence[str]) -> dict[str, Any]:
        """Returns the result, the number of examples, and the main score's 95% interval.

        For masks it adds "class_iou", which is keyed by `class_names`.
        """
        scores: dict[str, Any] = self.result()
        if self.task.has_masks:
            scores["class_iou"] = compute_iou_by_class_name(self.counts, class_names)
        if self.metric != "accuracy" or self.task.has_masks:
            low, high = intervals.compute_jackknife_interval(
                scores[self.metric], self.compute_jackknife_scores()
            )
        else:
            low, high = intervals.compute_wilson_interval(scores["accuracy"], self._example_count)
        return (
            scores
            | self.task.compute_majority_accuracy(self.counts)
            | {"examples": self._example_count, "low": low, "high": high}
        )


def compute_iou_by_class_name(
    confusion: np.ndarray, class_names: Sequence[str]
) -> dict[str, float | None]:
    """Returns each class's IoU, or None if the class is neither labeled nor predicted."""
    class_iou = zip(class_names, compute_class_iou(confusion).tolist(), strict=True)
    return {name: None if math.isnan(iou) else iou for name, iou in class_iou}


def evaluate_split(
    predict: Predictor,
    split: Split,
    metric: str | None = None,
    label_offsets: np.ndarray | None = None,
) -> Scores:
    scores = Scores(split, metric, label_offsets)
    if split.task.has_masks:
        for counts in predict(split, compute_pixel_counts):
            scores.add_pixels(*counts)
    else:
        for batch in predict(split):
            scores.add_labels(*batch)
    return scores


def evaluate_calibrated(
    predict: Predictor,
    split: Split,
    temperature: float,
    label_offsets: np.ndarray | None,
    metric: str,
    class_names: Sequence[str],
) -> dict[str, Any]:
    """Returns the scores at `temperature`, and the likelihood and calibration without it."""
    scores, raw = Scores(split, metric, label_offsets), Scores(split)

    def count_adjusted_and_raw(logits: Tensor, masks: Tensor) -> Any:
        adjusted_logits = logits / temperature
        return compute_pixel_counts(adjusted_logits, masks), compute_pixel_counts(logits, masks)

    if split.task.has_masks:
        for adjusted_counts, raw_counts in predict(split, count_adjusted_and_raw):
            scores.add_pixels(*adjusted_counts)
            raw.add_pixels(*raw_counts)
    else:
        for logits, labels in predict(split):
            scores.add_labels(logits / temperature, labels)
            raw.add_labels(logits, labels)
    uncalibrated = raw.result()
    return scores.summarize_with_interval(class_names) | {
        "temperature": temperature,
        "uncalibrated_nll": uncalibrated["nll"],
        "uncalibrated_ece": uncalibrated["ece"],
        "jackknife_scores": scores.compute_jackknife_scores(),
    }


def fit_split_temperature(predict: Predictor, split: Split) -> float:
    """Fits a temperature on `split`; for masks, on a regular grid of pixels."""
    pixel_count = len(split) * math.prod(split.targets.shape[1:])
    stride = math.ceil(math.sqrt(pixel_count / _MAX_CALIBRATION_PIXELS))

    def sample_pixel_grid(*maps: Tensor) -> Any:
        return [values[:, ::stride, ::stride] for values in maps]

    batches = predict(split, sample_pixel_grid) if split.task.has_masks else predict(split)
    return fit_temperature(*map(np.concatenate, zip(*batches, strict=True)))
