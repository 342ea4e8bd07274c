"""ENet (Paszke et al., 2016), for semantic segmentation."""

from collections.abc import Callable, Sequence
from functools import partial

import keras
from keras import layers, ops

from fvr_keras.models.blocks import (
    Tensor,
    apply_batch_norm,
    apply_conv,
    apply_conv_norm,
    apply_relu,
    make_conv_initializer,
    mark_feature_map,
)
from fvr_keras.models.layers import (
    ArgmaxMasks,
    CroppedConv2DTranspose,
    pool_with_argmax,
    unpool_with_argmax,
)

BlockFunction = Callable[..., Tensor]


def _apply_square_conv(x: Tensor, name: str, dilation: int = 1) -> Tensor:
    return apply_conv(x, x.shape[-1], 3, dilation_rate=dilation, name=name)


def _apply_asymmetric_conv(x: Tensor, name: str) -> Tensor:
    x = apply_conv(x, x.shape[-1], (1, 5), name=f"{name}_row")
    return apply_conv(x, x.shape[-1], (5, 1), name=f"{name}_column")


def _apply_transposed_conv(x: Tensor, name: str) -> Tensor:
    return layers.Conv2DTranspose(
        x.shape[-1],
        3,
        2,
        "same",
        use_bias=False,
        kernel_initializer=make_conv_initializer(),
        name=f"{name}_conv",
    )(x)


CONTEXT_BLOCKS: tuple[BlockFunction, ...] = (
    _apply_square_conv,
    partial(_apply_square_conv, dilation=2),
    _apply_asymmetric_conv,
    partial(_apply_square_conv, dilation=4),
    _apply_square_conv,
    partial(_apply_square_conv, dilation=8),
    _apply_asymmetric_conv,
    partial(_apply_square_conv, dilation=16),
)
"""The main convolution of each bottleneck in stages 2 and 3."""


def build_enet(
    x: Tensor,
    context: Sequence[BlockFunction] = CONTEXT_BLOCKS,
    depths: tuple[int, int, int] = (4, 2, 1),
) -> Tensor:
    """Returns 16 features per pixel at half the resolution.

    `depths` holds the number of bottlenecks after the first one in stages 1, 4 and 5.
    """
    height, width = x.shape[1:3]
    extra_rows, extra_columns = -height % 8, -width % 8
    if extra_rows or extra_columns:
        x = layers.ZeroPadding2D(((0, extra_rows), (0, extra_columns)), name="input_pad")(x)
    branches = [
        apply_conv(x, 13, 3, 2, name="initial"),
        layers.MaxPooling2D(2, name="initial_pool")(x),
    ]
    x = layers.Concatenate(name="initial_concat")(branches)
    x = _apply_prelu(apply_batch_norm(x, "initial"), "initial")

    x, stage1_masks = _apply_down_block(x, 64, 0.01, "stage1_down")
    for block in range(1, depths[0] + 1):
        name = f"stage1_block{block}"
        x = _apply_bottleneck(x, x, _apply_square_conv, _apply_prelu, name, dropout=0.01)
    x, stage2_masks = _apply_down_block(x, 128, 0.1, "stage2_down")
    for stage in (2, 3):
        for block, apply_main_conv in enumerate(context, 1):
            name = f"stage{stage}_block{block}"
            x = _apply_bottleneck(x, x, apply_main_conv, _apply_prelu, name, dropout=0.1)

    x = _apply_up_block(x, stage2_masks, "stage4_up")
    for block in range(1, depths[1] + 1):
        x = _apply_bottleneck(x, x, _apply_square_conv, apply_relu, f"stage4_block{block}")
    x = _apply_up_block(x, stage1_masks, "stage5_up")
    for block in range(1, depths[2] + 1):
        x = _apply_bottleneck(x, x, _apply_square_conv, apply_relu, f"stage5_block{block}")
    if extra_rows > 1 or extra_columns > 1:
        x = layers.Cropping2D(((0, extra_rows // 2), (0, extra_columns // 2)), name="top_crop")(x)
    return layers.Identity(name="features")(mark_feature_map(x))


def apply_segmentation_head(
    features: Tensor, num_classes: int, input_shape: tuple[int, ...]
) -> Tensor:
    """Upsamples `features` to logits for every input pixel."""
    height, width = input_shape[:2]
    layer = layers.Conv2DTranspose
    if height % 2 or width % 2:
        layer = partial(CroppedConv2DTranspose, size=(height, width))
    return layer(num_classes, 2, 2, dtype="float32", name="logits")(features)


def _apply_down_block(
    x: Tensor, filters: int, dropout: float, name: str
) -> tuple[Tensor, ArgmaxMasks]:
    pooled, masks = pool_with_argmax(x, name)
    shortcut = ops.pad(pooled, ((0, 0), (0, 0), (0, 0), (0, filters - x.shape[-1])))
    x = _apply_bottleneck(x, shortcut, _apply_square_conv, _apply_prelu, name, dropout, stride=2)
    return x, masks


def _apply_up_block(x: Tensor, masks: ArgmaxMasks, name: str) -> Tensor:
    shortcut = apply_conv_norm(x, masks[0].shape[-1], 1, name=f"{name}_shortcut")
    shortcut = unpool_with_argmax(shortcut, masks, name)
    return _apply_bottleneck(x, shortcut, _apply_transposed_conv, apply_relu, name)


def _apply_bottleneck(
    x: Tensor,
    shortcut: Tensor,
    apply_main_conv: BlockFunction,
    apply_activation: BlockFunction,
    name: str,
    dropout: float = 0.0,
    stride: int = 1,
) -> Tensor:
    filters = shortcut.shape[-1]
    x = apply_conv_norm(x, filters // 4, stride, stride, name=f"{name}_1")
    x = apply_main_conv(apply_activation(x, f"{name}_1"), f"{name}_2")
    x = apply_activation(apply_batch_norm(x, f"{name}_2"), f"{name}_2")
    x = apply_conv_norm(x, filters, 1, name=f"{name}_3")
    if dropout:
        x = layers.SpatialDropout2D(dropout, name=f"{name}_dropout")(x)
    return apply_activation(layers.Add(name=f"{name}_add")([shortcut, x]), name)


def _apply_prelu(x: Tensor, name: str) -> Tensor:
    initializer = keras.initializers.Constant(0.25)
    return layers.PReLU(initializer, shared_axes=(1, 2), name=f"{name}_prelu")(x)
