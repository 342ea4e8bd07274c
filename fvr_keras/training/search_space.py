"""The hyperparameters that `fvr tune` searches, and their mapping to `Settings`."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from fvr_keras.training.job import Job
from fvr_keras.training.settings import SEARCHED_SETTINGS, SITES, Settings

_EMA_WINDOWS_PER_RUN = 20


def get_configuration(job: Job) -> dict[str, Any]:
    """Returns the job's hyperparameters as scalars. Of `augmentation`, only "flip" is one."""
    configuration = {name: getattr(job.settings, name) for name in SEARCHED_SETTINGS}
    configuration["sites"] = "+".join(site for site in SITES if site in job.settings.sites)
    augmentation, mixing = configuration.pop("augmentation"), configuration.pop("mixing")
    if len(job.dataset.input_shape) == 3:
        configuration["flip"] = "flip" in augmentation
        if not job.dataset.task.has_masks:
            configuration["mixing"] = mixing or "none"
    return configuration


def apply_configuration(settings: Settings, configuration: Mapping[str, Any]) -> Settings:
    """Returns `settings` with the values of a configuration like that of `get_configuration`."""
    changes = dict(configuration)
    changes["sites"] = tuple(changes["sites"].split("+")) if changes["gamma"] else settings.sites
    if changes.get("mixing") == "none":
        changes["mixing"] = None
    steps = settings.augmentation or ()
    if changes.pop("flip", False):
        changes["augmentation"] = steps if "flip" in steps else (*steps, "flip")
    else:
        changes["augmentation"] = tuple(step for step in steps if step != "flip")
    return settings.replace(**changes)


def create_space(job: Job, fixed: Collection[str]) -> dict[str, list[Any]]:
    """Returns the values of each hyperparameter. `fixed` lists the settings that keep theirs."""
    default = get_configuration(job)
    ema_rate = _round_value(min(_EMA_WINDOWS_PER_RUN / job.config.total_steps, 0.5))
    space: dict[str, list[Any]] = {
        "gamma": [0.0, 0.001, 0.003, "auto", 0.01, 0.03, 0.1],
        "sites": ["+".join(SITES), *SITES],
        # None keeps the optimizer of a user's model, and a number selects AdamW.
        "learning_rate": [None, 3e-4, 1e-3, 3e-3],
        "weight_decay": [None, 0.01, 0.1, 1.0],
        "dropout": [0.0, 0.1, 0.3, 0.5],
        "label_smoothing": [0.0, 0.05, 0.1, 0.2],
        "ema": [0.0, round(1 - ema_rate, 10)],
        "epochs": sorted({math.ceil(job.config.epochs / divisor) for divisor in (4, 2, 1)}),
        "flip": [False, True],
        "mixing": ["none", "mixup", "cutmix", "bc"],
    }
    if job.config.optimizer:
        space["learning_rate"] = _scale_value(default["learning_rate"], (0.1, 0.3, 1, 2))
        space["weight_decay"] = _scale_value(default["weight_decay"], (0.1, 1, 3, 10, 30))
    fixed_names = {"flip" if name == "augmentation" else name for name in fixed}
    return {name: [default[name]] if name in fixed_names else space[name] for name in default}


def list_initial_configurations(
    space: Mapping[str, list[Any]], default: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Returns changes to `default` that each try one common remedy for overfitting."""
    ema, weight_decay = space["ema"][-1], space["weight_decay"][-2:][0]
    candidates: list[dict[str, Any]] = [
        {"flip": not default.get("flip")},
        {"dropout": 0.3, "label_smoothing": 0.1, "ema": ema},
        {"dropout": 0.5, "ema": ema, "epochs": space["epochs"][0]},
        {"weight_decay": weight_decay},
        {"mixing": "mixup"},
        {"gamma": 0.03},
    ]
    configurations = [
        {name: value for name, value in changes.items() if len(space.get(name, ())) > 1}
        for changes in candidates
    ]
    return list(filter(None, configurations))


def _scale_value(value: float, factors: tuple[float, ...]) -> list[float]:
    return [value if factor == 1 else _round_value(value * factor) for factor in factors]


def _round_value(value: float) -> float:
    return float(f"{value:.2g}")
