"""VGG-16 and the 11-layer CNN: stacks of 3x3 convolutions followed by two dense layers."""

from collections.abc import Sequence

from keras import layers

from fvr_keras.models.blocks import (
    Tensor,
    apply_conv_norm_relu,
    apply_dense,
    is_small_input,
    mark_feature_map,
)

DROPOUT = 0.5


def build_cnn11(x: Tensor, width: int = 64) -> Tensor:
    """Builds the 11-layer CNN of the between-class learning paper."""
    return _apply_dense_layers(_apply_conv_stacks(x, (2, 2, 4), width), 4, 16 * width)


def build_vgg16(x: Tensor, width: int = 64) -> Tensor:
    """Builds VGG-16 with BatchNorm. For small images, the dense layers have 8x fewer units."""
    side, units = (1, 8 * width) if is_small_input(x) else (7, 64 * width)
    return _apply_dense_layers(_apply_conv_stacks(x, (2, 2, 3, 3, 3), width), side, units)


def pool_and_flatten(feature_map: Tensor, side: int) -> Tensor:
    """Pools to `side` x `side` and flattens, so the dense layers do not grow with the image."""
    x = layers.MaxPooling2D(2, padding="same", name="top_pool")(mark_feature_map(feature_map))
    window = tuple(max(size // side, 1) for size in x.shape[1:3])
    if window != (1, 1):  # Interpolation alone would skip cells.
        x = layers.AveragePooling2D(window, padding="same", name="top_average")(x)
    if x.shape[1:3] != (side, side):
        # XLA has no gradient for a resize in half precision.
        x = layers.Resizing(side, side, dtype="float32", name="top_resize")(x)
    return layers.Flatten(name="flatten")(x)


def _apply_conv_stacks(x: Tensor, depths: Sequence[int], width: int) -> Tensor:
    for stack, depth in enumerate(depths):
        if stack:
            x = layers.MaxPooling2D(2, padding="same", name=f"stack{stack}_pool")(x)
        filters = width * min(2**stack, 8)
        for index in range(depth):
            x = apply_conv_norm_relu(x, filters, 3, name=f"stack{stack + 1}_{index + 1}")
    return x


def _apply_dense_layers(feature_map: Tensor, side: int, units: int) -> Tensor:
    x = apply_dense(pool_and_flatten(feature_map, side), units, "hidden", activation="relu")
    x = layers.Dropout(DROPOUT, name="hidden_dropout")(x)
    return apply_dense(x, units, "features", activation="relu")
