"""Trains a segmenter in two stages: its decoder on cached tokens, then its last blocks too."""

import dataclasses
import functools
import math
from collections.abc import Callable

import keras
import numpy as np

from fvr_keras.data.dataset import Dataset, Split
from fvr_keras.models import vit
from fvr_keras.training import compilation, defaults, run_directory
from fvr_keras.training.batch_norm import freeze_batch_norm_statistics
from fvr_keras.training.evaluation import TrainingResult, evaluate_split
from fvr_keras.training.job import Job, NetworkBuilder, Statistics
from fvr_keras.training.predictor import Predictor
from fvr_keras.training.run import CONFIG_FILE, Run
from fvr_keras.training.settings import Settings
from fvr_keras.training.transfer.token_cache import TokenCache, build_packed_network

TrainNetwork = Callable[[Job, Run, str], TrainingResult]


class SegmentationLearner:
    """Trains segmentation jobs on a pretrained backbone, caching its tokens between jobs.

    The stage that a job's settings describe is stored in the run directory, and the other stage in
    a subdirectory, so both can resume.

    Args:
        train_network: Trains a job in a run directory, or restores its checkpoint there.
        quiet: Whether to hide progress.
    """

    def __init__(self, train_network: TrainNetwork, quiet: bool) -> None:
        self._train_network, self._quiet = train_network, quiet
        self._cached_network: tuple[object, keras.Model] | None = None
        self._token_caches: dict[tuple[int, ...], TokenCache] = {}

    def get_network(self, job: Job) -> keras.Model:
        """Returns an untrained network with the job's backbone, reusing the last one."""
        if self._cached_network is None or self._cached_network[0] != job.backbone_key:
            self._cached_network, self._token_caches = None, {}  # Frees its memory first.
            self._cached_network = job.backbone_key, compilation.build_network(job, None)
        return self._cached_network[1]

    def train(self, job: Job, run: Run, title: str) -> TrainingResult:
        settings, is_trial = job.settings, job.settings.unfreeze == "auto"
        blocks = min(
            defaults.count_segmenter_blocks(settings, job.dataset),
            vit.count_blocks(self.get_network(job)),
        )
        cached_depth = blocks if defaults.can_use_cached_tokens(settings) else 0
        cache = self._get_token_cache(job, run, cached_depth)
        decoder_settings, fine_tuning_settings = defaults.make_stage_settings(
            settings, blocks, len(job.dataset.train)
        )
        decoder_run = _create_stage_run(job, run, "decoder") if blocks and not is_trial else run
        result = self._train_stage(job, decoder_settings, None, cache, decoder_run, title)
        reason = "set by unfreeze"
        if blocks:
            fine_tuned = self._train_stage(
                job,
                fine_tuning_settings,
                result.get_network(),
                cache,
                _create_stage_run(job, run, "fine_tuning") if is_trial else run,
                f"{title}, fine-tuning",
            )
            is_accepted = True
            if is_trial:
                is_accepted, reason = _compare_on_validation(job, result, fine_tuned, run.metric)
            result, blocks = (fine_tuned, blocks) if is_accepted else (result, 0)
        elif is_trial:
            reason = f"skipped: {defaults.MIN_TRIAL_MASKS} validation images are needed"

        def get_full_network() -> keras.Model:
            network = compilation.build_network(job, None)
            _copy_weights(result.get_network(), network)
            return network

        choices = {"fine_tuned_blocks": blocks, "reason": reason}
        return dataclasses.replace(result, get_network=get_full_network, choices=choices)

    def _get_token_cache(self, job: Job, run: Run, depth: int) -> TokenCache:
        network, depths = self.get_network(job), tuple(sorted({0, depth}))
        if depths not in self._token_caches:
            run.path.mkdir(parents=True, exist_ok=True)  # Only the chief has locked it.
            self._token_caches = {depths: TokenCache(network, depths, run.path, self._quiet)}
        return self._token_caches[depths]

    def _train_stage(
        self,
        job: Job,
        settings: Settings,
        previous: keras.Model | None,
        cache: TokenCache,
        run: Run,
        title: str,
    ) -> TrainingResult:
        """Trains the decoder and `settings.unfreeze` blocks, starting from `previous` if given.

        If the stage trains on cached tokens, the result's network has only the trained layers.
        """
        depth = int(settings.unfreeze or 0)
        uses_cache = defaults.can_use_cached_tokens(settings)
        dataset, prepare_split = job.dataset, _get_unchanged_split
        if uses_cache:
            prepare_split = functools.partial(cache.pack_split, depth=depth)
            validation = dataset.validation and prepare_split(dataset.validation)
            dataset = dataclasses.replace(
                dataset, train=prepare_split(dataset.train), validation=validation
            )
        builder = _StageBuilder(job.build, uses_cache, previous)
        trained = self._train_network(job.with_dataset(dataset, settings, builder), run, title)
        network = trained.get_network()
        # A weighted cross-entropy adds the log weights to the logits of calibrated probabilities.
        _get_weighted_layers(network)["logits"].bias.assign_sub(_compute_log_weights(job.source))
        return TrainingResult(Predictor(network), lambda: network, prepare_split)


