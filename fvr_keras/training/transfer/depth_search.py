"""Selects how many blocks to fine-tune, by trials against the linear probe on held-out data."""

import dataclasses

import numpy as np

from fvr_keras.data import splits
from fvr_keras.training.defaults import INITIAL_UNFROZEN_BLOCKS
from fvr_keras.training.job import Job
from fvr_keras.training.transfer.feature_cache import FeatureCache
from fvr_keras.training.transfer.linear_probe import LinearProbe, ValidationScore
from fvr_keras.training.transfer.probe_jobs import create_fine_tuning_job, fit_probe
from fvr_keras.training.transfer.screening import RunTrial, ScreeningTrial

_VALIDATION_FRACTION = 0.25
_MIN_VALIDATION_ERRORS = 10
_MIN_RELATIVE_GAIN_TO_DEEPEN = 0.2


@dataclasses.dataclass(frozen=True)
class DepthChoice:
    """The number of blocks to fine-tune and why; after a search, also its calibration."""

    blocks: int
    reason: str
    temperature: float | None = None
    held_out_logits: np.ndarray | None = None


def find_skip_reason(probe: LinearProbe) -> str | None:
    """Returns why no trial could measure a gain over `probe`, or None if one could."""
    example_count, class_count = probe.posteriors.shape
    predictions = probe.out_of_fold_logits.argmax(axis=1)
    error_probabilities = 1 - probe.posteriors[np.arange(example_count), predictions]
    error_count = _VALIDATION_FRACTION * error_probabilities.sum()
    if error_count < _MIN_VALIDATION_ERRORS:
        return (
            f"skipped: the linear probe has about {int(error_count)} validation errors; "
            f"at least {_MIN_VALIDATION_ERRORS} are needed to measure a gain"
        )
    if example_count < 4 * class_count:
        return "skipped: at least 4 training examples per class are needed"
    return None


def search_depth(
    job: Job, features: FeatureCache, screening: ScreeningTrial | None, run_trial: RunTrial
) -> DepthChoice:
    """Accepts a depth that gains one standard error, and tries the next after a large gain."""
    train, validation = splits.hold_out(job.dataset.train, _VALIDATION_FRACTION, seed=0)
    trial = job.with_dataset(dataclasses.replace(job.dataset, train=train, validation=validation))
    probe = fit_probe(features, train, job)
    probe_logits = probe.compute_logits(features.get_features(validation))
    depths = _list_candidate_depths(features.blocks)
    jobs = {blocks: create_fine_tuning_job(trial, probe, blocks) for blocks in depths}
    if screening and not screening.is_promising(jobs[depths[0]], probe_logits, run_trial):
        return DepthChoice(0, "a short trial did no better on validation data")
    best = ValidationScore.from_logits(probe_logits, validation.labels)
    choice = DepthChoice(0, "fine-tuning did no better on validation data")
    for blocks in depths:
        result = run_trial(jobs[blocks], f"trying {blocks} of {features.blocks} blocks")
        logits = result.compute_logits(validation)
        score = ValidationScore.from_logits(logits, validation.labels)
        if not score.is_better_than(best):
            break
        reason = f"validation log loss fell from {best.loss:.3f} to {score.loss:.3f}"
        choice = DepthChoice(blocks, reason, 1 / score.scale, score.scale * logits)
        if best.loss - score.loss < _MIN_RELATIVE_GAIN_TO_DEEPEN * best.loss:
            break
        best = score
    return choice


def _list_candidate_depths(blocks: int) -> list[int]:
    return sorted({min(INITIAL_UNFROZEN_BLOCKS * 2**doubling, blocks) for doubling in range(4)})
