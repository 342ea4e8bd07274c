"""Smooths the labels of a compiled model's cross-entropy losses."""

from collections.abc import Callable
from typing import Any

import keras

from fvr_keras.attachment.graph_rewrite import get_strategy_scope
from fvr_keras.internal import private_keras

_CLASSES_BY_FUNCTION = {
    keras.losses.binary_crossentropy: keras.losses.BinaryCrossentropy,
    keras.losses.categorical_crossentropy: keras.losses.CategoricalCrossentropy,
    keras.losses.categorical_focal_crossentropy: keras.losses.CategoricalFocalCrossentropy,
    keras.losses.sparse_categorical_crossentropy: keras.losses.SparseCategoricalCrossentropy,
}


def to_crossentropy_object(loss: Any) -> keras.Loss | None:
    """Returns `loss` as an object if it is one of Keras's cross-entropies, and otherwise None."""
    loss = keras.losses.get(loss) if isinstance(loss, str) else loss
    if type(loss) in _CLASSES_BY_FUNCTION.values():
        return loss
    return next((cls() for fn, cls in _CLASSES_BY_FUNCTION.items() if fn is loss), None)


def list_crossentropies(model: keras.Model) -> list[keras.Loss]:
    compiled_loss = private_keras.get_compile_arguments(model)["loss"]
    losses = list(filter(None, map(to_crossentropy_object, keras.tree.flatten(compiled_loss))))
    if not losses:
        raise ValueError(
            f"label_smoothing needs a Keras cross-entropy loss. Received: loss={compiled_loss!r}"
        )
    return losses


def create_smoothed_loss(loss: keras.Loss, smoothing: float) -> keras.Loss:
    return type(loss).from_config(loss.get_config() | {"label_smoothing": smoothing})


def replace_crossentropies(
    model: keras.Model, create_loss: Callable[[keras.Loss], keras.Loss]
) -> None:
    """Recompiles `model` with `create_loss(loss)` for each of its cross-entropies."""
    list_crossentropies(model)

    def replace_loss(loss: Any) -> Any:
        crossentropy = to_crossentropy_object(loss)
        return create_loss(crossentropy) if crossentropy else loss

    arguments = private_keras.get_compile_arguments(model)
    arguments["loss"] = keras.tree.map_structure(replace_loss, arguments["loss"])
    with get_strategy_scope(model):
        keras.Model.compile(model, **arguments, auto_scale_loss=False)


def apply_label_smoothing(
    model: keras.Model, fit_arguments: dict[str, Any], smoothing: float
) -> keras.Model:
    if not 0 <= smoothing < 1:
        raise ValueError(f"label_smoothing must be in [0, 1). Received: {smoothing}")
    replace_crossentropies(model, lambda loss: create_smoothed_loss(loss, smoothing))
    return model
