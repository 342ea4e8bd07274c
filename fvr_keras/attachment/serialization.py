"""Inserts and removes regularizers, and serializes the resulting models."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import keras

from fvr_keras.attachment import graph_edits, graph_rewrite
from fvr_keras.internal import graph, heads, private_keras
from fvr_keras.penalty.layer import FeatureVarianceRegularizer, find_regularizers


def insert_regularizers(
    model: keras.Model,
    traversal: graph.Traversal,
    sites: Mapping[graph.GraphTensor, dict[str, Any]],
) -> keras.Model:
    """Returns `model` with a regularizer of the given config at each of the `sites`."""
    output_heads = (heads.find_head(output) for output in traversal.outputs if output)
    fused = {head.logits.operation for head in output_heads if head.fused and head.logits in sites}
    for equalize_depths in (False, True):
        edits = graph_edits.build_insertion_edits(traversal.tensors, sites, fused, equalize_depths)
        attached = graph_rewrite.rewrite_graph(model, edits, _update_model_class)
        if list(map(id, attached.weights)) == list(map(id, model.weights)):
            return attached
    warnings.warn(
        "The attached model lists its weights in a different order. "
        "Save weight files from `fvr.detach(model)`.",
        stacklevel=3,
    )
    return attached


def remove_regularizers(model: keras.Model) -> keras.Model:
    """Returns `model` without the regularizers in its graph."""
    edits = graph_edits.build_removal_edits(graph.traverse_graph(model).tensors)
    return graph_rewrite.rewrite_graph(model, edits, _update_model_class)


_register = keras.saving.register_keras_serializable("fvr_keras", "Attached")


@_register
class Attached:
    """A mixin that serializes the output names and sites that the base class would lose.

    Keras names each output after its last layer, which may be an inserted one. A class such as a
    keras-hub task serializes its constructor arguments instead of its graph.
    """

    _base: Any

    def get_config(self: Any) -> dict[str, Any]:
        config = private_keras.create_layer_view(self, __class__=self._base).get_config()
        sites = []
        if "layers" not in config:
            detached = remove_regularizers(self)
            site_configs = {
                (source.path, source.index): tensor.operation.get_config()
                for tensor in graph.traverse_graph(self).tensors
                if isinstance(tensor.operation, FeatureVarianceRegularizer)
                for source in tensor.sources
            }
            # Sites are stored by index, because automatic layer names change on reloading.
            for index, tensor in enumerate(graph.traverse_graph(detached).tensors):
                if (tensor.path, tensor.index) in site_configs:
                    sites.append([index, site_configs[tensor.path, tensor.index]])
            config = detached.get_config()
        base = {
            "module": self._base.__module__,
            "class_name": self._base.__name__,
            "registered_name": keras.saving.get_registered_name(self._base),
        }
        names = getattr(self, "output_names", None)
        return config | {"attached": {"base": base, "sites": sites, "output_names": names}}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> keras.Model:
        config = dict(config)
        metadata = config.pop("attached")
        model = keras.saving.deserialize_keras_object(metadata["base"] | {"config": config})
        if metadata["output_names"]:
            model.output_names = list(metadata["output_names"])
        if not metadata["sites"]:
            return _update_model_class(model)
        model = remove_regularizers(model)
        traversal = graph.traverse_graph(model)
        sites = {traversal.tensors[index]: site_config for index, site_config in metadata["sites"]}
        return insert_regularizers(model, traversal, sites)

    def save_to_preset(self, *args: Any, **kwargs: Any) -> None:
        warnings.warn("A preset stores no regularizers. Call `attach` after loading.", stacklevel=2)
        remove_regularizers(self).save_to_preset(*args, **kwargs)


def _update_model_class(model: keras.Model) -> keras.Model:
    base: Any = model._base if isinstance(model, Attached) else type(model)
    is_custom = not base.__module__.startswith("keras.")
    names = [output.operation.name for output in graph.traverse_graph(model).outputs if output]
    has_renamed_outputs = not set(names) <= set(getattr(model, "output_names", names))
    needs_mixin = has_renamed_outputs or (is_custom and find_regularizers(model))
    private_keras.set_layer_class(model, _create_attached_class(base) if needs_mixin else base)
    return model


@functools.cache
def _create_attached_class(base: type) -> type:
    # The class keeps the name of `base`, because weight files use it as a nested model's key.
    cls = _register(type(base.__name__, (Attached, base), {"_base": base}))
    _register(Attached)  # keras-hub would otherwise find a second class for its presets.
    return cls
