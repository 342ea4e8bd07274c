"""A short trial on the frozen blocks' cached outputs, which detects hopeless fine-tuning."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from fvr_keras.data.dataset import Dataset, Split
from fvr_keras.internal.constants import Tensor
from fvr_keras.models import vit
from fvr_keras.training.evaluation import TrainingResult
from fvr_keras.training.job import Job, NetworkBuilder
from fvr_keras.training.settings import Settings
from fvr_keras.training.transfer.feature_cache import FeatureCache
from fvr_keras.training.transfer.linear_probe import MIN_LOSS_GAIN, ValidationScore

RunTrial = Callable[[Job, str], TrainingResult]
"""Trains a job without writing files, given a progress title."""

_MAX_CACHED_VALUES = 2**29  # 1 GiB, or 5,400 images for DINOv2-small.
_KEPT_PATCH_FRACTION = 0.35
_MIN_STEPS_PER_ROUND = 12
_MAX_ROUNDS = 4
_HOPELESS_STANDARD_ERRORS = 2  # A trial that is behind by one can still overtake the probe.


class ScreeningTrial:
    """Fine-tunes the last blocks in rounds, until they overtake the probe or fall behind it.

    Create it before other uses of `features`, so that a single pass over the images computes both
    their features and their tokens.

    Args:
        examples: All training and validation examples. A sample is used if they are too many.
        features: The feature cache of a transformer.
    """

    def __init__(self, examples: Split, features: FeatureCache) -> None:
        self._examples = examples.sample(_MAX_CACHED_VALUES // math.prod(features.token_shape))
        self._get_tokens = functools.cache(
            functools.partial(features.replace_inputs_with_tokens, self._examples)
        )
        if features.is_empty:
            self._get_tokens()

    def is_promising(self, job: Job, probe_logits: np.ndarray, run_trial: RunTrial) -> bool:
        """Whether fine-tuning reaches a lower validation loss than the probe.

        Each round has a complete learning rate schedule, so no model is scored in mid-training.

        Args:
            job: The full trial, on images.
            probe_logits: The probe's logits on the validation split of `job`.
            run_trial: Trains one round.
        """
        train, validation = job.dataset.train, job.dataset.splits["validation"]
        is_cached = np.isin(validation.rows, self._examples.rows)
        baseline = ValidationScore.from_logits(
            probe_logits[is_cached], validation.labels[is_cached]
        )
        train, validation = self._select_tokens(train), self._select_tokens(validation)
        dataset = dataclasses.replace(job.dataset, train=train, validation=validation)
        steps_per_epoch = math.ceil(len(train) / job.config.batch_size)
        settings = job.settings.replace(
            epochs=math.ceil(_MIN_STEPS_PER_ROUND / steps_per_epoch), augmentation=(), mixing=None
        )
        build = _UnfrozenBlocksBuilder(job.build)
        for number in range(1, _MAX_ROUNDS + 1):
            round_job = job.with_dataset(dataset, settings.replace(seed=number), build)
            result = run_trial(round_job, f"screening fine-tuning, round {number}")
            # After one round, neither a gain nor overfitting has had time to appear.
            if number > 1:
                logits = result.compute_logits(validation)
                score = ValidationScore.from_logits(logits, validation.labels)
                if baseline.loss - score.loss >= MIN_LOSS_GAIN:
                    return True
                if baseline.is_better_than(score, _HOPELESS_STANDARD_ERRORS):
                    return False
            build = dataclasses.replace(build, weights=result.get_network().get_weights())
        return False

    def _select_tokens(self, split: Split) -> Split:
        """Returns the tokens of the cached examples of `split`, in its order."""
        _, split_indices, cache_indices = np.intersect1d(
            split.rows, self._examples.rows, return_indices=True
        )
        return self._get_tokens().subset(cache_indices[np.argsort(split_indices)])


class PatchDropout(keras.Layer):
    """In training, keeps the class token and a random fraction of each example's patch tokens.

    It replaces image augmentation, which cached tokens cannot have, and shortens each step.
    """

    def __init__(self, kept_fraction: float) -> None:
        super().__init__()
        self.kept_fraction = kept_fraction
        self.seed_generator = keras.random.SeedGenerator()

    def call(self, tokens: Tensor, training: bool = False) -> Tensor:
        if not training:
            return tokens
        class_token, patches = tokens[:, :1], tokens[:, 1:]
        priorities = keras.random.uniform(
            ops.shape(patches)[:2], dtype="float32", seed=self.seed_generator
        )
        _, indices = ops.top_k(priorities, math.ceil(self.kept_fraction * patches.shape[1]))
        kept_patches = ops.take_along_axis(patches, indices[..., None], axis=1)
        return ops.concatenate([class_token, kept_patches], axis=1)

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        # As in inference, because an unknown length would make the width of `features` unknown.
        return input_shape


@dataclasses.dataclass(frozen=True)
class _UnfrozenBlocksBuilder:
    """Builds the part of a network from its first unfrozen block on, optionally with `weights`."""

    build: NetworkBuilder
    # Excluded from equality, because other initial weights need no retracing.
    weights: list[np.ndarray] | None = dataclasses.field(default=None, compare=False)

    def __call__(self, settings: Settings, source: Dataset, statistics: Any) -> keras.Model:
        network, blocks = self.build(settings, source, statistics), int(settings.unfreeze or 0)
        tokens = keras.Input(vit.get_last_blocks_input(network, blocks).shape[1:])
        logits = vit.apply_last_blocks(network, blocks, PatchDropout(_KEPT_PATCH_FRACTION)(tokens))
        model = keras.Model(tokens, logits)
        if self.weights:
            model.set_weights(self.weights)
        return model
