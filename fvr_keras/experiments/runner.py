"""The loop over methods and seeds that `fvr compare` and `fvr.compare` share."""

import dataclasses
import re
import urllib.parse
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fvr_keras.experiments import class_imbalance
from fvr_keras.experiments.results import summarize_scores
from fvr_keras.experiments.statistics import RunScore
from fvr_keras.training.run import Run, resolve_path_for_current_rule
from fvr_keras.training.run_directory import FORMAT_VERSION


@dataclasses.dataclass(frozen=True)
class RunResult:
    """A finished run and its test score. `results.json` lists each of `details` by seed."""

    run: Run
    metric: str
    score: RunScore
    lower_is_better: bool = False
    details: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    calibrated_loss: RunScore | None = None


TrainingFunction = Callable[[str, int, Path], RunResult | None]
"""Trains a method and seed in a run directory, or reads the finished run there.

It returns None for a missing run of a stored method that it cannot train.
"""


def validate_request(methods: Sequence[str], seeds: int) -> None:
    if seeds < 1:
        raise ValueError(f"seeds must be at least 1. Received: {seeds}")
    names = {_encode_name(method) for method in methods if method}
    if isinstance(methods, str) or not methods or len(names) < len(methods):
        raise ValueError(f"methods must be a list of distinct names. Received: {methods!r}")


def sort_methods(methods: Sequence[str]) -> list[str]:
    """Removes duplicates and moves "baseline" to the front."""
    return sorted(dict.fromkeys(methods), key=lambda method: method != "baseline")


def get_run_path(directory: Path, method: str, seed: int) -> Path:
    return resolve_path_for_current_rule(directory / _encode_name(method) / f"seed_{seed}")


def run_comparison(
    directory: Path,
    methods: Sequence[str],
    seeds: Sequence[int],
    train: TrainingFunction,
    count_classes: Callable[[Run], list[np.ndarray]] = class_imbalance.count_run_classes,
) -> dict[str, Any]:
    """Calls `train` for each method and seed, and compares each method with the first.

    `count_classes` is called only to explain why a method's gamma was near zero.

    Returns:
        The contents of `results.json`, except for "model", "settings" and "rotates".
    """
    runs: dict[str, list[RunResult]] = {}
    for method in methods:
        for seed in seeds:
            result = train(method, seed, get_run_path(directory, method, seed))
            if result is None:
                break
            runs.setdefault(method, []).append(result)

    all_runs = [result for results in runs.values() for result in results]
    _validate_metrics(all_runs, directory)
    first = all_runs[0]
    scores = {method: [result.score for result in runs[method]] for method in runs}
    summaries = summarize_scores(scores, first.lower_is_better)
    _add_calibrated_losses(summaries, runs)
    for method in list(runs)[1:]:
        method_runs = [result.run for result in runs[method]]
        if class_imbalance.has_negligible_auto_gamma(method_runs):
            is_imbalanced = class_imbalance.is_imbalanced(count_classes(method_runs[0]))
            summaries[method]["disabled_by_imbalance"] = is_imbalanced
    fold_sizes = {
        result.score.fold: result.run.config["data"]["examples"]["test"]
        for result in runs[methods[0]]
    }
    are_fractions = all(0 <= result.score.score <= 1 for result in all_runs)
    return {
        "format_version": FORMAT_VERSION,
        "data": first.run.config["data"]["name"],
        "metric": first.metric,
        "lower_is_better": first.lower_is_better,
        "percent": are_fractions and not first.lower_is_better,
        "baseline": methods[0],
        "seeds": list(seeds),
        "examples": first.run.config["data"]["examples"] | {"test": sum(fold_sizes.values())},
        "methods": {
            name: _collect_details(runs[name], directory) | summaries[name] for name in runs
        },
    }


def _add_calibrated_losses(
    summaries: dict[str, dict[str, Any]], runs: Mapping[str, list[RunResult]]
) -> None:
    losses = {
        method: [result.calibrated_loss for result in results if result.calibrated_loss]
        for method, results in runs.items()
    }
    if all(len(losses[method]) == len(runs[method]) for method in runs):
        for method, summary in summarize_scores(losses, lower_is_better=True).items():
            summaries[method]["calibrated"] = summary


def _encode_name(method: str) -> str:
    """Returns a directory name that stays inside the comparison's directory."""
    name = urllib.parse.quote(method.replace(":", "="), safe="=+ ")
    return re.sub(r"^\.+", lambda dots: "%2E" * len(dots[0]), name)


def _validate_metrics(results: list[RunResult], directory: Path) -> None:
    metrics = {re.sub(r"_\d+", "", result.metric) for result in results}
    if len(metrics) > 1:
        raise ValueError(f"The models' first metrics differ: {metrics}. Select one with `metric=`.")
    if len({result.lower_is_better for result in results}) > 1:
        raise ValueError(
            f"Training raised {results[0].metric} in some runs and lowered it in others. Pass "
            f"`lower_is_better=`, with `out={str(directory)!r}, resume=True` to reuse the runs."
        )


def _collect_details(results: list[RunResult], directory: Path) -> dict[str, Any]:
    names = [name for name in results[0].details if all(name in run.details for run in results)]
    return {
        **{name: [result.details[name] for result in results] for name in names},
        "rule": results[0].run.rule,
        "runs": [result.run.path.relative_to(directory).as_posix() for result in results],
    }
