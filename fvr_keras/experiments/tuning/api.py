"""`fvr.tune`: finds the best-regularized version of a user's model."""

import contextlib
import logging
import numbers
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from fvr_keras.attachment.graph_rewrite import get_strategy_scope
from fvr_keras.experiments import runner
from fvr_keras.experiments.results import RESULTS_FILE
from fvr_keras.experiments.tuning import hyperparameters, search, trainers
from fvr_keras.experiments.tuning.code_lines import format_training_code, list_data_lines
from fvr_keras.experiments.tuning.model_search import ModelSearch
from fvr_keras.experiments.tuning.report import format_summary, write_tuning_report
from fvr_keras.experiments.tuning.space import parse_candidates
from fvr_keras.experiments.tuning.trials import Configuration, SearchTask
from fvr_keras.experiments.user_model.cross_validation import Folds
from fvr_keras.experiments.user_model.hashing import compute_digest, hash_model_config
from fvr_keras.experiments.user_model.held_out import HeldOutData
from fvr_keras.experiments.user_model.output_directory import (
    lock_output_directory,
    resolve_output_directory,
)
from fvr_keras.experiments.user_model.scoring import Scorer
from fvr_keras.experiments.user_model.variant import ModelBuilder
from fvr_keras.internal.console import sanitize_text
from fvr_keras.internal.generators import take_batches
from fvr_keras.penalty.config import RULE, Gamma
from fvr_keras.training import run_directory
from fvr_keras.training.settings import SITES

_SLOW_MODEL_TRIAL_COUNT = 12
_VALIDATION_ARGUMENTS = (
    *("validation_data", "validation_split", "validation_steps"),
    *("validation_batch_size", "validation_freq"),
)


class Tuning:
    """The result of `fvr.tune`. It prints as a summary.

    Attributes:
        directory: The output directory, with `results.json` and `report.html`.
        results: The contents of `results.json`.
    """

    def __init__(self, directory: Path, results: dict[str, Any], model_search: ModelSearch) -> None:
        self.directory, self.results = directory, results
        self._search = model_search
        self._refits: dict[str, tuple[list[np.ndarray], float | None]] = {}

    @property
    def hyperparameters(self) -> Configuration:
        """The winner's values, including "epochs", for all that apply to the model."""
        return dict(self.results["hyperparameters"])

    @property
    def gamma(self) -> Gamma | None:
        """The winner's gamma: 0 without FVR, and None if the model keeps its own several gammas."""
        return self.results["gamma"]

    @property
    def sites(self) -> tuple[str, ...]:
        return tuple(self.results["sites"])

    @property
    def class_names(self) -> list[str] | None:
        """The label of each class ID, if the labels were strings."""
        return self._search.folds.class_names

    def model(self, method: str | None = None) -> keras.Model:
        """Returns the winner, trained on all the data and, if it is a classifier, calibrated.

        The first call trains it. Each call returns a new model from `build` with those weights.

        Args:
            method: A name as in `fvr.compare`, such as "baseline", to train instead of the winner.
        """
        configuration = self.hyperparameters
        if method is not None:
            candidates = parse_candidates([method], self._search.built, self._search.reasons)
            configuration = self.results["default"] | candidates[method]
        return self._refit_model(configuration)

    def attach(self, model: keras.Model) -> keras.Model:
        """Returns a new model from `build` with the winning hyperparameters, ready for `fit`.

        The result shares the weights of `model`, whose optimizer and loss are changed in place.
        An uncompiled model gets only the dropout and the penalty.
        """
        changes = hyperparameters.get_changes(self.hyperparameters, self._search.built)
        if not model.compiled:
            changes = {k: v for k, v in changes.items() if k in ("dropout", "gamma", "sites")}
        if not model.built:
            model(self._search.folds.sample.x)
        with get_strategy_scope(model):
            return hyperparameters.apply_changes(model, changes)

    def __repr__(self) -> str:
        return format_summary(self.results)

    def _refit_model(self, configuration: Configuration, calibrate: bool = True) -> keras.Model:
        key = compute_digest(configuration, calibrate)
        if key not in self._refits:
            with _ignore_expected_warnings():
                temperature = self._search.fit_temperature(configuration) if calibrate else None
                self._refits[key] = self._search.trainer.fit_weights(configuration), temperature
        return self._search.folds.annotate_model(self._search.create_model(*self._refits[key]))

    def _score_on_test_data(self, test_data: HeldOutData, metric: Any) -> dict[str, float | None]:
        """Scores the winner, its counterpart with or without FVR, and the user's configuration."""
        configurations = {"tuned": self.hyperparameters, "default": self.results["default"]}
        for name, row in zip(("without_fvr", "with_fvr"), self.results["fvr"], strict=False):
            if row["gamma"] != self.gamma:
                configurations[name] = self.hyperparameters | {
                    k: row[k] for k in ("gamma", "epochs")
                }
        if self.results["default_score"] is None:
            del configurations["default"]
        scores: dict[str, float | None] = {}
        for name, configuration in configurations.items():
            model = self._refit_model(configuration, calibrate=name != "default")
            scorer = Scorer(model, metric, self._search.folds.sample)
            scores[name] = scorer(test_data, self._search.folds.batch_size)[0]
        return scores


