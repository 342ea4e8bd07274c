"""Inspects any model, including a subclassed one, through its traced TensorFlow graph."""

from typing import Any

import keras
import tensorflow as tf

from fvr_keras.internal import private_keras
from fvr_keras.internal.constants import Tensor

LayerOutputs = list[tuple[keras.Layer, Tensor]]

_ACTIVATION_OPS = ("Softmax", "Sigmoid")
_RESHAPING_OPS = (
    *("Identity", "Cast", "Reshape", "Squeeze", "ExpandDims", "Transpose"),
    *("ResizeBilinear", "ResizeNearestNeighbor"),
)
_KERNEL_OPS = ("MatMul", "BatchMatMul", "Einsum", "Conv", "DepthwiseConv")


def trace_inference(model: keras.Model, inputs: Any) -> tuple[Any, LayerOutputs]:
    """Calls `model` as `predict` does, on tensors of the `tf.function` that is being traced.

    Returns:
        The model's outputs, and (layer, tensor) for each single-output call, in completion order.
    """
    if hasattr(model, "preprocess_samples") and tf.is_tensor(inputs) and inputs.shape.rank == 4:
        inputs = model.preprocess_samples(inputs)  # keras-hub keeps this step outside `call`.
    graph = tf.compat.v1.get_default_graph()
    with private_keras.record_layer_outputs(private_keras.list_all_layers(model)[1:]) as record:
        outputs = model(inputs, training=False)
    return outputs, [(layer, x) for layer, x in record if getattr(x, "graph", None) is graph]


def find_logits(output: Tensor) -> Tensor | None:
    """Returns the input of the softmax or sigmoid that produced `output`, or None."""
    op = output.op
    if op.type in _ACTIVATION_OPS:
        return op.inputs[0]
    if op.type in _RESHAPING_OPS and (logits := find_logits(op.inputs[0])) is not None:
        return op.graph.create_op(
            op.type, [logits, *op.inputs[1:]], attrs=dict(op.node_def.attr)
        ).outputs[0]
    return None


def has_output_activation(output: Tensor) -> bool:
    """Returns whether a softmax or sigmoid follows the last kernel op, as in an ensemble."""
    return any(op.type in _ACTIVATION_OPS for op in find_upstream_ops(output, stop_at=_KERNEL_OPS))


def find_upstream_ops(output: Tensor, stop_at: tuple[str, ...] = ()) -> set[tf.Operation]:
    """Returns the operations whose floating-point results flow into `output`."""
    pending, visited = [output.op], set()
    while pending:
        op = pending.pop()
        if op not in visited and not op.type.startswith(stop_at):
            visited.add(op)
            pending += [tensor.op for tensor in op.inputs if tensor.dtype.is_floating]
    return visited
