"""Applies edits to a Functional or Sequential model, including its nested models."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import keras

from fvr_keras.internal import private_keras
from fvr_keras.internal.graph import Operation, is_graph, list_nodes
from fvr_keras.internal.private_keras import Node


@dataclasses.dataclass
class GraphEdits:
    """Changes to a model's graph.

    Attributes:
        replacements: Maps an operation to a function that replaces it, or to None to remove it.
        insertions: Maps a node and an output index to the layers to apply to that output.
    """

    replacements: dict[Operation, Callable[[Operation], Operation] | None]
    insertions: dict[tuple[Node, int], list[keras.Layer]]


def rewrite_graph(
    model: keras.Model, edits: GraphEdits, finalize_model: Callable[[keras.Model], keras.Model]
) -> keras.Model:
    """Returns an edited model that shares layers. Calls `finalize_model` on each rebuilt model."""
    replacements: dict[Operation, Operation | None] = {}

    def get_replacement(operation: Operation) -> Operation | None:
        if operation not in replacements:
            edited = rebuild_model(operation) if is_graph(operation) else operation
            replace = edits.replacements.get(operation, lambda unchanged: unchanged)
            replacements[operation] = replace(edited) if replace else None
        return replacements[operation]

    def rebuild_model(original: keras.Model) -> keras.Model:
        plan = [(node, get_replacement(node.operation)) for node in list_nodes(original)]
        if not any(_is_edited(node, operation, edits) for node, operation in plan):
            return original
        if isinstance(original, keras.Sequential):
            layers = [original.inputs[0]]
            for node, operation in plan:
                # Skips mask operations, which Sequential recreates when it builds its graph.
                layers += [operation] if isinstance(operation, keras.Layer) else []
                layers += edits.insertions.get((node, 0), [])
            arguments = [layers]
        else:
            arguments = [original.input, _rebuild_outputs(original, plan, edits)]
        return finalize_model(private_keras.rebuild_model(original, arguments, replacements))

    with get_strategy_scope(model):
        return rebuild_model(model)


def get_strategy_scope(model: keras.Model) -> contextlib.AbstractContextManager[Any]:
    """Returns the scope of the `tf.distribute` strategy that `model` was built under."""
    strategy = getattr(model, "distribute_strategy", None)
    distributed = strategy is not None and strategy.num_replicas_in_sync > 1
    return strategy.scope() if strategy and distributed else contextlib.nullcontext()


def _is_edited(node: Node, operation: Operation | None, edits: GraphEdits) -> bool:
    has_insertion = any((node, index) in edits.insertions for index in range(len(node.outputs)))
    return has_insertion or operation is not node.operation


def _rebuild_outputs(
    model: keras.Model, plan: list[tuple[Node, Operation | None]], edits: GraphEdits
) -> Any:
    # Nodes before the first edit are reused, so a large backbone is not called again.
    new_tensors: dict[int, keras.KerasTensor] = {}

    def get_new_tensor(value: Any) -> Any:
        return new_tensors.get(id(value), value)

    for node, operation in plan:
        inputs = [get_new_tensor(tensor) for tensor in node.input_tensors]
        if operation is None:
            results = inputs[:1]
        elif operation.__class__ is not node.operation.__class__:
            results = [operation(inputs[0])]
        elif operation is node.operation and not new_tensors.keys() & map(id, node.input_tensors):
            results = node.outputs
        else:
            arguments = private_keras.get_node_arguments(node)
            args, kwargs = keras.tree.map_structure(get_new_tensor, arguments)
            results = keras.tree.flatten(operation(*args, **kwargs))
        for index, (tensor, result) in enumerate(zip(node.outputs, results, strict=True)):
            for layer in edits.insertions.get((node, index), []):
                result = layer(result)
            if result is not tensor:
                new_tensors[id(tensor)] = result
    return keras.tree.map_structure(get_new_tensor, model.output)
