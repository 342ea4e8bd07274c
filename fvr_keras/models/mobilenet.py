"""MobileNetV2."""

from collections.abc import Sequence

from keras import layers

from fvr_keras.models.blocks import (
    Tensor,
    apply_batch_norm,
    apply_conv_norm,
    is_small_input,
    make_conv_initializer,
    pad_symmetrically,
    pool_features,
)

STAGES = (  # expansion, filters, blocks, stride
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def build_mobilenet_v2(
    images: Tensor, stages: Sequence[tuple[int, int, int, int]] = STAGES
) -> Tensor:
    """Builds MobileNetV2. For small images, the stem and the 24-filter stage have stride 1."""
    is_small = is_small_input(images)
    x = _apply_relu6(apply_conv_norm(images, 32, 3, 1 if is_small else 2, name="stem"), "stem")
    for stage, (expansion, filters, depth, stride) in enumerate(stages, 1):
        for block in range(depth):
            block_stride = 1 if block > 0 or (is_small and filters == 24) else stride
            name = f"stage{stage}_block{block + 1}"
            x = _apply_inverted_residual(x, expansion, filters, block_stride, name)
    return pool_features(_apply_relu6(apply_conv_norm(x, 1280, 1, name="top"), "top"))


def _apply_inverted_residual(
    inputs: Tensor, expansion: int, filters: int, stride: int, name: str
) -> Tensor:
    x = inputs
    if expansion > 1:
        x = apply_conv_norm(x, expansion * x.shape[-1], 1, name=f"{name}_1")
        x = _apply_relu6(x, f"{name}_1")
    x, padding = pad_symmetrically(x, 3, stride, f"{name}_2")
    # Keras's fan_in for a depthwise kernel corresponds to PyTorch's fan_out.
    initializer = make_conv_initializer("fan_in")
    x = layers.DepthwiseConv2D(
        3, stride, padding, use_bias=False, depthwise_initializer=initializer, name=f"{name}_2_conv"
    )(x)
    x = _apply_relu6(apply_batch_norm(x, f"{name}_2"), f"{name}_2")
    x = apply_conv_norm(x, filters, 1, name=f"{name}_3")
    return layers.Add(name=f"{name}_add")([inputs, x]) if x.shape == inputs.shape else x


def _apply_relu6(x: Tensor, name: str) -> Tensor:
    return layers.Activation("relu6", name=f"{name}_relu")(x)
