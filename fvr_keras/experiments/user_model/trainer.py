"""The training function of `fvr.compare`: one `fit` and one test score for each method and seed."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from fvr_keras.experiments import runner
from fvr_keras.experiments.class_imbalance import count_target_classes
from fvr_keras.experiments.comparison import COMPARISON_FILE, Comparison
from fvr_keras.experiments.results import RESULTS_FILE
from fvr_keras.experiments.statistics import RunScore
from fvr_keras.experiments.user_model.callbacks import (
    HistoryRecorder,
    copy_callbacks,
    restore_variables,
)
from fvr_keras.experiments.user_model.cross_validation import Folds, hash_examples
from fvr_keras.experiments.user_model.hashing import compute_digest, hash_model_config
from fvr_keras.experiments.user_model.output_directory import (
    ARCHIVE_DIRECTORY,
    lock_output_directory,
)
from fvr_keras.experiments.user_model.variant import ModelBuilder, ReusableModel, Variant
from fvr_keras.internal import file_io, outputs, private_keras
from fvr_keras.internal.array_data import Examples
from fvr_keras.penalty.config import RULE
from fvr_keras.penalty.layer import find_regularizers
from fvr_keras.training import run_directory
from fvr_keras.training.callbacks import ProgressCallback
from fvr_keras.training.run import CONFIG_FILE, METRICS_FILE, Run

_WEIGHTS_FILE = "model.weights.h5"


class VariantTrainer:
    """Trains and scores `variants`, the first of which is the reference, on `folds`."""

    def __init__(
        self,
        variants: Mapping[str, Variant],
        folds: Folds,
        metric: Any,
        lower_is_better: bool | None,
    ) -> None:
        self.variants, self.folds = variants, folds
        self.metric, self.lower_is_better = metric, lower_is_better
        arguments = folds.fit_arguments | {"metric": metric}
        arguments.pop("verbose", None)
        self._settings = {name: _encode_setting(name, value) for name, value in arguments.items()}
        self._models: dict[Any, ReusableModel] = {}
        self._weight_files: dict[str, tuple[Path, int]] = {}
        builders = dict.fromkeys(variant.build for variant in variants.values())
        self._fingerprints = {build: self._hash_initial_model(build) for build in builders}

    def compare_variants(
        self, directory: Path, seeds: int, resume: bool, stored_methods: Sequence[str] = ()
    ) -> Comparison:
        """Writes the runs and `results.json`, which includes the runs of `stored_methods`."""
        first = next(iter(self.variants.values()))
        # Named build functions may be added later, so only their runs identify their models.
        config = self._create_config(first if first.gamma is not None else None, seed=0)
        if resume:
            self._validate_stored_configs(directory, config)
        for variant in self.variants.values():
            self._prepare_model(variant, 0, {})  # Validates it before anything is written.
            if variant.stops_early:
                self.folds.get_fit_arguments(0, stops_early=True)
        methods = list(dict.fromkeys([*self.variants, *stored_methods]))
        with lock_output_directory(directory, config, resume):
            results = runner.run_comparison(
                directory, methods, range(seeds), self.train_run, self._count_classes
            )
            results |= {
                "model": getattr(first.build, "__name__", "your model"),
                "settings": self._settings,
                "rotates": self.folds.rotates,
                "class_names": self.folds.class_names,
                "own_model": True,
                "rule": RULE,
            }
            run_directory.write_json(directory / RESULTS_FILE, results)
            for method in self.variants:
                path = Path(results["methods"][method]["runs"][0], _WEIGHTS_FILE)
                self._weight_files[method] = path, (directory / path).stat().st_mtime_ns
        return Comparison(directory, results, model_loader=lambda m: self._load_model(directory, m))

    def train_run(self, method: str, seed: int, path: Path) -> runner.RunResult | None:
        if not (path / METRICS_FILE).is_file():
            if method not in self.variants:
                return None
            with restore_variables(self.folds.fit_arguments.get("callbacks")):
                self._fit_and_score(method, seed, path)
        run = Run.read(path)
        metrics = run.metrics
        score = RunScore(metrics["score"], metrics["left_out"], self.folds.get_fold(seed))
        lower = metrics["lower_is_better"] if self.lower_is_better is None else self.lower_is_better
        calibrated = metrics.get("calibrated")
        loss = calibrated and RunScore(calibrated["score"], calibrated["left_out"], score.fold)
        return runner.RunResult(run, metrics["metric"], score, lower, calibrated_loss=loss)

    def _count_classes(self, run: Run) -> list[np.ndarray]:
        """Returns the label counts of each output that is not a regression."""
        model = next(iter(self._models.values())).base
        targets = self.folds.get_targets()
        loss_names = outputs.get_loss_names(model, targets)
        return [
            counts
            for target, loss_name in zip(keras.tree.flatten(targets), loss_names, strict=True)
            if isinstance(target, np.ndarray) and not outputs.is_regression(loss_name)
            for counts in count_target_classes(target)
        ]

    def _create_config(self, variant: Variant | None, seed: int) -> dict[str, Any]:
        """Returns a config with the schema of the commands' `config.json`."""
        return {
            "format_version": run_directory.FORMAT_VERSION,
            "own_model": True,
            "settings": self._settings,
            "model_fingerprint": self._fingerprints[variant.build] if variant else None,
            "rule": None,
            "data": {
                "name": "your data",
                "fingerprint": self.folds.fingerprint,
                "examples": self.folds.count_examples(seed),
            },
        }

    def _validate_stored_configs(self, directory: Path, config: dict[str, Any]) -> None:
        try:
            run_directory.check_directory(directory, COMPARISON_FILE, config)
            for method, variant in self.variants.items():
                path = runner.get_run_path(directory, method, 0)
                run_directory.check_directory(path, CONFIG_FILE, self._create_config(variant, 0))
        except ValueError as error:
            raise ValueError(
                f"Cannot resume: {error} With resume=False, all methods train again and the "
                f"earlier results move to {directory / ARCHIVE_DIRECTORY}."
            ) from error

    @private_keras.restore_name_counters()
    def _hash_initial_model(self, build: ModelBuilder) -> str:
        model = Variant(build).build_model(0, self.folds.sample, {})
        return compute_digest(hash_model_config(model), model.get_weights())

    @private_keras.restore_name_counters()  # Else "auc" becomes "auc_1", which breaks `monitor=`.
    def _prepare_model(
        self, variant: Variant, seed: int, arguments: dict[str, Any]
    ) -> ReusableModel:
        model = variant.build_model(seed, self.folds.sample, arguments)
        for existing in self._models.values():
            existing.raise_if_weights_shared(model)
        needs_attach = bool(variant.gamma) and not find_regularizers(model)
        key = variant.build, variant.model_changes, needs_attach
        if key not in self._models or not self._models[key].reset_if_compatible(variant, model):
            self._models[key] = ReusableModel(variant, model, self.metric, self.folds.sample)
            _ = self._models[key].scorer  # Validates the metric, and compiles it before `fit`.
        return self._models[key]

    def _prepare_evaluator(self, method: str, seed: int, trained: ReusableModel) -> ReusableModel:
        """Returns `trained`, or a model without label smoothing if that would change the score."""
        variant = self.variants[method]
        changes = tuple(c for c in variant.model_changes if c.setting != "label_smoothing")
        if changes == variant.model_changes or not trained.scorer.is_loss:
            return trained
        return self._prepare_model(dataclasses.replace(variant, model_changes=changes), seed, {})

    def _fit_and_score(self, method: str, seed: int, path: Path) -> None:
        arguments = self.folds.get_fit_arguments(seed, self.variants[method].stops_early)
        test_data = self.folds.get_test_data(seed)
        arguments["callbacks"] = list(arguments.get("callbacks") or ())
        reusable = self._prepare_model(self.variants[method], seed, arguments)
        model, evaluator = reusable.model, self._prepare_evaluator(method, seed, reusable)
        scorer = evaluator.scorer
        config = self._create_config(self.variants[method], seed)
        if any(layer.gamma == "auto" for layer in find_regularizers(model)):
            config["rule"] = RULE
        lower = scorer.lower_is_better
        initial_score = scorer(test_data, self.folds.batch_size)[0] if lower is None else math.nan

        with run_directory.lock_directory(path, CONFIG_FILE, config):
            progress = ProgressCallback(f"{method:{max(map(len, self.variants))}}  seed {seed}")
            keras.utils.set_random_seed(seed)
            recorder = HistoryRecorder()
            arguments["callbacks"] = [*copy_callbacks(arguments["callbacks"], path), recorder]
            with progress.open_display():
                if not arguments.setdefault("verbose", 0):
                    arguments["callbacks"].append(progress)
                model.fit(**arguments)
            if evaluator is not reusable:
                evaluator.base.set_weights(reusable.base.get_weights())
            score, jackknife_scores = scorer(test_data, self.folds.batch_size)
            _raise_if_diverged(model, score, f"{method} diverged on seed {seed}")
            Run.read(path).write_history(recorder.rows)
            if seed == 0:
                with file_io.replace_atomically(path / _WEIGHTS_FILE) as temporary_path:
                    private_keras.create_uncompiled_view(reusable.base).save_weights(temporary_path)
            metrics = {"metric": scorer.name, "score": score, "left_out": jackknife_scores}
            metrics["lower_is_better"] = score < initial_score if lower is None else lower
            if loss := scorer.compute_calibrated_loss(test_data, self.folds.batch_size):
                metrics["calibrated"] = {"score": loss[0], "left_out": loss[1]}
            run_directory.write_json(path / METRICS_FILE, metrics)

    def _load_model(self, directory: Path, method: str) -> keras.Model:
        if method not in self.variants:
            raise ValueError(f"method must be one of {list(self.variants)}. Received: {method!r}")
        relative_path, modified_time = self._weight_files[method]
        # A later call may have archived this file and written other weights to its path.
        for parent in (directory, *directory.glob(f"{ARCHIVE_DIRECTORY}/*")):
            path = parent / relative_path
            if path.is_file() and path.stat().st_mtime_ns == modified_time:
                model = self.variants[method].build_model(0, self.folds.sample, {})
                private_keras.create_uncompiled_view(model).load_weights(path)
                return self.folds.annotate_model(self.variants[method].apply_penalty(model))
        raise FileNotFoundError(f"{directory / relative_path} was deleted or modified.")


def _encode_setting(name: str, value: Any) -> Any:
    if isinstance(value, bool | int | float | str | None):
        return value
    if name == "validation_data" and isinstance(value, tuple | list):
        return hash_examples(Examples.from_data(*value))
    return compute_digest(value)


def _raise_if_diverged(model: keras.Model, score: float, message: str) -> None:
    for weight in model.trainable_weights:  # NaN weights can still give a finite accuracy.
        if not np.isfinite(weight.numpy()).all():
            raise FloatingPointError(f"{message}: its weight {weight.path} is not finite.")
    if not math.isfinite(score):
        raise FloatingPointError(f"{message}: its score is not finite.")
