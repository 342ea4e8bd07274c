"""Building blocks, with the initialization, padding and BatchNorm of the published recipes."""

from collections.abc import Callable
from typing import Any

import keras
from keras import layers

from fvr_keras.internal.constants import MAX_SMALL_IMAGE_SIDE, Tensor

BATCH_NORM_MOMENTUM = 0.9


def is_small_input(images: Tensor) -> bool:
    """Returns whether to build the CIFAR variant of a network, which downsamples less."""
    return max(images.shape[1:3]) <= MAX_SMALL_IMAGE_SIDE


def make_conv_initializer(mode: str = "fan_out") -> keras.Initializer:
    """Returns a He initializer. An instance repeats its values, so do not share it."""
    return keras.initializers.VarianceScaling(2.0, mode, "untruncated_normal")


def apply_conv(
    x: Tensor,
    filters: int,
    kernel_size: int | tuple[int, int],
    stride: int = 1,
    *,
    name: str,
    **options: Any,
) -> Tensor:
    """Applies a convolution without bias that divides the resolution by `stride`, rounding up."""
    x, padding = pad_symmetrically(x, kernel_size, stride, name)
    return layers.Conv2D(
        filters,
        kernel_size,
        stride,
        padding,
        use_bias=False,
        kernel_initializer=make_conv_initializer(),
        name=f"{name}_conv",
        **options,
    )(x)


def pad_symmetrically(
    x: Tensor, kernel_size: int | tuple[int, int], stride: int, name: str
) -> tuple[Tensor, str]:
    """Returns the input and the `padding` argument. Strided "same" padding is asymmetric."""
    if stride > 1 and isinstance(kernel_size, int) and kernel_size > 1 and kernel_size % 2:
        return layers.ZeroPadding2D(kernel_size // 2, name=f"{name}_pad")(x), "valid"
    return x, "same"


def apply_batch_norm(x: Tensor, name: str) -> Tensor:
    """Applies BatchNorm with PyTorch's default momentum and epsilon."""
    layer = layers.BatchNormalization(momentum=BATCH_NORM_MOMENTUM, epsilon=1e-5, name=f"{name}_bn")
    return layer(x)


def apply_relu(x: Tensor, name: str) -> Tensor:
    return layers.Activation("relu", name=f"{name}_relu")(x)


def apply_conv_norm(
    x: Tensor, filters: int, kernel_size: int, stride: int = 1, *, name: str, **options: Any
) -> Tensor:
    return apply_batch_norm(apply_conv(x, filters, kernel_size, stride, name=name, **options), name)


def apply_conv_norm_relu(
    x: Tensor, filters: int, kernel_size: int, stride: int = 1, *, name: str, **options: Any
) -> Tensor:
    return apply_relu(apply_conv_norm(x, filters, kernel_size, stride, name=name, **options), name)


def apply_overlapping_pool(x: Tensor, name: str) -> Tensor:
    """Applies 3x3 max pooling at stride 2. It pads with zeros, so `x` must be non-negative."""
    x, padding = pad_symmetrically(x, 3, 2, f"{name}_pool")
    return layers.MaxPooling2D(3, 2, padding, name=f"{name}_pool")(x)


def apply_stem(
    images: Tensor, filters: int, small_stem: Callable[..., Tensor] = apply_conv_norm_relu
) -> Tensor:
    """Applies a 3x3 `small_stem` to small images, and the stride-4 ImageNet stem otherwise."""
    if is_small_input(images):
        return small_stem(images, filters, 3, name="stem")
    return apply_overlapping_pool(apply_conv_norm_relu(images, filters, 7, 2, name="stem"), "stem")


def apply_dense(x: Tensor, units: int, name: str, **options: Any) -> Tensor:
    """Applies a dense layer with PyTorch's initialization: uniform in +-1 / sqrt(fan_in)."""
    initializer = keras.initializers.VarianceScaling(1 / 3, "fan_in", "uniform")
    return layers.Dense(units, kernel_initializer=initializer, name=name, **options)(x)


def mark_feature_map(x: Tensor) -> Tensor:
    return layers.Identity(name="feature_map")(x)


def pool_features(x: Tensor) -> Tensor:
    """Marks `x` as the layer `feature_map`, and average-pools it into the layer `features`."""
    return layers.GlobalAveragePooling2D(name="features")(mark_feature_map(x))


def apply_classification_head(
    features: Tensor, num_classes: int, input_shape: tuple[int, ...]
) -> Tensor:
    """Applies the `logits` layer. `input_shape` is unused, but required by `Network.head`."""
    return apply_dense(features, num_classes, "logits", dtype="float32")
