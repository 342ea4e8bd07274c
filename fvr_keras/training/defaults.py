"""Defaults for unset settings.

`resolve_backbone` decides how the data is loaded and `resolve_model` how it is split, so they run
first. `resolve_config` then resolves every hyperparameter.
"""

import logging
import math

from fvr_keras.data.dataset import Dataset
from fvr_keras.internal.constants import DINOV2, MAX_SMALL_IMAGE_SIDE
from fvr_keras.internal.optional_imports import is_installed
from fvr_keras.models import registry, segmenter
from fvr_keras.training.config import OptimizerConfig, TrainingConfig
from fvr_keras.training.distribution import Devices, has_bfloat16_cpu
from fvr_keras.training.settings import OptimizerName, Precision, Settings
from fvr_keras.training.user_model import is_model_file

INITIAL_UNFROZEN_BLOCKS = 3
MIN_TRIAL_MASKS = 8
"""The number of validation images from which a segmenter's fine-tuning can be evaluated."""
_SEGMENTER_BATCH_SIZE = 4
_DECODER_STEPS, _TRIAL_EXAMPLES = 500, 250
_DECODER_RATES = {"sgd": 0.05, "muon": 0.5, "adamw": 0.01}
_PATCH_SIZE, _PATCH_COUNT = 14, 16**2
_MAX_PROBE_LOGITS = 2 * 10**7  # Examples times classes.
_MIN_BATCH_NORM_EXAMPLES = 16  # Per device, as in the recipes of the BC supplement.
_PRETRAINED_RATES = {"sgd": 0.01, "muon": 0.02, "adamw": 5e-4}
_WEIGHT_DECAYS = {"sgd": 5e-4, "muon": 1e-4, "adamw": 0.05}


def resolve_backbone(settings: Settings, source: Dataset) -> Settings:
    """Selects DINOv2 for large images if no model is requested, and a transformer's input size."""
    shape = source.input_shape
    if len(shape) != 3:
        return settings
    # An optimizer or a learning rate without `unfreeze` implies training from scratch.
    from_scratch = (settings.optimizer or settings.learning_rate) and settings.unfreeze is None
    is_unset = not (settings.model or settings.weights or from_scratch)
    if is_unset and max(shape[:2]) > MAX_SMALL_IMAGE_SIDE:
        if is_installed("keras_hub"):
            settings = settings.replace(model=segmenter.NAME if source.task.has_masks else DINOV2)
        else:
            logging.getLogger(__name__).warning(
                "Training from scratch. A pretrained model is far more accurate on natural images, "
                'and needs the vision extra: pip install ".[vision]"'
            )
    settings = settings.replace(weights=settings.weights or _get_traits(settings).default_weights)
    # The segmenter resizes its backbone's input itself.
    if _is_pretrained_transformer(settings) and not (settings.image_size or source.task.has_masks):
        scale = math.sqrt(_PATCH_COUNT / (shape[0] * shape[1]))
        size = tuple(_PATCH_SIZE * max(round(side * scale), 3) for side in shape[:2])
        settings = settings.replace(image_size=None if size == shape[:2] else size)
    return settings


def resolve_model(settings: Settings, source: Dataset) -> Settings:
    """Resolves `model`, `weights` and `unfreeze`. If `unfreeze` is set, features are cached."""
    is_pretrained = _is_pretrained(settings)
    settings = settings.replace(model=settings.model or _select_model(settings, source))
    if not is_pretrained and not _get_traits(settings).default_weights:
        settings = settings.replace(weights=None)
    if settings.unfreeze is not None and not is_pretrained:
        raise ValueError("unfreeze needs pretrained weights. Received none.")
    if settings.unfreeze is None and is_pretrained and source.task.has_masks:
        return settings.replace(unfreeze="auto")
    probe_fits = len(source.train) * source.num_classes <= _MAX_PROBE_LOGITS
    can_probe = is_pretrained and probe_fits and source.decoding.splits_by_content
    if settings.unfreeze is None and can_probe:
        if settings.epochs is None:
            return settings.replace(unfreeze="auto")
        if _is_pretrained_transformer(settings):
            return settings.replace(unfreeze=INITIAL_UNFROZEN_BLOCKS)
    return settings


