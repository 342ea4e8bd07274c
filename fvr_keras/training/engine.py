"""Trains runs: from a job to a finished run directory."""

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from fvr_keras.data.cache import ScanCache
from fvr_keras.data.dataset import Split
from fvr_keras.data.decoding import Decoding
from fvr_keras.penalty.config import RULE
from fvr_keras.training import (
    batch_norm,
    checkpoint,
    compilation,
    data_setup,
    defaults,
    distribution,
    migrations,
    run_directory,
    split_index,
    user_model,
    warm_start,
)
from fvr_keras.training.calibration import create_fold_job
from fvr_keras.training.callbacks import (
    CheckpointCallback,
    HeldOutScoresCallback,
    ProgressCallback,
    TensorBoardCallback,
)
from fvr_keras.training.compilation import CompiledObjective
from fvr_keras.training.evaluation import TrainingResult
from fvr_keras.training.finalization import RunFinalizer
from fvr_keras.training.job import Job, NetworkBuilder
from fvr_keras.training.run import CONFIG_FILE, METRICS_FILE, VALIDATION_FILE, Run, resolve_paths
from fvr_keras.training.settings import Settings
from fvr_keras.training.transfer.fine_tuning import TransferLearner
from fvr_keras.training.transfer.segmentation import SegmentationLearner
from fvr_keras.training.weight_selection import WeightSelector

OutputDirectory = str | os.PathLike[str] | None


