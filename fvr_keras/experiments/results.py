"""Builds the summaries in `results.json`, and formats them as a table and a verdict."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fvr_keras.experiments import statistics
from fvr_keras.experiments.statistics import RunScore
from fvr_keras.internal.console import format_table, sanitize_text
from fvr_keras.training import run_directory

RESULTS_FILE = "results.json"
METRIC_NAMES = {"miou": "mIoU", "balanced_accuracy": "balanced accuracy"}

Results = Mapping[str, Any]

_ADVICE = {
    "seeds": " More seeds could resolve it.",
    "data": " More seeds are unlikely to resolve a difference this small; it needs more test data.",
}
_IMBALANCE_ADVICE = (
    ' The penalty was almost off, because gamma="auto" is reduced on imbalanced classes to '
    'protect the rare ones. To apply it anyway, set a number, as in "fvr:0.01".'
)


def summarize_scores(
    runs_by_method: Mapping[str, Sequence[RunScore]], lower_is_better: bool = False
) -> dict[str, dict[str, Any]]:
    """Returns each method's scores by seed, and its difference from the first method."""
    baseline, *others = runs_by_method
    summaries: dict[str, dict[str, Any]] = {}
    for name, runs in runs_by_method.items():
        scores = [run.score for run in runs]
        # Duplicating a single run gives an interval over the test examples alone.
        estimate = statistics.estimate_mean(runs if len(runs) > 1 else [*runs, *runs])
        summaries[name] = {
            "scores": scores,
            "mean": estimate.mean,
            "std": statistics.compute_sample_std(scores),
            "low": estimate.low,
            "high": estimate.high,
        }
        if name != baseline:
            difference = statistics.estimate_paired_difference(
                runs, runs_by_method[baseline], len(others)
            )
            summaries[name]["difference"] = dataclasses.asdict(difference)
            summaries[name]["verdict"] = difference.get_verdict(lower_is_better)
    return summaries


def read_stored_methods(directory: Path) -> list[str]:
    """Returns the methods in the `results.json` of `directory`, if it has one."""
    path = directory / RESULTS_FILE
    return list(run_directory.read_json(path).get("methods", ())) if path.is_file() else []


class ScoreFormatter:
    """Formats fractions such as accuracy in percent, and other scores to four digits."""

    def __init__(self, results: Results) -> None:
        self.metric = str(METRIC_NAMES.get(results["metric"], results["metric"]))
        self.percent = results.get("percent", True)

    def format_number(self, value: float, sign: str = "") -> str:
        return f"{100 * value:{sign}.2f}" if self.percent else f"{value:{sign}.4g}"

    def format_interval(self, estimate: Mapping[str, Any], sign: str = "") -> str:
        if estimate.get("low") is None:
            return "none"
        low, high = estimate["low"], estimate["high"]
        if self.percent and not sign:
            low, high = max(low, 0), min(high, 1)
        return f"{self.format_number(low, sign)} to {self.format_number(high, sign)}"


def format_results(results: Results) -> str:
    """Returns the tables and the verdict as plain text."""
    tables = [build_results_table(results), build_class_iou_table(results)]
    verdict = "\n".join(map(sanitize_text, format_verdict(results).splitlines()))
    return "\n\n".join([*(format_table(*table) for table in tables if table), verdict])


def build_results_table(results: Results) -> tuple[list[str], list[list[str]]]:
    """Returns the header, and a row for each method."""
    formatter, rows = ScoreFormatter(results), []
    for name, method in results["methods"].items():
        mean = formatter.format_number(method["mean"]) + ("%" if formatter.percent else "")
        std = "" if method["std"] is None else formatter.format_number(method["std"])
        comparison = ["", "", ""]
        if difference := method.get("difference"):
            size = formatter.format_number(difference["mean"], "+")
            comparison = [size, formatter.format_interval(difference, "+"), method["verdict"]]
        rows.append([name, mean, formatter.format_interval(method), std, *comparison])
        if calibrated := method.get("calibrated"):
            rows[-1] += [f"{calibrated['mean']:.4g}", calibrated.get("verdict", "")]
    header = ["method", formatter.metric, "95% interval", "sd"]
    header += ["difference", "95% interval", "verdict"]
    if len(rows[0]) > len(header):
        header += ["calibrated log loss", "verdict"]
    return header, rows


def build_class_iou_table(results: Results) -> tuple[list[str], list[list[str]]] | None:
    """Returns the header, and a row for each class with each method's mean IoU over the seeds.

    A method is omitted if its runs did not store `class_iou`. Returns None if no method is left.
    """
    iou_by_method = {
        name: method["class_iou"]
        for name, method in results["methods"].items()
        if "class_iou" in method
    }
    if not iou_by_method:
        return None
    first_run_iou = next(iter(iou_by_method.values()))[0]
    rows = [
        [class_name, *(_format_mean_iou(runs, class_name) for runs in iou_by_method.values())]
        for class_name in first_run_iou
    ]
    return ["IoU by class", *iou_by_method], rows


def _format_mean_iou(iou_by_run: Sequence[Mapping[str, float | None]], class_name: str) -> str:
    values = [iou for run_iou in iou_by_run if (iou := run_iou[class_name]) is not None]
    return f"{sum(values) / len(values):.2%}" if values else "absent"


def format_verdict(results: Results) -> str:
    """Returns one line for each method's verdict, and one with the seed and example counts."""
    formatter, (baseline, *others) = ScoreFormatter(results), results["methods"]
    lines = []
    if all(set(method.get("blocks", [None])) == {0} for method in results["methods"].values()):
        others = []
        lines.append(
            "Every run kept the linear probe on the frozen backbone, so every method gives the "
            "same model. To compare them in fine-tuning, pass --unfreeze 3."
        )
    for name in others:
        method = results["methods"][name]
        unit = "points of" if formatter.percent else "in"
        size = formatter.format_number(method["difference"]["mean"], "+")
        summary = _describe_verdict(name, baseline, method["verdict"])
        lines.append(f"{summary}: {size} {unit} {formatter.metric}.{_get_advice(method)}")
        if calibrated := method.get("calibrated"):
            summary = _describe_verdict(name, baseline, calibrated["verdict"])
            reference = results["methods"][baseline]["calibrated"]
            lines.append(
                f"{summary} after calibration: log loss {calibrated['mean']:.4g} "
                f"against {reference['mean']:.4g}."
            )
    seeds = "1 seed" if len(results["seeds"]) == 1 else f"{len(results['seeds'])} seeds"
    folds = "; each seed tested on one of five folds" if results.get("rotates") else ""
    lines.append(f"{seeds} and {results['examples']['test']:,} test examples{folds}.")
    if results.get("lower_is_better"):
        lines[-1] += " Lower is better."
    if len(others) > 1:
        lines[-1] += f" The differences' intervals are corrected for {len(others)} comparisons."
    return "\n".join(lines)


def _describe_verdict(name: str, baseline: str, verdict: str) -> str:
    if verdict == "no clear difference":
        return f"No clear difference between {name} and {baseline}"
    return f"{name} is {verdict} than {baseline}"


def _get_advice(method: Mapping[str, Any]) -> str:
    if method.get("disabled_by_imbalance"):
        return _IMBALANCE_ADVICE
    if method["verdict"] == "no clear difference":
        return _ADVICE.get(method["difference"].get("needs"), "")
    return ""
