"""Builds the graph edits that add or remove regularizers and preserve names and weight files."""

import itertools
from collections.abc import Mapping
from functools import partial
from typing import Any

import keras

from fvr_keras.attachment import legacy
from fvr_keras.attachment.graph_rewrite import GraphEdits
from fvr_keras.internal import private_keras
from fvr_keras.internal.graph import GraphTensor, Operation
from fvr_keras.penalty.layer import FeatureVarianceRegularizer

# A saved graph identifies the inserted layers only by these names.
_ACTIVATION_SUFFIX = "_activation_after_fvr"
_SPACER_PREFIX = "fvr_spacer"


def build_insertion_edits(
    tensors: list[GraphTensor],
    sites: Mapping[GraphTensor, dict[str, Any]],
    fused: set[Operation],
    equalize_depths: bool,
) -> GraphEdits:
    """Returns the edits that insert one regularizer at each site.

    Args:
        tensors: All tensors of the model.
        sites: The config of the regularizer at each site.
        fused: The layers whose regularizer goes before their built-in activation.
        equalize_depths: Whether to pad parallel branches, which preserves the weight order.
    """
    edits = GraphEdits({}, {})
    used_names = {tensor.operation.name for tensor in tensors}
    existing = {
        (source.node, source.index): tensor.operation
        for tensor in tensors
        if isinstance(tensor.operation, FeatureVarianceRegularizer)
        for source in tensor.sources
    }
    for tensor, config in sites.items():
        if regularizer := existing.get((tensor.node, tensor.index)):
            edits.replacements[regularizer] = partial(_copy_with_gamma, gamma=config["gamma"])
        else:
            name = _allocate_name(config["name"], used_names)
            layer = FeatureVarianceRegularizer.from_config(config | {"name": name})
            edits.insertions[tensor.node, tensor.index] = [layer]
    for operation in fused:
        calls = [tensor for tensor in tensors if tensor.operation is operation]
        _split_activation(operation, calls, edits)
    if equalize_depths:
        _add_spacers(tensors, edits, used_names)
    return edits


def build_removal_edits(tensors: list[GraphTensor]) -> GraphEdits:
    """Returns the edits that remove every regularizer and undo `build_insertion_edits`."""
    operations = {tensor.path: tensor.operation for tensor in tensors}
    edits = GraphEdits({}, {})
    for tensor in tensors:
        operation, (model, *nested) = tensor.operation, tensor.models
        is_spacer = operation.name.startswith(_SPACER_PREFIX)
        if is_spacer or isinstance(operation, FeatureVarianceRegularizer):
            is_output = not nested and operation.name in getattr(model, "output_names", ())
            create_identity = partial(_create_identity, dtype=tensor.dtype)
            edits.replacements[operation] = create_identity if is_output else None
        activation = operations.get(tensor.path + _ACTIVATION_SUFFIX)
        if activation is None:
            activation = legacy.find_split_activation(operations, tensor.path)
        if activation is not None:
            edits.replacements[activation] = None
            edits.replacements[operation] = partial(_merge_activation, activation=activation)
    return edits


def _split_activation(operation: Operation, calls: list[GraphTensor], edits: GraphEdits) -> None:
    # The layer keeps its name and weights. Its activation moves after the regularizer.
    if not any((tensor.node, tensor.index) in edits.insertions for tensor in calls):
        return
    name = operation.name + _ACTIVATION_SUFFIX
    activation = keras.layers.Activation(operation.activation, name=name, dtype=calls[0].dtype)
    activation.activity_regularizer = operation.activity_regularizer
    edits.replacements[operation] = partial(
        private_keras.create_layer_view,
        activation=keras.activations.linear,
        activity_regularizer=None,
    )
    for key in {(tensor.node, tensor.index) for tensor in calls}:
        edits.insertions.setdefault(key, []).append(activation)


def _add_spacers(tensors: list[GraphTensor], edits: GraphEdits, used_names: set[str]) -> None:
    # Weight files order layers by graph depth. Inserting into one branch could swap two layers,
    # so parallel branches are padded with the same number of Identity layers.
    for model in {tensor.models[-1] for tensor in tensors}:
        for nodes in private_keras.get_nodes_by_depth(model):
            level = {(x.node, x.index): x for x in tensors if x.node in nodes}
            length = max((len(edits.insertions.get(key, ())) for key in level), default=0)
            if not length:
                continue
            for key, tensor in level.items():
                chain = edits.insertions.setdefault(key, [])
                while len(chain) < length:
                    name = _allocate_name(_SPACER_PREFIX, used_names)
                    spacer = keras.layers.Identity(name=name, dtype=tensor.dtype)
                    regularized = chain and isinstance(chain[0], FeatureVarianceRegularizer)
                    chain.insert(1 if regularized else 0, spacer)


def _create_identity(layer: Operation, dtype: str) -> keras.Layer:
    return keras.layers.Activation("linear", name=layer.name, dtype=dtype)


def _merge_activation(layer: Operation, activation: keras.Layer) -> Operation:
    overrides = {"name": legacy.get_original_name(layer.name)}
    if activation.activation is not keras.activations.linear:
        overrides["activation"] = activation.activation
        overrides["activity_regularizer"] = activation.activity_regularizer
    return private_keras.create_layer_view(layer, **overrides)


def _copy_with_gamma(layer: FeatureVarianceRegularizer, gamma: Any) -> FeatureVarianceRegularizer:
    return type(layer).from_config({**layer.get_config(), "gamma": gamma})


def _allocate_name(name: str, used_names: set[str]) -> str:
    candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    name = next(candidate for candidate in candidates if candidate not in used_names)
    used_names.add(name)
    return name