class Engine:
    """Trains runs in sequence, reusing the loaded data and the traced training step.

    Args:
        devices: The number of local devices to train on. Defaults to every GPU.
        quiet: Whether to hide the progress bar.
    """

    def __init__(self, devices: int | None = None, quiet: bool = False) -> None:
        self.devices = distribution.Devices(devices)
        self.quiet = quiet or not self.devices.is_chief
        if notice := distribution.describe_unusable_driver():
            warnings.warn(notice, stacklevel=2)
        self._scan_cache = ScanCache()
        self._load_source = functools.lru_cache(maxsize=1)(data_setup.load_source)
        self._cached_objective: tuple[object, CompiledObjective] | None = None
        self._transfer_learner = TransferLearner(self._train_network, self.quiet)
        self._segmentation_learner = SegmentationLearner(self._train_network, self.quiet)
        self._finalizer = RunFinalizer()
        self._last_description = ""

    def prepare(
        self, settings: Settings | Job, out: OutputDirectory = None, config_name: str = CONFIG_FILE
    ) -> Job:
        """Loads the data and returns the job that `settings` describe.

        If an earlier release began that job, in the file `config_name` of `out` or of a default
        directory, the job keeps that release's defaults, so that it resumes.
        """
        if isinstance(settings, Job):
            return settings
        data = resolve_paths(settings).data
        directory = Path(out) if out else None
        stored = dict(run_directory.iter_stored_configs(directory, config_name, data))
        start_runs = [Path(settings.start)] if settings.start else []
        self._scan_cache.load_directories([*stored, *start_runs])
        with self._scan_cache.set_active():
            return self._select_job(settings, out, stored.values())

    def _select_job(
        self, settings: Settings, out: OutputDirectory, configs: Iterable[Mapping[str, Any]]
    ) -> Job:
        create_job = functools.cache(self._create_job)
        for config in filter(migrations.is_from_earlier_release, configs):
            # Without `out`, `config` may describe an unrelated job on the same data.
            with contextlib.nullcontext() if out else contextlib.suppress(ValueError):
                released_settings = migrations.restore_model(config, settings)
                job = create_job(released_settings, migrations.restore_decoding(config))
                augmentation = job.config.augmentation
                if settings.augmentation is None:
                    augmentation = migrations.restore_augmentation(config, augmentation, bool(out))
                resolved = job.settings.replace(augmentation=augmentation)
                if settings.learning_rate is None:
                    resolved = migrations.restore_learning_rate(config, resolved)
                job = job.with_dataset(job.dataset, resolved)
                if job.build is user_model.build_user_network:
                    model_file, _ = user_model.parse_model_spec(job.config.model)
                    restored = migrations.restore_model_fingerprint(config, model_file)
                    job.model_fingerprint = restored or job.model_fingerprint
                if out or run_directory.is_same_job(config, Run.from_job(None, job, "").config):
                    return job
        return create_job(settings, None)

    def _create_job(self, settings: Settings, decoding: Decoding | None) -> Job:
        build: NetworkBuilder = data_setup.build_registered_network
        if settings.start:
            build = warm_start.build_warm_start_network
            decoding = decoding or warm_start.inherit_decoding(settings.start)
            settings = warm_start.apply_inherited_settings(settings)
        else:
            if user_model.is_model_file(settings.model):
                build = user_model.build_user_network
            if decoding is None or decoding.uses_exact_pixels:
                source = self._load_source(settings.data_settings, decoding)
                settings = defaults.resolve_backbone(settings, source)
        source = self._load_source(settings.data_settings, decoding)
        return Job(settings, source, build, self.devices)

    def compile(self, job: Job) -> CompiledObjective:
        """Returns the job's objective, reusing the last one if `job.step_key` is equal."""
        if self._cached_objective is None or self._cached_objective[0] != job.step_key:
            self._cached_objective = None  # Frees device memory before the next allocation.
            self._cached_objective = job.step_key, compilation.compile_objective(job)
        return self._cached_objective[1]

    def validate_network(self, job: Job) -> keras.Model:
        """Builds the job's network, so that an invalid model fails before a directory is made."""
        if job.settings.unfreeze is None:
            return self.compile(job).objective.network
        if job.dataset.task.has_masks:
            return self._segmentation_learner.get_network(job)
        return self._transfer_learner.get_feature_cache(job).network

    def train(
        self, settings: Settings | Job, out: OutputDirectory = None, title: str | None = None
    ) -> Run:
        """Trains a run in `out`, resumes the one there, or returns it if it has finished.

        Args:
            settings: What to train. A `Job` can supply any data set and network.
            out: The run directory. Defaults to one in `saved_models/`, named after the settings.
            title: The label of the progress bar.
        """
        return self._run_job(self.prepare(settings, out), out, title, METRICS_FILE)

    def run_trial(
        self, settings: Settings | Job, out: OutputDirectory, title: str = ""
    ) -> dict[str, float]:
        """Trains like `train`, but returns the validation scores and never evaluates test data.

        A later `train` on the same directory finishes the run without retraining.
        """
        job = self.prepare(settings, out)
        job.require_validation()
        run = self._run_job(job, out, title, VALIDATION_FILE)
        return run_directory.read_json(run.path / VALIDATION_FILE)

    def compute_validation_logits(self, job: Job, title: str) -> np.ndarray:
        """Trains without writing files, and returns the logits of the validation split."""
        job.require_validation()
        result = self._train_network(job, None, title)
        return result.compute_logits(job.dataset.splits["validation"])

    def _run_job(self, job: Job, out: OutputDirectory, title: str | None, scores_file: str) -> Run:
        run = Run.from_job(out, job, kind=job.config.model)
        run_directory.check_directory(run.path, CONFIG_FILE, run.config)
        if self.devices.is_chief:
            run_directory.update_data_paths(run.path / CONFIG_FILE, run.config)
        is_finished = (run.path / scores_file).is_file()
        self._check_workers_agree(run, is_finished)
        if is_finished:
            run = Run.read(run.path)
            if run.rule not in (None, RULE):
                warnings.warn(
                    f'The run in {run.path} trained under an earlier rule for gamma "auto". '
                    "Choose another --out to train under the current rule.",
                    stacklevel=3,
                )
            return run
        description = job.describe(self.validate_network(job))
        with self.lock_directory(run.path, CONFIG_FILE, run.config):
            if not self.quiet and description != self._last_description:
                print(description, file=sys.stderr)
                self._last_description = description
            if self.devices.is_chief and job.source.decoding.splits_by_content:
                start = job.settings.start
                inherited = Run.open(start).read_split_hashes() if start else {}
                split_index.save_split_index(run.path, job.dataset, inherited)
            title = title or f"{job.dataset.name} {job.config.model}"
            if job.settings.unfreeze is None:
                result = self._train_network(job, run, title)
            elif job.dataset.task.has_masks:
                result = self._segmentation_learner.train(job, run, title)
            else:
                result = self._transfer_learner.train(job, run, title)
            self._finalizer.finalize_run(
                job, result, run, evaluates_test=scores_file == METRICS_FILE
            )
        self._check_workers_agree(run, True)  # A barrier: the other workers wait for the files.
        return Run.read(run.path) if self.devices.is_chief else run

    @contextlib.contextmanager
    def lock_directory(
        self, directory: Path, config_name: str, config: Mapping[str, Any]
    ) -> Iterator[None]:
        """Calls `run_directory.lock_directory` on the chief worker only."""
        if not self.devices.is_chief:
            yield
            return
        with run_directory.lock_directory(directory, config_name, config):
            self._scan_cache.save(directory)
            yield

    def _train_network(self, job: Job, run: Run | None, title: str) -> TrainingResult:
        compiled = self.compile(job)
        network = compilation.build_network(job, compiled.statistics)
        compiled.reset(network, job.settings)
        selector = WeightSelector(job, compiled, network)
        self._fit_objective(job, compiled, selector, run, title)
        selector.assign_final_weights()

        def get_trained_network() -> keras.Model:
            compilation.copy_variables(compiled.objective.network, network)
            return network

        def retrain_network(train: Split, fold_title: str) -> TrainingResult:
            return self._train_network(create_fold_job(job, train), None, fold_title)

        @contextlib.contextmanager
        def preserve_weights() -> Iterator[None]:
            trained_network = get_trained_network()
            yield
            compilation.copy_variables(trained_network, compiled.objective.network)
            compiled.get_float32_predictor()  # Also restores the float32 copy.

        return TrainingResult(
            compiled.get_float32_predictor(),
            get_trained_network,
            retrain=retrain_network,
            preserve_weights=preserve_weights,
        )

    def _fit_objective(
        self,
        job: Job,
        compiled: CompiledObjective,
        selector: WeightSelector,
        run: Run | None,
        title: str,
    ) -> None:
        history: checkpoint.History = []
        if run and run.checkpoint_path.exists():
            history = checkpoint.restore_checkpoint(run.checkpoint_path, selector.variables)
            selector.restore_history(history)
        self.devices.set_replica_seeds(compiled.objective.network)
        initial_epoch = len(history)
        epochs = initial_epoch if selector.should_stop else job.config.epochs
        callbacks = [
            batch_norm.create_averaging_callback(compiled.objective.network, self.devices),
            _create_scores_callback(job, selector, is_logged=run is not None),
        ]
        if run:
            self._check_workers_agree(run, initial_epoch)
        if run and self.devices.is_chief:
            if initial_epoch < epochs:
                _update_stored_config(run, is_resumed=bool(history))
            callbacks.append(CheckpointCallback(run, selector.variables, history))
            if keras.backend.backend() == "tensorflow":
                callbacks.append(TensorBoardCallback(run.path / "logs"))
        progress = ProgressCallback(title)
        if not self.quiet:
            callbacks.append(progress)
        try:
            with contextlib.nullcontext() if self.quiet else progress.open_display():
                compiled.fit(job, range(initial_epoch, epochs), callbacks)
        except FloatingPointError as error:
            message = f"{error}, so {f'the run in {run.path}' if run else title} stopped."
            if run and run.checkpoint_path.exists():
                message += " The last good checkpoint is kept."
            raise FloatingPointError(f"{message} Try a lower learning rate.") from error
        if run and self.devices.is_chief:
            run.write_history(history)

    def _check_workers_agree(self, run: Run, progress: int) -> None:
        if not self.devices.is_equal_on_all_workers(int(progress)):
            raise ValueError(
                f"The workers find different contents in {run.path}. Put the run directory on a "
                "shared file system."
            )


def _update_stored_config(run: Run, is_resumed: bool) -> None:
    """Writes the current config, and appends the current rule to those of the finished epochs."""
    stored = Run.read(run.path)
    rules = stored.rule.split("+") if is_resumed and stored.rule else []
    if run.rule and run.rule not in rules:
        rules.append(run.rule)
    config = stored.config | run.config | {"rule": "+".join(rules) or None}
    run_directory.write_json(run.path / CONFIG_FILE, config)


def _create_scores_callback(
    job: Job, selector: WeightSelector, is_logged: bool
) -> HeldOutScoresCallback:
    is_evaluated = is_logged or job.settings.early_stopping
    prefix, split = job.select_monitored_split() if is_evaluated else ("", None)
    return HeldOutScoresCallback(
        prefix,
        lambda epoch: selector.evaluate_epoch(epoch, split) if split else {},
        lambda: selector.should_stop,
    )
