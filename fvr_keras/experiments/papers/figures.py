"""Reproduces the papers' figures and feature statistics from finished comparisons."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import keras
import numpy as np
from matplotlib.figure import Figure

from fvr_keras import analysis
from fvr_keras.analysis import figures
from fvr_keras.data import load_held_out
from fvr_keras.data.dataset import Split
from fvr_keras.data.readers.dispatch import find_source
from fvr_keras.experiments import curves, output_files
from fvr_keras.experiments.comparison import Comparison
from fvr_keras.experiments.inference import predict_split
from fvr_keras.experiments.inspection import FISHER_SHRINKAGE, analyze_runs
from fvr_keras.experiments.papers.experiment import Table
from fvr_keras.experiments.statistics import compute_sample_std
from fvr_keras.training import data_setup
from fvr_keras.training.run import Run

_CLASS_COLORS = np.array(["tab:red", "tab:blue"])
_TSNE_EXAMPLES = 2000


def draw_boundaries(comparisons: Mapping[str, Comparison], path: Path) -> None:
    """Figure 1: a row for each comparison, with each method's boundary and then its features."""
    rows = {name: comparison.get_first_seed_runs() for name, comparison in comparisons.items()}
    method_count = max(map(len, rows.values()))
    figure = Figure((5.6 * method_count, 2.6 * len(rows) + 0.3), layout="constrained")
    grid = figure.subplots(len(rows), 2 * method_count, squeeze=False)
    for row, (name, runs) in zip(grid, rows.items(), strict=True):
        row[0].set_ylabel(name)
        for index, (method, run) in enumerate(runs.items()):
            dataset, model = run.dataset(), run.model()
            train, labels = dataset.train.read(slice(None))
            test, _ = dataset.test.read(slice(None))
            axis = np.linspace(-1.1, 1.1, 200, dtype="float32") * np.abs([*train, *test]).max()
            mesh = np.stack(np.meshgrid(axis, axis), axis=-1)
            margin = np.diff(model.predict_on_batch(mesh.reshape(-1, 2))).reshape(200, 200)
            boundary, projection = row[index], row[method_count + index]
            boundary.contourf(axis, axis, margin, [-1e9, 0, 1e9], colors=_CLASS_COLORS, alpha=0.15)
            boundary.set_title(f"{method}: test {run.metrics['accuracy']:.1%}")
            projection.set_title(f"{method}: PCA of features")
            train_features, _ = _extract_features(model, dataset.train)
            test_features, _ = _extract_features(model, dataset.test)
            projected = analysis.pca(train_features, test_features)
            panels = {boundary: (train, test), projection: projected}
            for axes, (train_points, test_points) in panels.items():
                axes.scatter(*train_points.T, s=8, c=_CLASS_COLORS[labels])
                axes.scatter(*test_points.T, s=4, c="black")
    figure.supxlabel("Red and blue: training points. Black: test points.", fontsize="medium")
    _save_figure(figure, path)


def draw_curves(comparison: Comparison, methods: Sequence[str], directory: Path) -> None:
    """Figure 4(a): training loss and held-out accuracy of each of `methods` that has results."""
    available = [method for method in methods if method in comparison.results["methods"]]
    histories = {method: [run.history for run in comparison.runs(method)] for method in available}
    colors = {method: f"C{index}" for index, method in enumerate(available)}
    for column in ("cross_entropy", "test_accuracy", "val_accuracy"):
        if figure := curves.plot_curve(histories, column, colors, score="accuracy" in column):
            (axes,) = figure.axes
            axes.set_ylabel(column.replace("_", " "))
            axes.legend(axes.lines, available, frameon=False)
            name = f"figure4a_{comparison.directory.name}_{column}.png"
            _save_figure(figure, directory / name)


def draw_gamma_sweep(comparison: Comparison, path: Path) -> None:
    """Figure 4(b), from a baseline and methods that differ in gamma."""
    means = {method: scores["mean"] for method, scores in comparison.results["methods"].items()}
    sweeps: dict[str, dict[float, float]] = {}
    for method, run in comparison.get_first_seed_runs().items():
        if run.settings.gamma not in ("auto", 0):
            points = sweeps.setdefault(" and ".join(run.settings.sites), {})
            points[float(run.settings.gamma)] = means[method]
    baseline = means[comparison.results["baseline"]]
    _save_figure(curves.plot_gamma(baseline, sweeps, "test accuracy"), path)


