"""`attach` and `detach`: add regularizers to a built model, and remove them."""

import itertools
import warnings
from collections.abc import Mapping, Sequence

import keras

from fvr_keras.attachment import serialization, sites
from fvr_keras.internal import graph
from fvr_keras.penalty.config import Gamma, check_gamma
from fvr_keras.penalty.layer import find_regularizers


def attach(
    model: keras.Model,
    at: str | Sequence[str] | None = None,
    gamma: Gamma | Mapping[str, Gamma] = "auto",
) -> keras.Model:
    """Returns a model that shares the weights of `model` and adds the feature variance penalty.

    Predictions, names, trainability and weight files are unchanged. If `model` is compiled, the
    result is compiled with the same optimizer. A site's existing regularizer gets the new gamma.

    Args:
        model: A Functional or Sequential model, which is left unchanged.
        at: The name or names of the layers whose outputs to regularize; "outer/inner" selects one
            in a nested model. By default, the penultimate features and the logits.
        gamma: The weight of the penalty at each site, "auto", or a dict from name to either.

    Example:

    ```python
    model = fvr.attach(keras.applications.MobileNetV2(weights=None, classes=5))
    model.compile("adam", "sparse_categorical_crossentropy")
    ```
    """
    _check_rewritable(model, sites.MANUAL_ATTACH_HINT)
    traversal = graph.traverse_graph(model)
    configs = {
        tensor: sites.make_regularizer_config(tensor, check_gamma(value))
        for tensor, value in _choose_sites(model, *traversal, at, gamma).items()
    }
    if not configs:
        raise ValueError(f"There must be at least one site. Received: {at=}, {gamma=}")
    attached = serialization.insert_regularizers(model, traversal, configs)
    for layer in find_regularizers(attached):
        layer.infer_role(attached)
    for tensor in itertools.filterfalse(sites.has_trainable_ancestor, configs):
        warnings.warn(
            f"No layer up to {tensor.path!r} is trainable, so its penalty has no effect until "
            "those layers are unfrozen.",
            stacklevel=2,
        )
    return attached


def detach(model: keras.Model) -> keras.Model:
    """Returns a model that shares the weights of `model` and has no regularizers.

    Example:

    ```python
    plain = fvr.detach(fvr.attach(fvr.models.create("mlp", 10)))
    ```
    """
    if not find_regularizers(model):
        return model
    hint = "Remove the regularizer from its `call`. At inference it is the identity."
    _check_rewritable(model, hint)
    detached = serialization.remove_regularizers(model)
    if remaining := find_regularizers(detached):
        raise ValueError(f"{remaining[0].name!r} is inside a subclassed layer or model. {hint}")
    return detached


def _check_rewritable(model: keras.Model, hint: str) -> None:
    if not isinstance(model, keras.Model):
        raise ValueError(f"`model` must be a keras.Model. Received: {type(model).__name__}")
    if type(model) is keras.Sequential and not graph.is_graph(model):
        raise ValueError(
            f"The Sequential model {model.name!r} has no input shape yet. "
            "Start it with `keras.Input(shape)`, or call its `build` method."
        )
    if not graph.is_graph(model):
        raise ValueError(f"{type(model).__name__} is subclassed, so it has no graph. {hint}")


def _choose_sites(
    model: keras.Model,
    tensors: list[graph.GraphTensor],
    outputs: list[graph.GraphTensor | None],
    at: str | Sequence[str] | None,
    gamma: Gamma | Mapping[str, Gamma],
) -> dict[graph.GraphTensor, Gamma]:
    names = [at] if isinstance(at, str) else at
    if isinstance(gamma, Mapping):
        if names is not None and set(names) != set(gamma):
            raise ValueError(
                f"`gamma` must have one entry for each name in `at`. Received: {at=}, {gamma=}"
            )
        gammas = gamma
    elif names is None:
        return dict.fromkeys(sites.find_default_sites(model, outputs), gamma)
    else:
        gammas = dict.fromkeys(names, gamma)
    return {
        tensor: value
        for name, value in gammas.items()
        for tensor in sites.find_sites_by_name(tensors, name)
    }
