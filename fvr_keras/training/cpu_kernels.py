"""Faster equivalents of Keras layers, for training on one CPU."""

from typing import Any

import keras
from keras import layers, ops

from fvr_keras.internal import private_keras
from fvr_keras.internal.constants import Tensor
from fvr_keras.internal.custom_gradient import custom_gradient
from fvr_keras.internal.xla import compile_with_xla
from fvr_keras.training.batch_norm import fuse_batch_norm

# oneDNN's filter gradient of a strided 1x1 convolution can be wrong and corrupt the heap on 3 or 4
# input channels. 16 channels fill the widest SIMD register.
_MIN_STRIDED_CHANNELS = 16


def optimize_for_cpu(network: keras.Model) -> None:
    """Replaces layers of `network` in place. It must not be saved afterward."""
    fuse_batch_norm(network)
    for layer in private_keras.list_all_layers(network):
        replacement = _REPLACEMENTS.get(type(layer))
        if replacement and layer.compute_dtype == "float32" and replacement.can_replace(layer):
            private_keras.set_layer_class(layer, replacement)


class _PointwiseConv2D(layers.Conv2D):
    """A 1x1 convolution as a matmul, which avoids oneDNN's reordering in the backward pass."""

    @staticmethod
    def can_replace(layer: layers.Conv2D) -> bool:
        is_supported = layer.groups == 1 and layer.data_format == "channels_last"
        if not (is_supported and layer.built and layer.kernel_size == (1, 1)):
            return False
        return layer.strides == (1, 1) or layer.kernel.shape[2] < _MIN_STRIDED_CHANNELS

    def convolution_op(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        if self.strides != (1, 1):
            inputs = inputs[:, :: self.strides[0], :: self.strides[1]]
        rows = ops.reshape(inputs, (-1, inputs.shape[-1])) @ ops.reshape(kernel, kernel.shape[2:])
        return ops.reshape(rows, (*ops.shape(inputs)[:-1], self.filters))


class _ChannelDropout(layers.SpatialDropout2D):
    @staticmethod
    def can_replace(layer: layers.SpatialDropout2D) -> bool:
        return layer.data_format == "channels_last"

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if not training:
            return inputs
        ones = ops.ones((ops.shape(inputs)[0], 1, 1, inputs.shape[-1]))
        return inputs * super().call(ones, training)


class _PReLU(layers.PReLU):
    @staticmethod
    def can_replace(layer: layers.PReLU) -> bool:
        return layer.built and tuple(layer.alpha.shape[:-1]) == (1, 1)

    def call(self, inputs: Tensor) -> Tensor:
        return _apply_prelu(inputs, ops.reshape(self.alpha, (-1,)))


@custom_gradient
def _apply_prelu(x: Tensor, alpha: Tensor) -> Any:
    return _scale_negative_positions(x, alpha, x), lambda upstream: _compute_prelu_gradients(
        x, alpha, upstream
    )


@compile_with_xla
def _scale_negative_positions(x: Tensor, alpha: Tensor, values: Tensor) -> Tensor:
    return ops.where(x > 0, values, alpha * values)


@compile_with_xla
def _compute_prelu_gradients(x: Tensor, alpha: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor]:
    alpha_gradient = ops.sum(ops.minimum(x, 0) * upstream, axis=(0, 1, 2))
    return _scale_negative_positions(x, alpha, upstream), alpha_gradient


_REPLACEMENTS: dict[type, Any] = {
    layers.Conv2D: _PointwiseConv2D,
    layers.SpatialDropout2D: _ChannelDropout,
    layers.PReLU: _PReLU,
}