def draw_channels(comparison: Comparison, layer: str | None, path: Path) -> None:
    """Figure 3, on the first test image. Skipped unless the backend is TensorFlow."""
    if keras.backend.backend() != "tensorflow":
        return
    from fvr_keras.experiments import gradcam_figures

    runs = comparison.get_first_seed_runs()
    images, _ = next(iter(runs.values())).dataset().test.read(slice(1))
    _save_figure(gradcam_figures.draw_channel_grid(runs, images[0], layer), path)


def analyze_transfer(comparison: Comparison, unseen_data: str | None, path: Path) -> Table:
    """Figure 2 and a nearest-neighbor score, on classes that the runs never trained on.

    These are the classes of `unseen_data`, or else those that `first_classes` excluded.
    """
    first_run = next(iter(comparison.get_first_seed_runs().values()))
    split, class_names = _load_unseen_classes(first_run, unseen_data)
    split = split.sample(_TSNE_EXAMPLES)
    panels, rows = {}, []
    for method in comparison.results["methods"]:
        by_seed = [_extract_features(run.model(), split) for run in comparison.runs(method)]
        scores = [100 * analysis.nearest_neighbor_accuracy(*seed) for seed in by_seed]
        features, labels = by_seed[0]
        class_ids, class_indices = np.unique(labels, return_inverse=True)
        panels[method] = figures.Points(analysis.tsne(features), class_indices)
        rows.append([method, *_format_seed_scores(scores)])
    _save_figure(figures.plot_points(panels, [class_names[i] for i in class_ids]), path)
    title = f"Nearest-neighbor accuracy (%) on {len(split)} images of unseen classes"
    return Table(title, ["method", "mean", "sd", "by seed"], rows)


def analyze_between_class(
    comparison: Comparison, paper: Mapping[str, float], directory: Path
) -> Table:
    """The supplement's Table 5 over all seeds, and its Figures 7 and 8 on the first."""
    rows = []
    for method in comparison.results["methods"]:
        criteria = []
        for run in comparison.runs(method):
            features, labels = _extract_features(run.model(), run.dataset().train)
            criteria.append(analysis.fisher_criterion(features, labels, FISHER_SHRINKAGE))
        rows.append([method, *_format_seed_scores(criteria), str(paper.get(method, ""))])
    plots = analyze_runs(comparison.get_first_seed_runs(), tsne=False).figures
    _save_figure(plots["class_logits"], directory / "figure7.png")
    _save_figure(plots["pca_3d"], directory / "figure8.png")
    title = "Mean Fisher's criterion of the training features (the paper's scaling is not stated)"
    return Table(title, ["method", "mean", "sd", "by seed", "paper, full size"], rows)


def _save_figure(figure: Figure, path: Path) -> None:
    output_files.check_replaceable(path, output_files.RECIPE_FIGURE_MARKER)
    figures.save_figure(figure, path)


def _load_unseen_classes(run: Run, data: str | None) -> tuple[Split, tuple[str, ...]]:
    if data is None:
        source = data_setup.load_source(run.settings.replace(first_classes=None))
        split, names = source.test, source.class_names
    else:
        load_arguments = run.load_arguments | {"class_names": None}
        split, names = load_held_out(data, **load_arguments), find_source(data).class_names
    split = split.subset(~np.isin(np.array(names)[split.labels], run.class_names))
    if not len(split):
        raise ValueError("The data has no unseen classes. Pass: --sources unseen IMAGE_DIRECTORY")
    return split, names


def _extract_features(model: keras.Model, split: Split) -> tuple[np.ndarray, np.ndarray]:
    return predict_split(keras.Model(model.input, model.get_layer("features").output), split)


def _format_seed_scores(values: Sequence[float]) -> list[str]:
    std = compute_sample_std(values)
    per_seed = " ".join(f"{value:.2f}" for value in values)
    return [f"{np.mean(values):.2f}", "" if std is None else f"{std:.2f}", per_seed]
