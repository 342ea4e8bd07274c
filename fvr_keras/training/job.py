"""One run to train: a data set, a network builder and the resolved settings."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from fvr_keras.data.batches import TrainingBatches, input_statistics
from fvr_keras.data.dataset import Dataset, Split
from fvr_keras.data.splits import fingerprint
from fvr_keras.training import data_setup, defaults, user_model, warm_start
from fvr_keras.training.batch_norm import find_batch_norm_layers
from fvr_keras.training.distribution import Devices
from fvr_keras.training.settings import Settings

Statistics = tuple[np.ndarray, np.ndarray]
NetworkBuilder = Callable[[Settings, Dataset, Statistics], keras.Model]
"""Returns a new network. `Statistics` are the mean and variance of the inputs."""

_MIN_MONITORED_EXAMPLES = 500

# A comparison creates one job per method and seed on the same data.
_compute_fingerprint = functools.lru_cache(maxsize=1)(fingerprint)
_load_target_domain = functools.lru_cache(maxsize=1)(data_setup.load_target_domain)
_compute_target_statistics = functools.lru_cache(maxsize=1)(input_statistics)


class Job:
    """Draws a run's splits from `source`, and resolves and validates its settings.

    Attributes:
        config: The resolved hyperparameters.
        settings: The request, filled in from `config`, as the run stores it.
        model_fingerprint: Identifies a user's model or the `start` run. Computed unless given.
    """

    def __init__(
        self,
        settings: Settings,
        source: Dataset,
        build: NetworkBuilder,
        devices: Devices,
        *,
        model_fingerprint: str | None = None,
    ) -> None:
        self.source, self.build, self.devices = source, build, devices
        settings = defaults.resolve_model(settings, source)
        dataset = data_setup.create_splits(source, settings)
        if settings.start:
            dataset = warm_start.exclude_leaked_examples(dataset, settings.start)
        self._resolve_config(settings, dataset)
        self.model_fingerprint = model_fingerprint or _hash_model(settings, source)
        self.fingerprint = _compute_fingerprint(source)
        self.target_domain = None
        if settings.adapts:
            self.target_domain = _load_target_domain(
                settings.test_data, settings.data_settings, source
            )
        self.create_batches(dataset.train)  # Validates `augmentation` and `mixing`.

    def _resolve_config(self, settings: Settings, dataset: Dataset) -> None:
        self.dataset = dataset
        self.config = defaults.resolve_config(settings, self.source, dataset, self.devices)
        self.settings = self.config.fill_settings(settings)

    def with_dataset(
        self,
        dataset: Dataset,
        settings: Settings | None = None,
        build: NetworkBuilder | None = None,
    ) -> Job:
        """Returns a copy of this job on other splits of its source."""
        job = copy.copy(self)
        job.build = build or self.build
        job._resolve_config(settings or self.settings, dataset)
        return job

    def with_settings(self, settings: Settings) -> Job:
        """Returns a job with the same source and network builder, and other settings."""
        is_same = (settings.model, settings.start) == (self.settings.model, self.settings.start)
        known = self.model_fingerprint if is_same else None
        return Job(settings, self.source, self.build, self.devices, model_fingerprint=known)

    @property
    def steps_per_epoch(self) -> int:
        return self.config.steps_per_epoch

    @property
    def examples_per_epoch(self) -> int:
        return self.steps_per_epoch * self.config.batch_size

    @property
    def step_key(self) -> object:
        """Equal for jobs that can share one traced training step."""
        traced = self.settings.traced_settings
        return traced, self.build, self.model_fingerprint, self.fingerprint, self.steps_per_epoch

    @property
    def backbone_key(self) -> object:
        """Equal for jobs whose frozen backbones compute the same features."""
        settings = self.settings
        backbone = settings.model, settings.weights, self.model_fingerprint
        return self.source, self.build, backbone, settings.removes_image_mean

    def describe(self, network: keras.Model) -> str:
        """Returns a two-line summary of the resolved settings."""
        config, unfreeze, levels = self.config, self.settings.unfreeze, self.source.decoding.levels
        inputs = "x".join(map(str, self.dataset.input_shape))
        if levels and not levels.is_standard:
            inputs += f", with pixels from {levels}"
        augmentation = ", ".join(config.augmentation or ["none"])
        if unfreeze == "auto" and config.augmentation:
            augmentation += ", if it is fine-tuned"
        mode: str = config.precision
        has_probe = unfreeze is not None and not self.dataset.task.has_masks
        if has_probe and mode != "float32":  # The linear probe always uses float32.
            mode = f"float32, with any fine-tuning in {mode}" if unfreeze else "float32"
        if self.devices.replicas > 1 and find_batch_norm_layers(network):
            scope = "synchronized" if config.synchronizes_batch_norm else "per device"
            mode += f", with BatchNorm {scope}"
        return (
            f"Training {config.model} on inputs of {inputs}. Augmentation: {augmentation}.\n"
            f"Running on {self.devices} in {mode}."
        )

    def require_validation(self) -> None:
        if self.dataset.validation is None:
            raise ValueError("A search needs a validation split. Received: validation_fraction=0")

    def create_batches(self, split: Split, statistics: Any = (None, None)) -> TrainingBatches:
        """Returns the augmented batches of the training split or of the target domain."""
        is_labeled = split is self.dataset.train
        if not is_labeled:  # Padding with the source's mean color would reveal the domain.
            statistics = _compute_target_statistics(split)
        elif split.inputs.shape[1:] != self.source.input_shape:  # Cached features, not pixels.
            statistics = None, None
        return TrainingBatches(
            split,
            num_classes=self.dataset.num_classes,
            batch_size=self.config.batch_size,
            seed=self.settings.seed if is_labeled else self.settings.seed + 1,
            augmentation=self.config.augmentation,
            mixing=self.settings.mixing if is_labeled else None,
            fill=statistics[0],
            variance=statistics[1],
        )

    def select_monitored_split(self) -> tuple[str, Split | None]:
        """Returns the log prefix and the examples that are evaluated after each epoch.

        Without a validation split the scores are only logged, so the test split serves. A large
        split is subsampled to keep evaluation a small fraction of an epoch.
        """
        validation = self.dataset.validation
        if not validation and self.settings.unfreeze is not None:
            return "", None  # Evaluation would take as long as fine-tuning.
        prefix, split = ("val", validation) if validation else ("test", self.dataset.test)
        return prefix, split.sample(max(_MIN_MONITORED_EXAMPLES, len(self.dataset.train) // 5))


def _hash_model(settings: Settings, source: Dataset) -> str | None:
    if settings.start:
        return warm_start.hash_start_run(settings.start)
    if user_model.is_model_file(settings.model):
        return user_model.hash_user_model(str(settings.model), source)
    return None
