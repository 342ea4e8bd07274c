"""BatchNorm for training: a fused CPU kernel, synchronization and recomputed statistics.

`fuse_batch_norm` and `synchronize_batch_norm` modify a network, which must not be saved afterward.
"""

import math
from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from fvr_keras.internal import private_keras
from fvr_keras.internal.constants import Tensor
from fvr_keras.training.distribution import Devices, average_over_replicas


def find_batch_norm_layers(network: keras.Model) -> list[keras.layers.BatchNormalization]:
    """Returns the trainable BatchNormalization layers, which use batch statistics in training."""
    layers = private_keras.list_all_layers(network)
    return [x for x in layers if isinstance(x, keras.layers.BatchNormalization) and x.trainable]


def freeze_batch_norm_statistics(network: keras.Model) -> None:
    """Normalizes with the current moving statistics in training too. Gamma and beta still train."""
    for layer in find_batch_norm_layers(network):
        weights = layer.trainable_weights
        layer.trainable = False
        for weight in weights:
            weight.trainable = True


def create_averaging_callback(network: keras.Model, devices: Devices) -> keras.callbacks.Callback:
    """Averages the moving statistics over replicas after each epoch, to match the checkpoint."""
    layers = find_batch_norm_layers(network)
    variables = [v for layer in layers for v in (layer.moving_mean, layer.moving_variance)]
    return keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: devices.average_variables(variables)
    )


def fuse_batch_norm(network: keras.Model) -> None:
    """Uses the fused kernel. Keras's layer makes a dozen passes that no CPU compiler fuses."""
    for layer in filter(_is_replaceable, find_batch_norm_layers(network)):
        if layer.input_spec.ndim == 4:
            private_keras.set_layer_class(layer, _FusedBatchNorm)


def synchronize_batch_norm(network: keras.Model) -> None:
    """Normalizes over all replicas, with one all-reduce per direction instead of Keras's five."""
    for layer in find_batch_norm_layers(network):
        layer.synchronized = True
        if _is_replaceable(layer):
            private_keras.set_layer_class(layer, _SynchronizedBatchNorm)


def _is_replaceable(layer: keras.layers.BatchNormalization) -> bool:
    is_builtin = type(layer) is keras.layers.BatchNormalization and not layer.renorm
    return is_builtin and layer.scale and layer.center and layer.axis in (-1, 3)


class _CustomBatchNorm(keras.layers.BatchNormalization):
    def call(self, inputs: Tensor, training: bool | None = None, mask: Tensor = None) -> Tensor:
        if not training or mask is not None or self.axis not in (-1, len(inputs.shape) - 1):
            return super().call(inputs, training, mask)
        outputs, mean, variance = self.normalize_batch(inputs)
        for moving, value in [(self.moving_mean, mean), (self.moving_variance, variance)]:
            moving.assign(moving * self.momentum + value * (1 - self.momentum))
        return ops.cast(outputs, self.compute_dtype)

    def normalize_batch(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the outputs, and the batch's mean and variance."""
        raise NotImplementedError


class _FusedBatchNorm(_CustomBatchNorm):
    def normalize_batch(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        import tensorflow as tf

        outputs, mean, variance = tf.compat.v1.nn.fused_batch_norm(
            tf.cast(inputs, self.compute_dtype), self.gamma, self.beta, epsilon=self.epsilon
        )
        # The kernel reports the unbiased variance, and Keras keeps the biased one.
        count = tf.cast(tf.reduce_prod(tf.shape(inputs)[:-1]), variance.dtype)
        return outputs, mean, variance * (count - 1) / count


class _SynchronizedBatchNorm(_CustomBatchNorm):
    def normalize_batch(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        inputs = ops.cast(inputs, "float32")
        local_moments = ops.moments(inputs, axes=list(range(len(inputs.shape) - 1)))
        # In float64, or a large mean would cancel the variance.
        mean, variance = (ops.cast(moment, "float64") for moment in local_moments)
        mean, second_moment = ops.unstack(
            average_over_replicas(ops.stack([mean, variance + mean**2]))
        )
        mean, variance = ops.cast(mean, "float32"), ops.cast(second_moment - mean**2, "float32")
        outputs = ops.batch_normalization(
            inputs, mean, variance, -1, self.beta, self.gamma, self.epsilon
        )
        return outputs, mean, variance


_RECOMPUTE_EXAMPLE_COUNT = 512
_MIN_RECOMPUTE_BATCHES = 4
_RECENT_STEP_FRACTION, _MAX_STALE_WEIGHT = 0.1, 0.01


def has_stale_statistics(network: keras.Model, steps: int) -> bool:
    """Whether the moving statistics still depend on the first 90% of `steps`."""
    return any(
        layer.momentum ** (_RECENT_STEP_FRACTION * steps) > _MAX_STALE_WEIGHT
        for layer in find_batch_norm_layers(network)
    )


def recompute_batch_norm_statistics(
    network: keras.Model, read_inputs: Callable[[int], np.ndarray], example_count: int
) -> None:
    """Sets the moving statistics to their mean over several batches, with the current weights."""
    momenta = {layer: layer.momentum for layer in find_batch_norm_layers(network)}
    batch_count = math.ceil(min(example_count, _RECOMPUTE_EXAMPLE_COUNT) / len(read_inputs(0)))
    for step in range(max(batch_count, _MIN_RECOMPUTE_BATCHES)):
        for layer in momenta:
            layer.momentum = step / (step + 1)
        network(read_inputs(step), training=True)
    for layer, momentum in momenta.items():
        layer.momentum = momentum
