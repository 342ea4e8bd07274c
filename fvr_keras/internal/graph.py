"""Traverses the graphs of Functional and Sequential models, including nested models."""

import dataclasses
import difflib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import keras

from fvr_keras.internal import private_keras
from fvr_keras.internal.private_keras import Node

Operation = Any  # A layer, or a `keras.ops` function applied to a symbolic tensor.


@dataclasses.dataclass(eq=False)
class GraphTensor:
    """One output tensor of one node.

    Attributes:
        models: The models that contain the node, outermost first.
        index: The index of the tensor in the node's outputs.
        sources: The node's inputs, excluding masks. For a nested model, its own output tensor.
    """

    models: tuple[keras.Model, ...]
    node: Node
    index: int
    sources: list[GraphTensor]

    @property
    def operation(self) -> Operation:
        return self.node.operation

    @property
    def tensor(self) -> keras.KerasTensor:
        return self.node.outputs[self.index]

    @property
    def dtype(self) -> str:
        return self.tensor.dtype

    @property
    def path(self) -> str:
        return "/".join(operation.name for operation in (*self.models[1:], self.operation))

    def iter_ancestors(self) -> Iterator[GraphTensor]:
        """Yields this tensor and all tensors that it depends on, in breadth-first order."""
        queue, visited = [self], {self}
        for tensor in queue:
            yield tensor
            queue += [source for source in dict.fromkeys(tensor.sources) if source not in visited]
            visited.update(tensor.sources)


class Traversal(NamedTuple):
    """A model's tensors in execution order, and its outputs (None if an output is an input)."""

    tensors: list[GraphTensor]
    outputs: list[GraphTensor | None]


def is_graph(operation: Operation) -> bool:
    """Returns whether `operation` is a model whose `call` only executes a graph of layers."""
    if isinstance(operation, keras.Sequential):
        return type(operation).call is keras.Sequential.call and hasattr(operation, "outputs")
    functional = private_keras.Functional
    return isinstance(operation, functional) and type(operation).call is functional.call


def list_nodes(model: keras.Model) -> list[Node]:
    """Returns the top-level nodes of `model` in execution order."""
    return [node for level in private_keras.get_nodes_by_depth(model) for node in level]


def traverse_graph(model: keras.Model) -> Traversal:
    tensors: list[GraphTensor] = []

    def visit_model(
        models: tuple[keras.Model, ...], inputs: list[GraphTensor | None]
    ) -> list[GraphTensor | None]:
        producers = dict(zip(map(id, models[-1].inputs), inputs, strict=False))
        for node in list_nodes(models[-1]):
            node_inputs = [producers.get(id(tensor)) for tensor in node.input_tensors]
            value_inputs = [producers.get(id(x)) for x in node.input_tensors if x.dtype != "bool"]
            nested_outputs = None
            if is_graph(node.operation):
                nested_outputs = visit_model((*models, node.operation), node_inputs)
            for index, tensor in enumerate(node.outputs):
                sources = value_inputs if nested_outputs is None else [nested_outputs[index]]
                tensors.append(GraphTensor(models, node, index, list(filter(None, sources))))
                producers[id(tensor)] = tensors[-1]
        return [producers.get(id(tensor)) for tensor in models[-1].outputs]

    return Traversal(tensors, visit_model((model,), []))


def match_path(name: str, paths: Iterable[str]) -> str:
    """Returns the unique path, such as "backbone/conv", that equals `name` or ends with it."""
    unique_paths = list(dict.fromkeys(paths))
    if name in unique_paths:
        return name
    matches = [path for path in unique_paths if path.endswith(f"/{name}")]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise ValueError(f"Several layers are named {name!r}. Choose one of: {', '.join(matches)}")
    short_names = dict.fromkeys(path.rpartition("/")[2] for path in unique_paths)
    nearest = difflib.get_close_matches(str(name), short_names, n=5, cutoff=0)
    raise ValueError(f"The model has no layer named {name!r}. Nearest names: {', '.join(nearest)}")


def is_dense_network(model: keras.Model) -> bool:
    """Returns whether `model` has no convolution, recurrence or attention, and so trains fast."""
    return all(len(weight.shape) <= 2 for weight in model.weights) and not any(
        isinstance(layer, keras.layers.RNN) for layer in private_keras.list_all_layers(model)
    )
