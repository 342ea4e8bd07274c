"""Makes Keras trace only operators that a CPU runs without XLA, as TensorFlow Serving needs."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from fvr_keras.internal import private_keras
from fvr_keras.internal.constants import Tensor

_NN = private_keras.import_private_name("keras.src.backend.tensorflow.ops.nn")
_NUMPY = private_keras.import_private_name("keras.src.backend.tensorflow.ops.numpy")
_CONVOLUTIONS = ("conv", "conv_transpose", "depthwise_conv", "separable_conv")


@contextlib.contextmanager
def use_portable_ops(model: keras.Model) -> Iterator[None]:
    """Replaces the cuDNN, GPU-layout and XLA code paths of Keras while `model` is traced."""
    convolutions = {name: getattr(_NN, name) for name in _CONVOLUTIONS}
    convolutions["conv"] = functools.partial(_convolve_groups, _NN.conv)
    replacements: list[tuple[Any, str, Any]] = [
        (_NN, name, functools.partial(_call_channels_last, function))
        for name, function in convolutions.items()
    ]
    replacements.append((_NUMPY, "mean", functools.partial(_compute_mean, _NUMPY.mean)))
    for layer in private_keras.list_all_layers(model):
        if isinstance(layer, keras.layers.LSTM | keras.layers.GRU):
            replacements.append((layer, "use_cudnn", False))
    with contextlib.ExitStack() as restore:
        for owner, name, value in replacements:
            restore.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def _call_channels_last(convolve: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Calls a convolution with the channels last, the only layout that every CPU kernel has."""
    arguments = inspect.signature(convolve).bind(*args, **kwargs).arguments
    if (arguments.get("data_format") or keras.config.image_data_format()) == "channels_last":
        return convolve(**arguments)
    arguments["inputs"] = keras.ops.moveaxis(arguments["inputs"], 1, -1)
    arguments["data_format"] = "channels_last"
    return keras.ops.moveaxis(convolve(**arguments), -1, 1)


def _convolve_groups(
    keras_conv: Callable[..., Tensor],
    inputs: Tensor,
    kernel: Tensor,
    strides: Any = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: Any = 1,
) -> Tensor:
    """Computes `keras.ops.conv`, which uses XLA for several groups."""
    inputs, kernel = map(keras.ops.convert_to_tensor, (inputs, kernel))

    def convolve_group(group_inputs: Tensor, group_kernel: Tensor) -> Tensor:
        return keras_conv(group_inputs, group_kernel, strides, padding, data_format, dilation_rate)

    group_count = (inputs.shape[-1] or kernel.shape[-2]) // kernel.shape[-2]
    if group_count == 1:
        return convolve_group(inputs, kernel)
    stride, *other_strides = set(keras.tree.flatten(strides))
    if kernel.shape[-2] == 1 and inputs.shape.rank <= 4 and not other_strides:
        kernel = tf.reshape(kernel, [*kernel.shape[:-2], group_count, -1])
        return keras.ops.depthwise_conv(inputs, kernel, stride, padding, data_format, dilation_rate)
    # Conv2D supports groups, but without oneDNN it fails once TensorFlow fuses it with a bias.
    groups = tf.split(inputs, group_count, -1), tf.split(kernel, group_count, -1)
    return tf.concat(list(map(convolve_group, *groups, strict=True)), -1)


def _compute_mean(
    keras_mean: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Computes `keras.ops.mean`, which uses XLA for float16."""
    if getattr(x, "dtype", None) != tf.float16:
        return keras_mean(x, *args, **kwargs)
    return tf.cast(keras_mean(tf.cast(x, "float32"), *args, **kwargs), "float16")
