"""Reads the names, losses and channel axes of a model's outputs."""

from collections.abc import Sequence
from typing import Any

import keras

from fvr_keras.internal import private_keras

_REGRESSION_LOSSES = ("mean", "mse", "mae", "mape", "msle", "huber", "logcosh", "poisson", "cosine")
_CHANNELS_LAST_LAYERS = (keras.layers.Dense, keras.layers.Permute, keras.layers.Reshape)


def get_output_names(model: keras.Model, outputs: Any) -> list[str]:
    """Returns a name for each flattened output: its dict key, or else its layer's name."""
    paths = [path for path, _ in keras.tree.flatten_with_path(outputs)]
    if isinstance(outputs, dict):
        return ["_".join(map(str, path)) for path in paths]
    names = list(getattr(model, "output_names", ()))
    if len(set(names)) == len(paths):
        return names
    return [f"output_{index}" for index in range(len(paths))]


def get_compile_argument_per_output(model: keras.Model, outputs: Any, argument: str) -> list[Any]:
    """Returns the value of a `compile` argument for each flattened output, or None if unset."""
    names = get_output_names(model, outputs)
    value = private_keras.get_compile_arguments(model).get(argument)
    if isinstance(value, dict):
        return [value.get(name) for name in names]
    if isinstance(value, list | tuple) and len(value) == len(names):
        return list(value)
    return [value] * len(names)


def get_loss_names(model: keras.Model, outputs: Any) -> list[str]:
    """Returns each flattened output's loss name, lowercase without underscores, or ""."""
    losses = get_compile_argument_per_output(model, outputs, "loss")
    return [_get_loss_name(loss).lower().replace("_", "") for loss in losses]


def get_graph_outputs(model: keras.Model) -> Any:
    """Returns the symbolic outputs of a Functional or Sequential model, in their structure."""
    return model.outputs if isinstance(model, keras.Sequential) else model.output


def get_loss_argument(loss: Any, name: str) -> Any:
    """Returns the constructor argument `name` of a loss object, or None."""
    return loss.get_config().get(name) if isinstance(loss, keras.Loss) else None


def is_regression(loss_name: str) -> bool:
    return loss_name.startswith(_REGRESSION_LOSSES) and "crossentropy" not in loss_name


def infer_channel_axis(layers: Sequence[Any], rank: int) -> int:
    """Returns the channel axis of a tensor produced by applying `layers` in order."""
    for layer in reversed(layers):
        if rank == 2 or isinstance(layer, _CHANNELS_LAST_LAYERS):
            break
        if data_format := getattr(layer, "data_format", None):
            return 1 if data_format == "channels_first" else -1
    return -1


def check_class_count(class_names: Sequence[str], units: int | None) -> None:
    if units is not None and len(class_names) != max(units, 2):
        raise ValueError(
            f"`class_names` needs one name for each of the model's {max(units, 2)} classes. "
            f"Received: {len(class_names)} names"
        )


def _get_loss_name(loss: Any) -> str:
    if loss is None or isinstance(loss, str):
        return loss or ""
    return getattr(loss, "__name__", type(loss).__name__)
