"""When a repeated command reuses a stored run, and when it must not."""

import hashlib
import json
from pathlib import Path

import pytest

from fvr_keras.training.engine import Engine
from fvr_keras.training.run import Run

MODEL_SOURCE = """
import json, pathlib, keras
def build(input_shape, num_classes):
    options = json.loads(pathlib.Path("options.json").read_text())
    inputs = keras.Input(input_shape)
    x = keras.layers.Flatten()(inputs / 255)
    block = keras.Sequential([keras.layers.Dense(options["width"], options["activation"])])
    head = keras.layers.Dense(num_classes, "softmax")
    model = keras.Model(inputs, head(block(x)))
    head.bias.assign(head.bias + options["bias"])
    model.compile(keras.optimizers.SGD(options["rate"]))
    return model
"""
OPTIONS = {"width": 2, "activation": "relu", "bias": 0.0, "rate": 0.1}


@pytest.fixture
def user_settings(tiny_settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("network.py").write_text(MODEL_SOURCE)
    Path("options.json").write_text(json.dumps(OPTIONS))
    return tiny_settings.replace(model="network.py:build", epochs=1)


def write_config(job, **changes):
    """Stores the config of `job` as an unfinished run in a default directory."""
    directory = Path("saved_models", Run.from_job(None, job, job.config.model).path.name + "0")
    directory.mkdir(parents=True)
    config = Run.from_job(directory, job, "").config | changes
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def test_model_fingerprint_ignores_comments_seed_and_automatic_names(user_settings):
    expected = Engine(1).prepare(user_settings).model_fingerprint
    Path("network.py").write_text(MODEL_SOURCE + "# A comment.\n")
    assert Engine(1).prepare(user_settings.replace(seed=1)).model_fingerprint == expected


@pytest.mark.parametrize(
    "change", [{"width": 3}, {"activation": "tanh"}, {"bias": 1.0}, {"rate": 0.2}]
)
def test_model_changed_outside_its_file_raises(user_settings, change):
    directory = write_config(Engine(1).prepare(user_settings))
    Path("options.json").write_text(json.dumps(OPTIONS | change))
    with pytest.raises(ValueError, match="model's fingerprint"):
        Engine(1).train(user_settings, directory)


def test_schedule_without_config_is_identified_by_model_file(user_settings):
    fingerprints = set()
    for rate in (0.1, 0.2):
        schedule = "class Schedule(keras.optimizers.schedules.LearningRateSchedule):\n"
        schedule += f"    def __call__(self, step): return {rate}\n"
        source = MODEL_SOURCE.replace('options["rate"]', "Schedule()") + schedule
        Path("network.py").write_text(source)
        fingerprints.add(Engine(1).prepare(user_settings).model_fingerprint)
    assert len(fingerprints) == 2


def test_format_3_run_of_user_model_resumes(user_settings):
    engine = Engine(1, quiet=True)
    file_hash = hashlib.sha256(Path("network.py").read_bytes()).hexdigest()[:16]
    job = engine.prepare(user_settings)
    directory = write_config(job, format_version=3, model_fingerprint=file_hash)
    assert engine.train(user_settings).path == directory
    assert engine.train(user_settings).path == directory  # Its config is now in the new format.
    Path("network.py").write_text(MODEL_SOURCE.replace("255", "128"))
    with pytest.raises(ValueError, match="model's fingerprint"):
        engine.train(user_settings, directory)


@pytest.mark.parametrize(
    ("changes", "extra_step", "names_directory", "is_restored"),
    [
        ({"format_version": 3}, "flip", False, True),
        ({"format_version": 3}, "cutout", False, False),
        ({"format_version": 3}, "cutout", True, True),
        ({}, "flip", False, False),
    ],
)
def test_unset_augmentation_takes_released_value(
    tiny_settings, tmp_path, monkeypatch, changes, extra_step, names_directory, is_restored
):
    monkeypatch.chdir(tmp_path)
    engine, settings = Engine(1), tiny_settings.replace(augmentation=None)
    default = engine.prepare(settings).config.augmentation
    stored = tuple(sorted(set(default) ^ {extra_step}))
    directory = write_config(engine.prepare(settings.replace(augmentation=stored)), **changes)
    job = engine.prepare(settings, directory if names_directory else None)
    assert job.config.augmentation == (stored if is_restored else default)
