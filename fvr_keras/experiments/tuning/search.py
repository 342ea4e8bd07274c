"""Samples and prunes trials with Optuna, and selects the winner. Importable without Keras."""

import contextlib
import dataclasses
import itertools
import json
import math
import numbers
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import TrialState
from rich.console import Console

from fvr_keras.analysis.intervals import compute_jackknife_covariance
from fvr_keras.experiments.results import RESULTS_FILE
from fvr_keras.experiments.tuning.trials import (
    Configuration,
    CurvePoint,
    Estimate,
    JackknifeScores,
    SearchTask,
    Trial,
)
from fvr_keras.training import run_directory

DEFAULT_TRIAL_COUNT = 20

_UNPRUNED_TRIAL_COUNT = 4  # Pruning needs trials to compare with.
_MIN_STARTUP_TRIALS = 8
_MAX_REPEATED_SAMPLES = 50
_MIN_IMPORTANCE_TRIALS = 6
# The best of 20 trials that are no better than the default beats it by about these many standard
# errors, and is then worse on new data as often as it is better.
_MIN_PAIRED_STANDARD_ERRORS = 2
_MIN_UNPAIRED_STANDARD_ERRORS = 1.5


def check_budget(max_trials: int | None, timeout: float | None) -> None:
    if max_trials is not None and not (isinstance(max_trials, numbers.Integral) and max_trials > 0):
        raise ValueError(f"`max_trials` must be a positive integer. Received: {max_trials=}")
    if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout > 0):
        raise ValueError(f"`timeout` must be a positive number of seconds. Received: {timeout=}")


def run_search(
    task: SearchTask,
    directory: Path,
    max_trials: int | None = None,
    timeout: float | None = None,
    *,
    is_chief: bool = True,
) -> dict[str, Any]:
    """Searches `task.space`, and returns the contents of the `results.json` that it writes.

    The sampler is seeded, so a search resumes by running again on the curves that `directory`
    stores. The caller locks `directory`, and checks that it belongs to the same task.

    Args:
        task: The search.
        directory: The output directory.
        max_trials: The number of configurations, including the default. With `timeout` it is
            unlimited by default, and otherwise `DEFAULT_TRIAL_COUNT`.
        timeout: The seconds after which trials stop. The default configuration, and the winner
            with and without FVR, are always evaluated in full and compared.
        is_chief: Whether this process writes files and shows progress.
    """
    check_budget(max_trials, timeout)
    if max_trials is None and timeout is None and not task.is_exhaustive:
        max_trials = DEFAULT_TRIAL_COUNT
    search = _Search(task, directory / RESULTS_FILE, is_chief)
    with _silence_optuna():
        search.run_trials(max_trials or math.inf, time.monotonic() + (timeout or math.inf))
        results = search.select_winner() | {"importances": search.compute_importances()}
    return search.write_results(results)


