"""Fits a linear probe on a pretrained backbone, then fine-tunes the selected number of blocks."""

import functools
from collections.abc import Callable

import keras
import numpy as np

from fvr_keras.data import splits
from fvr_keras.data.dataset import Split
from fvr_keras.training import compilation
from fvr_keras.training.calibration import create_fold_job
from fvr_keras.training.defaults import INITIAL_UNFROZEN_BLOCKS
from fvr_keras.training.evaluation import TrainingResult
from fvr_keras.training.job import Job
from fvr_keras.training.label_offsets import compute_label_offsets
from fvr_keras.training.methods import reset_method_settings
from fvr_keras.training.predictor import Predictor
from fvr_keras.training.run import PROVISIONAL_FILE, UNKNOWN_DETECTOR_FILE, Run
from fvr_keras.training.run_directory import write_json
from fvr_keras.training.run_export import export_run
from fvr_keras.training.settings import Settings
from fvr_keras.training.transfer.depth_search import DepthChoice, find_skip_reason, search_depth
from fvr_keras.training.transfer.feature_cache import FeatureCache
from fvr_keras.training.transfer.linear_probe import LinearProbe
from fvr_keras.training.transfer.probe_jobs import create_fine_tuning_job, fit_probe
from fvr_keras.training.transfer.screening import ScreeningTrial

FineTune = Callable[[Job, Run | None, str], TrainingResult]


class TransferLearner:
    """Trains jobs on pretrained backbones, caching their features and their depth search.

    Args:
        fine_tune: Trains a job, in a run directory if one is given.
        quiet: Whether to hide progress.
    """

    def __init__(self, fine_tune: FineTune, quiet: bool) -> None:
        self._fine_tune, self._quiet = fine_tune, quiet
        self._cached_features: tuple[object, FeatureCache] | None = None
        self._depths: dict[Settings, DepthChoice] = {}

    def train(self, job: Job, run: Run, title: str) -> TrainingResult:
        features, train = self.get_feature_cache(job), job.dataset.train
        probe, depth = self._select_depth(job, run, features)
        if depth.blocks:
            result = self._fine_tune(create_fine_tuning_job(job, probe, depth.blocks), run, title)
            result.temperature = depth.temperature
            result.retrain = functools.partial(self._retrain_on_split, job, depth.blocks)
        else:
            result = _create_probe_result(probe, features)
        logits = probe.out_of_fold_logits
        result.held_out_logits = logits if depth.held_out_logits is None else depth.held_out_logits
        result.out_of_fold = train, logits
        if validation := job.dataset.validation:  # `review` also checks these labels.
            combined = splits.concatenate_splits(train, validation)
            validation_logits = probe.compute_logits(features.get_features(validation))
            result.out_of_fold = combined, np.concatenate([logits, validation_logits])
        result.choices = {
            "examples": len(train),
            "shrinkage": probe.shrinkage,
            "cross_validated_accuracy": float(np.mean(logits.argmax(axis=1) == train.labels)),
            "label_noise": probe.noise,
            "blocks": depth.blocks,
            "reason": depth.reason,
        }
        return result

    def _retrain_on_split(self, job: Job, blocks: int, train: Split, title: str) -> TrainingResult:
        """Fine-tunes on `train`, from a probe that is also fitted only on `train`."""
        probe = fit_probe(self.get_feature_cache(job), train, job)
        fold_job = create_fold_job(create_fine_tuning_job(job, probe, blocks), train)
        return self._fine_tune(fold_job, None, title)

    def get_feature_cache(self, job: Job) -> FeatureCache:
        """Returns the feature cache of the job's backbone, reusing the last one if it matches."""
        key = job.backbone_key
        if self._cached_features is None or self._cached_features[0] != key:
            self._cached_features, self._depths = None, {}  # Frees its memory first.
            network = compilation.build_network(job, None)
            cache = FeatureCache(network, self._quiet, unfrozen_blocks=INITIAL_UNFROZEN_BLOCKS)
            self._cached_features = key, cache
        return self._cached_features[1]

    def _select_depth(
        self, job: Job, run: Run, features: FeatureCache
    ) -> tuple[LinearProbe, DepthChoice]:
        """Returns the probe on all training examples, and the depth to fine-tune from it."""
        settings, train = job.settings, job.dataset.train
        if settings.unfreeze != "auto":
            depth = DepthChoice(min(settings.unfreeze or 0, features.blocks), "set by unfreeze")
            return fit_probe(features, train, job), depth
        shared_settings = reset_method_settings(settings)
        if shared_settings in self._depths:
            return fit_probe(features, train, job), self._depths[shared_settings]
        shared_job = job if shared_settings == settings else job.with_settings(shared_settings)
        screening = None
        if features.token_shape:
            screening = ScreeningTrial(shared_job.dataset.train, features)
        probe = shared_probe = fit_probe(features, train, job)
        if shared_job is not job:
            shared_probe = fit_probe(features, shared_job.dataset.train, job)
        if reason := find_skip_reason(shared_probe):
            depth = DepthChoice(0, reason)
        else:
            if job.devices.is_chief:
                _save_probe_model(job, run, probe, features)
            depth = search_depth(shared_job, features, screening, self._run_trial)
        self._depths[shared_settings] = depth
        return probe, depth

    def _run_trial(self, job: Job, title: str) -> TrainingResult:
        return self._fine_tune(job, None, title)


def _save_probe_model(job: Job, run: Run, probe: LinearProbe, features: FeatureCache) -> None:
    """Writes `model.keras`, so that an interrupted search leaves a usable model."""
    dataset = job.dataset
    label_offsets = compute_label_offsets(
        dataset.task.count_classes(dataset.train, dataset.num_classes),
        job.settings.metric,
        lambda: probe.out_of_fold_logits,
    )
    network = _create_probe_result(probe, features).get_network()
    # An interrupted export can leave the detector of a fine-tuned backbone.
    (run.path / UNKNOWN_DETECTOR_FILE).unlink(missing_ok=True)
    export_run(run, network, run.path / "model.keras", label_offsets, detector=None)
    write_json(run.path / PROVISIONAL_FILE, run.serialize_label_offsets(label_offsets))


def _create_probe_result(probe: LinearProbe, features: FeatureCache) -> TrainingResult:
    def get_network() -> keras.Model:
        features.network.get_layer("logits").set_weights([probe.kernel, probe.bias])
        return features.network

    kernel, bias = probe.kernel.astype("float32"), probe.bias.astype("float32")
    predict = Predictor(lambda rows: keras.ops.matmul(rows, kernel) + bias)
    return TrainingResult(predict, get_network, features.replace_inputs_with_features, 1.0)
