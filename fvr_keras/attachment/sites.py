"""Selects the sites of a model: its logits and penultimate features, or layers by name."""

from typing import Any

import keras

from fvr_keras.attachment import legacy
from fvr_keras.internal import graph, heads, outputs
from fvr_keras.internal.graph import GraphTensor
from fvr_keras.penalty.config import Gamma

MANUAL_ATTACH_HINT = (
    'Add `self.fvr = fvr.FeatureVarianceRegularizer(role="logits")` to its `__init__`, and '
    "`x = self.fvr(x)` to its `call`, on the logits of a softmax. For text or other outputs, leave "
    "`role` out."
)


def find_default_sites(model: keras.Model, tensors: list[GraphTensor | None]) -> list[GraphTensor]:
    """Returns the features, then the logits, of the classification outputs (if none, of all)."""
    losses = outputs.get_loss_names(model, outputs.get_graph_outputs(model))
    pairs = [(heads.find_head(x), loss) for x, loss in zip(tensors, losses, strict=True) if x]
    classifiers = [head.logits for head, loss in pairs if loss and not outputs.is_regression(loss)]
    activated = [head.logits for head, loss in pairs if not loss and head.output_activation]
    selected = classifiers or activated or [head.logits for head, _ in pairs]
    # An output that another output depends on, such as an embedding, is not a logits site.
    ancestors = {tensor for logits in selected for tensor in list(logits.iter_ancestors())[1:]}
    selected = [tensor for tensor in selected if tensor not in ancestors]
    for tensor in filter(heads.has_hidden_logits, selected):
        raise ValueError(
            f"The logits are hidden inside {tensor.path!r}. Name a site with `at`, or change "
            f"that layer. {MANUAL_ATTACH_HINT}"
        )
    features = filter(has_trainable_ancestor, filter(None, map(_find_features, selected)))
    return [*features, *selected]


def find_sites_by_name(tensors: list[GraphTensor], name: str) -> list[GraphTensor]:
    """Returns the outputs of every call of the layer that matches `name`."""
    path = graph.match_path(name, (tensor.path for tensor in tensors))
    renamed = legacy.find_renamed_tensors(tensors, path)
    return renamed or [tensor for tensor in tensors if tensor.path == path]


def has_trainable_ancestor(tensor: GraphTensor) -> bool:
    """Returns whether the gradient of a penalty on `tensor` reaches a trainable weight."""
    layers = (x.operation for x in tensor.iter_ancestors() if not graph.is_graph(x.operation))
    return any(getattr(layer, "trainable_weights", None) for layer in layers)


def make_regularizer_config(tensor: GraphTensor, gamma: Gamma) -> dict[str, Any]:
    layers = [ancestor.operation for ancestor in tensor.iter_ancestors()][::-1]
    return {
        "name": f"fvr_{legacy.get_original_name(tensor.operation.name)}",
        "gamma": gamma,
        "axis": outputs.infer_channel_axis(layers, len(tensor.tensor.shape)),
    }


def _find_features(tensor: GraphTensor) -> GraphTensor | None:
    """Returns the input of the last layer that has a kernel, before any dropout."""
    while len(tensor.sources) == 1:
        if hasattr(tensor.operation, "kernel"):
            return heads.skip_identity_layers(tensor.sources[0])
        tensor = tensor.sources[0]
    return None