def resolve_config(
    settings: Settings, source: Dataset, dataset: Dataset, devices: Devices
) -> TrainingConfig:
    """Resolves the hyperparameters for `dataset`, which holds the splits drawn from `source`.

    With `unfreeze="auto"`, they are those of the first depth that the search tries, or for masks
    those of the decoder.
    """
    _check_task(settings, dataset)
    _check_early_stopping(settings, dataset)
    if dataset.task.has_masks and settings.unfreeze is not None:
        settings = _resolve_segmenter_settings(settings, dataset)
    elif settings.unfreeze == "auto":
        settings = make_fine_tuning_settings(settings, INITIAL_UNFROZEN_BLOCKS)
    example_count, replicas = len(dataset.train), devices.replicas
    batch_size = min(settings.batch_size or _select_batch_size(settings, dataset), example_count)
    batch_size = math.ceil(batch_size / replicas) * replicas
    steps_per_epoch = math.ceil(example_count / batch_size)
    if settings.batch_norm:
        synchronizes = settings.batch_norm == "synchronized"
    else:
        synchronizes = batch_size < _MIN_BATCH_NORM_EXAMPLES * replicas
    augmentation = settings.augmentation
    return TrainingConfig(
        model=str(settings.model),
        epochs=settings.epochs or _select_epochs(settings, steps_per_epoch),
        batch_size=batch_size,
        steps_per_epoch=steps_per_epoch,
        optimizer=_resolve_optimizer(settings, batch_size),
        augmentation=source.augmentation if augmentation is None else augmentation,
        precision=settings.precision or _select_precision(settings, devices),
        synchronizes_batch_norm=synchronizes and replicas > 1,
    )


def make_fine_tuning_settings(settings: Settings, blocks: int) -> Settings:
    """Returns the settings that fine-tune `blocks` blocks. A search uses a higher learning rate."""
    is_unset = not (settings.learning_rate or settings.optimizer)
    if settings.unfreeze == "auto" and is_unset and _is_pretrained_transformer(settings):
        settings = settings.replace(learning_rate=3e-4 / blocks)
    elif settings.unfreeze == "auto" and is_unset and not settings.l1:
        settings = settings.replace(learning_rate=_PRETRAINED_RATES["adamw"])
    return settings.replace(unfreeze=blocks)


def count_segmenter_blocks(settings: Settings, dataset: Dataset) -> int:
    """Returns the number of blocks that a segmenter fine-tunes; with "auto", as a trial."""
    if settings.unfreeze != "auto":
        return settings.unfreeze or 0
    return INITIAL_UNFROZEN_BLOCKS if len(dataset.validation or ()) >= MIN_TRIAL_MASKS else 0


def can_use_cached_tokens(settings: Settings) -> bool:
    """Whether a segmenter's backbone sees unchanged images, so that its tokens can be cached."""
    return not (settings.augmentation or settings.vat)


def make_stage_settings(
    settings: Settings, blocks: int, example_count: int
) -> tuple[Settings, Settings]:
    """Returns the settings that train a segmenter's decoder, and those that fine-tune `blocks`.

    The optimization settings apply to fine-tuning if `unfreeze` is a positive number, and otherwise
    to the decoder. The other stage gets their defaults.
    """
    names = "epochs", "optimizer", "learning_rate", "weight_decay", "l1", "schedule", "warmup"
    unset = settings.replace(**{name: getattr(Settings, name) for name in names})
    if settings.unfreeze in (0, "auto"):
        decoder = settings
        fine_tuning = unset.replace(epochs=math.ceil(_TRIAL_EXAMPLES / example_count))
    else:
        decoder, fine_tuning = unset, settings
    decoder = decoder.replace(unfreeze=0, augmentation=(), vat=0.0)
    return decoder, fine_tuning.replace(unfreeze=blocks)


def _resolve_segmenter_settings(settings: Settings, dataset: Dataset) -> Settings:
    """Applies the defaults of the stage that `settings` describe."""
    blocks = count_segmenter_blocks(settings, dataset)
    for name in ("augmentation", "vat"):
        if (value := getattr(settings, name)) and not blocks:
            raise ValueError(
                f"{name} acts only in fine-tuning, so unfreeze must be at least 1, or auto with "
                f"{MIN_TRIAL_MASKS} validation images. Received: {name}={value} and "
                f"unfreeze={settings.unfreeze}"
            )
    batch_size = settings.batch_size or _SEGMENTER_BATCH_SIZE
    settings = settings.replace(batch_size=batch_size)
    if settings.unfreeze not in (0, "auto"):
        return settings
    optimizer = settings.optimizer or ("sgd" if settings.l1 else "muon")
    steps_per_epoch = math.ceil(len(dataset.train) / batch_size)
    return settings.replace(
        optimizer=optimizer,
        learning_rate=settings.learning_rate or _DECODER_RATES[optimizer],
        epochs=settings.epochs or min(max(math.ceil(_DECODER_STEPS / steps_per_epoch), 4), 100),
        augmentation=settings.augmentation or (),
    )


