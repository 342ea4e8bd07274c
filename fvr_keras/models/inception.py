"""BN-Inception (Ioffe and Szegedy, 2015)."""

from collections.abc import Mapping
from typing import NamedTuple

from keras import layers

from fvr_keras.models.blocks import (
    Tensor,
    apply_conv_norm_relu,
    apply_overlapping_pool,
    apply_stem,
    is_small_input,
    pool_features,
)


class InceptionModule(NamedTuple):
    """The filter counts of a module's branches. With `pointwise=0`, the module has stride 2."""

    pointwise: int
    single: tuple[int, int]
    double: tuple[int, int]
    projection: int = 0
    pool: type[layers.Layer] = layers.AveragePooling2D


INCEPTION_MODULES = {
    "3a": InceptionModule(64, (64, 64), (64, 96), 32),
    "3b": InceptionModule(64, (64, 96), (64, 96), 64),
    "3c": InceptionModule(0, (128, 160), (64, 96)),
    "4a": InceptionModule(224, (64, 96), (96, 128), 128),
    "4b": InceptionModule(192, (96, 128), (96, 128), 128),
    "4c": InceptionModule(160, (128, 160), (128, 160), 128),
    "4d": InceptionModule(96, (128, 192), (160, 192), 128),
    "4e": InceptionModule(0, (128, 192), (192, 256)),
    "5a": InceptionModule(352, (192, 320), (160, 224), 128),
    "5b": InceptionModule(352, (192, 320), (192, 224), 128, layers.MaxPooling2D),
}


def build_bn_inception(
    images: Tensor, modules: Mapping[str, InceptionModule] = INCEPTION_MODULES
) -> Tensor:
    """Builds BN-Inception. Small images are not downsampled before the first module."""
    x = apply_conv_norm_relu(apply_stem(images, 64), 64, 1, name="stem2")
    x = apply_conv_norm_relu(x, 192, 3, name="stem3")
    if not is_small_input(images):
        x = apply_overlapping_pool(x, "stem3")
    for label, module in modules.items():
        x = _apply_module(x, module, f"inception{label}")
    return pool_features(x)


def _apply_module(x: Tensor, module: InceptionModule, name: str) -> Tensor:
    stride = 1 if module.pointwise else 2
    single = apply_conv_norm_relu(x, module.single[0], 1, name=f"{name}_single1")
    single = apply_conv_norm_relu(single, module.single[1], 3, stride, name=f"{name}_single2")
    double = apply_conv_norm_relu(x, module.double[0], 1, name=f"{name}_double1")
    double = apply_conv_norm_relu(double, module.double[1], 3, name=f"{name}_double2")
    double = apply_conv_norm_relu(double, module.double[1], 3, stride, name=f"{name}_double3")
    if module.pointwise:
        pointwise = apply_conv_norm_relu(x, module.pointwise, 1, name=f"{name}_pointwise")
        pooled = module.pool(3, 1, "same", name=f"{name}_pool")(x)
        pooled = apply_conv_norm_relu(pooled, module.projection, 1, name=f"{name}_projection")
        branches = [pointwise, single, double, pooled]
    else:
        branches = [single, double, apply_overlapping_pool(x, name)]
    return layers.Concatenate(name=f"{name}_concat")(branches)
