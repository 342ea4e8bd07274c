"""Turns a user's model and data into a search task, and trains the final model."""

import copy
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from fvr_keras.analysis.intervals import MAX_JACKKNIFE_BLOCKS
from fvr_keras.analysis.temperature_scaling import apply_temperature
from fvr_keras.attachment.graph_rewrite import get_strategy_scope
from fvr_keras.experiments.tuning import hyperparameters, space, trainers
from fvr_keras.experiments.tuning.search import get_key
from fvr_keras.experiments.tuning.trials import (
    Configuration,
    CurvePoint,
    JackknifeScores,
    SearchTask,
)
from fvr_keras.experiments.user_model.cross_validation import Folds
from fvr_keras.experiments.user_model.scoring import is_library_code
from fvr_keras.experiments.user_model.variant import ModelBuilder
from fvr_keras.internal import private_keras
from fvr_keras.internal.constants import MIN_SELECTION_EXAMPLES
from fvr_keras.internal.graph import is_dense_network

_FOLD_COUNT, _SMALL_DATA_FOLD_COUNT, _HOLDOUT_FOLD_COUNT = 3, 5, 5
_SLOW_MODEL_RUN_COUNT = 2  # Such a model trains on only two of the three folds.
_MAX_SMALL_DATA_SIZE = 300
_MIN_HOLDOUT_DATA_SIZE = 5000
_MIN_BLOCKS_PER_FOLD = 5


