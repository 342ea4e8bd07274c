"""Computes feature statistics and figures for trained runs."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from matplotlib.figure import Figure

from fvr_keras.analysis import bounds, embedding, figures
from fvr_keras.analysis.calibration import Calibration
from fvr_keras.analysis.fisher import Fisher
from fvr_keras.analysis.moments import ClassMeans, Moments, feature_deviation, feature_variance
from fvr_keras.data.dataset import Dataset, Split
from fvr_keras.data.tasks import IGNORED_LABEL
from fvr_keras.training.label_offsets import select_labels
from fvr_keras.training.predictor import Predictor
from fvr_keras.training.run import Run

# Fixed for all runs, because small samples inflate the exact criterion by a different factor each.
FISHER_SHRINKAGE = 0.1
_MAX_FISHER_CLASSES = 100
_PIXELS_PER_IMAGE = 256


@dataclasses.dataclass(frozen=True)
class Analysis:
    """JSON-serializable statistics by run title, and figures by name with one panel per run."""

    numbers: dict[str, dict[str, Any]]
    figures: dict[str, Figure]


def analyze_runs(
    runs: Mapping[str, Run], max_examples: int | None = 10_000, tsne: bool = True
) -> Analysis:
    """Measures and draws the `features` layer and the logits of each run.

    Args:
        runs: Runs with the same classes, keyed by panel title.
        max_examples: The maximum number of examples sampled from each split, or None for all.
        tsne: Whether to draw t-SNE, which takes a few seconds for each run.
    """
    if not runs:
        raise ValueError("There must be at least one run to analyze. Received none.")
    (first, class_names), *others = ((name, list(run.class_names)) for name, run in runs.items())
    for name, names in others:
        if names != class_names:
            raise ValueError(
                f"Runs shown side by side must have the same classes, but {first} and {name} "
                "differ. Analyze them one at a time."
            )
    numbers, calibrations, logits, pca_2d, pca_3d, tsne_points = {}, {}, {}, {}, {}, {}
    for name, run in runs.items():
        inspection = Inspection(run.model(), run.dataset(), max_examples, run.label_offsets)
        numbers[name] = inspection.numbers()
        calibrations[name] = inspection.test.calibration
        logits[name] = inspection.train.class_means.matrix
        pca_2d[name], pca_3d[name] = inspection.pca(2), inspection.pca(3)
        if tsne:
            sample = inspection.test.sample
            tsne_points[name] = figures.Points(embedding.tsne(sample.features), sample.labels)
    plots = {
        "pca": figures.plot_points(pca_2d, class_names),
        "pca_3d": figures.plot_points(pca_3d, class_names),
        "class_logits": figures.plot_class_logits(logits, class_names),
        "calibration": figures.plot_reliability(calibrations),
    }
    if tsne:
        plots["tsne"] = figures.plot_points(tsne_points, class_names)
    return Analysis(numbers, plots)


def format_summary_rows(numbers: Mapping[str, Any]) -> dict[str, str]:
    """Formats the main statistics of one run, keyed by row label."""
    train, test = numbers["train"], numbers["test"]
    return {
        "Feature variance, train": _format_number(train["feature_variance"]),
        "Feature variance, test": _format_number(test["feature_variance"]),
        "Feature deviation": _format_number(numbers["feature_deviation"]),
        "Feature deviation / spread": _format_number(numbers["relative_deviation"]),
        "Fisher's criterion, train": _format_number(train["fisher_criterion"]),
        "Fisher's criterion, test": _format_number(test["fisher_criterion"]),
    }


def format_bound_rows(numbers: Mapping[str, Any]) -> dict[str, str]:
    """Formats the paper's bounds for one run, keyed by row label, and marks vacuous bounds."""
    labels = {
        "deviation": "Bound on one feature's deviation (Eq. 5)",
        "total_deviation": "Bound on the feature deviation (Eq. 6)",
        "risk": "Bound on the loss gap (Eq. 11)",
    }
    return {
        labels[name]: _format_number(bound["value"]) + (" (vacuous)" if bound["vacuous"] else "")
        for name, bound in numbers["bounds"].items()
    }