def _check_task(settings: Settings, dataset: Dataset) -> None:
    if settings.adapts:
        dataset.task.require_labels("ddc")
    if settings.metric not in (None, *dataset.task.metrics):
        raise ValueError(
            f"The metric for {dataset.task} is one of {dataset.task.metrics}. "
            f"Received: {settings.metric}"
        )
    is_registered = not is_model_file(settings.model)
    if is_registered and _get_traits(settings).predicts_masks != dataset.task.has_masks:
        raise ValueError(
            f"A model for masks is enet or {segmenter.NAME}, and the others are for class labels. "
            f"Received: model {settings.model} for {dataset.task} data"
        )


def _check_early_stopping(settings: Settings, dataset: Dataset) -> None:
    if not settings.early_stopping or dataset.validation:
        return
    if settings.unfreeze == "auto" and not dataset.task.has_masks:
        raise ValueError(
            "early_stopping needs a validation split, so unfreeze must be a number of blocks. "
            "Received: unfreeze=auto, which trains on all examples"
        )
    raise ValueError(
        "early_stopping needs a validation split. Received: no validation examples, with "
        f"validation_fraction={settings.validation_fraction}"
    )


def _get_traits(settings: Settings) -> registry.ModelTraits:
    return registry.get_traits(settings.model or "", settings.weights)


def _is_pretrained(settings: Settings) -> bool:
    return settings.weights not in (None, "none")


def _is_pretrained_transformer(settings: Settings) -> bool:
    return _is_pretrained(settings) and _get_traits(settings).is_transformer


def _select_model(settings: Settings, dataset: Dataset) -> str:
    if dataset.task.has_masks:
        return segmenter.NAME if _is_pretrained(settings) else "enet"
    if _is_pretrained(settings):
        return registry.select_model_for_weights(str(settings.weights))
    return "mlp" if len(dataset.input_shape) == 1 or max(dataset.input_shape) <= 8 else "convnet"


def _resolve_optimizer(settings: Settings, batch_size: int) -> OptimizerConfig | None:
    name: OptimizerName
    if settings.optimizer:
        name = settings.optimizer
    elif settings.l1:
        name = "sgd"
    elif is_model_file(settings.model):
        if not (settings.learning_rate or settings.weight_decay):
            return None
        name = "adamw"
    else:
        name = "adamw" if _is_pretrained(settings) else _get_traits(settings).optimizer
    return OptimizerConfig(
        name,
        settings.learning_rate or _select_learning_rate(settings, name, batch_size),
        _WEIGHT_DECAYS[name] if settings.weight_decay is None else settings.weight_decay,
    )


def _select_precision(settings: Settings, devices: Devices) -> Precision:
    if settings.vat:
        return "float32"
    if devices.is_single_cpu and _get_traits(settings).prefers_cpu_bfloat16 and has_bfloat16_cpu():
        return "mixed_bfloat16"
    return devices.mixed_precision or "float32"


def _select_batch_size(settings: Settings, dataset: Dataset) -> int:
    if dataset.task.has_masks:
        return 8
    if len(dataset.train) >= 20_000:
        return 128
    if settings.unfreeze is not None:
        return 16
    return 32 if len(dataset.train) < 2_000 else 64


def _select_epochs(settings: Settings, steps_per_epoch: int) -> int:
    if settings.unfreeze is not None:
        return min(max(math.ceil(150 / steps_per_epoch), 4), 30)
    if _is_pretrained(settings):
        return 15
    return min(max(math.ceil(_get_traits(settings).min_steps / steps_per_epoch), 30), 200)


def _select_learning_rate(settings: Settings, optimizer: OptimizerName, batch_size: int) -> float:
    if _is_pretrained(settings):
        # A higher rate can lose accuracy to the linear probe, which only a search would detect.
        needs_low_rate = _is_pretrained_transformer(settings) or settings.unfreeze is not None
        return (0.04 if needs_low_rate else 1) * _PRETRAINED_RATES[optimizer]
    if optimizer == "adamw":
        return 5e-3
    return {"sgd": 0.1, "muon": 0.5}[optimizer] / (1 if batch_size >= 128 else 2)
