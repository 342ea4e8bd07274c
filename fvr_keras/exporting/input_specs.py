"""Reads the name, shape and dtype of each model input, on any backend."""

import re
from typing import Any, NamedTuple

import keras


class InputSpec(NamedTuple):
    name: str
    shape: tuple[int | None, ...]
    dtype: str


def get_input_structure(model: keras.Model) -> Any:
    """Returns symbolic inputs, nested as `model` takes them, or None if they are unknown."""
    if hasattr(model, "inputs"):
        return model.inputs[0] if isinstance(model, keras.Sequential) else model.input
    config = model.get_build_config() or {}
    shapes = config.get("input_shape") or next(iter(config.get("shapes_dict", {}).values()), ())
    return keras.tree.map_shape_structure(keras.KerasTensor, shapes) if shapes else None


def list_input_specs(model: keras.Model) -> list[InputSpec]:
    """Returns a spec for each flattened input."""
    structure = get_input_structure(model)
    if structure is None:
        raise ValueError(f"Call the model once before exporting it. Received: {model.name}")
    tensors = keras.tree.flatten(structure)
    if isinstance(structure, dict):
        names = ["_".join(map(str, path)) for path, _ in keras.tree.flatten_with_path(structure)]
    else:
        names = [_get_input_name(tensor, i, len(tensors)) for i, tensor in enumerate(tensors)]
    return [
        InputSpec(name, tensor.shape, tensor.dtype)
        for tensor, name in zip(tensors, names, strict=True)
    ]


def _get_input_name(tensor: keras.KerasTensor, index: int, count: int) -> str:
    # Auto-generated names include a counter, which would make the signature nondeterministic.
    if not re.fullmatch(r"(keras_tensor|input_layer)(_\d+)?", tensor.name):
        return tensor.name
    return "inputs" if count == 1 else f"input_{index}"
