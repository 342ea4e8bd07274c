"""DenseNet with bottlenecks and compression (DenseNet-BC)."""

from keras import layers

from fvr_keras.models.blocks import (
    Tensor,
    apply_batch_norm,
    apply_conv,
    apply_relu,
    apply_stem,
    pool_features,
)


def build_densenet_bc(x: Tensor, units: int = 31, growth_rate: int = 40) -> Tensor:
    """Builds three dense blocks of `units` units, each of which adds `growth_rate` channels."""
    x = apply_stem(x, 2 * growth_rate, small_stem=apply_conv)
    for block in (1, 2, 3):
        for unit in range(1, units + 1):
            name = f"block{block}_unit{unit}"
            branch = _apply_norm_relu_conv(x, 4 * growth_rate, 1, f"{name}_1")
            branch = _apply_norm_relu_conv(branch, growth_rate, 3, f"{name}_2")
            x = layers.Concatenate(name=f"{name}_concat")([x, branch])
        if block < 3:
            x = _apply_norm_relu_conv(x, x.shape[-1] // 2, 1, f"transition{block}")
            x = layers.AveragePooling2D(2, padding="same", name=f"transition{block}_pool")(x)
    return pool_features(apply_relu(apply_batch_norm(x, "top"), "top"))


def _apply_norm_relu_conv(x: Tensor, filters: int, kernel_size: int, name: str) -> Tensor:
    return apply_conv(apply_relu(apply_batch_norm(x, name), name), filters, kernel_size, name=name)