def tune(
    build: ModelBuilder,
    x: Any,
    y: Any = None,
    *,
    epochs: int = 40,
    max_trials: int | None = None,
    timeout: float | None = None,
    space: Mapping[str, Any] | None = None,
    test: Any = None,
    methods: Sequence[str] | None = None,
    seeds: int | None = None,
    metric: Any = None,
    lower_is_better: bool | None = None,
    groups: Any = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    **fit_arguments: Any,
) -> Tuning:
    """Searches a model's regularizers, learning rate and epoch count, and prints the winner.

    Trials are scored on `validation_data`, or else on folds of the training data. The model as
    built stays unless a trial clearly beats it. Arguments not listed here are as in `compare`.

    Args:
        build: A function that returns a new compiled model.
        x: Arrays, a data frame, a dict or list of them, a `tf.data.Dataset`, a `PyDataset` or a
            generator of batches.
        y: The targets, unless `x` is a dataset.
        epochs: The epoch count of the model as built, and the highest one to try.
        max_trials: The number of configurations. Defaults to 20, or to 12 for a model that trains
            slowly, such as a convolutional one. With `timeout`, it defaults to no limit.
        timeout: The seconds after which trials stop. The model as built, and the winner with and
            without FVR, are always evaluated in full and compared.
        space: A value to fix, or a list of values to try, for any of "gamma", "sites",
            "learning_rate", "weight_decay", "dropout", "label_smoothing", "ema" and "epochs".
        test: `(x, y)` or a dataset. It chooses nothing: the final model is scored on it afterward.
        methods: Names as in `compare`, to try together with "fvr" instead of a search.
        metric: As in `compare`. For a model with several outputs it defaults to the total loss.
        seeds: The number of folds, or with `validation_data` of repeated runs. Defaults to three
            for small data, and to one split from 5,000 examples.
        **fit_arguments: As for `fit`, such as `batch_size`, `class_weight` and `callbacks`.

    Example:

    ```python
    def build():
        model = keras.Sequential([keras.layers.Dense(32, "relu"), keras.layers.Dense(1)])
        model.compile("adam", "mse")
        return model

    x = np.random.rand(100, 4)
    tuning = fvr.tune(build, x, x.sum(axis=1), epochs=5, max_trials=4)
    model = tuning.model()
    print(tuning.hyperparameters)
    ```
    """
    search.check_budget(max_trials, timeout)
    runner.validate_request(["fvr"] if methods is None else methods, 1 if seeds is None else seeds)
    if not (isinstance(epochs, numbers.Integral) and epochs > 0):
        raise ValueError(f"`epochs` must be a positive integer. Received: {epochs=}")
    if methods is not None and space:
        raise ValueError(f"Pass either `methods` or `space`. Received: {methods=}, {space=}")
    directory = resolve_output_directory(out, "tune", resume)
    validation = take_batches(
        fit_arguments.get("validation_data"), fit_arguments.get("validation_steps")
    )
    if validation is not None:
        fit_arguments["validation_data"] = validation
    arguments = _select_fit_arguments(fit_arguments)
    folds = Folds(x, y, validation, groups, arguments, build=build, final_test=test)
    if metric is None and len(keras.tree.flatten(folds.sample.y)) > 1:
        metric = "loss"  # The first metric would ignore the other outputs.

    with _ignore_expected_warnings():
        model_search = ModelSearch(build, folds, seeds, metric, directory)
        task, candidates = _create_task(model_search, int(epochs), space, methods, lower_is_better)
        if max_trials is None and timeout is None and not (model_search.is_fast or candidates):
            max_trials = _SLOW_MODEL_TRIAL_COUNT
        with lock_output_directory(directory, _create_config(model_search, task), resume):
            results = search.run_search(task, directory, max_trials, timeout)
            results |= _describe_winner(results, candidates, task)
            results["class_names"] = folds.class_names
            results["code"] = _format_code(
                model_search, results["hyperparameters"], x, y, arguments
            )
            tuning = Tuning(directory, results, model_search)
            if folds.final_test_data is not None:
                results["test_scores"] = tuning._score_on_test_data(folds.final_test_data, metric)
            run_directory.write_json(directory / RESULTS_FILE, results)
            print(f"{tuning}\n\nReport: {write_tuning_report(directory)}")
    return tuning


