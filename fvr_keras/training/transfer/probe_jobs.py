"""Fits a job's linear probe, and creates the job that fine-tunes from it."""

import dataclasses

import keras
import numpy as np

from fvr_keras.data.dataset import Dataset, Split
from fvr_keras.models import vit
from fvr_keras.training.batch_norm import freeze_batch_norm_statistics
from fvr_keras.training.defaults import make_fine_tuning_settings
from fvr_keras.training.job import Job, NetworkBuilder, Statistics
from fvr_keras.training.settings import Settings
from fvr_keras.training.transfer.feature_cache import FeatureCache
from fvr_keras.training.transfer.linear_probe import LinearProbe, fit_linear_probe


def fit_probe(features: FeatureCache, split: Split, job: Job) -> LinearProbe:
    groups = None if split.groups is None else split.groups[split.rows]
    return fit_linear_probe(
        features.get_features(split), split.labels, job.dataset.num_classes, groups
    )


def create_fine_tuning_job(job: Job, probe: LinearProbe, blocks: int) -> Job:
    """Returns the job that fine-tunes the last `blocks` blocks, with `probe` as its head."""
    # Only the search's learning rate is high enough to recover from a more shrunken head.
    is_search = job.settings.unfreeze == "auto"
    head_weights = probe.fine_tuning_weights if is_search else (probe.kernel, probe.bias)
    settings = make_fine_tuning_settings(job.settings, blocks)
    return job.with_dataset(job.dataset, settings, _FineTuningBuilder(job.build, head_weights))


@dataclasses.dataclass(frozen=True)
class _FineTuningBuilder:
    build: NetworkBuilder
    # Excluded from equality, because other initial weights need no retracing.
    head_weights: tuple[np.ndarray, np.ndarray] = dataclasses.field(compare=False)

    def __call__(self, settings: Settings, source: Dataset, statistics: Statistics) -> keras.Model:
        network = self.build(settings, source, statistics)
        network.get_layer("logits").set_weights(self.head_weights)
        vit.freeze_except_last_blocks(network, int(settings.unfreeze or 0))
        # The head was fitted on features under the pretrained statistics, and fits no others.
        freeze_batch_norm_statistics(network)
        return network
