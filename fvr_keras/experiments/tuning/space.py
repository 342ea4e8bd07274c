"""The default search space for a user's model, and the user's restrictions of it."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fvr_keras.experiments.tuning.hyperparameters import HYPERPARAMETERS, REGULARIZERS
from fvr_keras.experiments.tuning.trials import Configuration
from fvr_keras.experiments.user_model.variant import list_user_model_parts
from fvr_keras.penalty.config import check_gamma
from fvr_keras.training.settings import SITES

Space = dict[str, list[Any]]

# The learning rate is relative to the user's. Weight decay is the total shrinkage of a run at the
# user's learning rate, and `ema` the fraction of a run that the average spans.
_RELATIVE_SPACE: Space = {
    "gamma": [0.0, "auto", 0.003, 0.01, 0.03, 0.1],
    "learning_rate": [0.1, 0.3, 1, 2, 4, 8, 16],
    "weight_decay": [0, 0.01, 0.03, 0.1, 0.3, 1],
    "dropout": [0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7],
    "label_smoothing": [0.0, 0.05, 0.1, 0.2, 0.3],
    "ema": [0, 0.03, 0.1, 0.2],
}
_INITIAL_CONFIGURATIONS = (
    ("auto", 4, 0.1, 0.5, 0.1, 0.1),
    (0.0, 8, 0.03, 0.2, 0.1, 0.03),
    (0.0, 2, 0.3, 0.6, 0.0, 0.1),
    ("auto", 1, 0.03, 0.2, 0.0, 0.03),
)


def create_space(built: Configuration, step_count: int) -> tuple[Space, list[Configuration]]:
    """Returns the values to search, and the configurations to try first.

    Args:
        built: The values of the user's model, for each hyperparameter that applies to it.
        step_count: The number of training steps in a run on all the data.
    """

    def resolve_value(name: str, value: Any) -> Any:
        if name == "learning_rate":
            return float(f"{value * built[name]:.6g}")
        if name == "weight_decay":
            return float(f"{value / (built.get('learning_rate', 1e-3) * step_count):.1g}")
        if name == "ema" and value:
            return round(1 - float(f"{1 / max(value * step_count, 2):.1g}"), 8)
        return value if value == "auto" else float(value)

    space: Space = {}
    for name in built:
        if name == "sites":
            sites = built[name].split("+")
            space[name] = list(dict.fromkeys([built[name], *sites]))
        else:
            values = [resolve_value(name, value) for value in _RELATIVE_SPACE[name]]
            space[name] = _sort_values([*values, built[name]])
    initial = [
        {n: resolve_value(n, v) for n, v in zip(_RELATIVE_SPACE, row, strict=True) if n in built}
        for row in _INITIAL_CONFIGURATIONS
    ]
    return space, initial


def parse_restrictions(restrictions: Mapping[str, Any], reasons: Mapping[str, str]) -> Space:
    """Validates the `space` argument. `reasons` names the hyperparameters that cannot apply."""
    parsed: Space = {}
    for name, values in restrictions.items():
        if name not in (*HYPERPARAMETERS, "epochs"):
            raise ValueError(
                f"The keys of `space` must be among {(*HYPERPARAMETERS, 'epochs')}. "
                f"Received: {name!r}"
            )
        if reason := reasons.get("gamma" if name == "sites" else name):
            raise ValueError(f"`space` sets {name}, which cannot apply to this model: {reason}")
        if name == "sites" and isinstance(values, tuple) and set(values) <= set(SITES):
            values = "+".join(values)  # As in `Tuning.sites`.
        is_list = isinstance(values, list | tuple | range | np.ndarray)
        checked = [_check_value(name, value) for value in (values if is_list else [values])]
        if not checked:
            raise ValueError(f"`space` needs one or more values for {name}. Received: {values}")
        parsed[name] = list(dict.fromkeys(checked)) if name == "sites" else _sort_values(checked)
    return parsed


def check_sites(choices: Sequence[str], available: str) -> None:
    for choice in choices:
        if not set(choice.split("+")) & set(available.split("+")):
            raise ValueError(f"This model's only site is {available!r}. Received: sites={choice!r}")


def parse_candidates(
    methods: Sequence[str], built: Configuration, reasons: Mapping[str, str]
) -> dict[str, Configuration]:
    """Returns the configuration of each of `methods`, which are named as in `fvr.compare`."""
    candidates = {}
    for method in methods:
        values: Configuration = {"gamma": 0.0} if "gamma" in built else {}
        for part in list_user_model_parts(method):
            if part.setting and part.setting in reasons:
                raise ValueError(f"{method!r} cannot apply to this model: {reasons[part.setting]}")
            if part.setting == "gamma":
                values["gamma"] = _check_value(
                    "gamma", "auto" if part.value is None else part.value
                )
                values["sites"] = "+".join(part.sites) or built["sites"]
            elif part.setting in REGULARIZERS:
                values[part.setting] = _check_value(part.setting, part.value)
        candidates[method] = values
    return candidates


def _check_value(name: str, value: Any) -> Any:
    if name == "gamma":
        return check_gamma(value)
    if name == "sites":
        sites = value.split("+") if isinstance(value, str) else list(value)
        if sites and set(sites) <= set(SITES):
            return "+".join(site for site in SITES if site in sites)
        rule = '"features", "logits" or "features+logits"'
    else:
        number = float(value) if isinstance(value, numbers.Real) else np.nan
        rule, is_valid = {
            "epochs": ("a positive integer", number >= 1 and number.is_integer()),
            "learning_rate": ("finite and positive", 0 < number < np.inf),
            "weight_decay": ("finite and not negative", 0 <= number < np.inf),
        }.get(name, ("in [0, 1)", 0 <= number < 1))
        if is_valid:
            return int(number) if name == "epochs" else number
    raise ValueError(f"A value of {name} must be {rule}. Received: {value!r}")


def _sort_values(values: Sequence[Any]) -> list[Any]:
    """Returns the distinct values in increasing strength, with "auto" as the weakest penalty."""
    return sorted(set(values) - {None}, key=lambda value: 1e-9 if value == "auto" else value)
