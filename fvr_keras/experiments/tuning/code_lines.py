"""Writes the Keras code that trains a user's model with the winning hyperparameters."""

import inspect
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from fvr_keras.attachment.sites import find_default_sites
from fvr_keras.experiments.tuning import hyperparameters
from fvr_keras.experiments.tuning.trials import Configuration
from fvr_keras.experiments.user_model.cross_validation import Folds
from fvr_keras.internal import data_frames, graph, heads, private_keras
from fvr_keras.internal.array_data import Examples
from fvr_keras.penalty.layer import find_regularizers
from fvr_keras.training.regularizers import dropout, optimizer

_COMPILE_ARGUMENTS = ("loss", "loss_weights", "metrics", "weighted_metrics")
_NAMESPACES = ("losses", "metrics", "optimizers.schedules")
_MAX_LINE_LENGTH = 100
_FUNCTIONAL_DROPOUT = """\
hidden_layers = [{layers}]
def call_layer(layer, *args, **kwargs):
    outputs = layer(*args, **kwargs)
    return keras.layers.Dropout({rate})(outputs) if layer in hidden_layers else outputs
model = keras.models.clone_model(model, clone_function=lambda x: x, call_function=call_layer)"""


class _NoSourceError(Exception):
    """A change or an object cannot be written as a few lines of Keras."""


def list_data_lines(x: Any, y: Any, folds: Folds) -> list[str]:
    """Returns code that converts the user's `x` and `y` as `folds` did, where `fit` does not."""
    lines = []
    if data_frames.is_data_frame(x) and isinstance(folds.sample.x, dict):
        columns = "{name: keras.ops.convert_to_tensor(x[[name]].to_numpy()) for name in columns}"
        lines += [f"columns = {_format_value(list(folds.sample.x))}", f"x = {columns}"]
    if not folds.has_string_labels:
        return lines
    targets = folds.get_targets()
    if y is None or folds.class_names is None or not isinstance(targets, np.ndarray):
        return [*lines, "# First replace each string label with its class ID."]
    lines += [
        "class_ids = {name: index for index, name in enumerate(tuning.class_names)}",
        "y = np.vectorize(class_ids.get)(np.asarray(y).astype(str))",
    ]
    if targets.size > np.size(y):
        lines.append(f"y = keras.utils.to_categorical(y, {targets.shape[-1]})")
    return lines


def format_training_code(
    model: keras.Model,
    changes: Configuration,
    fit_arguments: Mapping[str, Any],
    sample: Examples,
    has_y: bool,
) -> str:
    """Returns code that applies `changes` to the result of `build()`, and calls `fit`.

    Args:
        model: A new model from `build`, which this function modifies.
        changes: The hyperparameters that differ from the model's.
        fit_arguments: The other arguments of `fit`. Those without a literal appear as variables.
        sample: A batch, to build `model` on if it declares no inputs.
        has_y: Whether the targets are a separate argument.
    """
    lines = ["model = build()"]
    try:
        if not model.built and changes.keys() & {"dropout", "gamma"}:
            if type(model) is not keras.Sequential or not hasattr(sample.x, "shape"):
                raise _NoSourceError
            shape = (None, *sample.x.shape[1:])
            model.build(shape)
            lines.append(f"model.build({shape})")
        lines += _list_change_lines(model, changes)
    except _NoSourceError:
        lines = ["model = tuning.attach(build())"]
    arguments = ["x", "y"] if has_y else ["x"]
    for name, value in fit_arguments.items():
        is_literal = isinstance(value, bool | int | float | str | None) or name == "class_weight"
        arguments.append(f"{name}={_format_value(value) if is_literal else name}")
    return "\n".join([*lines, _format_call("model.fit", arguments)])


def _list_change_lines(model: keras.Model, changes: Configuration) -> list[str]:
    dropout_lines = _list_dropout_lines(model, changes["dropout"]) if "dropout" in changes else []
    without_fvr = {name: value for name, value in changes.items() if name != "gamma"}
    model = hyperparameters.apply_changes(model, without_fvr)
    attributes: dict[str, Any] = {}
    if "learning_rate" in changes:
        attributes["learning_rate"] = optimizer.get_schedule(model) or changes["learning_rate"]
    if "weight_decay" in changes:
        attributes["weight_decay"] = changes["weight_decay"]
    if "ema" in changes:
        attributes |= {"use_ema": changes["ema"] > 0, "ema_momentum": changes["ema"]}
    is_wrapped = optimizer.get_inner_optimizer(model) is not model.optimizer
    target = "optimizer.inner_optimizer" if is_wrapped else "optimizer"
    lines = [f"{target}.{name} = {_format_value(value)}" for name, value in attributes.items()]
    lines += dropout_lines
    if changes.keys() & {"dropout", "label_smoothing"}:
        compiled = private_keras.get_compile_arguments(model)
        arguments = [f"{n}={_format_value(compiled[n])}" for n in _COMPILE_ARGUMENTS if compiled[n]]
        lines.append(_format_call("model.compile", ["optimizer", *arguments]))
    if lines:
        lines.insert(0, "optimizer = model.optimizer")
    return lines + (_list_fvr_lines(model, changes) if "gamma" in changes else [])


