"""The networks by name, and the traits that training defaults depend on."""

import dataclasses
import difflib
from collections.abc import Sequence
from functools import partial
from typing import Literal

import keras

from fvr_keras.internal.constants import DINOV2_PRESET
from fvr_keras.models import pretrained, segmenter, vgg, vit
from fvr_keras.models.densenet import build_densenet_bc
from fvr_keras.models.enet import apply_segmentation_head, build_enet
from fvr_keras.models.inception import build_bn_inception
from fvr_keras.models.keras_cv_backbones import KERAS_CV_NETWORKS
from fvr_keras.models.mlp_convnet import build_convnet, build_mlp
from fvr_keras.models.mobilenet import build_mobilenet_v2
from fvr_keras.models.network import Network, Statistics, is_positive_integer
from fvr_keras.models.pretrained import IMAGENET_SHAPE
from fvr_keras.models.resnet import build_bottleneck_resnet, build_resnet, build_shake_shake

NETWORKS = {
    "mlp": Network(build_mlp, min_side=1, takes_vectors=True),
    "convnet": Network(build_convnet, min_side=4),
    "cnn11": Network(vgg.build_cnn11, dropout=vgg.DROPOUT),
    "resnet18": Network(build_resnet),
    "resnet50": Network(partial(build_bottleneck_resnet, depths=(3, 4, 6, 3)), IMAGENET_SHAPE),
    "mobilenet_v2": Network(build_mobilenet_v2),
    "vgg16": Network(vgg.build_vgg16, IMAGENET_SHAPE, min_side=16, dropout=vgg.DROPOUT),
    "inception_v3": Network(
        pretrained.build_inception_v3, pretrained.INCEPTION_SHAPE, pretrained.INCEPTION_MIN_SIDE
    ),
    "bn_inception": Network(build_bn_inception, IMAGENET_SHAPE),
    "enet": Network(build_enet, (512, 1024, 3), head=apply_segmentation_head),
    "resnet29": Network(partial(build_bottleneck_resnet, depths=(3, 3, 3))),
    "resnext29": Network(partial(build_bottleneck_resnet, depths=(3, 3, 3), groups=16)),
    "densenet_bc190": Network(build_densenet_bc),
    "shake_shake26": Network(build_shake_shake),
    "shake_shake29": Network(
        partial(build_bottleneck_resnet, depths=(3, 3, 3), groups=4, shake=True)
    ),
    "dinov2_small": Network(vit.DINOV2_SMALL, IMAGENET_SHAPE, min_side=28),
    segmenter.NAME: segmenter.NETWORK,
}
NAMES = tuple(NETWORKS)
_SUFFIX_ARGUMENTS = {"mlp": "width", "convnet": "width", segmenter.NAME: "patch_count"}


@dataclasses.dataclass(frozen=True)
class ModelTraits:
    """The properties of a model that training defaults depend on.

    Attributes:
        optimizer: The default optimizer for training from scratch.
        min_steps: The number of steps that the default number of epochs aims for.
        predicts_masks: Whether it is a segmentation model.
        is_transformer: Whether the backbone is a vision transformer.
        default_weights: The preset to load if `weights` is unset.
        prefers_cpu_bfloat16: Whether it is faster in bfloat16 on a CPU; see docs/speed.md.
    """

    optimizer: Literal["sgd", "muon", "adamw"] = "sgd"
    min_steps: int = 1_000
    predicts_masks: bool = False
    is_transformer: bool = False
    default_weights: str | None = None
    prefers_cpu_bfloat16: bool = False


_TRAITS = {
    "mlp": ModelTraits(min_steps=1_500),
    "convnet": ModelTraits("muon", prefers_cpu_bfloat16=True),
    "enet": ModelTraits("adamw", predicts_masks=True),
    "dinov2_small": ModelTraits(
        "adamw", is_transformer=True, default_weights=DINOV2_PRESET, prefers_cpu_bfloat16=True
    ),
    segmenter.NAME: ModelTraits(
        "adamw", predicts_masks=True, is_transformer=True, default_weights=DINOV2_PRESET
    ),
    **dict.fromkeys(
        ["cnn11", "resnet18", "resnet29", "resnet50", "vgg16"],
        ModelTraits(prefers_cpu_bfloat16=True),
    ),
}


