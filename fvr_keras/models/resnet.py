"""ResNet, ResNeXt and Shake-Shake: stages of residual blocks that differ in their branches."""

from collections.abc import Iterator, Sequence

from keras import layers

from fvr_keras.models.blocks import (
    Tensor,
    apply_batch_norm,
    apply_conv,
    apply_conv_norm,
    apply_conv_norm_relu,
    apply_relu,
    apply_stem,
    pool_features,
)
from fvr_keras.models.layers import ShakeShake


def build_resnet(x: Tensor, depths: Sequence[int] = (2, 2, 2, 2), width: int = 64) -> Tensor:
    """Builds a ResNet of basic blocks, with `width` channels in its first stage."""
    x = apply_stem(x, width)
    for name, multiplier, stride in _iter_blocks(depths):
        x = _add_shortcut(x, _apply_basic_branch(x, width * multiplier, stride, name), stride, name)
    return pool_features(x)


def build_bottleneck_resnet(
    x: Tensor, depths: Sequence[int], width: int = 64, groups: int = 1, shake: bool = False
) -> Tensor:
    """Builds a bottleneck ResNet, or a ResNeXt with several `groups` of `width` channels each.

    With `shake`, each block blends two branches at random and splits its gradient evenly.
    """
    x = apply_stem(x, width)
    for name, multiplier, stride in _iter_blocks(depths):
        branches = [
            _apply_bottleneck_branch(x, width * multiplier, groups, stride, name + suffix)
            for suffix in (("_a", "_b") if shake else ("",))
        ]
        residual = ShakeShake("even", name=f"{name}_shake")(branches) if shake else branches[0]
        x = _add_shortcut(x, residual, stride, name)
    return pool_features(x)


def build_shake_shake(x: Tensor, depths: Sequence[int] = (4, 4, 4), width: int = 96) -> Tensor:
    """Builds two-branch basic blocks, with independent forward and backward random weights."""
    x = apply_stem(x, 16, small_stem=apply_conv_norm)
    for name, multiplier, stride in _iter_blocks(depths):
        filters = width * multiplier
        activated = apply_relu(x, name)
        branches = [
            _apply_basic_branch(activated, filters, stride, f"{name}_{side}") for side in "ab"
        ]
        if x.shape[-1] != filters or stride > 1:
            x = _apply_interleaved_shortcut(activated, filters, stride, f"{name}_shortcut")
        residual = ShakeShake("shake", name=f"{name}_shake")(branches)
        x = layers.Add(name=f"{name}_add")([x, residual])
    return pool_features(apply_relu(x, "top"))


def _iter_blocks(depths: Sequence[int]) -> Iterator[tuple[str, int, int]]:
    """Yields each block's name, width multiplier and stride."""
    for stage, depth in enumerate(depths):
        for block in range(depth):
            yield f"stage{stage + 1}_block{block + 1}", 2**stage, 2 if stage and not block else 1


def _apply_basic_branch(x: Tensor, filters: int, stride: int, name: str) -> Tensor:
    x = apply_conv_norm_relu(x, filters, 3, stride, name=f"{name}_1")
    return apply_conv_norm(x, filters, 3, name=f"{name}_2")


def _apply_bottleneck_branch(x: Tensor, width: int, groups: int, stride: int, name: str) -> Tensor:
    x = apply_conv_norm_relu(x, width * groups, 1, name=f"{name}_1")
    x = apply_conv_norm_relu(x, width * groups, 3, stride, groups=groups, name=f"{name}_2")
    return apply_conv_norm(x, 4 * width, 1, name=f"{name}_3")


def _add_shortcut(x: Tensor, residual: Tensor, stride: int, name: str) -> Tensor:
    if x.shape != residual.shape:
        x = apply_conv_norm(x, residual.shape[-1], 1, stride, name=f"{name}_shortcut")
    return apply_relu(layers.Add(name=f"{name}_add")([x, residual]), name)


def _apply_interleaved_shortcut(x: Tensor, filters: int, stride: int, name: str) -> Tensor:
    """Concatenates two strided 1x1 convolutions, the second offset by one pixel on both axes."""
    shifted = layers.Cropping2D(((1, 0), (1, 0)), name=f"{name}_crop")(x)
    shifted = layers.ZeroPadding2D(((0, 1), (0, 1)), name=f"{name}_pad")(shifted)
    paths = [
        apply_conv(x, filters // 2, 1, stride, name=f"{name}_1"),
        apply_conv(shifted, filters // 2, 1, stride, name=f"{name}_2"),
    ]
    return apply_batch_norm(layers.Concatenate(name=f"{name}_concat")(paths), name)