class Inspection:
    """One pass of a model over a data set's training and test splits, without augmentation."""

    def __init__(
        self,
        model: keras.Model,
        dataset: Dataset,
        max_examples: int | None,
        label_offsets: np.ndarray | None = None,
    ) -> None:
        if max_examples is not None and max_examples < 1:
            raise ValueError(f"max_examples must be at least 1. Received {max_examples}.")
        extractor = keras.Model(model.input, [model.get_layer("features").output, model.output])
        self.train, self.test = (
            _SplitStatistics(
                extractor, split.sample(max_examples), dataset.num_classes, label_offsets
            )
            for split in (dataset.train, dataset.test)
        )

    def numbers(self) -> dict[str, Any]:
        deviation = feature_deviation(self.train.features, self.test.features)
        std = math.sqrt(feature_variance(self.train.features))
        all_bounds = {
            "deviation": bounds.deviation_bound(self.train.features),
            "total_deviation": bounds.total_deviation_bound(self.train.features),
            "risk": bounds.risk_bound(self.train.logits),
        }
        return {
            "features": len(self.train.features.mean),
            "train": self.train.to_json(),
            "test": self.test.to_json(),
            "feature_deviation": deviation,
            # Unlike the deviation, this ratio is invariant to the feature scale.
            "relative_deviation": deviation / std if std else None,
            "bounds": {
                name: dataclasses.asdict(bound) | {"vacuous": bound.vacuous}
                for name, bound in all_bounds.items()
            },
        }

    def pca(self, dimensions: int) -> figures.Points:
        train, test = self.train.sample, self.test.sample
        train_pca, test_pca = embedding.pca(train.features, test.features, dimensions=dimensions)
        return figures.Points(test_pca, test.labels, figures.Points(train_pca, train.labels))


class _SplitStatistics:
    """The statistics accumulated over one split."""

    def __init__(
        self,
        extractor: keras.Model,
        split: Split,
        num_classes: int,
        label_offsets: np.ndarray | None,
    ) -> None:
        self.examples = len(split)
        self.features, self.logits = Moments(), Moments()
        self.class_means = ClassMeans(num_classes)
        self.calibration = Calibration()
        self.correct_count = 0
        self.fisher = Fisher(FISHER_SHRINKAGE)
        self.sample = embedding.Sample(1500)
        rng = np.random.default_rng(0)
        fisher_classes = rng.permutation(num_classes)[:_MAX_FISHER_CLASSES]
        for (features, logits), labels in Predictor(extractor)(split):
            self.calibration.update(logits, labels)
            is_correct = select_labels(logits, label_offsets) == labels
            self.correct_count += int(is_correct.sum())
            if split.task.has_masks:
                features, logits, labels = _sample_pixels(features, logits, labels, rng)
            self.features.update(features)
            self.logits.update(logits)
            self.class_means.update(logits, labels)
            self.sample.update(features, labels)
            mask = np.isin(labels, fisher_classes)
            self.fisher.update(features[mask], labels[mask])

    def to_json(self) -> dict[str, Any]:
        pairs = list(self.fisher.pairs().values())
        fisher = math.fsum(pairs) / len(pairs) if pairs else math.nan
        return {
            "examples": self.examples,
            "samples": self.features.count,
            "feature_variance": feature_variance(self.features),
            "fisher_criterion": fisher if math.isfinite(fisher) else None,
            "accuracy": self.correct_count / int(self.calibration.counts.sum()),
            "nll": self.calibration.nll,
            "ece": self.calibration.error,
        }


def _sample_pixels(
    features: np.ndarray, logits: np.ndarray, masks: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Samples labeled pixels, each with the feature map cell that covers it."""
    valid_indices = np.flatnonzero(masks != IGNORED_LABEL)
    count = min(len(valid_indices), _PIXELS_PER_IMAGE * len(masks))
    indices = rng.choice(valid_indices, count, replace=False)
    image, y, x = np.unravel_index(indices, masks.shape)
    cell = image, y * features.shape[1] // masks.shape[1], x * features.shape[2] // masks.shape[2]
    return features[cell], logits[image, y, x], masks[image, y, x]


def _format_number(value: float | None) -> str:
    if value is None:
        return "undefined"
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"