def get_traits(name: str, weights: str | None = None) -> ModelTraits:
    """Returns the traits of the model `name` with `weights`; the defaults for an unlisted name."""
    family, _, width = name.partition(":")
    traits = _TRAITS.get(family, ModelTraits())
    if width:  # The speed traits were measured at the default width only.
        traits = dataclasses.replace(traits, prefers_cpu_bfloat16=False)
    # Before a keras-hub preset is loaded, only its name shows the architecture.
    if weights and ("dino" in weights or "vit" in weights):
        traits = dataclasses.replace(traits, is_transformer=True)
    return traits


def select_model_for_weights(weights: str) -> str:
    """Returns the name of the default model for pretrained `weights`."""
    return "resnet18" if weights == "imagenet" or "resnet18" in weights else pretrained.ANY_PRESET


def create(
    name: str,
    num_classes: int,
    input_shape: Sequence[int] | None = None,
    weights: str | None = None,
    *,
    dropout: float = 0.0,
    statistics: Statistics | None = None,
    remove_image_mean: bool = False,
) -> keras.Model:
    """Builds a model that maps raw pixels (0 to 255) to float32 logits.

    Its layers include `feature_map` (the last spatial map; not in `mlp`), `features` and `logits`.

    Args:
        name: One of `NAMES`; `mlp:WIDTH`, `convnet:WIDTH` or `dinov2_segmenter:PATCH_COUNT`;
            `keras_cv:BACKBONE`; or `keras_hub` for whichever network the preset in `weights` holds.
        num_classes: The number of logits. With 1000, pretrained weights keep their head.
        input_shape: `(height, width, channels)`, or `(features,)` for `mlp`. Defaults to the size
            that the network was designed or pretrained for.
        weights: `None`, `"imagenet"` or a keras-hub preset.
        dropout: The rate between `features` and `logits`. At 0, `cnn11` and `vgg16` keep their 0.5.
        statistics: The inputs' `(mean, variance)` per channel, or per feature of a vector.
            Pretrained weights use their own instead.
        remove_image_mean: Whether to subtract each image's own scalar mean first, as BC+ does.
            `statistics` then describe the centered images.

    Raises:
        ValueError: If the name is unknown, or the network cannot take these inputs or weights.

    Example:

    ```python
    model = fvr.models.create("convnet", num_classes=10, input_shape=(28, 28, 1))
    ```
    """
    if not is_positive_integer(num_classes):
        raise ValueError(f"`num_classes` must be a positive integer. Received: {num_classes!r}")
    if not 0 <= dropout < 1:
        raise ValueError(f"`dropout` must be at least 0 and below 1. Received: {dropout}")
    if keras.config.image_data_format() != "channels_last":
        raise ValueError(
            "Keras's image data format must be channels_last. Received: channels_first"
        )
    if name == pretrained.ANY_PRESET and weights is None:
        raise ValueError(f"The model {name} needs a keras-hub preset as weights. Received: None")
    if name != pretrained.ANY_PRESET:
        network = _get_network(name)
    if weights is not None and name.partition(":")[0] == segmenter.NAME:
        network = segmenter.load_backbone(network, weights)
    elif weights is not None:
        network = pretrained.load_pretrained(name, weights, num_classes)
    return network.build(
        name,
        int(num_classes),
        input_shape,
        dropout=dropout,
        statistics=statistics,
        remove_image_mean=remove_image_mean,
    )


def _get_network(name: str) -> Network:
    networks = NETWORKS | KERAS_CV_NETWORKS
    if name in networks:
        return networks[name]
    family, _, suffix = name.partition(":")
    if argument := _SUFFIX_ARGUMENTS.get(family):
        if not suffix.isdecimal() or int(suffix) == 0:
            raise ValueError(
                f"The {argument} after '{family}:' must be a positive integer. Received: {name!r}"
            )
        network = NETWORKS[family]
        return dataclasses.replace(network, body=partial(network.body, **{argument: int(suffix)}))
    close_names = difflib.get_close_matches(name.lower(), networks)
    hint = f"Did you mean {' or '.join(close_names)}? " if close_names else ""
    raise ValueError(
        f"There is no model named {name!r}. {hint}The models are: {', '.join(networks)}."
    )
