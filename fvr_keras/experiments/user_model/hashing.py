"""Digests of arrays and Keras configs. Functions and classes contribute only their names."""

import contextlib
import hashlib
import itertools
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import scipy.sparse

from fvr_keras.internal import graph, private_keras
from fvr_keras.internal.signatures import get_parameter_names

# Automatic names vary within a process. "code" is the bytecode in the config of a Lambda layer.
_IGNORED_CONFIG_KEYS = ("name", "code")


def compute_digest(*values: Any) -> str:
    return hashlib.sha256(ascii(_serialize_value(values)).encode()).hexdigest()[:16]


def hash_model_config(model: keras.Model) -> str:
    """Returns a digest of the layer configs, graph, variable shapes and `compile` arguments."""
    parts: list[Any] = [private_keras.get_compile_arguments(model)]
    parts += [tuple(variable.shape) for variable in model.variables]
    for layer in private_keras.list_all_layers(model):
        parts += [type(layer), layer.trainable]
        if graph.is_graph(layer):
            parts += [
                (_get_config(node.operation), private_keras.get_node_arguments(node))
                for level in private_keras.get_nodes_by_depth(layer)
                for node in level
            ]
        else:
            parts.append(_get_config(layer))
        if hasattr(layer, "get_vocabulary"):
            parts.append(layer.get_vocabulary())
    return compute_digest(parts)


def _get_config(value: Any) -> Any:
    with contextlib.suppress(NotImplementedError, TypeError):  # User classes need not define one.
        return type(value), value.get_config()
    return type(value)


def _serialize_value(value: Any) -> Any:
    if isinstance(value, str | bytes | numbers.Number | None):
        return value
    if isinstance(value, dict):
        return _serialize_value([i for i in value.items() if i[0] not in _IGNORED_CONFIG_KEYS])
    if isinstance(value, list | tuple):
        return [_serialize_value(item) for item in value]
    if isinstance(value, keras.Layer | keras.Variable | keras.KerasTensor):
        return type(value).__name__
    if scipy.sparse.issparse(value):
        return _serialize_value((value.shape, value.data, value.indices, value.indptr))
    if isinstance(value, np.ndarray) or keras.ops.is_tensor(value):
        array = np.ascontiguousarray(value)
        content = ascii(array.tolist()).encode() if array.dtype == object else array.view("uint8")
        return array.shape, str(array.dtype), hashlib.sha256(content).hexdigest()
    if isinstance(value, keras.callbacks.Callback):
        # Callbacks have no config. A list among their arguments usually collects logs.
        arguments = [getattr(value, name, None) for name in get_parameter_names(type(value))]
        return _serialize_value([type(value), *(a for a in arguments if not isinstance(a, list))])
    if hasattr(value, "get_config") and not isinstance(value, type):
        return _serialize_value(_get_config(value))
    return getattr(value, "__name__", type(value).__name__)


def compute_row_hashes(arrays: Sequence[Any]) -> list[int]:
    """Returns a 63-bit hash of the values that each example has in `arrays`."""
    encoded_rows = (b"".join(parts) for parts in zip(*map(_iter_encoded_rows, arrays), strict=True))
    return [int.from_bytes(hashlib.sha1(row).digest()[:8]) >> 1 for row in encoded_rows]


def _iter_encoded_rows(array: Any) -> Iterator[bytes]:
    if scipy.sparse.issparse(array):
        array = array.sorted_indices()
        bounds = itertools.pairwise(array.indptr)
        return (array.indices[a:b].tobytes() + array.data[a:b].tobytes() for a, b in bounds)
    rows = array.reshape(len(array), -1)
    if array.dtype == object:
        return (ascii(row.tolist()).encode() for row in rows)
    return (row.tobytes() for row in rows)
