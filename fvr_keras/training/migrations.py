"""Upgrades the files of earlier releases, in memory. No other module knows a format version.

Format 1 is release 0.1.0 and format 3 is release 0.2.0. Format 2 was never released.
"""

import hashlib
import math
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fvr_keras.training.settings import Settings

if TYPE_CHECKING:
    import numpy as np

    from fvr_keras.data.decoding import Decoding

FORMAT_VERSION = 4

Document = dict[str, Any]

_SCORED_SPLITS = {"metrics.json": "test", "validation.json": "validation"}


def migrate_json(path: Path, document: Document, read: Callable[[Path], Document]) -> Document:
    """Returns `document`, the content of `path`, in the current format.

    Args:
        path: The file that `document` was parsed from.
        document: Its top-level object, which may be modified.
        read: Reads and migrates another file. Score files have no version and need `config.json`.
    """
    if path.name in _SCORED_SPLITS and "low" not in document:
        config_path = path.with_name("config.json")
        if config_path.is_file() and _is_format_1_job(config := read(config_path)):
            _add_interval(document, config["data"]["examples"][_SCORED_SPLITS[path.name]])
    version = document.get("format_version", FORMAT_VERSION)
    if version > FORMAT_VERSION:
        raise ValueError(f"{path} was written by a newer fvr_keras. Upgrade to open it.")
    if version != FORMAT_VERSION and version not in _MIGRATIONS:
        raise ValueError(
            f"The format_version of {path} must be that of a release: one of "
            f"{[*_MIGRATIONS, FORMAT_VERSION]}. Received: {version}"
        )
    for source_version, migrate in _MIGRATIONS.items():
        if source_version >= version:
            migrate(path.name, document)
            document["format_version"] = FORMAT_VERSION
    return document


def _migrate_format_1(file_name: str, document: Document) -> None:
    if file_name in ("comparison.json", "results.json"):
        document["rotates"] = False  # All seeds share one test fold.
    if not _is_job_config(document):
        return
    document.setdefault("rule", "confidence" if document["settings"]["gamma"] == "auto" else None)
    data = document["data"]
    data.setdefault("decoding", {"levels": None, "legacy": True})
    # A mask value was stored only as the name of an unnamed class.
    names = data["class_names"]
    has_mask_values = data["task"] == "segmentation" and all(map(str.isdecimal, names))
    data.setdefault("mask_values", list(map(int, names)) if has_mask_values else None)


def _migrate_format_3(file_name: str, document: Document) -> None:
    if _is_job_config(document):
        document["detected_flip"] = True  # The default augmentation depended on the pixels.


_MIGRATIONS = {1: _migrate_format_1, 3: _migrate_format_3}


def _is_job_config(document: Mapping[str, Any]) -> bool:
    """Whether `document` describes a `Job`, unlike results or the config of `fvr.compare`."""
    data = document.get("data")
    return isinstance(data, dict) and "input_shape" in data and not document.get("own_model")


def _is_format_1_job(config: Mapping[str, Any]) -> bool:
    return _is_job_config(config) and config["data"]["decoding"]["legacy"]


def _add_interval(scores: Document, example_count: int) -> None:
    """Adds the Wilson interval, which is conservative for mIoU."""
    from fvr_keras.analysis.intervals import compute_wilson_interval

    score = scores["miou"] if "miou" in scores else scores["accuracy"]
    low, high = compute_wilson_interval(score, example_count)
    scores.update(examples=example_count, low=low, high=high)


def migrate_checkpoint(
    values: dict[str, np.ndarray], names: Collection[str]
) -> dict[str, np.ndarray]:
    """Returns a checkpoint's `values` keyed by `names`, the names of the run's variables.

    Format 1 stored an unnamed list: the network, two gammas, the adversary and the optimizer.
    """
    if "arr_0" not in values:
        return values
    network, adversary, optimizer = (
        [name for name in names if name.startswith(f"{group}/")]
        for group in ("network", "adversary", "optimizer")
    )
    arrays = list(values.values())
    del arrays[len(network) : len(network) + 2]
    return dict(zip(network + adversary + optimizer, arrays, strict=True))


def is_from_earlier_release(config: Mapping[str, Any]) -> bool:
    """Whether the job in `config` began under defaults that the functions below restore."""
    return config.get("detected_flip", False) or _is_format_1_job(config)


def restore_decoding(config: Mapping[str, Any]) -> Decoding:
    """Returns the decoding that reproduces the job's pixels and splits."""
    from fvr_keras.data.decoding import Decoding

    return Decoding.from_json(config["data"]["decoding"])


def restore_model(config: Mapping[str, Any], settings: Settings) -> Settings:
    """Returns `settings` with ENet, the default for masks up to format 3, if the job used it."""
    is_unset = not (settings.model or settings.weights) and settings.unfreeze is None
    if is_unset and config["settings"]["model"] == "enet":
        return settings.replace(model="enet")
    return settings


def restore_learning_rate(config: Mapping[str, Any], settings: Settings) -> Settings:
    """Returns resolved `settings` with the job's learning rate, if that was the earlier default.

    Up to format 3, a convolutional backbone with `unfreeze` had 25 times the current default.
    """
    from fvr_keras.models.registry import get_traits

    if (
        settings.unfreeze is None
        or get_traits(str(settings.model), settings.weights).is_transformer
    ):
        return settings
    stored, default = config["settings"].get("learning_rate"), settings.learning_rate
    if stored and default and math.isclose(stored, 25 * default):
        return settings.replace(learning_rate=stored)
    return settings


def restore_augmentation(
    config: Mapping[str, Any], default: tuple[str, ...], is_explicit_directory: bool
) -> tuple[str, ...]:
    """Returns the value for an unset `augmentation` that resumes the job in `config`.

    Format 3 defaults differ from `default` only in "flip". Any other difference was a request, so
    it is restored only if the user has named the job's directory.
    """
    stored = Settings.from_json(config["settings"]).augmentation or ()
    differs_only_in_flip = set(stored) ^ set(default) <= {"flip"}
    if is_explicit_directory or differs_only_in_flip or _is_format_1_job(config):
        return stored
    return default


def restore_model_fingerprint(config: Mapping[str, Any], model_file: Path) -> str | None:
    """Returns the hash of `model_file` if it identifies the stored model, as it did in format 3."""
    file_hash = hashlib.sha256(model_file.read_bytes()).hexdigest()[:16]
    return file_hash if file_hash == config.get("model_fingerprint") else None