class ModelSearch:
    """A user's model with its data, split for selection.

    Attributes:
        built: The hyperparameters that the model was built with.
        reasons: Why each of the other hyperparameters cannot apply.
        is_fast: Whether a trial takes little time, so that all trials can finish their first fold.
    """

    def __init__(
        self, build: ModelBuilder, folds: Folds, seeds: int | None, metric: Any, directory: Path
    ) -> None:
        self.build = build
        self.folds, self.fold_count = _split_for_selection(folds, seeds)
        model = trainers.build_model(build, self.folds, 0)
        with private_keras.restore_name_counters():
            self.built, self.reasons = hyperparameters.read_hyperparameters(model)
        self.trainer: trainers.CompiledTrainer | trainers.FitTrainer
        if trainers.supports_compiled_loop(model, self.folds):
            self.trainer = trainers.CompiledTrainer(build, self.built, self.folds, metric)
        else:
            self.trainer = trainers.FitTrainer(build, self.built, self.folds, metric, directory)
        self.is_compiled = isinstance(self.trainer, trainers.CompiledTrainer)
        self.is_fast = self.is_compiled and is_dense_network(model)
        if seeds is None and self.fold_count == _FOLD_COUNT and not self.is_fast:
            self.fold_count = _SLOW_MODEL_RUN_COUNT
        self._temperatures: dict[tuple[str, int], list[float]] = {}

    def create_task(
        self,
        epochs: int,
        restrictions: Mapping[str, Any],
        candidates: Sequence[Configuration] | None,
        lower_is_better: bool | None,
    ) -> SearchTask:
        """Returns the search of the restricted default space, or else of only `candidates`."""
        restrictions = space.parse_restrictions(restrictions, self.reasons)
        epochs = max([epochs, *restrictions.get("epochs", ())])
        epoch_counts = restrictions.pop("epochs", range(1, epochs + 1))
        if len(epoch_counts) == 1:
            epochs = epoch_counts[0]
        values, initial = space.create_space(self.built, epochs * self._count_steps())
        if "sites" in restrictions:
            space.check_sites(restrictions["sites"], self.built["sites"])
        default = self.built | {k: v[0] for k, v in restrictions.items() if len(v) == 1}
        if candidates is not None:
            initial = list(candidates)
            configurations = [default, *(default | candidate for candidate in candidates)]
            values = {
                name: list(dict.fromkeys(c[name] for c in configurations)) for name in default
            }
        folds = {self.folds.get_fold(seed) for seed in range(self.fold_count)}
        example_count = sum(self.folds.count_examples(fold)["test"] for fold in folds)
        if example_count < MIN_SELECTION_EXAMPLES:
            raise ValueError(
                f"Tuning needs {MIN_SELECTION_EXAMPLES} or more held-out examples. "
                f"Received: {example_count}"
            )
        can_prune_early = self.is_compiled and not self.is_fast
        if lower_is_better is None:
            lower_is_better = self._infer_direction(default, epochs)
        return SearchTask(
            space=values | restrictions,
            default=default,
            initial=initial,
            evaluate=functools.partial(self._iter_points, epochs=epochs),
            evaluate_jackknife=self._evaluate_jackknife,
            metric=self.trainer.scorer.name,
            lower_is_better=lower_is_better,
            example_count=example_count,
            fold_count=self.fold_count,
            curve_length=epochs,
            epoch_counts=epoch_counts,
            first_pruning_step=math.ceil(epochs / 2) if can_prune_early else None,
            is_exhaustive=candidates is not None,
        )

    def fit_temperature(self, configuration: Configuration) -> float | None:
        """Returns the geometric mean of the folds' temperatures, or None for other outputs."""
        values = dict(configuration)
        epochs, temperatures = values.pop("epochs"), []
        for fold in range(self.fold_count):
            key = get_key(values), fold
            if len(self._temperatures.get(key, ())) < epochs:  # A resumed search did not train it.
                list(self._iter_points(values, fold, epochs))
            temperatures.append(self._temperatures[key][epochs - 1])
        temperature = float(np.exp(np.log(temperatures).mean()))
        return None if math.isnan(temperature) else temperature

    def create_model(self, weights: list[np.ndarray], temperature: float | None) -> keras.Model:
        """Returns a model from `build`, which has the user's own loss and optimizer."""
        model = trainers.build_model(self.build, self.folds, 0)
        model.set_weights(weights)
        arguments = private_keras.get_compile_arguments(model)
        with get_strategy_scope(model):
            if temperature is not None:
                model = apply_temperature(model, temperature, self.folds.sample.x)
            if not model.compiled:
                model.compile(**arguments)
            if not model.optimizer.built:  # Else Keras warns when it loads the saved model.
                model.optimizer.build(model.trainable_variables)
        return model

    def _iter_points(
        self, configuration: Configuration, fold: int, epochs: int
    ) -> Iterator[CurvePoint]:
        scorer = self.trainer.scorer
        definition = private_keras.get_metric_definition(scorer.metric)
        name = getattr(definition, "__name__", "").lower()
        is_unweighted = self._is_unweighted(fold)
        adds_brier_score = is_library_code(definition) and name.endswith(("accuracy", "auc"))
        temperatures = self._temperatures[get_key(configuration), fold] = []
        for score, losses in self.trainer.iter_validations(configuration, fold, epochs):
            temperatures.append(losses.temperature if losses else math.nan)
            if losses and is_unweighted and scorer.name == "loss":
                yield CurvePoint(losses.log_loss)
            elif losses and is_unweighted and adds_brier_score:
                # The Brier score varies smoothly where a count of errors jumps.
                yield CurvePoint(score, losses.brier_score - score)
            else:
                yield CurvePoint(score)

    def _evaluate_jackknife(
        self, configuration: Configuration, fold: int, epochs: int
    ) -> JackknifeScores:
        """Trains again, because scoring each block after every epoch of every trial is slower."""
        scorer, data = self.trainer.scorer, copy.copy(self.folds.get_test_data(fold))
        if self.folds.rotates:  # Each block takes a call, so the folds share the usual count.
            block_count = max(MAX_JACKKNIFE_BLOCKS // self.fold_count, _MIN_BLOCKS_PER_FOLD)
            data.blocks = data.blocks % block_count
        weights = self.trainer.fit_weights(configuration | {"epochs": epochs}, fold)
        self.trainer.evaluator.set_weights(weights)
        result = None
        if scorer.name == "loss" and self._is_unweighted(fold):
            result = scorer.compute_calibrated_loss(data, self.folds.batch_size)
        _, scores = result or scorer(data, self.folds.batch_size)
        return JackknifeScores(scores, data.size)

    def _is_unweighted(self, fold: int) -> bool:
        """With class or sample weights, the calibrated losses may not measure the user's goal."""
        return not self.folds.fit_arguments.get("class_weight") and all(
            chunk.weights is None for chunk in self.folds.get_test_data(fold).chunks
        )

    def _count_steps(self) -> int:
        """Returns the steps in one epoch on all the data."""
        arguments = self.folds.get_fit_arguments(None)
        counts = self.folds.count_examples(0)
        if steps := arguments.get("steps_per_epoch"):
            return steps
        if counts["train"]:
            return math.ceil(counts["train"] / self.folds.batch_size)
        return trainers.count_batches(arguments["x"])

    def _infer_direction(self, configuration: Configuration, epochs: int) -> bool:
        """Returns the metric's declared direction, or else whether training lowers it."""
        if self.trainer.scorer.lower_is_better is not None:
            return self.trainer.scorer.lower_is_better
        untrained = self.trainer.scorer(self.folds.get_test_data(0), self.folds.batch_size)[0]
        *_, trained = self.trainer.iter_validations(configuration, 0, epochs)
        return trained.score < untrained


def _split_for_selection(folds: Folds, seeds: int | None) -> tuple[Folds, int]:
    """Returns the split, and the number of runs of a configuration."""
    counts = folds.count_examples(0)
    if not folds.rotates:  # The user's validation data. Runs differ only in their seed.
        is_small = 0 < counts["train"] < _MIN_HOLDOUT_DATA_SIZE
        return folds, seeds or (_FOLD_COUNT if is_small else 1)
    size = sum(counts.values())
    if seeds == 1 or (seeds is None and size >= _MIN_HOLDOUT_DATA_SIZE):
        return folds.with_fold_count(_HOLDOUT_FOLD_COUNT, holdout=True), 1
    fold_count = seeds or (_SMALL_DATA_FOLD_COUNT if size < _MAX_SMALL_DATA_SIZE else _FOLD_COUNT)
    return folds.with_fold_count(fold_count), fold_count
