"""Reads the hyperparameters of a user's compiled model, and applies new ones to it."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import keras

from fvr_keras.attachment import attach
from fvr_keras.experiments.tuning.trials import Configuration
from fvr_keras.experiments.user_model.variant import get_site
from fvr_keras.penalty.layer import find_regularizers
from fvr_keras.training.methods import METHOD_TABLE
from fvr_keras.training.regularizers import dropout, label_smoothing, optimizer
from fvr_keras.training.settings import SITES, Site

REGULARIZERS = ("weight_decay", "dropout", "label_smoothing", "ema")
HYPERPARAMETERS = ("gamma", "sites", "learning_rate", *REGULARIZERS)


def read_hyperparameters(model: keras.Model) -> tuple[Configuration, dict[str, str]]:
    """Returns the values that `model` was built with, and why the others cannot apply.

    A value is None if it differs between the layers or losses that it applies to.
    """
    inner = optimizer.get_inner_optimizer(model)
    readers: dict[str, Callable[[], Any]] = {
        "gamma": lambda: _read_gamma(model),
        "learning_rate": lambda: optimizer.get_peak_learning_rate(model),
        "weight_decay": lambda: float(inner.weight_decay or 0),
        "dropout": lambda: _get_common_value(
            site.rate or 0.0 for site in dropout.find_dropout_sites(model)
        ),
        "label_smoothing": lambda: _get_common_value(
            loss.get_config()["label_smoothing"]
            for loss in label_smoothing.list_crossentropies(model)
        ),
        "ema": lambda: _read_ema(model),
    }
    values, reasons = {}, {}
    for name, read_value in readers.items():
        try:
            values[name] = read_value()
        except ValueError as error:
            reasons[name] = str(error)
        if name == "gamma" and name in values:
            values["sites"] = "+".join(list_sites(model))
    return values, reasons


def list_sites(model: keras.Model) -> list[Site]:
    """Returns the sites that `model` has, or would have after `attach`."""
    model = attach_if_missing(model)
    found = {get_site(layer, model) for layer in find_regularizers(model)}
    return [site for site in SITES if site in found]


def attach_if_missing(model: keras.Model) -> keras.Model:
    if find_regularizers(model):
        return model
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No layer up to")
        return attach(model)


def get_changes(configuration: Configuration, built: Configuration) -> Configuration:
    """Returns the values of `configuration` that a model with the values `built` lacks."""
    changes = {name: v for name, v in configuration.items() if name in built and v != built[name]}
    if configuration.get("gamma") == 0:
        changes.pop("sites", None)
    if changes.keys() & {"gamma", "sites"} and configuration["gamma"] is not None:
        changes |= {name: configuration[name] for name in ("gamma", "sites")}
    return changes


def apply_changes(model: keras.Model, changes: Configuration) -> keras.Model:
    """Returns `model` with `changes`. Its optimizer and loss are modified in place."""
    if "learning_rate" in changes:
        optimizer.apply_learning_rate(model, changes["learning_rate"])
    for name in REGULARIZERS:
        if name in changes and (apply_to_model := METHOD_TABLE[name].apply_to_model):
            model = apply_to_model(model, {}, changes[name])
    if "gamma" in changes:
        model = attach_if_missing(model) if changes["gamma"] else model
        set_gammas(model, changes)
    return model


def set_gammas(model: keras.Model, configuration: Configuration) -> None:
    sites = configuration["sites"].split("+")
    for layer in find_regularizers(model):
        layer.gamma = configuration["gamma"] if get_site(layer, model) in sites else 0.0


def _read_gamma(model: keras.Model) -> Any:
    if regularizers := find_regularizers(model):
        return _get_common_value(layer.gamma for layer in regularizers)
    attach_if_missing(model)  # Raises if the model has no graph or hides its logits.
    return 0.0


def _read_ema(model: keras.Model) -> float:
    inner = optimizer.get_inner_optimizer(model)
    if inner.use_ema:
        return inner.ema_momentum
    optimizer.raise_if_built(inner)
    return 0.0


def _get_common_value(values: Iterable[Any]) -> Any:
    unique_values = set(values)
    return unique_values.pop() if len(unique_values) == 1 else None
