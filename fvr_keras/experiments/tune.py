"""`fvr tune`: runs the hyperparameter search with the engine."""

import dataclasses
import hashlib
import itertools
import shlex
import statistics
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fvr_keras.experiments.results import RESULTS_FILE
from fvr_keras.experiments.tuning.report import write_tuning_report
from fvr_keras.experiments.tuning.search import check_budget, run_search
from fvr_keras.experiments.tuning.trials import (
    Configuration,
    CurvePoint,
    JackknifeScores,
    SearchTask,
)
from fvr_keras.internal.constants import MIN_SELECTION_EXAMPLES
from fvr_keras.training import migrations, run_directory, search_space
from fvr_keras.training.defaults import INITIAL_UNFROZEN_BLOCKS, can_use_cached_tokens
from fvr_keras.training.engine import Engine, OutputDirectory
from fvr_keras.training.job import Job
from fvr_keras.training.run import CONFIG_FILE, JACKKNIFE_FILE, VALIDATION_FILE, Run
from fvr_keras.training.settings import SEARCHED_SETTINGS, Settings

_SEARCH_FILE = "search.json"
_DEFAULT_TRIAL_COUNT = 16
_MIN_SINGLE_SPLIT_EXAMPLES = 500
_SMALL_DATA_SPLIT_COUNT = 3
_DIVERGED_SCORES = {"low": 0.0, "high": 0.0, "nll": 1e30}


def tune(
    settings: Settings,
    out: OutputDirectory = None,
    *,
    max_trials: int | None = None,
    timeout: float | None = None,
    fixed: Collection[str] = (),
    engine: Engine | None = None,
) -> tuple[Path, dict[str, Any]]:
    """Searches hyperparameters on validation data, then trains the winner in `out/best`.

    Only the winner is scored on test data. A repeated call resumes, and may add trials.

    Args:
        settings: The first candidate. A field that differs from its default is not searched.
        out: The output directory. Defaults to one under `saved_models/` named after the settings.
        max_trials: The number of configurations: by default 16, or unlimited with `timeout`.
        timeout: The seconds after which no trial starts.
        fixed: Further fields of `settings` not to search, such as "dropout" to keep it at 0.
        engine: An engine to share with other experiments.

    Returns:
        The output directory and the contents of its `results.json`.
    """
    check_budget(max_trials, timeout)
    if unknown_names := set(fixed) - set(SEARCHED_SETTINGS):
        raise ValueError(
            f"fixed must contain only {', '.join(SEARCHED_SETTINGS)}. "
            f"Received: {sorted(unknown_names)}"
        )
    if max_trials is None and timeout is None:
        max_trials = _DEFAULT_TRIAL_COUNT
    engine = engine or Engine()
    if timeout and engine.devices.worker_count > 1:
        raise ValueError(
            "timeout needs a single worker, because all workers must run the same trials. "
            f"Use max_trials. Received: timeout={timeout}"
        )
    job = engine.prepare(settings, out, _SEARCH_FILE)
    if job.settings.unfreeze == "auto":
        # The hyperparameters act on a segmenter's decoder, but not on a linear probe.
        uses_cache = can_use_cached_tokens(job.settings)
        blocks = 0 if job.dataset.task.has_masks and uses_cache else INITIAL_UNFROZEN_BLOCKS
        job = job.with_settings(job.settings.replace(unfreeze=blocks))
    job.require_validation()
    plan = _plan_search(job, out)
    engine.validate_network(job)
    trainer = _TrialTrainer(engine, job, plan)
    task = trainer.create_task({*fixed, *_get_changed_fields(settings)})
    is_chief = engine.devices.is_chief
    with engine.lock_directory(plan.path, _SEARCH_FILE, plan.config):
        results = run_search(task, plan.path, max_trials, timeout, is_chief=is_chief)
        winner = search_space.apply_configuration(job.settings, results["hyperparameters"])
        run = _train_winner(engine, job.with_settings(winner), plan.path / "best")
        trials = [trainer.describe_trial(trial) for trial in results["trials"]]
        costs = [trainer.compute_cost(results["hyperparameters"]), *(t["cost"] for t in trials)]
        results |= {
            "gamma": winner.gamma,
            "sites": list(winner.sites),
            "cost_in_full_runs": sum(costs),
            "trials": trials,
            "code": _format_train_command(settings, winner),
            "run": run.path.name,
            "test": run.metrics,
            "test_scores": {"tuned": run.metrics[run.metric]},
        }
        if is_chief:
            run_directory.write_json(plan.path / RESULTS_FILE, results)
            write_tuning_report(plan.path)
    return plan.path, results


