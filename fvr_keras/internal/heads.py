"""Finds the logits and the output activation behind an output of a Keras graph."""

import contextlib
import dataclasses
from typing import Any, Literal

import keras
import numpy as np

from fvr_keras.internal import private_keras
from fvr_keras.internal.graph import GraphTensor, Operation, is_graph

OutputActivation = Literal["softmax", "sigmoid"]

_DENSE_LAYERS = (keras.layers.Dense, keras.layers.EinsumDense)
_IDENTITY_AT_INFERENCE = (
    keras.layers.AlphaDropout,
    keras.layers.Dropout,
    keras.layers.GaussianDropout,
    keras.layers.GaussianNoise,
    keras.layers.Identity,
)
_RESHAPING_LAYERS = (
    keras.layers.Flatten,
    keras.layers.Permute,
    keras.layers.Reshape,
    keras.layers.Resizing,
    keras.layers.UpSampling2D,
)


@dataclasses.dataclass(frozen=True)
class Head:
    """The end of a graph, from the logits to one output.

    Attributes:
        logits: The logits, or the output itself if there is no output activation.
        output_activation: The function that maps logits to probabilities or log-probabilities.
        fused: Whether that function is the `activation` of the layer that produces `logits`.
        before: The tensors that hold the logits, up to identity and reshaping layers.
        after: The tensors that hold the probabilities, up to identity and reshaping layers.
    """

    logits: GraphTensor
    output_activation: OutputActivation | None
    fused: bool
    before: list[GraphTensor]
    after: list[GraphTensor]


def find_head(output: GraphTensor) -> Head:
    *after, last = _list_passthrough_chain(output)
    operation = last.operation
    if isinstance(operation, _DENSE_LAYERS) or hasattr(operation, "kernel_size"):
        if activation := _classify_activation(operation.activation, last):
            return Head(last, activation, True, [], after)
    elif len(last.sources) == 1 and (activation := _classify_activation(operation, last)):
        source = last.sources[0]
        return Head(
            skip_identity_layers(source), activation, False, _list_passthrough_chain(source), after
        )
    return Head(skip_identity_layers(output), None, False, [*after, last], [])


def has_hidden_logits(tensor: GraphTensor) -> bool:
    """Returns whether `tensor` comes from a subclassed layer that ends in a softmax or sigmoid."""
    if is_graph(tensor.operation) or not isinstance(tensor.operation, keras.Layer):
        return False
    last = private_keras.list_all_layers(tensor.operation)[-1]
    function = getattr(last, "activation", last)
    return last is not tensor.operation and _classify_activation(function, tensor) is not None


def skip_identity_layers(tensor: GraphTensor) -> GraphTensor:
    """Returns the nearest ancestor of `tensor` that is not produced by a no-op such as dropout.

    The result is inside a nested model only if a layer of that model was skipped.
    """
    result = tensor
    while tensor.sources and (is_graph(tensor.operation) or _is_identity(tensor.operation)):
        # An Identity layer exists to name a tensor, so it remains the site.
        is_named = isinstance(tensor.operation, keras.layers.Identity)
        if _is_identity(tensor.operation) and not is_named:
            result = tensor.sources[0]
        tensor = tensor.sources[0]
    return result


def _list_passthrough_chain(tensor: GraphTensor) -> list[GraphTensor]:
    """Returns `tensor` and its ancestors, up to the first whose operation computes new values."""
    operation = tensor.operation
    is_noop = is_graph(operation) or _is_identity(operation)
    if tensor.sources and (is_noop or isinstance(operation, _RESHAPING_LAYERS)):
        return [tensor, *_list_passthrough_chain(tensor.sources[0])]
    return [tensor]


def _is_identity(operation: Operation) -> bool:
    if isinstance(operation, keras.layers.Activation):
        return operation.activation is keras.activations.linear
    return isinstance(operation, _IDENTITY_AT_INFERENCE) or getattr(operation, "is_identity", False)


def _classify_activation(function: Any, tensor: GraphTensor) -> OutputActivation | None:
    """Classifies `function` by evaluating it, since Lambda and custom layers are opaque."""
    if getattr(function, "variables", None):
        return None
    function = getattr(function, "call", function)
    shape = (2, *(size or 2 for size in tensor.tensor.shape[1:]))
    logits = np.random.default_rng(0).standard_normal(shape, "float32")
    try:
        with _get_eager_scope():
            result = function(keras.ops.convert_to_tensor(logits))
            values = keras.ops.convert_to_numpy(keras.ops.cast(result, "float32")).reshape(shape)
    except Exception:  # It requires another shape or more inputs, so it is not an activation.
        return None
    if np.allclose(values, 1 / (1 + np.exp(-logits)), atol=0.01):
        return "sigmoid"
    probabilities = np.exp(values) if values.max() <= 0 else values
    sums = (probabilities.sum(axis) for axis in range(1, len(shape)))
    is_normalized = any(np.allclose(total, 1, atol=0.01) for total in sums)
    return "softmax" if probabilities.min() >= 0 and is_normalized else None


def _get_eager_scope() -> contextlib.AbstractContextManager[Any]:
    """Returns a scope that executes eagerly, even while a training step is being traced."""
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return tf.init_scope()
    if keras.backend.backend() == "jax":
        import jax

        return jax.ensure_compile_time_eval()
    return contextlib.nullcontext()
