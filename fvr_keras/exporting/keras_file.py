"""Writes a .keras file, and verifies that it loads as the same model."""

import inspect
import warnings
from pathlib import Path
from typing import Any

import keras

from fvr_keras.attachment import detach
from fvr_keras.exporting import input_specs, verification
from fvr_keras.exporting.metadata import Metadata
from fvr_keras.internal import outputs, private_keras


def write_keras(
    model: keras.Model, path: Path, metadata: Metadata, verifier: verification.Verifier
) -> verification.Measurements:
    if len(getattr(model, "outputs", ())) == 1:
        shape = model.outputs[0].shape
        metadata.check_class_count(shape[outputs.infer_channel_axis(model.layers, len(shape))])
    base = private_keras.create_uncompiled_view(detach(model))
    base.save(path)
    metadata.append_to_archive(path)
    with verification.wrap_export_errors("a .keras file", "check each custom `get_config`"):
        loaded = _load_model(path, base)
        structure = input_specs.get_input_structure(base)
        if loaded is None or structure is None:
            return verification.Measurements()
        original, exported = (_make_flat_call(x, structure) for x in (base, loaded))
        return verifier.compare_functions(original, exported, input_specs.list_input_specs(base))


def _load_model(path: Path, original: keras.Model) -> keras.Model | None:
    """Loads the file that was just written, or returns None if one of its classes is unknown."""
    try:
        return keras.saving.load_model(path, _collect_custom_objects(original), safe_mode=False)
    except (TypeError, ValueError) as error:
        if "Could not locate" not in str(error):
            raise
    warnings.warn(
        f"{path.name} was not verified, because it needs a class or function that Keras cannot "
        "locate. Decorate each one with `keras.saving.register_keras_serializable()`.",
        stacklevel=4,
    )
    return None


def _collect_custom_objects(model: keras.Model) -> dict[str, Any]:
    """Returns the user-defined classes and functions of the layers and their attributes."""
    layers = private_keras.list_all_layers(model)
    values = [*layers, *(value for layer in layers for value in vars(layer).values())]
    definitions = [
        value if inspect.isfunction(value) else value.__class__
        for value in values
        if inspect.isfunction(value) or hasattr(type(value), "get_config")
    ]
    return {
        keras.saving.get_registered_name(definition): definition
        for definition in definitions
        if not definition.__module__.startswith("keras.")
    }


def _make_flat_call(model: keras.Model, structure: Any) -> verification.Function:
    def call(inputs: verification.Arrays) -> dict[str, Any]:
        tensors = [keras.ops.convert_to_tensor(values) for values in inputs.values()]
        result = model(keras.tree.pack_sequence_as(structure, tensors))
        names = outputs.get_output_names(model, result)
        return dict(zip(names, keras.tree.flatten(result), strict=True))

    return call
