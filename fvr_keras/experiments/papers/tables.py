"""Tables that summarize several comparisons."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fvr_keras.experiments.comparison import Comparison
from fvr_keras.experiments.papers.experiment import Table
from fvr_keras.internal import file_io

_CALIBRATION_KEYS = ("uncalibrated_nll", "nll", "uncalibrated_ece", "ece")


def build_gain_table(comparisons: Mapping[str, Comparison]) -> Table:
    """Lists each method's gain over the baseline on each task, and its mean over the tasks."""
    tasks = {name: comparison.results for name, comparison in comparisons.items()}
    baseline, *methods = next(iter(tasks.values()))["methods"]
    rows = [
        [name, f"{task['methods'][baseline]['mean']:.2%}"]
        + [_format_gain(task["methods"][method]["difference"]) for method in methods]
        for name, task in tasks.items()
    ]
    means = [
        np.mean([task["methods"][method]["difference"]["mean"] for task in tasks.values()])
        for method in methods
    ]
    rows.append(["mean", "", *(f"{100 * mean:+.2f}" for mean in means)])
    return Table("Gain in points, with its 95% interval", ["task", baseline, *methods], rows)


def build_calibration_table(comparisons: Mapping[str, Comparison]) -> Table:
    """Lists log loss and calibration error, before and after temperature scaling."""
    rows = [
        [task, name, *(f"{np.mean(method[key]):.3f}" for key in _CALIBRATION_KEYS)]
        for task, comparison in comparisons.items()
        for name, method in comparison.results["methods"].items()
    ]
    header = ["task", "method", "raw log loss", "log loss", "raw ECE", "ECE"]
    return Table("Means over the seeds", header, rows)


def write_runs_csv(comparisons: Mapping[str, Comparison], path: Path) -> None:
    """Writes a CSV with the test scores of every run."""
    keys = ("scores", "temperature", *_CALIBRATION_KEYS)
    with file_io.open_csv_writer(path, ["task", "method", "seed", "score", *keys[1:]]) as write:
        for task, comparison in comparisons.items():
            for name, method in comparison.results["methods"].items():
                for index, seed in enumerate(comparison.results["seeds"]):
                    write([task, name, seed, *(f"{method[key][index]:.5f}" for key in keys)])


def _format_gain(difference: Mapping[str, Any]) -> str:
    mean, low, high = (difference[key] for key in ("mean", "low", "high"))
    interval = "" if low is None else f" ({100 * low:+.1f} to {100 * high:+.1f})"
    return f"{100 * mean:+.2f}{interval}"