class _Search:
    def __init__(self, task: SearchTask, path: Path, is_chief: bool) -> None:
        self.task, self.path, self.is_chief = task, path, is_chief
        self.trials: dict[str, Trial] = {}
        self.jackknives: dict[tuple[str, int], list[JackknifeScores]] = {}
        self.console = Console(stderr=True, markup=False, highlight=False, quiet=not is_chief)
        self.first_pruning_step = task.first_pruning_step or task.curve_length
        # Optuna sees the index of each value.
        self.distributions = {name: _create_distribution(v) for name, v in task.space.items()}
        document = run_directory.read_json(path) if path.is_file() else {}
        stored = [*document.get("trials", ()), *document.get("unused_trials", ())]
        self.stored = {get_key(t["configuration"]): t for t in stored if "curves" in t}

    def run_trials(self, max_trials: float, deadline: float) -> None:
        task = self.task
        study = optuna.create_study(
            sampler=optuna.samplers.TPESampler(
                seed=0,
                n_startup_trials=max(_MIN_STARTUP_TRIALS, len(task.initial) + 1),
                multivariate=True,
            ),
            pruner=optuna.pruners.SuccessiveHalvingPruner(self.first_pruning_step, 2),
        )
        for configuration in ({}, *task.initial):
            study.enqueue_trial(self._get_indices(task.default | configuration))
        max_samples = len(task.initial) + 1 if task.is_exhaustive else math.inf
        self._run_trial(task.default)
        repeat_count = 0
        for sample_count in itertools.count():
            if (
                len(self.trials) >= max_trials
                or sample_count >= max_samples
                or repeat_count >= _MAX_REPEATED_SAMPLES
                or time.monotonic() > deadline
            ):
                return
            sample = study.ask(self.distributions)
            values = {name: task.space[name][index] for name, index in sample.params.items()}
            configuration = task.default | values
            if task.is_exhaustive:
                configuration = task.default | ({}, *task.initial)[sample_count]
            repeat_count = repeat_count + 1 if get_key(configuration) in self.trials else 0
            trial = self._run_trial(configuration, sample, deadline)
            if trial.state == "complete":
                study.tell(sample, trial.estimate_score(task).loss)
            else:
                study.tell(sample, state=TrialState.PRUNED)

    def select_winner(self) -> dict[str, Any]:
        task = self.task
        default = self.trials[get_key(task.default)]
        candidates = [t for t in self.trials.values() if t.state == "complete"]
        if not candidates:
            raise FloatingPointError("Every trial diverged. Lower the learning rate.")
        reference = None
        if default.state == "complete":
            reference = default.estimate_score(task, task.curve_length)
        winner, estimate = self._select_best(candidates, reference) or (default, reference)
        pair = self._evaluate_fvr_pair(winner)
        # The counterpart may be better still, unless the user has excluded it.
        allowed = [t for t in pair if t is winner or self._is_in_space(t.configuration)]
        winner, estimate = self._select_best(allowed, reference) or (winner, estimate)
        assert estimate is not None
        epochs = {"epochs": estimate.epochs} if task.epoch_counts else {}
        default_epochs = {"epochs": task.curve_length} if task.epoch_counts else {}
        return {
            "hyperparameters": winner.configuration | epochs,
            "default": task.default | default_epochs,
            "winner": list(self.trials).index(get_key(winner.configuration)),
            "score": estimate.score,
            "default_score": reference.score if reference else None,
            "clear": estimate is not reference,
            "fvr": [
                {"gamma": trial.configuration["gamma"]}
                | trial.estimate_score(task, estimate.epochs if trial is winner else None)._asdict()
                for trial in pair
            ],
        }

    def compute_importances(self) -> dict[str, float]:
        """Returns fANOVA importances at the first pruning step, which every trial reaches."""
        step = min(self.first_pruning_step, self.task.curve_length)
        varied = {name: d for name, d in self.distributions.items() if not d.single()}
        study = optuna.create_study()
        for trial in self.trials.values():
            if trial.state in ("complete", "pruned"):
                first_run = Trial(trial.configuration, [trial.curves[0][:step]])
                indices = self._get_indices(trial.configuration)
                study.add_trial(
                    optuna.trial.create_trial(
                        params={name: indices[name] for name in varied},
                        distributions=varied,
                        value=first_run.estimate_score(self.task).loss,
                    )
                )
        losses = sorted({trial.value or 0.0 for trial in study.trials})
        if not varied or len(losses) < _MIN_IMPORTANCE_TRIALS:
            return {}
        return optuna.importance.get_param_importances(
            study,
            evaluator=optuna.importance.FanovaImportanceEvaluator(n_trees=24, seed=0),
            # Ranks keep one failed trial from explaining all the variance.
            target=lambda trial: losses.index(trial.value or 0.0),
        )

    def write_results(self, results: dict[str, Any]) -> dict[str, Any]:
        task = self.task
        trials = []
        for trial in self.trials.values():
            has_score = trial.state in ("complete", "pruned")
            estimate = trial.estimate_score(task)._asdict() if has_score else {}
            trials.append(estimate | dataclasses.asdict(trial))
        document = {
            "format_version": run_directory.FORMAT_VERSION,
            "kind": "tuning",
            "metric": task.metric,
            "lower_is_better": task.lower_is_better,
            "validation_examples": task.example_count,
            "fold_count": task.fold_count,
            "space": {name: list(values) for name, values in task.space.items()},
            **results,
            "trials": trials,
            # A resumed search with a smaller budget or another space must not delete any curves.
            "unused_trials": [
                stored
                for key, stored in self.stored.items()
                if key not in self.trials
                or _count_points(stored["curves"]) > _count_points(self.trials[key].curves)
            ],
        }
        if self.is_chief:
            run_directory.write_json(self.path, document)
        return json.loads(json.dumps(document))

    def _run_trial(
        self,
        configuration: Configuration,
        sample: optuna.Trial | None = None,
        deadline: float = math.inf,
    ) -> Trial:
        """Evaluates `configuration`. Without `sample` it is not pruned."""
        task, key = self.task, get_key(configuration)
        is_new = key not in self.trials
        can_prune = not task.is_exhaustive and len(self.trials) >= _UNPRUNED_TRIAL_COUNT
        can_prune &= is_new or self.trials[key].state != "complete"
        trial = Trial(configuration)
        last_step = task.fold_count * task.curve_length
        try:
            for step, _ in enumerate(self._extend_curves(trial), 1):
                if sample is None or step == last_step:
                    continue
                if time.monotonic() > deadline and is_new:
                    trial.state = "timed out"
                    break
                multiple, remainder = divmod(step, self.first_pruning_step)
                if remainder == 0 and multiple.bit_count() == 1:
                    sample.report(trial.estimate_score(task).loss, step)
                    if sample.should_prune() and can_prune:
                        trial.state = "pruned"
                        break
        except FloatingPointError:
            trial.curves, trial.state = [], "diverged"
        old_count = -1 if is_new else _count_points(self.trials[key].curves)
        if trial.state == "diverged" or _count_points(trial.curves) > old_count:
            self.trials[key] = trial
            self._store_trial(key, trial)
        if is_new:
            self._print_progress(trial)
        return self.trials[key]

    def _store_trial(self, key: str, trial: Trial) -> None:
        """Writes the curves for a later resume, unless longer ones are stored."""
        stored_count = _count_points(self.stored.get(key, {}).get("curves", ()))
        if trial.state == "diverged" or _count_points(trial.curves) > stored_count:
            self.stored[key] = dataclasses.asdict(trial)
            if self.is_chief:
                run_directory.write_json(self.path, {"trials": list(self.stored.values())})

    def _extend_curves(self, trial: Trial) -> Iterator[None]:
        """Appends one point at each iteration, and trains only where none is stored."""
        stored = self.stored.get(get_key(trial.configuration), {"curves": [], "state": None})
        if stored["state"] == "diverged":
            raise FloatingPointError
        for fold in range(self.task.fold_count):
            curve: list[CurvePoint] = []
            trial.curves.append(curve)
            for values in stored["curves"][fold] if fold < len(stored["curves"]) else ():
                curve.append(CurvePoint(*values))
                yield
            if len(curve) < self.task.curve_length:
                points = self.task.evaluate(trial.configuration, fold)
                for point in itertools.islice(points, len(curve), None):
                    if not (
                        math.isfinite(point.score) and math.isfinite(self.task.get_loss(point))
                    ):
                        raise FloatingPointError
                    curve.append(point)
                    yield

    def _select_best(
        self, trials: Sequence[Trial], reference: Estimate | None
    ) -> tuple[Trial, Estimate] | None:
        """Returns the best trial, or None unless its gain over `reference` is significant."""
        sign = -1 if self.task.lower_is_better else 1
        estimates = [(trial, trial.estimate_score(self.task)) for trial in trials]
        if reference is not None:
            estimates = [
                (trial, estimate)
                for trial, estimate in estimates
                if sign * (estimate.score - reference.score) > 0 and estimate.loss < reference.loss
            ]
        if not estimates:
            return None
        trial, estimate = min(estimates, key=lambda pair: pair[1].loss)
        if reference is None:
            return trial, estimate
        gain = sign * (estimate.score - reference.score)
        # The first test needs no further training. The second detects smaller gains.
        if gain > _MIN_UNPAIRED_STANDARD_ERRORS * _estimate_unpaired_error(
            self.task, reference.score
        ):
            return trial, estimate
        paired_error = self._compute_paired_error(trial.configuration, estimate.epochs)
        return (trial, estimate) if gain > _MIN_PAIRED_STANDARD_ERRORS * paired_error else None

    def _compute_paired_error(self, configuration: Configuration, epochs: int) -> float:
        """Returns the standard error of the gain over the default, paired by validation example."""
        runs = self._evaluate_jackknives(configuration, epochs)
        default_runs = self._evaluate_jackknives(self.task.default, self.task.curve_length)
        example_variances = [
            compute_jackknife_covariance([np.subtract(run.scores, default_run.scores)])[0, 0]
            * run.example_count
            for run, default_run in zip(runs, default_runs, strict=True)
        ]
        return math.sqrt(np.mean(example_variances) / self.task.example_count)

    def _evaluate_jackknives(
        self, configuration: Configuration, epochs: int
    ) -> list[JackknifeScores]:
        key = get_key(configuration), epochs
        if key not in self.jackknives:
            self.jackknives[key] = [
                self.task.evaluate_jackknife(configuration, fold, epochs)
                for fold in range(self.task.fold_count)
            ]
        return self.jackknives[key]

    def _evaluate_fvr_pair(self, winner: Trial) -> list[Trial]:
        """Returns `winner` without and with FVR, or nothing if either has no score."""
        if "gamma" not in winner.configuration:
            return []
        has_fvr = winner.configuration["gamma"] != 0
        other = self._run_trial(winner.configuration | {"gamma": 0.0 if has_fvr else "auto"})
        if other.state != "complete":
            return []
        return [other, winner] if has_fvr else [winner, other]

    def _is_in_space(self, configuration: Configuration) -> bool:
        if self.task.is_exhaustive:
            return configuration in [self.task.default | other for other in self.task.initial]
        return all(configuration[name] in values for name, values in self.task.space.items())

    def _get_indices(self, configuration: Configuration) -> dict[str, int]:
        return {
            name: _find_nearest_index(values, configuration[name])
            for name, values in self.task.space.items()
        }

    def _print_progress(self, trial: Trial) -> None:
        status: str = trial.state
        if trial.state == "complete":
            status = f"{self.task.metric} {trial.estimate_score(self.task).score:.4g}"
        default = self.task.default
        changes = [f"{k}={v}" for k, v in trial.configuration.items() if v != default.get(k)]
        description = " ".join(changes) or "your configuration"
        self.console.print(f"trial {len(self.trials):2}  {status}  {description}", soft_wrap=True)