@dataclasses.dataclass(frozen=True)
class _StageBuilder:
    build: NetworkBuilder
    uses_cache: bool
    # Excluded from equality, because other initial weights need no retracing.
    previous: keras.Model | None = dataclasses.field(compare=False)

    def __call__(self, settings: Settings, source: Dataset, statistics: Statistics) -> keras.Model:
        network = self.build(settings, source, statistics)
        if self.previous is not None:
            _copy_weights(self.previous, network)
            # Small batches would only add noise to the trained decoder's statistics.
            freeze_batch_norm_statistics(network)
        if self.previous is not None or settings.start:
            network.get_layer("logits").bias.assign_add(_compute_log_weights(source))
        depth = int(settings.unfreeze or 0)
        if self.uses_cache:
            return build_packed_network(network, depth)
        vit.freeze_except_last_blocks(network, depth)
        return network


def _get_weighted_layers(network: keras.Model) -> dict[str, keras.Layer]:
    """Returns the layers that have weights by name, with those of nested models."""
    layers: dict[str, keras.Layer] = {}
    for layer in network.layers:
        if isinstance(layer, keras.Model):
            layers |= _get_weighted_layers(layer)
        elif layer.weights:
            layers[layer.name] = layer
    return layers


def _copy_weights(source: keras.Model, target: keras.Model) -> None:
    """Copies the weights of `source`, which has some or all of the layers of `target`."""
    for name, layer in _get_weighted_layers(source).items():
        target.get_layer(name).set_weights(layer.get_weights())


def _get_unchanged_split(split: Split) -> Split:
    return split


@functools.lru_cache(maxsize=1)
def _compute_log_weights(source: Dataset) -> np.ndarray:
    """Returns the logarithm of the class weights that `compile_objective` trains with."""
    counts = source.task.count_classes(source.train, source.num_classes)
    return np.log(np.asarray(source.task.compute_class_weights(counts)))


def _create_stage_run(job: Job, run: Run, name: str) -> Run:
    stage_run = Run(run.path / name, run.config)
    if job.devices.is_chief:
        stage_run.path.mkdir(exist_ok=True)
        run_directory.write_json(stage_run.path / CONFIG_FILE, run.config)
    return stage_run


def _compare_on_validation(
    job: Job, frozen: TrainingResult, fine_tuned: TrainingResult, metric: str
) -> tuple[bool, str]:
    """Returns whether `metric` rose by more than a paired standard error, and both scores."""
    validation = job.dataset.splits["validation"]
    before, after = (
        evaluate_split(result.predict, result.prepare_split(validation), metric)
        for result in (frozen, fine_tuned)
    )
    gains = np.subtract(after.compute_jackknife_scores(), before.compute_jackknife_scores())
    standard_error = math.sqrt((len(gains) - 1) * gains.var())
    old_score, new_score = before.result()[metric], after.result()[metric]
    reason = (
        f"validation {metric} was {old_score:.1%} before and {new_score:.1%} after fine-tuning, "
        f"with a standard error of {standard_error:.1%}"
    )
    return new_score - old_score > standard_error, reason
