"""`keras.ops.custom_gradient` without TensorFlow's memory leak."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import keras

from fvr_keras.internal import private_keras
from fvr_keras.internal.constants import Tensor


def custom_gradient(function: Callable[..., Any]) -> Callable[..., Tensor]:
    """As `keras.ops.custom_gradient`, for a function with one output."""
    decorated = keras.ops.custom_gradient(function)
    if keras.backend.backend() != "tensorflow":
        return decorated
    import tensorflow as tf

    @functools.wraps(function)
    def call_function(*args: Tensor) -> Tensor:
        output = decorated(*args)
        if tf.is_symbolic_tensor(output):
            _move_gradient_to_graph(output.op)
        return output

    return call_function


def _move_gradient_to_graph(operation: Any) -> None:
    """Makes the graph of `operation` the only owner of its gradient function.

    Each trace adds that function to a global registry, where it would keep the graph alive forever.
    """
    registry = private_keras.import_private_name(
        "tensorflow.python.framework.ops:_gradient_registry._registry"
    )
    entry = registry[operation.get_attr("_gradient_op_type").decode()]
    graph = operation.graph
    graph.custom_gradients = [*getattr(graph, "custom_gradients", ()), entry["type"]]
    reference: Any = weakref.ref(entry["type"])
    entry["type"] = lambda operation, *upstream: reference()(operation, *upstream)
