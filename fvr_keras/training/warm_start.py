"""`--from RUN`: initializes a run from the network of an earlier run."""

import dataclasses
import hashlib
from typing import Any

import keras
import numpy as np

from fvr_keras.data import leakage
from fvr_keras.data.dataset import Dataset
from fvr_keras.data.decoding import Decoding
from fvr_keras.data.source import format_items, normalize_class_name
from fvr_keras.data.splits import fingerprint
from fvr_keras.training.run import Run
from fvr_keras.training.settings import Settings


def apply_inherited_settings(settings: Settings) -> Settings:
    """Copies the settings that the `start` network determines, and raises on a conflict."""
    start_run = Run.open(str(settings.start))
    start_settings, shape = start_run.settings, start_run.input_shape
    size, channels = (shape[:2], shape[2]) if len(shape) == 3 else (None, None)
    inherited = {
        "model": start_settings.model,
        "weights": start_settings.weights,
        "image_size": size,
        "channels": channels,
    }
    inherited["precision"] = "float32"
    for name, value in inherited.items():
        if (requested := getattr(settings, name)) not in (None, value, size and size[:1]):
            raise ValueError(
                f"A run from {start_run.path} must have {name} {value}. Received: {requested}"
            )
    if settings.removes_image_mean != start_settings.removes_image_mean:
        raise ValueError(f"bc_plus changes the network, so it must be as in {start_run.path}.")
    return settings.replace(**inherited)


def inherit_decoding(start: str) -> Decoding | None:
    """Returns the decoding under which the `start` run's pixels and content hashes are valid."""
    start_run = Run.open(start)
    if not start_run.decoding.uses_exact_pixels:
        return None
    if len(start_run.input_shape) == 1:  # The hashes of repeated vectors depend on `lenient`.
        return start_run.decoding
    return dataclasses.replace(start_run.decoding, lenient=False)


def hash_start_run(start: str) -> str:
    with (Run.open(start).path / "model.keras").open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def exclude_leaked_examples(dataset: Dataset, start: str) -> Dataset:
    """Removes the examples that the `start` run has seen from the held-out splits."""
    hashes = Run.open(start).read_split_hashes()
    test = leakage.exclude_seen_examples(dataset.test, hashes["met"], hashes.get("thumbnails"))
    if not len(test):
        raise ValueError(f"The run in {start} has seen every test example. Add new examples.")
    validation = dataset.validation
    if validation:
        validation = leakage.exclude_seen_examples(validation, hashes["train"])
    return dataclasses.replace(dataset, test=test, validation=validation or None)


def build_warm_start_network(settings: Settings, source: Dataset, statistics: Any) -> keras.Model:
    """Returns the `start` network with a new head that keeps the weights of the shared classes."""
    start_run = Run.open(str(settings.start))
    if (start_run.task, start_run.input_shape) != (source.task, source.input_shape):
        raise ValueError(
            f"The run in {start_run.path} is for {start_run.task} of inputs of shape "
            f"{start_run.input_shape}. Received: {source.task} of {source.input_shape}"
        )
    if settings.first_classes is None:
        _check_classes_are_kept(start_run, source)
    model = start_run.model()
    if settings.weights:  # Fine-tuning may have frozen some blocks.
        model.trainable = True
    old_head, x = model.get_layer("logits"), model.get_layer("features").output
    start_rates = [layer.rate for layer in model.layers if layer.name == "dropout"]
    if rate := settings.dropout or max(start_rates, default=0):
        x = keras.layers.Dropout(rate, name="dropout")(x)
    width_key = "units" if hasattr(old_head, "units") else "filters"
    head = type(old_head).from_config(old_head.get_config() | {width_key: source.num_classes})
    network = keras.Model(model.input, head(x), name=model.name)
    class_indices = {
        normalize_class_name(name): index for index, name in enumerate(start_run.class_names)
    }
    weights = []
    for values in old_head.get_weights():
        axis = -2 if isinstance(old_head, keras.layers.Conv2DTranspose) and values.ndim > 1 else -1
        by_class = np.moveaxis(values, axis, 0)
        indices = (class_indices.get(normalize_class_name(name)) for name in source.class_names)
        rows = [by_class.mean(axis=0) if index is None else by_class[index] for index in indices]
        weights.append(np.moveaxis(np.array(rows), 0, axis))
    head.set_weights(weights)
    return network


def _check_classes_are_kept(start_run: Run, source: Dataset) -> None:
    """Raises if `source` has no training examples of a class of `start_run`.

    Keeping the output unit would not help: training without examples suppresses the class.
    """
    names = list(source.class_names)
    if not source.task.has_masks and fingerprint(source) != start_run.config["data"]["fingerprint"]:
        names = [names[label] for label in np.unique(source.train.labels)]
    kept = set(map(normalize_class_name, names))
    missing = [name for name in start_run.class_names if normalize_class_name(name) not in kept]
    if missing:
        hint = f" To drop them instead, pass --first-classes {source.num_classes}."
        raise ValueError(
            f"The data must have training examples of every class of the run in {start_run.path}, "
            f"or the model would forget that class. Missing: {format_items(missing)}. Add their "
            f"examples to {source.name}.{'' if source.task.has_masks else hint}"
        )
