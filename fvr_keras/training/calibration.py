"""Fits a run's temperature, on out-of-fold predictions if its validation split is too small."""

import copy
import dataclasses
import warnings

import numpy as np

from fvr_keras.analysis.calibration import fit_temperature
from fvr_keras.data import leakage, splits
from fvr_keras.data.dataset import Split
from fvr_keras.internal.constants import MIN_SELECTION_EXAMPLES
from fvr_keras.training import evaluation
from fvr_keras.training.evaluation import TrainingResult
from fvr_keras.training.job import Job
from fvr_keras.training.run import Run

_FOLD_COUNT = 3
_MAX_TRAINED_FOLDS = 2
_SUFFICIENT_PREDICTIONS = 60


def calibrate_result(job: Job, result: TrainingResult) -> TrainingResult:
    """Returns `result` with a temperature, which is 1 if the run is not calibrated."""
    settings, validation = job.settings, job.dataset.validation
    if not settings.calibrate:
        return dataclasses.replace(result, temperature=1.0)
    if result.temperature:
        return result
    # Each mask has thousands of labeled pixels.
    if validation and (len(validation) >= MIN_SELECTION_EXAMPLES or validation.task.has_masks):
        split = result.prepare_split(validation)
        temperature = evaluation.fit_split_temperature(result.predict, split)
        return dataclasses.replace(result, temperature=temperature)
    if job.dataset.task.has_masks or not (validation or settings.validation_fraction):
        return dataclasses.replace(result, temperature=1.0)
    return _calibrate_out_of_fold(job, result)


def create_fold_job(job: Job, train: Split) -> Job:
    """Returns `job` on `train`, with the same batch size and steps, so that nothing is retraced."""
    fold_job = copy.copy(job)
    fold_job.dataset = dataclasses.replace(job.dataset, train=train)
    return fold_job


def _calibrate_out_of_fold(job: Job, result: TrainingResult) -> TrainingResult:
    train, validation = job.dataset.train, job.dataset.validation
    folds = _select_folds(job)
    validation_count, fold_example_count = len(validation or ()), sum(map(len, folds))
    if result.retrain is None or validation_count + fold_example_count < MIN_SELECTION_EXAMPLES:
        warnings.warn(
            f"{validation_count} validation examples are too few to fit a temperature on, even "
            f"with {fold_example_count} out-of-fold predictions. At least {MIN_SELECTION_EXAMPLES} "
            "are needed, so the probabilities are not calibrated.",
            stacklevel=2,
        )
        return dataclasses.replace(result, temperature=1.0)
    logits = [result.compute_logits(validation)] if validation else []
    labels = [validation.labels] if validation else []
    with result.preserve_weights():
        for number, fold in enumerate(folds, 1):
            fold_train = train.subset(~np.isin(train.rows, fold.rows))
            fold_result = result.retrain(fold_train, f"calibrating, fold {number} of {len(folds)}")
            logits.append(fold_result.compute_logits(fold))
            labels.append(fold.labels)
    held_out_logits = np.concatenate(logits)
    temperature = fit_temperature(held_out_logits, np.concatenate(labels))
    return dataclasses.replace(
        result, temperature=temperature, held_out_logits=held_out_logits / temperature
    )


def _select_folds(job: Job) -> list[Split]:
    """Returns disjoint thirds of the training split, until they give enough predictions.

    Each class keeps an example outside the folds. Examples that the `start` run has seen are in
    no fold, because its weights have already fitted them.
    """
    candidates, folds = job.dataset.train, []
    if job.settings.start:
        seen_hashes = Run.open(job.settings.start).read_split_hashes()["met"]
        candidates = leakage.exclude_seen_examples(candidates, seen_hashes)
    prediction_count = len(job.dataset.validation or ())
    for index in range(_MAX_TRAINED_FOLDS):
        if prediction_count >= _SUFFICIENT_PREDICTIONS or not len(candidates):
            break
        try:
            candidates, fold = splits.hold_out(
                candidates, 1 / (_FOLD_COUNT - index), job.settings.seed
            )
        except ValueError:  # No class has a second example or group.
            break
        folds.append(fold)
        prediction_count += len(fold)
    return folds
