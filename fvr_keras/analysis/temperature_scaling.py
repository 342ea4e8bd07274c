"""Calibrates a user's model by temperature scaling."""

import dataclasses
import functools
from typing import Any

import keras
import numpy as np
from keras import ops

from fvr_keras.analysis import classifier_outputs
from fvr_keras.analysis.calibration_data import CalibrationData
from fvr_keras.analysis.classifier_outputs import MIN_PROBABILITY, Activation, Predictions
from fvr_keras.attachment import graph_rewrite, serialization
from fvr_keras.internal import graph, outputs, private_keras
from fvr_keras.internal.constants import MIN_SELECTION_EXAMPLES

# In float32, a sigmoid is exactly 1 above a logit of 17, and Keras's losses clip from 16.
_MAX_RECOVERABLE_LOGIT = 15.0
_DESATURATING_TEMPERATURE = 32.0


def calibrate(
    model: keras.Model, x: Any, y: Any = None, *, sample_weight: Any = None
) -> keras.Model:
    """Returns a model with the same predicted classes, calibrated on held-out data.

    The penalty makes a model underconfident. This divides its logits by the temperature that
    minimizes its compiled loss, or the log loss if it has none. The loss on this data never
    increases. The new model has no regularizers, returns logits or probabilities as `model` does,
    and shares all weights except the head's, so call this after training.

    Args:
        model: A classifier with one softmax or sigmoid output, or the logits for one.
        x: Held-out inputs: arrays, a data frame, a `tf.data.Dataset` or a `PyDataset`.
        y: For arrays, class IDs, class names, one-hot rows, or binary labels for sigmoid outputs.
        sample_weight: For arrays, a weight for each example. A dataset may yield weights instead.

    Example:

    ```python
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "softmax")])
    x = np.random.rand(50, 4)
    calibrated = fvr.calibrate(model, x, x[:, :3].argmax(axis=1))
    ```
    """
    base = _remove_regularizers(model)
    data = CalibrationData(base, x, y, sample_weight)
    predictions = data.predict(base)
    loss_name = outputs.get_loss_names(base, [None])[0]
    if outputs.is_regression(loss_name) and predictions.activation is None:
        raise ValueError(
            f"Only a classifier can be calibrated. Received a model with loss {loss_name}."
        )
    if predictions.size < MIN_SELECTION_EXAMPLES:
        raise ValueError(
            f"Calibration needs at least {MIN_SELECTION_EXAMPLES} examples. "
            f"Received: {predictions.size}"
        )
    predictions = _recover_saturated_logits(base, data, predictions)
    temperature = predictions.fit_temperature(loss_name)
    calibrated = _scale_logits(base, temperature, predictions.activation, data.sample)
    is_multi_label = predictions.is_binary and predictions.chunks[0].x.shape[-1] > 1
    if is_multi_label and not (
        predictions.activation or classifier_outputs.is_binary_loss(loss_name)
    ):
        # `export` applies a softmax to logits unless the loss is binary.
        calibrated.compile(loss=keras.losses.BinaryCrossentropy(from_logits=True))
    if data.class_names is not None:
        calibrated.class_names = data.class_names
    return calibrated


def apply_temperature(model: keras.Model, temperature: float, sample: Any = None) -> keras.Model:
    """Returns a model without regularizers whose logits are those of `model` over `temperature`.

    Args:
        model: A classifier with one output.
        temperature: A positive number.
        sample: A batch of inputs. A subclassed model needs it, because it declares no inputs.
    """
    base = _remove_regularizers(model)
    sample = _create_zero_inputs(base) if sample is None else sample
    (scores,) = keras.tree.flatten(base.predict_on_batch(sample))
    activation = classifier_outputs.infer_activation(base, scores.astype("float32"))
    return _scale_logits(base, temperature, activation, sample)


def _remove_regularizers(model: keras.Model) -> keras.Model:
    return serialization.remove_regularizers(model) if graph.is_graph(model) else model


