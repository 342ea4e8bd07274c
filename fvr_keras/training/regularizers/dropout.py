"""Sets the dropout rate before the dense layers of a Functional or Sequential model."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from fvr_keras.attachment import graph_rewrite
from fvr_keras.internal import graph, heads
from fvr_keras.internal.graph import GraphTensor


class DropoutSite(NamedTuple):
    """The input of `consumer`, which is the output of an existing Dropout if `rate` is not None."""

    tensor: GraphTensor
    consumer: GraphTensor

    @property
    def rate(self) -> float | None:
        operation = self.tensor.operation
        return operation.rate if operation.__class__ is keras.layers.Dropout else None


def find_dropout_sites(model: keras.Model) -> list[DropoutSite]:
    """Returns the inputs of the output layers, and of the Dense layers that follow another one."""
    if not graph.is_graph(model):
        raise ValueError(
            f"dropout needs a Functional or Sequential model, but {type(model).__name__} is "
            "subclassed."
        )
    tensors, outputs = graph.traverse_graph(model)
    logits = [heads.find_head(output).logits for output in outputs if output]
    output_layers = {_find_kernel_output(tensor) for tensor in logits}
    sites = {}
    for tensor in tensors:
        if (tensor in output_layers or _is_hidden_dense(tensor)) and len(tensor.sources) == 1:
            source = tensor.sources[0]
            is_float = keras.backend.is_float_dtype(source.dtype)
            if is_float and source not in outputs:
                sites[source.node, source.index] = DropoutSite(source, tensor)
    if not sites:
        raise ValueError(f"dropout needs a hidden layer before the output layer of {model.name!r}.")
    return list(sites.values())


def replace_dropout(
    model: keras.Model, create_layer: Callable[[DropoutSite, dict[str, Any]], keras.Layer]
) -> keras.Model:
    """Returns a model with shared weights, and `create_layer(site, config)` at each site."""
    edits = graph_rewrite.GraphEdits({}, {})
    for site in find_dropout_sites(model):
        operation = site.tensor.operation
        if site.rate is None:
            config = {"name": f"{site.consumer.operation.name}_input_dropout"}
            layer = create_layer(site, config | {"dtype": site.consumer.operation.dtype_policy})
            edits.insertions[site.tensor.node, site.tensor.index] = [layer]
        else:
            layer = create_layer(site, operation.get_config())
            edits.replacements[operation] = lambda _, layer=layer: layer  # type: ignore[misc]
    return graph_rewrite.rewrite_graph(model, edits, lambda rebuilt: rebuilt)


def apply_dropout(model: keras.Model, fit_arguments: dict[str, Any], rate: float) -> keras.Model:
    if not 0 <= rate < 1:
        raise ValueError(f"The rate of dropout must be in [0, 1). Received: {rate}")
    return replace_dropout(
        model, lambda _, config: keras.layers.Dropout.from_config(config | {"rate": rate})
    )


def _find_kernel_output(tensor: GraphTensor) -> GraphTensor | None:
    while len(tensor.sources) == 1 and not hasattr(tensor.operation, "kernel"):
        tensor = tensor.sources[0]
    return tensor if hasattr(tensor.operation, "kernel") else None


def _is_hidden_dense(tensor: GraphTensor) -> bool:
    if not isinstance(tensor.operation, keras.layers.Dense) or len(tensor.tensor.shape) != 2:
        return False
    ancestors = (ancestor for ancestor in tensor.iter_ancestors() if ancestor is not tensor)
    return any(isinstance(ancestor.operation, keras.layers.Dense) for ancestor in ancestors)
