"""Sets the weight decay, weight averaging and learning rate of a compiled model's optimizer."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from fvr_keras.attachment.graph_rewrite import get_strategy_scope
from fvr_keras.internal import private_keras

# The config keys that hold a learning rate in the schedules of Keras.
_RATE_KEYS = ("initial_learning_rate", "end_learning_rate", "warmup_target", "values")


def get_inner_optimizer(model: keras.Model) -> keras.Optimizer:
    """Returns the optimizer of `model`, without the loss scaling of mixed precision."""
    return getattr(model.optimizer, "inner_optimizer", model.optimizer)


def apply_weight_decay(
    model: keras.Model, fit_arguments: dict[str, Any], weight_decay: float
) -> keras.Model:
    if not 0 <= weight_decay < math.inf:
        raise ValueError(f"weight_decay must be finite and not negative. Received: {weight_decay}")
    get_inner_optimizer(model).weight_decay = weight_decay
    return model


def apply_ema(model: keras.Model, fit_arguments: dict[str, Any], momentum: float) -> keras.Model:
    if not 0 <= momentum < 1:
        raise ValueError(f"The momentum of ema must be in [0, 1). Received: {momentum}")
    optimizer = get_inner_optimizer(model)
    if momentum and not optimizer.use_ema:
        raise_if_built(optimizer)
    optimizer.use_ema = momentum > 0
    optimizer.ema_momentum = momentum
    return model


def raise_if_built(optimizer: keras.Optimizer) -> None:
    if optimizer.built:
        raise ValueError("ema needs an optimizer that is not built yet. Compile with a new one.")


def get_peak_learning_rate(model: keras.Model) -> float:
    """Returns the constant learning rate, or the highest one in a schedule's arguments."""
    schedule = get_schedule(model)
    if schedule is None:
        return float(f"{float(get_inner_optimizer(model).learning_rate):.6g}")
    if not type(schedule).__module__.startswith("keras."):
        raise ValueError(
            f"learning_rate needs a number or a built-in Keras schedule. Received: {schedule!r}"
        )
    config = schedule.get_config()
    return float(max(np.max(config[key]) for key in _RATE_KEYS if config.get(key) is not None))


def get_schedule(model: keras.Model) -> Any:
    """Returns the schedule or function that gives the learning rate, or None for a constant."""
    rate = private_keras.get_learning_rate_source(get_inner_optimizer(model))
    return None if isinstance(rate, keras.Variable) else rate


def apply_learning_rate(model: keras.Model, rate: float) -> None:
    """Sets a constant learning rate, or scales a schedule so that its peak is `rate`."""
    schedule = get_schedule(model)
    if schedule is not None:
        factor, config = rate / get_peak_learning_rate(model), schedule.get_config()
        for key in _RATE_KEYS:
            if config.get(key) is not None:
                config[key] = np.round(np.multiply(config[key], factor), 12).tolist()
        schedule = type(schedule).from_config(config)
    get_inner_optimizer(model).learning_rate = schedule or rate


@contextlib.contextmanager
def use_average_weights(model: keras.Model) -> Iterator[None]:
    """Gives `model` the weights that `fit` would end with: their moving average, if it has one."""
    has_average = get_inner_optimizer(model).use_ema
    variables = model.trainable_variables if has_average else []
    values = [np.array(variable.numpy()) for variable in variables]
    if has_average:
        with get_strategy_scope(model):
            model.optimizer.finalize_variable_values(variables)
        for variable in variables:  # A JAX step would delete the buffer that the average shares.
            variable.assign(np.array(variable.numpy()))
    try:
        yield
    finally:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