class _TrialTrainer:
    """Trains each configuration as one run per validation split, in `trials/`."""

    def __init__(self, engine: Engine, job: Job, plan: Run) -> None:
        self._engine, self._job, self._plan = engine, job, plan
        is_small = len(job.dataset.splits["validation"]) < _MIN_SINGLE_SPLIT_EXAMPLES
        self._uses_several_splits = is_small and not job.dataset.task.has_masks

    def create_task(self, fixed: Collection[str]) -> SearchTask:
        default = search_space.get_configuration(self._job)
        split_count = _SMALL_DATA_SPLIT_COUNT if self._uses_several_splits else 1
        jobs = [self._create_job(default, index) for index in range(split_count)]
        rows = np.concatenate([job.dataset.splits["validation"].rows for job in jobs])
        example_count = len(np.unique(rows))
        if self._job.settings.unfreeze == 0:  # Cached features cannot be augmented.
            has_decoder = self._job.dataset.task.has_masks
            fixed = {*fixed, "augmentation"} if has_decoder else SEARCHED_SETTINGS
        if example_count < MIN_SELECTION_EXAMPLES:
            fixed = SEARCHED_SETTINGS
        space = search_space.create_space(self._job, fixed)
        return SearchTask(
            space,
            default,
            search_space.list_initial_configurations(space, default),
            self.evaluate_configuration,
            self.read_jackknife,
            self._plan.metric,
            lower_is_better=False,
            example_count=example_count,
            fold_count=split_count,
        )

    def evaluate_configuration(
        self, configuration: Configuration, split_index: int
    ) -> Iterator[CurvePoint]:
        """Yields only the final score: under a schedule, earlier epochs do not predict it."""
        job, metric = self._create_job(configuration, split_index), self._plan.metric
        run = Run(self._get_run_directory(configuration, job), {})
        scores = self._engine.run_trial(job, run.path, title=f"  split {split_index + 1}")
        if self._engine.devices.is_chief:
            run.checkpoint_path.unlink(missing_ok=True)
        # On few examples, the calibrated log loss ranks trials with less noise than accuracy.
        uses_log_loss = (
            self._uses_several_splits and metric == "accuracy" and job.settings.calibrate
        )
        yield CurvePoint(scores[metric], scores["nll"] if uses_log_loss else None)

    def read_jackknife(
        self, configuration: Configuration, split_index: int, point_count: int
    ) -> JackknifeScores:
        job = self._create_job(configuration, split_index)
        path = self._get_run_directory(configuration, job) / JACKKNIFE_FILE
        scores = run_directory.read_json(path)[VALIDATION_FILE]
        return JackknifeScores(scores, len(job.dataset.splits["validation"]))

    def describe_trial(self, trial: dict[str, Any]) -> dict[str, Any]:
        """Adds the trial's gamma, sites, cost and mean validation scores."""
        configuration = trial["configuration"]
        settings = search_space.apply_configuration(self._job.settings, configuration)
        directory = self._get_directory(configuration)
        scores = list(map(run_directory.read_json, sorted(directory.glob(f"*/{VALIDATION_FILE}"))))
        description = {
            "stage": "finalist" if trial["state"] == "complete" else "scout",
            "gamma": settings.gamma,
            "sites": list(settings.sites),
            "score": 0.0,
            "cost": max(len(scores), 1) * self.compute_cost(configuration),
        }
        for name, fallback in _DIVERGED_SCORES.items():
            description[name] = statistics.mean([row[name] for row in scores] or [fallback])
        return description | trial

    def compute_cost(self, configuration: Configuration) -> float:
        """Returns the length of one run, as a fraction of a run with the default epoch count."""
        return configuration["epochs"] / self._job.config.epochs

    def _create_job(self, configuration: Configuration, split_index: int) -> Job:
        settings = search_space.apply_configuration(self._job.settings, configuration)
        return self._job.with_settings(settings.replace(seed=settings.seed + split_index))

    def _get_run_directory(self, configuration: Configuration, job: Job) -> Path:
        return self._get_directory(configuration) / f"seed_{job.settings.seed}"

    def _get_directory(self, configuration: Configuration) -> Path:
        settings = search_space.apply_configuration(self._job.settings, configuration)
        values = ascii([getattr(settings, name) for name in SEARCHED_SETTINGS])
        return self._plan.path / "trials" / hashlib.sha256(values.encode()).hexdigest()[:8]


def _plan_search(job: Job, out: OutputDirectory) -> Run:
    """Returns the directory and config of the search. An earlier release's files stay intact."""
    plan = Run.from_job(out, job, kind="tune")
    run_directory.check_directory(plan.path, _SEARCH_FILE, plan.config)
    path = plan.path / _SEARCH_FILE
    if path.is_file() and migrations.is_from_earlier_release(run_directory.read_json(path)):
        return Run(plan.path / "joint_search", plan.config)
    return plan


def _train_winner(engine: Engine, job: Job, directory: Path) -> Run:
    """Trains `job` in `directory`, after moving another winner from there to `previous/N`."""
    if engine.devices.is_chief and (directory / CONFIG_FILE).is_file():
        config = Run.from_job(directory, job, kind="").config
        if not run_directory.is_same_job(Run.read(directory).config, config):
            parent = directory.with_name("previous")
            parent.mkdir(exist_ok=True)
            paths = (parent / str(number) for number in itertools.count(1))
            directory.rename(next(path for path in paths if not path.exists()))
    engine.devices.is_equal_on_all_workers(0)  # A barrier: the other workers wait for the move.
    return engine.train(job, directory, title="winner")


def _get_changed_fields(settings: Settings) -> dict[str, Any]:
    """Returns the optional fields of `settings` that differ from their defaults."""
    defaults = dataclasses.asdict(Settings(settings.data))
    values = dataclasses.asdict(settings)
    return {name: values[name] for name, default in defaults.items() if values[name] != default}


def _format_train_command(request: Settings, winner: Settings) -> str:
    names = (*SEARCHED_SETTINGS, "unfreeze")
    settings = request.replace(**{name: getattr(winner, name) for name in names})
    words = ["fvr", "train", settings.data]
    for name, value in _get_changed_fields(settings).items():
        flag = "from" if name == "start" else name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += [f"--{flag}", *map(str, value if isinstance(value, tuple) else [value])]
    return shlex.join(words)