def _create_zero_inputs(model: keras.Model) -> Any:
    def create_batch(tensor: keras.KerasTensor) -> Any:
        shape = (tensor.shape[0] or 2, *(size or 32 for size in tensor.shape[1:]))
        return ops.zeros(shape, tensor.dtype)

    if not graph.is_graph(model):
        raise ValueError(f"A subclassed model needs `sample`. Received: {type(model).__name__}")
    inputs = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
    return keras.tree.map_structure(create_batch, inputs)


def _recover_saturated_logits(
    model: keras.Model, data: CalibrationData, predictions: Predictions
) -> Predictions:
    """Predicts again at a high temperature if probabilities were rounded to 0 or 1."""
    head = classifier_outputs.find_output_head(model)
    is_saturated = any(np.abs(c.x).max() > _MAX_RECOVERABLE_LOGIT for c in predictions.chunks)
    is_scalable = head is not None and classifier_outputs.has_linear_kernel(head)
    if not (predictions.activation and is_saturated and is_scalable):
        return predictions
    scaled = _scale_logits(model, _DESATURATING_TEMPERATURE, predictions.activation, data.sample)
    chunks = [c._replace(x=c.x * _DESATURATING_TEMPERATURE) for c in data.predict(scaled).chunks]
    return dataclasses.replace(predictions, chunks=chunks)


def _scale_logits(
    model: keras.Model, temperature: float, activation: Activation | None, sample: Any
) -> keras.Model:
    head = classifier_outputs.find_output_head(model)
    if head and classifier_outputs.has_linear_kernel(head):
        scale = functools.partial(_scale_layer, logits=head.logits, factor=1 / temperature)
        edits = graph_rewrite.GraphEdits({head.logits.operation: scale}, {})
        return graph_rewrite.rewrite_graph(model, edits, lambda rebuilt: rebuilt)
    return _wrap_model(model, sample, activation, temperature)


def _scale_layer(layer: keras.Layer, logits: graph.GraphTensor, factor: float) -> keras.Layer:
    """Returns a copy of `layer` with its weights multiplied by `factor`."""
    copy = layer.__class__.from_config(layer.get_config())
    copy.build(logits.node.input_tensors[0].shape)
    copy.set_weights([weight * factor for weight in layer.get_weights()])
    return copy


def _wrap_model(
    model: keras.Model, sample: Any, activation: Activation | None, temperature: float
) -> keras.Model:
    """Wraps `model` to rescale its outputs, for when its logits layer cannot be replaced."""
    if getattr(model, "preprocessor", None):
        raise ValueError(f"The last layer must be a plain Dense. Received: {type(model).__name__}")
    inputs = getattr(model, "input", None) if isinstance(model, keras.Function) else None
    if inputs is None:
        inputs = keras.tree.map_structure(lambda x: keras.Input(x.shape[1:], dtype=x.dtype), sample)
    result = model(inputs)
    (scores,) = keras.tree.flatten(result)
    logits = scores = ops.cast(scores, "float32")
    if activation in ("softmax", "sigmoid"):
        logits = ops.log(ops.maximum(scores, MIN_PROBABILITY))
    if activation == "sigmoid":
        logits = logits - ops.log(ops.maximum(1 - scores, MIN_PROBABILITY))
    scores = getattr(ops, activation)(logits / temperature) if activation else logits / temperature
    wrapper = keras.Model(inputs, keras.tree.pack_sequence_as(result, [scores]), name=model.name)
    if arguments := private_keras.get_compile_arguments(model):
        # The loss tells `export` whether logits are multi-label. The output has a new name.
        for name in ("loss", "loss_weights", "metrics", "weighted_metrics"):
            if isinstance(arguments[name], dict) and not isinstance(result, dict):
                (arguments[name],) = arguments[name].values()
        wrapper.compile(**arguments, auto_scale_loss=False)
    for name in ("class_names", "column_names"):
        if hasattr(model, name):
            setattr(wrapper, name, getattr(model, name))
    return wrapper
