"""Renders a comparison as one self-contained HTML file."""

import dataclasses
import itertools
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

import keras
import numpy as np
from matplotlib.ticker import MaxNLocator

from fvr_keras.analysis import figures
from fvr_keras.data.dataset import Dataset
from fvr_keras.data.tasks import IGNORED_LABEL
from fvr_keras.experiments import html_utils
from fvr_keras.experiments.comparison import REPORT_FILE
from fvr_keras.experiments.curves import plot_curve
from fvr_keras.experiments.inspection import Inspection, format_summary_rows
from fvr_keras.experiments.results import (
    RESULTS_FILE,
    Results,
    ScoreFormatter,
    build_class_iou_table,
    build_results_table,
    format_verdict,
)
from fvr_keras.experiments.tuning.report import write_tuning_report
from fvr_keras.internal import file_io
from fvr_keras.overlays import overlay
from fvr_keras.training.label_offsets import select_labels
from fvr_keras.training.run import Run
from fvr_keras.training.run_directory import read_json

_MAX_EXAMPLES = 1500
_MAX_INPUT_VALUES = 1 << 24  # about 110 images of 224 x 224
_GRADCAM_EXAMPLES = 6
_BASELINE_COLOR = "#5b6573"
_COLORS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a"),
    *("#8c510a", "#b2182b", "#7f9a00", "#003f5c", "#f781bf", "#17becf", "#000000"),
)
_ABSOLUTE_PATH = re.compile(r"(?:^|(?<=[\s:=,]))(?:[A-Za-z]:|~\w*)?(?:/(?!/)|\\).*", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class _RunSummary:
    """The analysis of one method's first run. Images are data URIs."""

    examples: dict[str, int]
    rows: dict[str, str]
    pca: str
    class_logits: str
    gradcams: list[dict[str, Any]]


def write_report(folder: str | os.PathLike[str]) -> Path:
    """Writes `report.html` into the directory of a comparison or search, and returns its path."""
    directory = Path(folder)
    results = read_json(directory / RESULTS_FILE)
    if results.get("kind") == "tuning":
        return write_tuning_report(directory)
    runs = {
        name: [Run.read(directory / run) for run in method["runs"]]
        for name, method in results["methods"].items()
    }
    others = [name for name in runs if name != results["baseline"]]
    colors = dict(zip(others, itertools.cycle(_COLORS))) | {results["baseline"]: _BASELINE_COLOR}
    analyzed_methods = [] if results.get("own_model") else list(runs)
    page = html_utils.load_template("report.html").render(
        results=results,
        data=_strip_directories(results["data"]),
        model=_strip_directories(results["model"]),
        formatter=ScoreFormatter(results),
        verdict=format_verdict(results),
        class_iou_table=build_class_iou_table(results),
        colors=colors,
        **_build_difference_chart(results),
        curves=dict(_render_curves(runs, results, colors)),
        summaries={name: _summarize_run(name, runs[name][0]) for name in analyzed_methods},
        settings=dict(_flatten_settings(results["settings"])),
    )
    file_io.write_text(directory / REPORT_FILE, page)
    return directory / REPORT_FILE


def render_notebook_summary(results: Results) -> str:
    """Returns the table and the verdict as an HTML fragment."""
    header, rows = build_results_table(results)
    summary = html_utils.load_template("summary.html")
    return summary.render(header=header, rows=rows, verdict=format_verdict(results))


def _build_difference_chart(results: Mapping[str, Any]) -> dict[str, Any]:
    """Returns each method's differences by seed, and axis ticks that span them."""
    baseline = results["methods"][results["baseline"]]["scores"]
    differences, extent = {}, [0.0]
    for name, method in results["methods"].items():
        if name != results["baseline"]:
            differences[name] = [a - b for a, b in zip(method["scores"], baseline, strict=False)]
            bounds = (method["difference"][bound] or 0 for bound in ("low", "high"))
            extent += [*differences[name], *bounds]
    extent = extent if any(extent) else [-1e-3, 1e-3]
    ticks = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(min(extent), max(extent))
    return {"differences": differences, "ticks": [float(f"{tick:.6g}") for tick in ticks]}


def _render_curves(
    runs: Mapping[str, list[Run]], results: Results, colors: Mapping[str, str]
) -> Iterator[tuple[str, str]]:
    histories = {name: [run.history for run in seeds] for name, seeds in runs.items()}
    metric, formatter = results["metric"], ScoreFormatter(results)
    captions = {
        f"val_{metric}": f"Validation {formatter.metric}",
        f"test_{metric}": f"Test {formatter.metric}",
        **({metric: f"Training {metric}"} if results.get("own_model") else {}),
        "cross_entropy": "Training cross-entropy",
        "val_nll": "Validation log loss, before calibration",
        "test_nll": "Test log loss, before calibration",
        "fvr_features_variance": "Feature variance in training",
    }
    for column, caption in captions.items():
        score = formatter.percent and column.endswith(metric)
        if figure := plot_curve(histories, column, colors, score):
            yield caption, html_utils.encode_svg(figure)


def _summarize_run(name: str, run: Run) -> _RunSummary:
    model, dataset = run.model(), run.dataset()
    count = int(np.clip(_MAX_INPUT_VALUES // np.prod(dataset.input_shape), 16, _MAX_EXAMPLES))
    inspection = Inspection(model, dataset, count, run.label_offsets)
    matrix = inspection.train.class_means.matrix
    return _RunSummary(
        examples={"train": inspection.train.examples, "test": inspection.test.examples},
        rows=format_summary_rows(inspection.numbers()),
        pca=html_utils.encode_svg(
            figures.plot_points({name: inspection.pca(2)}, dataset.class_names)
        ),
        class_logits=html_utils.encode_svg(
            figures.plot_class_logits({name: matrix}, dataset.class_names)
        ),
        gradcams=list(_render_gradcams(model, dataset, run.label_offsets)),
    )


def _render_gradcams(
    model: keras.Model, dataset: Dataset, label_offsets: np.ndarray | None
) -> Iterator[dict[str, Any]]:
    """Yields Grad-CAM overlays on test images, for the label or the largest class of a mask."""
    has_map = any(layer.name == "feature_map" for layer in model.layers)
    if not has_map or len(dataset.input_shape) != 3 or dataset.input_shape[-1] not in (1, 3):
        return
    if keras.backend.backend() != "tensorflow":
        return
    from fvr_keras.gradcam import GradCAM

    images, labels = dataset.test.sample(_GRADCAM_EXAMPLES).read(slice(None))
    images = images.astype(np.float32)
    predictions: list[str | None] = [None] * len(images)
    if dataset.task.has_masks:
        labels = np.array(
            [np.bincount(m[m != IGNORED_LABEL], minlength=1).argmax() for m in labels]
        )
    else:
        logits = keras.ops.convert_to_numpy(model(images, training=False))
        predictions = [dataset.class_names[i] for i in select_labels(logits, label_offsets)]
    overlays = overlay(images, GradCAM(model)(images, classes=labels))
    for image, heatmap, label, prediction in zip(
        images, overlays, labels, predictions, strict=True
    ):
        yield {
            "label": dataset.class_names[label],
            "prediction": prediction,
            "image": html_utils.encode_thumbnail(image),
            "overlay": html_utils.encode_thumbnail(heatmap),
        }


def _flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flatten_settings(value, f"{prefix}{key}.")
        elif value is not None:
            items = value if isinstance(value, list) else [value]
            yield prefix + key, ", ".join(_strip_directories(str(item)) for item in items) or "none"


def _strip_directories(text: str) -> str:
    """Reduces an absolute path to its file name, since it may contain a user name."""
    return _ABSOLUTE_PATH.sub(lambda path: PureWindowsPath(path[0]).name, text)
