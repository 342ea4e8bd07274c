"""keras-cv backbones with explicit configs, because its presets and aliases download theirs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from fvr_keras.internal.optional_imports import import_optional
from fvr_keras.models.blocks import Tensor
from fvr_keras.models.network import Network
from fvr_keras.models.pretrained import IMAGENET_SHAPE, extract_backbone_features


def _apply_backbone(x: Tensor, family: str, **config: Any) -> Tensor:
    backbone_class = getattr(import_optional("keras_cv", "vision").models, f"{family}Backbone")
    return extract_backbone_features(
        x, backbone_class(include_rescaling=False, input_shape=x.shape[1:], **config)
    )


def _create_network(family: str, **config: Any) -> Network:
    return Network(partial(_apply_backbone, family=family, **config), IMAGENET_SHAPE, min_side=32)


def _create_resnet(family: str, block_type: str, depths: Sequence[int]) -> Network:
    return _create_network(
        family,
        stackwise_filters=(64, 128, 256, 512),
        stackwise_blocks=depths,
        stackwise_strides=(1, 2, 2, 2),
        block_type=block_type,
    )


def _create_efficientnet_v2(width: float, depth: float) -> Network:
    return _create_network(
        "EfficientNetV2",
        width_coefficient=width,
        depth_coefficient=depth,
        stackwise_kernel_sizes=(3,) * 6,
        stackwise_num_repeats=(1, 2, 2, 3, 5, 8),
        stackwise_input_filters=(32, 16, 32, 48, 96, 112),
        stackwise_output_filters=(16, 32, 48, 96, 112, 192),
        stackwise_expansion_ratios=(1, 4, 4, 4, 6, 6),
        stackwise_squeeze_and_excite_ratios=(0, 0, 0, 0.25, 0.25, 0.25),
        stackwise_strides=(1, 2, 2, 2, 1, 2),
        stackwise_conv_types=("fused",) * 3 + ("unfused",) * 3,
    )


KERAS_CV_NETWORKS = {
    "keras_cv:resnet18": _create_resnet("ResNet", "basic_block", (2, 2, 2, 2)),
    "keras_cv:resnet34": _create_resnet("ResNet", "basic_block", (3, 4, 6, 3)),
    "keras_cv:resnet50": _create_resnet("ResNet", "block", (3, 4, 6, 3)),
    "keras_cv:resnet50_v2": _create_resnet("ResNetV2", "block", (3, 4, 6, 3)),
    "keras_cv:densenet121": _create_network("DenseNet", stackwise_num_repeats=(6, 12, 24, 16)),
    "keras_cv:efficientnetv2_b0": _create_efficientnet_v2(1.0, 1.0),
    "keras_cv:efficientnetv2_b1": _create_efficientnet_v2(1.0, 1.1),
}
