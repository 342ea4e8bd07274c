"""Calibrates, evaluates and exports a trained network."""

import functools
import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np

from fvr_keras.data import leakage
from fvr_keras.data.dataset import Split
from fvr_keras.internal import file_io
from fvr_keras.internal.constants import MIN_SELECTION_EXAMPLES
from fvr_keras.training import evaluation, run_directory
from fvr_keras.training.calibration import calibrate_result
from fvr_keras.training.evaluation import TrainingResult
from fvr_keras.training.job import Job
from fvr_keras.training.label_offsets import compute_label_offsets
from fvr_keras.training.predictor import Predictor
from fvr_keras.training.run import (
    CHOICES_FILE,
    JACKKNIFE_FILE,
    METRICS_FILE,
    PROVISIONAL_FILE,
    UNKNOWN_DETECTOR_FILE,
    VALIDATION_FILE,
    Run,
)
from fvr_keras.training.run_export import export_run
from fvr_keras.training.unknown_detector import (
    UnknownDetector,
    fit_unknown_detector,
    select_references,
)

_MAX_CACHED_DETECTOR_EXAMPLES = 2000
_MAX_COMPUTED_DETECTOR_EXAMPLES = 500  # Per split. Each one costs a forward pass.
_FEATURE_BATCH_SIZE = 16
_MIN_VALIDATION_EXAMPLES_FROM_SCRATCH = 10


class RunFinalizer:
    """Finalizes runs. A run with the same weights as an earlier one copies its exported files."""

    def __init__(self) -> None:
        self._exports: dict[bytes, tuple[Path, int]] = {}

    def finalize_run(
        self, job: Job, result: TrainingResult, run: Run, evaluates_test: bool
    ) -> None:
        result = calibrate_result(job, result)
        temperature = result.temperature or 1.0
        label_offsets = _select_label_offsets(job, result, temperature)
        splits = {
            VALIDATION_FILE: job.dataset.validation,
            METRICS_FILE: evaluates_test and job.dataset.test,
        }
        export = functools.partial(self._export_result, job, result, run, label_offsets)
        exports = evaluates_test and job.devices.is_chief
        # Exporting is mostly Python, and computing the test features releases the GIL. Only a
        # frozen backbone can do both at once, and not on JAX, which donates its weights to a call.
        overlaps = (
            exports and _is_linear_probe(job, result) and keras.backend.backend() == "tensorflow"
        )
        with ThreadPoolExecutor(max_workers=1) as executor:
            background_export = executor.submit(export) if overlaps else None
            scores_by_file = {
                name: evaluation.evaluate_calibrated(
                    result.predict,
                    result.prepare_split(split),
                    temperature,
                    label_offsets,
                    run.metric,
                    run.class_names,
                )
                for name, split in splits.items()
                if split
            }
        if background_export:
            background_export.result()
        elif exports:
            export()
        if not job.devices.is_chief:
            return
        if result.out_of_fold is not None:
            split, logits = result.out_of_fold
            run.write_out_of_fold_logits(leakage.get_content_hashes(split), logits)
        if result.choices:
            run_directory.write_json(run.path / CHOICES_FILE, result.choices)
        jackknife_scores = {
            name: scores.pop("jackknife_scores") for name, scores in scores_by_file.items()
        }
        run_directory.write_json(run.path / JACKKNIFE_FILE, jackknife_scores)
        for name, scores in scores_by_file.items():
            scores |= run.serialize_label_offsets(label_offsets)
            run_directory.write_json(run.path / name, scores)

    def _export_result(
        self, job: Job, result: TrainingResult, run: Run, label_offsets: np.ndarray | None
    ) -> None:
        network = result.get_network()
        head = network.get_layer("logits")
        head.set_weights([weights / (result.temperature or 1.0) for weights in head.get_weights()])
        detector = _fit_run_detector(job, result, network)
        (run.path / PROVISIONAL_FILE).unlink(missing_ok=True)  # Its model is about to be replaced.
        if detector:
            detector.save(run.path / UNKNOWN_DETECTOR_FILE)
        self._export_network(network, run, label_offsets, detector)

    def _export_network(
        self,
        network: keras.Model,
        run: Run,
        label_offsets: np.ndarray | None,
        detector: UnknownDetector | None,
    ) -> None:
        digest = hashlib.sha256(ascii([run.config["data"]["fingerprint"], network.name]).encode())
        for weights in network.get_weights():
            digest.update(np.ascontiguousarray(weights))
        if label_offsets is not None:
            digest.update(label_offsets.tobytes())
        if detector:
            digest.update(np.append(detector.references, detector.threshold))
        previous_directory, previous_mtime = self._exports.get(digest.digest(), (run.path, -1))
        names = ["model.keras"]
        if keras.backend.backend() == "tensorflow":
            names.append("saved_model")
        for name in names:
            is_unchanged = _get_model_mtime(previous_directory) == previous_mtime
            if not (is_unchanged and (previous_directory / name).exists()):
                export_run(run, network, run.path / name, label_offsets, detector)
                continue
            with file_io.replace_atomically(run.path / name) as temporary_path:
                (previous_directory / name).copy(temporary_path)
        self._exports[digest.digest()] = run.path, _get_model_mtime(run.path)


def _get_model_mtime(directory: Path) -> int:
    model = directory / "model.keras"
    return model.stat().st_mtime_ns if model.exists() else 0


def _is_linear_probe(job: Job, result: TrainingResult) -> bool:
    return not job.dataset.task.has_masks and (result.choices or {}).get("blocks") == 0


def _fit_run_detector(
    job: Job, result: TrainingResult, network: keras.Model
) -> UnknownDetector | None:
    dataset = job.dataset
    if dataset.task.has_masks:
        return None
    if not result.choices and len(dataset.validation or ()) < _MIN_VALIDATION_EXAMPLES_FROM_SCRATCH:
        return None  # A threshold from the training examples alone flags up to half of new ones.
    features_output = network.get_layer("features").output
    is_linear_probe = _is_linear_probe(job, result)
    if is_linear_probe:
        max_count = _MAX_CACHED_DETECTOR_EXAMPLES

        def get_features(split: Split) -> np.ndarray:
            return result.prepare_split(split).read(slice(None))[0]
    else:
        max_count = _MAX_COMPUTED_DETECTOR_EXAMPLES
        backbone = keras.Model(network.input, features_output)
        predict = Predictor(backbone, batch_size=_FEATURE_BATCH_SIZE, jit_compile=False)

        def get_features(split: Split) -> np.ndarray:
            return np.concatenate([features for features, _ in predict(split)])

    train = select_references(dataset.train, max_count, features_output.shape[-1])
    validation = dataset.validation
    return fit_unknown_detector(
        get_features(train),
        None if train.groups is None else train.groups[train.rows],
        get_features(validation.sample(max_count)) if validation else None,
        is_trained_on=not is_linear_probe,
    )


def _select_label_offsets(
    job: Job, result: TrainingResult, temperature: float
) -> np.ndarray | None:
    dataset = job.dataset
    if dataset.task.has_masks or not dataset.decoding.splits_by_content:
        return None  # Segmentation uses class weights instead.

    def get_held_out_logits() -> np.ndarray | None:
        validation = dataset.validation
        if validation and (
            len(validation) >= MIN_SELECTION_EXAMPLES or result.held_out_logits is None
        ):
            return result.compute_logits(validation) / temperature
        return result.held_out_logits

    class_counts = dataset.task.count_classes(dataset.train, dataset.num_classes)
    return compute_label_offsets(class_counts, job.settings.metric, get_held_out_logits)
