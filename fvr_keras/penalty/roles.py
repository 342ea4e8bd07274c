"""Infers the role of each site from a model's graph and compiled losses."""

import warnings
import weakref
from typing import Any, NamedTuple

import keras

from fvr_keras.internal import graph, heads, outputs, private_keras
from fvr_keras.penalty.class_balance import Activation
from fvr_keras.penalty.config import Role

_SOFTMAX_LOSSES = (
    "categoricalcrossentropy",
    "sparsecategoricalcrossentropy",
    "kld",
    "kldivergence",
)
_MIN_VOCABULARY_SIZE = 1000


class SiteInfo(NamedTuple):
    """What the graph and the losses determine about the output of one layer.

    Attributes:
        role: The role, or None if it cannot be inferred.
        activation: If the output holds logits, the activation that makes them probabilities.
        is_regression: Whether the output is trained with a regression loss.
    """

    role: Role | None = None
    activation: Activation | None = None
    is_regression: bool = False


SiteInfos = dict[graph.Operation, SiteInfo]

# An eager training loop needs the result at every step.
_CACHE: weakref.WeakKeyDictionary[keras.Layer, tuple[Any, SiteInfos]] = weakref.WeakKeyDictionary()


def get_site_info(model: keras.Layer, layer: keras.Layer) -> SiteInfo:
    """Describes the output of `layer` in `model`. Nothing is known for a subclassed model."""
    if not graph.is_graph(model):
        return SiteInfo()
    cache_key = private_keras.get_compile_arguments(model).get("loss"), len(model.layers)
    if model not in _CACHE or _CACHE[model][0] != cache_key:
        _CACHE[model] = cache_key, _infer_site_infos(model)
    return _CACHE[model][1].get(layer, SiteInfo())


def _infer_site_infos(model: keras.Model) -> SiteInfos:
    tensors, output_tensors = graph.traverse_graph(model)
    infos = {tensor.operation: SiteInfo("features") for tensor in tensors}
    structure = outputs.get_graph_outputs(model)
    losses = outputs.get_compile_argument_per_output(model, structure, "loss")
    loss_names = outputs.get_loss_names(model, structure)
    for output, loss, loss_name in zip(output_tensors, losses, loss_names, strict=True):
        if output:
            head = heads.find_head(output)
            activation = head.output_activation or _infer_loss_activation(loss, loss_name)
            role = _infer_role(head, loss, loss_name)
            info = SiteInfo(role, activation, outputs.is_regression(loss_name))
            infos |= {tensor.operation: info for tensor in head.before}
            infos |= {tensor.operation: SiteInfo("outputs") for tensor in head.after}
    return infos


def _infer_loss_activation(loss: Any, loss_name: str) -> Activation | None:
    """Returns the activation that a loss with `from_logits=True` applies."""
    if not outputs.get_loss_argument(loss, "from_logits"):
        return None
    return "sigmoid" if loss_name.startswith("binary") else "softmax"


def _infer_role(head: heads.Head, loss: Any, loss_name: str) -> Role | None:
    if head.output_activation == "sigmoid":
        return "outputs"
    if loss_name not in _SOFTMAX_LOSSES:
        is_builtin = isinstance(loss, str) or getattr(loss, "__module__", "").startswith("keras.")
        return "outputs" if is_builtin else None
    if head.output_activation or outputs.get_loss_argument(loss, "from_logits"):
        return "outputs" if any(map(_has_word_weights, head.logits.iter_ancestors())) else "logits"
    warnings.warn(
        f"The loss takes probabilities, but no softmax was found at {head.logits.path!r}, so "
        'gamma="auto" does not penalize the logits. End the model in logits or in one softmax.',
        stacklevel=2,
    )
    return "outputs"


def _has_word_weights(tensor: graph.GraphTensor) -> bool:
    """Returns whether a layer is a trainable embedding, or a `Dense` layer on a bag of words.

    The weights of a rare word are trained by a single example. A penalty on the logits makes such
    weights memorize that example, which is the opposite of its effect on shared weights.
    """
    layer, inputs = tensor.operation, tensor.node.input_tensors
    if graph.is_graph(layer) or not getattr(layer, "trainable_weights", None):
        return False
    if isinstance(layer, keras.layers.Dense):
        ancestors = (ancestor for source in tensor.sources for ancestor in source.iter_ancestors())
        return inputs[0].shape[-1] >= _MIN_VOCABULARY_SIZE and not any(
            hasattr(ancestor.operation, "kernel") or len(ancestor.node.input_tensors[0].shape) > 2
            for ancestor in ancestors
        )
    sublayers = private_keras.list_all_layers(layer)
    embeddings = [x for x in sublayers if isinstance(x, keras.layers.Embedding)]
    has_id_inputs = layer in embeddings or any("int" in x.dtype for x in inputs)
    return has_id_inputs and any(embedding.trainable_weights for embedding in embeddings)
