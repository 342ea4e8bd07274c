"""Finds a run's test errors and its likely mislabeled training examples."""

import dataclasses
from typing import Any

import numpy as np
from scipy.special import softmax

from fvr_keras.data import leakage, splits
from fvr_keras.data.dataset import Dataset, Split
from fvr_keras.experiments.confusion import compute_class_scores
from fvr_keras.experiments.inference import predict_split
from fvr_keras.experiments.segmentation_review import SegmentationReview, review_segmentation
from fvr_keras.training.engine import Engine
from fvr_keras.training.job import Job
from fvr_keras.training.label_offsets import select_labels
from fvr_keras.training.run import Run
from fvr_keras.training.transfer.linear_probe import compute_posteriors, fit_label_noise

MAX_CLASSES = 2000
MISLABELED_THRESHOLD = 0.5
_FOLD_COUNT = 3
_MIN_NOISE = 0.02  # With zero noise, the posterior would always equal the given label.


@dataclasses.dataclass(frozen=True)
class LabelIssue:
    """An example and the model's suggested label. `score` is a confidence from 0 to 1."""

    path: str
    label: str
    suggested: str
    score: float
    index: int


@dataclasses.dataclass(frozen=True)
class Review:
    """`mistakes` index `dataset.test` and `suspects` index `train`, by descending score.

    `train` holds the training and validation examples that have out-of-fold logits.
    """

    run: Run
    dataset: Dataset
    train: Split
    confusion: np.ndarray
    mistakes: list[LabelIssue]
    suspects: list[LabelIssue]

    @property
    def classes(self) -> list[dict[str, Any]]:
        return compute_class_scores(self.confusion, self.run.class_names, count_key="examples")

    @property
    def likely_mislabeled(self) -> list[LabelIssue]:
        return [suspect for suspect in self.suspects if suspect.score > MISLABELED_THRESHOLD]

    def to_json(self) -> dict[str, Any]:
        def to_rows(issues: list[LabelIssue]) -> list[dict[str, Any]]:
            return [{k: v for k, v in vars(issue).items() if k != "index"} for issue in issues]

        return {
            "classes": self.classes,
            "confusion": self.confusion.tolist(),
            "mistakes": to_rows(self.mistakes),
            "suspects": to_rows(self.suspects),
        }


def review(run: Run, engine: Engine | None = None) -> Review | SegmentationReview:
    """Scores the test split by class, and checks each training label against out-of-fold logits.

    For a segmentation run it ranks the test images instead of checking labels.
    """
    if run.task.has_masks:
        return review_segmentation(run)
    if (classes := len(run.class_names)) > MAX_CLASSES:
        raise ValueError(f"A review takes at most {MAX_CLASSES:,} classes. Received: {classes:,}")
    dataset = run.dataset()
    train, test = dataset.train, dataset.test
    if dataset.validation:
        train = splits.concatenate_splits(train, dataset.validation)
    train, out_of_fold = _get_out_of_fold_logits(run, dataset, train, engine)
    error_probabilities = compute_error_probabilities(out_of_fold, train.labels)
    suggested = np.where(error_probabilities > 0, out_of_fold.argmax(axis=1), train.labels)
    suspects = _rank_issues(run, train, suggested, error_probabilities)

    logits, _ = predict_split(run.model(), test)
    predicted = select_labels(logits, run.label_offsets)
    confidence = softmax(logits.astype(float), axis=1)[np.arange(len(test)), predicted]
    confusion = np.zeros((classes, classes), int)
    np.add.at(confusion, (test.labels, predicted), 1)
    issues = _rank_issues(run, test, predicted, confidence)
    mistakes = [issue for issue in issues if issue.suggested != issue.label]
    return Review(run, dataset, train, confusion, mistakes, suspects)


def compute_error_probabilities(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns the probability that each of `labels` is wrong, given its out-of-fold `logits`."""
    one_hot_labels = np.eye(logits.shape[1])[labels]
    noise_fit = fit_label_noise(logits, one_hot_labels)
    noise = _MIN_NOISE
    if noise_fit.can_detect_noise(one_hot_labels):  # Or a rate above 0.5 would flag every label.
        noise = max(noise_fit.noise, _MIN_NOISE)
    posteriors = compute_posteriors(noise_fit.scale * logits, one_hot_labels, noise)
    return (posteriors * (1 - one_hot_labels)).sum(axis=1)


def _rank_issues(
    run: Run, split: Split, suggested: np.ndarray, scores: np.ndarray
) -> list[LabelIssue]:
    names, labels = run.class_names, split.labels
    return [
        LabelIssue(
            split.get_example_name(i), names[labels[i]], names[suggested[i]], scores.item(i), i
        )
        for i in np.argsort(-scores, kind="stable").tolist()
    ]


def _get_out_of_fold_logits(
    run: Run, dataset: Dataset, train: Split, engine: Engine | None
) -> tuple[Split, np.ndarray]:
    """Returns the examples that have out-of-fold logits, and the logits. The run caches them."""
    hashes = leakage.get_content_hashes(train)
    if not run.out_of_fold_path.exists():
        run.write_out_of_fold_logits(
            hashes, _compute_out_of_fold_logits(run, dataset, train, engine or Engine())
        )
    with np.load(run.out_of_fold_path) as stored:
        row_indices = {key: row for row, key in enumerate(stored["keys"].tolist())}
        is_cached = np.isin(hashes, stored["keys"])
        rows = [row_indices[key] for key in hashes[is_cached].tolist()]
        return train.subset(is_cached), stored["logits"][rows]


def _compute_out_of_fold_logits(
    run: Run, dataset: Dataset, train: Split, engine: Engine
) -> np.ndarray:
    job = engine.prepare(run.settings.replace(start=None), run.path)
    job = Job(job.settings, dataset, job.build, job.devices)  # The data may have grown since.
    fold_ids = splits.assign_folds(train.labels, _FOLD_COUNT, leakage.get_group_ids(train))
    logits = np.empty((len(train), dataset.num_classes), "float32")
    for fold in range(_FOLD_COUNT):
        mask = fold_ids == fold
        fold_train, validation = train.subset(~mask), train.subset(mask)
        data = dataclasses.replace(dataset, train=fold_train, validation=validation)
        title = f"checking labels, fold {fold + 1} of {_FOLD_COUNT}"
        logits[mask] = engine.compute_validation_logits(job.with_dataset(data), title)
    return logits