def _estimate_unpaired_error(task: SearchTask, score: float) -> float:
    """Returns the standard error of `score`, as of a proportion or of a mean of losses."""
    is_proportion = not task.lower_is_better and 0 <= score <= 1
    deviation = math.sqrt(score * (1 - score)) if is_proportion else abs(score)
    return deviation / math.sqrt(task.example_count)


def _count_points(curves: Sequence[Sequence[Any]]) -> int:
    return sum(map(len, curves))


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _create_distribution(values: Sequence[Any]) -> BaseDistribution:
    if sum(map(_is_number, values)) >= max(len(values) - 1, 3):  # "auto" may be on the scale.
        return IntDistribution(0, len(values) - 1)
    return CategoricalDistribution(list(range(len(values))))


def _find_nearest_index(values: Sequence[Any], value: Any) -> int:
    if value in values:
        return list(values).index(value)
    distances = [
        abs(v - value) if _is_number(v) and _is_number(value) else math.inf for v in values
    ]
    return distances.index(min(distances))


def get_key(configuration: Configuration) -> str:
    """Returns the same key for configurations that train the same model."""
    values = {name: float(v) if _is_number(v) else v for name, v in configuration.items()}
    if values.get("gamma") == 0:
        values.pop("sites", None)
    return json.dumps(values, sort_keys=True)


@contextlib.contextmanager
def _silence_optuna() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)