def _select_fit_arguments(fit_arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the arguments for validation inside `fit`, unless a callback may monitor it."""
    unused = ["verbose"]
    if not fit_arguments.get("callbacks"):
        unused += ["callbacks", *_VALIDATION_ARGUMENTS]
    return {name: value for name, value in fit_arguments.items() if name not in unused}


def _format_code(
    model_search: ModelSearch, winner: Configuration, x: Any, y: Any, arguments: dict[str, Any]
) -> str:
    folds = model_search.folds
    arguments = {"epochs": winner["epochs"], **arguments}
    if "class_weight" in arguments:  # Its keys may have been class names.
        arguments["class_weight"] = folds.fit_arguments["class_weight"]
    changes = hyperparameters.get_changes(winner, model_search.built)
    code = format_training_code(
        model_search.build(), changes, arguments, folds.sample, y is not None
    )
    return "\n".join([*list_data_lines(x, y, folds), code])


def _create_task(
    model_search: ModelSearch,
    epochs: int,
    space: Mapping[str, Any] | None,
    methods: Sequence[str] | None,
    lower_is_better: bool | None,
) -> tuple[SearchTask, dict[str, Configuration]]:
    """Returns the task, and the configuration of each method if there are `methods`."""
    built, reasons = model_search.built, model_search.reasons
    if methods is None:
        for name, reason in reasons.items():
            print(sanitize_text(f"Not searching {name}: {reason}"))
        return model_search.create_task(epochs, space or {}, None, lower_is_better), {}
    candidates = parse_candidates(
        ["fvr", *methods] if "gamma" in built else methods, built, reasons
    )
    restrictions = {} if any("early_stopping" in name for name in methods) else {"epochs": epochs}
    configurations = list(candidates.values())
    return model_search.create_task(
        epochs, restrictions, configurations, lower_is_better
    ), candidates


def _create_config(model_search: ModelSearch, task: SearchTask) -> dict[str, Any]:
    """Returns what the stored curves depend on. The budget and the space may change on resuming."""
    folds = model_search.folds
    model = trainers.build_model(model_search.build, folds, 0)
    settings = {name: compute_digest(value) for name, value in folds.fit_arguments.items()}
    settings |= {"kind": "tuning", "metric": task.metric, "rule": RULE}
    return {
        "format_version": run_directory.FORMAT_VERSION,
        "own_model": True,
        "settings": settings | {"epochs": task.curve_length, "seeds": task.fold_count},
        "model_fingerprint": compute_digest(hash_model_config(model), model.get_weights()),
        "data": {"name": "your data", "fingerprint": folds.fingerprint},
    }


def _describe_winner(
    results: Mapping[str, Any], candidates: Mapping[str, Configuration], task: SearchTask
) -> dict[str, Any]:
    """Returns "gamma" and "sites", and for named candidates "methods" and the winning "method"."""
    winner = results["hyperparameters"]
    sites = winner["sites"].split("+") if "sites" in winner else list(SITES)
    description = {"gamma": winner.get("gamma", 0.0), "sites": sites}
    if not candidates:
        return description
    indices = {
        search.get_key(trial["configuration"]): i for i, trial in enumerate(results["trials"])
    }
    description |= {"method": "baseline", "methods": {}}
    for name, values in candidates.items():
        index = indices.get(search.get_key(task.default | values))
        if index is not None:
            trial = results["trials"][index]
            scores = {"mean": trial.get("score"), "scores": trial.get("fold_scores")}
            description["methods"][name] = scores
        if index == results["winner"]:
            description["method"] = name
    return description


@contextlib.contextmanager
def _ignore_expected_warnings() -> Iterator[None]:
    """Ignores the warnings that every trial would repeat, such as those about tracing."""

    def is_unexpected(record: logging.LogRecord) -> bool:
        return "triggered tf.function retracing" not in record.getMessage()

    logger = logging.getLogger("tensorflow")
    logger.addFilter(is_unexpected)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", 'gamma="auto" has no effect')
            warnings.filterwarnings("ignore", "`shuffle=True` was passed")
            yield
    finally:
        logger.removeFilter(is_unexpected)
