"""Grad-CAM, Grad-CAM++ and Layer-CAM class activation maps."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Literal, get_args

import keras
import numpy as np
import numpy.typing as npt
import tensorflow as tf

from fvr_keras.gradcam.feature_maps import find_layer, trace_feature_map
from fvr_keras.internal.constants import MIN_INFERENCE_BATCH_SIZE, Tensor
from fvr_keras.internal.optional_imports import require_tensorflow

Method = Literal["gradcam", "gradcam++", "layercam"]

_PIXELS_PER_BATCH = 16 * 224 * 224
_SPATIAL_AXES = (1, 2)
_USE_PREDICTED_CLASS = -1


def _compute_channel_weights(method: Method, maps: Tensor, gradients: Tensor) -> Tensor:
    if method == "gradcam":
        return tf.reduce_mean(gradients, _SPATIAL_AXES, keepdims=True)
    if method == "layercam":
        return tf.nn.relu(gradients)
    # Grad-CAM++'s g^2 / (2 g^2 + sum(A) g^3), with g^2 canceled to avoid underflow.
    total = tf.reduce_sum(maps, _SPATIAL_AXES, keepdims=True)
    weights = tf.math.divide_no_nan(tf.nn.relu(gradients), 2 + total * gradients)
    return tf.reduce_sum(weights, _SPATIAL_AXES, keepdims=True)


class GradCAM:
    """Computes class activation maps for any Keras image model.

    Gradients are taken with respect to the logits, even if the model ends in a softmax or sigmoid.
    Each call uses the model's current weights.

    Args:
        model: A built classifier or segmentation model with one image input.
        layer: The name of the target layer; "outer/inner" selects one in a nested model. Defaults
            to the last layer with a spatial output.
        method: "gradcam", "gradcam++" or "layercam".
        output: The name of the output to explain. By default, the first.

    Example:

    ```python
    maps = fvr.GradCAM(fvr.models.create("convnet", 10))(np.zeros((2, 32, 32, 3)), classes=7)
    ```
    """

    def __init__(
        self,
        model: keras.Model,
        layer: str | None = None,
        method: Method = "gradcam",
        output: str | None = None,
    ) -> None:
        require_tensorflow("GradCAM")
        if method not in get_args(Method):
            raise ValueError(f"`method` must be one of {get_args(Method)}. Received: {method!r}")
        if not model.built:
            raise ValueError(f"Build or call the model before Grad-CAM. Received: {model.name}")
        self._model = model
        self._layer = None if layer is None else find_layer(model, layer)
        self._method = method
        self._output = output
        self._get_traced_function = functools.cache(_trace_function)

    def __call__(
        self, images: npt.ArrayLike, classes: npt.ArrayLike | None = None
    ) -> npt.NDArray[np.float32]:
        """Returns one map for each image, `(n, height, width)`, scaled to span 0 to 1.

        Args:
            images: A batch of any length, in the model's input format.
            classes: One class for all images or one for each. By default, the predicted class.
        """
        batch = self._check_images(images)
        function = self._get_traced_function(self._compute_maps, batch.shape[1:])
        targets = _check_classes(classes, len(batch), function.structured_outputs[1].shape[-1])
        return _run_in_batches(function, batch, targets)

    def top_channels(self, images: npt.ArrayLike, count: int = 5) -> npt.NDArray[np.float32]:
        """Returns each image's channels of highest mean activation, `(n, count, height, width)`."""
        batch = self._check_images(images)
        function = self._get_traced_function(self._compute_top_channels, batch.shape[1:], count)
        return _run_in_batches(function, batch, np.zeros(len(batch), np.int32))

    def _compute_maps(self, images: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
        trace = trace_feature_map(self._model, images, self._layer, self._output)
        logits = _flatten_pixels(trace.logits)
        one_hot = tf.one_hot(tf.argmax(logits, axis=-1), logits.shape[-1])
        class_counts = tf.reduce_sum(one_hot, axis=1)
        predicted = tf.argmax(class_counts, axis=-1, output_type="int32")
        classes = tf.where(classes == _USE_PREDICTED_CLASS, predicted, classes)
        # Sum each class's logit over the pixels predicted as that class, or over all if none is.
        pixel_weights = one_hot + tf.cast(class_counts[:, None] == 0, "float32")
        scores = tf.reduce_sum(logits * pixel_weights, axis=1)
        gradients = trace.compute_gradients(tf.gather(scores, classes, batch_dims=1))
        maps = trace.get_maps()
        weights = _compute_channel_weights(self._method, maps, gradients)
        heatmaps = tf.reduce_sum(maps * weights, -1, keepdims=True)
        return self._resize_maps(tf.nn.relu(heatmaps), trace.image_size)[..., 0], scores

    def _compute_top_channels(self, images: Tensor, _: Tensor, count: int) -> tuple[Tensor]:
        trace = trace_feature_map(self._model, images, self._layer, self._output)
        maps = trace.get_maps()
        if not 1 <= count <= maps.shape[-1]:
            raise ValueError(f"`count` must be from 1 to {maps.shape[-1]}. Received: {count}")
        top_indices = tf.math.top_k(tf.reduce_mean(maps, _SPATIAL_AXES), count).indices
        top_maps = tf.gather(maps, top_indices, axis=3, batch_dims=1)
        return (tf.transpose(self._resize_maps(top_maps, trace.image_size), (0, 3, 1, 2)),)

    def _resize_maps(self, maps: Tensor, size: Any) -> Tensor:
        height, width = size
        converter = getattr(getattr(self._model, "preprocessor", None), "image_converter", None)
        if converter and converter.image_size and converter.crop_to_aspect_ratio:
            # The keras-hub preprocessor takes a center crop.
            scale = min(height / converter.image_size[0], width / converter.image_size[1])
            size = [round(side * scale) for side in converter.image_size]
        maps = tf.image.resize(maps, size)
        maps -= tf.reduce_min(maps, _SPATIAL_AXES, keepdims=True)
        maps = tf.math.divide_no_nan(maps, tf.reduce_max(maps, _SPATIAL_AXES, keepdims=True))
        return tf.image.resize_with_crop_or_pad(tf.minimum(maps, 1.0), height, width)

    def _check_images(self, images: npt.ArrayLike) -> npt.NDArray[Any]:
        batch = _to_numeric_array(images)
        inputs = getattr(self._model, "inputs", None)
        if inputs and len(inputs) > 1:
            raise ValueError(f"Grad-CAM needs a model with one input. Received: {len(inputs)}")
        shape = (None, *inputs[0].shape[1:]) if inputs else (None,) * 4
        if getattr(self._model, "preprocessor", None):
            shape = (None,) * 4
        if len(shape) not in (3, 4):
            raise ValueError(f"Grad-CAM needs a model of images. Received input shape: {shape}")
        if not tf.TensorShape(shape).is_compatible_with(batch.shape) or 0 in batch.shape[1:]:
            raise ValueError(
                f"`images` must be a batch of images of shape {shape}. Received: {batch.shape}"
            )
        return batch


def _to_numeric_array(images: Any) -> npt.NDArray[Any]:
    batch = np.empty((), object)
    with contextlib.suppress(ValueError, TypeError):  # Raised for images of different sizes.
        batch = np.asarray(images)
    if not (batch.dtype.kind in "biuf" or batch.dtype.name == "bfloat16"):
        raise ValueError(
            "`images` must be one batch of images of one size, as an array of numbers. "
            f"Received: {type(images).__name__}"
        )
    if not np.isfinite(batch).all():
        raise ValueError("`images` must be finite. Received: NaN or infinity")
    return batch


def _trace_function(
    function: Callable[..., Any], image_shape: tuple[int, ...], *constants: Any
) -> Any:
    signature = tf.TensorSpec((None, *image_shape)), tf.TensorSpec((None,), "int32")
    traced = tf.function(lambda *tensors: function(*tensors, *constants), autograph=False)
    return traced.get_concrete_function(*signature)


def _run_in_batches(
    function: Any, images: npt.NDArray[Any], classes: Any
) -> npt.NDArray[np.float32]:
    maps = np.empty((len(images), *function.structured_outputs[0].shape[1:]), np.float32)
    pixel_count = maps.shape[-2] * maps.shape[-1]
    batch_size = max(_PIXELS_PER_BATCH // pixel_count, MIN_INFERENCE_BATCH_SIZE)
    for start in range(0, len(images), batch_size):
        rows = np.arange(start, min(start + batch_size, len(images)))
        rows = np.resize(rows, max(len(rows), MIN_INFERENCE_BATCH_SIZE))
        maps[rows] = function(tf.constant(images[rows].astype("float32")), classes[rows])[0]
    return maps


def _check_classes(classes: npt.ArrayLike | None, count: int, num_classes: int) -> Any:
    if classes is None:
        return np.full(count, _USE_PREDICTED_CLASS, np.int32)
    values = np.asarray(classes)
    if values.shape not in ((), (count,)) or not np.isin(values, np.arange(num_classes)).all():
        raise ValueError(
            f"`classes` must be one integer from 0 to {num_classes - 1}, or one for each of the "
            f"{count} images. Received: {values}"
        )
    return np.full(count, values, np.int32)


def _flatten_pixels(logits: Tensor) -> Tensor:
    # Returns (batch, pixels, classes). A classifier has one pixel; one unit becomes two classes.
    units = logits.shape[-1] if logits.shape.rank > 1 else 1
    logits = tf.reshape(logits, (tf.shape(logits)[0], -1, units))
    return tf.concat([-logits, logits], axis=-1) if units == 1 else logits
