"""Presents the results of a search as text and as one self-contained HTML file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fvr_keras.experiments import html_utils
from fvr_keras.experiments.comparison import REPORT_FILE
from fvr_keras.experiments.results import RESULTS_FILE
from fvr_keras.internal import file_io
from fvr_keras.internal.console import format_table, sanitize_text
from fvr_keras.training.run_directory import read_json

_FIGURE_SIZE = (5.2, 3.1)
_TEST_LABELS = {
    "without_fvr": "without FVR",
    "with_fvr": "with FVR",
    "default": "with your configuration",
}
_GRAY, _BLUE = "#5b6573", "#0072b2"


def format_summary(results: Mapping[str, Any]) -> str:
    """Returns the winning hyperparameters, the scores, and any `results["code"]`."""
    table = format_table(["Hyperparameter", "Yours", "Tuned"], _list_hyperparameters(results))
    sections = [table, "\n".join(map(sanitize_text, _list_findings(results)))]
    if code := results.get("code"):
        sections.append(f"To train this model yourself:\n\n{code}")
    return "\n\n".join(sections)


def write_tuning_report(directory: Path) -> Path:
    """Renders the `results.json` of `run_search`, and returns the path of the report.

    The caller may have added "code", and "test_scores" with the keys "tuned" and "default".
    """
    results = read_json(directory / RESULTS_FILE)
    page = html_utils.load_template("tuning.html").render(
        results=results,
        findings=_list_findings(results),
        hyperparameters=_list_hyperparameters(results),
        trials_figure=html_utils.encode_svg(_plot_trials(results)),
        curves_figure=html_utils.encode_svg(_plot_curves(results))
        if _has_curves(results)
        else None,
        format_value=_format_value,
    )
    file_io.write_text(directory / REPORT_FILE, page)
    return directory / REPORT_FILE


def _format_value(value: Any) -> str:
    if value is None:
        return "as built"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _list_hyperparameters(results: Mapping[str, Any]) -> list[list[str]]:
    configurations = results["default"], results["hyperparameters"]
    return [
        [name]
        + [
            "-" if name == "sites" and values.get("gamma") == 0 else _format_value(values[name])
            for values in configurations
        ]
        for name in results["hyperparameters"]
    ]


def _list_findings(results: Mapping[str, Any]) -> list[str]:
    metric, default_score = results["metric"], results["default_score"]
    default = "diverged" if default_score is None else f"scored {default_score:.4g}"
    scope = (
        f"{len(results['trials'])} trials on {results['validation_examples']:,} held-out examples"
    )
    if results["clear"]:
        findings = [
            f"In {scope}, the winner's {metric} was {results['score']:.4g}; your configuration "
            f"{default}.",
            "The winner was selected on these examples, so its score is optimistic.",
        ]
    else:
        findings = [f"In {scope}, nothing clearly beat your configuration, which {default}."]
    if results["fvr"]:
        without_fvr, with_fvr = results["fvr"]
        findings.append(
            f"With FVR (gamma {_format_value(with_fvr['gamma'])}) it scores "
            f"{with_fvr['score']:.4g}, and without FVR {without_fvr['score']:.4g}."
        )
    if scores := results.get("test_scores"):
        sentence = f"On test data, which chose nothing: {metric} {scores['tuned']:.4g}"
        for name, label in _TEST_LABELS.items():
            if scores.get(name) is not None:
                sentence += f", {scores[name]:.4g} {label}"
        findings.append(f"{sentence}.")
    return findings


def _create_axes(x_label: str, metric: str) -> tuple[Figure, Any]:
    figure = Figure(_FIGURE_SIZE, layout="constrained")
    axes = figure.subplots()
    axes.set_xlabel(x_label)
    axes.set_ylabel(f"Held-out {metric}", parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure, axes


def _plot_trials(results: Mapping[str, Any]) -> Figure:
    figure, axes = _create_axes("Trial", results["metric"])
    trials = list(enumerate(results["trials"], 1))
    for state, marker, color in ("complete", "o", _BLUE), ("pruned", "x", _GRAY):
        if points := [(number, t["score"]) for number, t in trials if t["state"] == state]:
            axes.plot(*np.transpose(points), marker, color=color, markersize=4, label=state)
    axes.plot(results["winner"] + 1, results["score"], "*", color="#d55e00", ms=12, label="winner")
    if results["default_score"] is not None:
        axes.axhline(results["default_score"], color=_GRAY, linestyle=":", label="yours")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return figure


def _has_curves(results: Mapping[str, Any]) -> bool:
    return len(results["trials"][results["winner"]]["curves"][0]) > 1


def _plot_curves(results: Mapping[str, Any]) -> Figure:
    figure, axes = _create_axes("Epoch", results["metric"])
    for index, label, color in (0, "yours", _GRAY), (results["winner"], "winner", _BLUE):
        if curves := results["trials"][index]["curves"]:
            scores = np.mean([[point[0] for point in curve] for curve in curves], axis=0)
            axes.plot(np.arange(1, len(scores) + 1), scores, color=color, label=label)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure
