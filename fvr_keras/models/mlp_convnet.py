"""An MLP and a small convolutional network, for small data sets and CPU training."""

from keras import layers

from fvr_keras.models.blocks import (
    Tensor,
    apply_batch_norm,
    apply_conv,
    apply_conv_norm_relu,
    apply_dense,
    apply_relu,
    pool_features,
)


def build_mlp(x: Tensor, width: int = 256) -> Tensor:
    return apply_dense(layers.Flatten(name="flatten")(x), width, "features", activation="relu")


def build_convnet(x: Tensor, width: int = 32) -> Tensor:
    """Builds six convolutions that output `8 * width` features, plus downsampling for large images.

    On a CPU, memory traffic over large feature maps costs more than arithmetic. The stem is
    therefore strided, and pooling precedes BatchNorm and ReLU, which then process 4x fewer values.
    """
    side = min(x.shape[1:3])
    kernel_size, stride = (3, 1) if side < 24 else (4, 2) if side < 128 else (4, 4)
    x = apply_conv_norm_relu(x, width, kernel_size, stride, name="stem")
    reductions = 0
    while min(x.shape[1:3]) > 28:
        reductions += 1
        x = apply_conv_norm_relu(x, width, 3, 2, name=f"reduce{reductions}")
    x = _apply_stage(x, 2 * width, "stage1")
    x = _apply_stage(x, 4 * width, "stage2")
    return pool_features(apply_conv_norm_relu(x, 8 * width, 3, name="top"))


def _apply_stage(x: Tensor, filters: int, name: str) -> Tensor:
    x = apply_conv(x, filters, 3, name=name)
    if min(x.shape[1:3]) > 4:
        x = layers.MaxPooling2D(2, padding="same", name=f"{name}_pool")(x)
    x = apply_relu(apply_batch_norm(x, name), name)
    residual = apply_conv_norm_relu(x, filters, 3, name=f"{name}_residual")
    return layers.Add(name=f"{name}_add")([x, residual])