def _list_dropout_lines(model: keras.Model, rate: float) -> list[str]:
    lines, indices = [], []
    for site in dropout.find_dropout_sites(model):
        index = _get_layer_index(model, site.tensor.operation)
        if site.rate is None:
            indices.append(index)
        elif site.rate == 0:  # Such a layer has no seed generator.
            raise _NoSourceError
        else:
            lines.append(f"model.layers[{index}].rate = {rate}")
    if not indices:
        return lines
    if type(model) is keras.Sequential:
        return [
            *lines,
            "layers = list(model.layers)",
            *(f"layers.insert({i + 1}, keras.layers.Dropout({rate}))" for i in reversed(indices)),
            "model = keras.Sequential([*model.inputs, *layers])",
        ]
    producers = [tensor.operation for tensor in graph.traverse_graph(model).tensors]
    has_one_output = all(producers.count(model.layers[index]) == 1 for index in indices)
    if not (has_one_output and type(model) is private_keras.Functional):
        raise _NoSourceError
    layers = ", ".join(f"model.layers[{index}]" for index in indices)
    return [*lines, _FUNCTIONAL_DROPOUT.format(layers=layers, rate=rate)]


def _list_fvr_lines(model: keras.Model, changes: Configuration) -> list[str]:
    if regularizers := find_regularizers(model):
        hyperparameters.set_gammas(model, changes)
        return [
            f"model.layers[{_get_layer_index(model, layer)}].gamma = {_format_value(layer.gamma)}"
            for layer in regularizers
        ]
    arguments = ["model", f"gamma={_format_value(changes['gamma'])}"]
    if set(hyperparameters.list_sites(model)) - set(changes["sites"].split("+")):
        outputs = graph.traverse_graph(model).outputs
        logits = [heads.find_head(output).logits for output in outputs if output]
        names = [
            f"model.layers[{_get_layer_index(model, tensor.operation)}].name"
            for tensor in find_default_sites(model, outputs)
            if (tensor in logits) == (changes["sites"] == "logits")
        ]
        arguments.append(f"at=[{', '.join(names)}]")
    return [_format_call("model = fvr.attach", arguments)]


def _get_layer_index(model: keras.Model, layer: Any) -> int:
    if layer not in model.layers:
        raise _NoSourceError
    return model.layers.index(layer)


def _format_call(function: str, arguments: list[str]) -> str:
    line = f"{function}({', '.join(arguments)})"
    if len(line) <= _MAX_LINE_LENGTH:
        return line
    return "\n".join([f"{function}(", *(f"    {argument}," for argument in arguments), ")"])


def _format_value(value: Any) -> str:
    """Returns the source of a literal, or of a Keras loss, metric or schedule."""
    if isinstance(value, str):
        return f'"{value}"' if value.isidentifier() else repr(value)
    if isinstance(value, bool | int | float | np.number | None):
        return str(value)
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_format_value, value))}]"
    if isinstance(value, dict):
        items = (f"{_format_value(key)}: {_format_value(item)}" for key, item in value.items())
        return f"{{{', '.join(items)}}}"
    definition = value if inspect.isfunction(value) else type(value)
    path = _find_public_path(definition)
    if definition is value:
        return path
    parameters = inspect.signature(definition).parameters
    arguments = [
        f"{name}={_format_value(item)}"
        for name, item in value.get_config().items()
        if name in parameters and name != "dtype" and item != parameters[name].default
    ]
    return f"{path}({', '.join(arguments)})"


def _find_public_path(definition: Any) -> str:
    definition_name = definition.__name__
    for path in _NAMESPACES:
        namespace = keras
        for name in path.split("."):
            namespace = getattr(namespace, name)
        if getattr(namespace, definition_name, None) is definition:
            return f"keras.{path}.{definition_name}"
    raise _NoSourceError
