"""`--model FILE.py:FUNCTION`: builds, validates and identifies a user's model."""

import hashlib
import json
import re
import runpy
from pathlib import Path
from typing import Any

import keras

from fvr_keras.attachment import detach
from fvr_keras.data.dataset import Dataset
from fvr_keras.internal import graph, heads, private_keras
from fvr_keras.internal.signatures import get_parameter_names
from fvr_keras.training.settings import Settings

_SPEC_PATTERN = re.compile(r"(?P<file>.+\.py):(?P<function>\w+)")
# In a JSON config: the value of "name", and the name in a ["layer", node, tensor] reference.
_NAME_PATTERN = re.compile(r'(?<="name": )"[^"]*"|(?<=\[)"[^"]*"(?=, \d+, \d+\])')
_API_HINT = "`fvr.compare` in Python takes any model."


def is_model_file(model: str | None) -> bool:
    return ".py" in (model or "")


def hash_user_model(spec: str, source: Dataset) -> str:
    """Hashes the config, the optimizer and the initial weights of the model that `spec` builds."""
    keras.utils.set_random_seed(0)
    with keras.device("cpu"):  # Random initializers round differently on a GPU.
        model = _build_user_model(spec, source)
    try:
        optimizer = keras.saving.serialize_keras_object(model.optimizer if model.compiled else None)
    except NotImplementedError:  # A learning rate schedule without `get_config`.
        optimizer = parse_model_spec(spec)[0].read_bytes().hex()
    config = json.dumps([keras.saving.serialize_keras_object(model.get_config()), optimizer])
    # Automatic names depend on what the process has built before, so replace names by indices.
    indices: dict[str, int] = {}
    config = _NAME_PATTERN.sub(lambda name: str(indices.setdefault(name[0], len(indices))), config)
    digest = hashlib.sha256(config.encode())
    for weights in model.get_weights():
        digest.update(weights.tobytes())
    return digest.hexdigest()[:16]


def build_user_network(settings: Settings, source: Dataset, statistics: Any) -> keras.Model:
    """Returns the user's model up to its logits, with layers named `features` and `logits`."""
    if settings.weights or settings.removes_image_mean:
        raise ValueError(f"weights and bc_plus need a built-in model. Received: {settings.model}")
    model = _build_user_model(str(settings.model), source)
    (output,) = graph.traverse_graph(model).outputs
    head = heads.find_head(output) if output else None
    layer: Any = head and head.logits.operation
    is_linear = getattr(layer, "activation", None) is keras.activations.linear
    is_top_level = head and len(head.logits.models) == 1
    gives_logits = head and hasattr(layer, "kernel") and (is_linear or head.fused)
    if not (head and is_top_level and gives_logits) or head.output_activation == "sigmoid":
        raise ValueError(
            f"{settings.model} must end in a dense or convolution layer that gives logits or a "
            f"softmax. {_API_HINT}"
        )
    for other in model.layers:
        if other.name in ("features", "logits"):
            other.name = f"own_{other.name}"
    x = keras.layers.Identity(name="features")(head.logits.node.input_tensors[0])
    if settings.dropout:
        x = keras.layers.Dropout(settings.dropout, name="fvr_dropout")(x)
    overrides = {"name": "logits", "activation": None, "use_bias": True, "dtype": "float32"}
    logits_layer = type(layer).from_config(layer.get_config() | overrides)
    network = keras.Model(model.inputs[0], logits_layer(x), name=model.name)
    logits_layer.set_weights([*layer.get_weights(), logits_layer.bias.numpy() * 0][:2])
    expected = (*source.train.targets.shape[1:], source.num_classes)
    if network.output_shape[-1] != expected[-1] or len(network.output_shape[1:]) != len(expected):
        raise ValueError(
            f"{settings.model} must give logits of shape {expected} for this data. "
            f"Received: {network.output_shape[1:]}"
        )
    if model.compiled:
        network.compile(model.optimizer)
    return network


def parse_model_spec(spec: str) -> tuple[Path, str]:
    if not (match := _SPEC_PATTERN.fullmatch(spec)):
        raise ValueError(f"Name your own model as FILE.py:FUNCTION. Received: {spec}")
    return Path(match["file"]), match["function"]


def _build_user_model(spec: str, source: Dataset) -> keras.Model:
    path, name = parse_model_spec(spec)
    if not callable(build := runpy.run_path(str(path)).get(name)):
        raise ValueError(f"{path} has no function named {name}.")
    arguments = {"input_shape": source.input_shape, "num_classes": source.num_classes}
    model = build(**{key: arguments[key] for key in get_parameter_names(build) if key in arguments})
    if isinstance(model, keras.Sequential) and not model.built:
        model.build((None, *source.input_shape))
    if not graph.is_graph(model) or len(model.inputs + model.outputs) != 2:
        raise ValueError(
            f"{spec} must return a Functional or Sequential model with one input and one "
            f"output. {_API_HINT}"
        )
    model = detach(model)
    for layer in private_keras.list_all_layers(model)[1:]:
        # A run must open without the user's file, and loading it must run no code.
        if isinstance(layer, keras.layers.Lambda) or not type(layer).__module__.startswith("keras"):
            raise ValueError(
                f"A run stores only Keras's own layers, and no Lambda. Received: {layer.name}. "
                + _API_HINT
            )
    shape = model.inputs[0].shape[1:]
    if shape != source.input_shape:
        raise ValueError(
            f"{spec} takes inputs of shape {shape}, and the data has {source.input_shape}."
        )
    return model
