import errno
import json
import shutil
from pathlib import Path

import filelock
import keras
import numpy as np
import pytest
from scipy.special import log_softmax
from scipy.stats import binomtest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fvr_keras.data import Dataset, Split
from fvr_keras.training import checkpoint
from fvr_keras.training.callbacks import CheckpointCallback
from fvr_keras.training.engine import Engine
from fvr_keras.training.job import Job
from fvr_keras.training.methods import apply_method
from fvr_keras.training.run import Run
from fvr_keras.training.settings import Settings


@pytest.fixture(scope="module")
def engine():
    return Engine(quiet=True)


@pytest.fixture(scope="module")
def run(engine, tiny_settings, tmp_path_factory):
    return engine.train(tiny_settings, tmp_path_factory.mktemp("run"))


@pytest.fixture
def unfinished_directory(run, tmp_path):
    shutil.copytree(run.path, tmp_path / "run")
    (tmp_path / "run/metrics.json").unlink()
    return tmp_path / "run"


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def interrupt_after_first_epoch(monkeypatch):
    def raise_interrupt(self, epoch, logs=None):
        if epoch == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(CheckpointCallback, "on_epoch_begin", raise_interrupt)


def test_tensorboard_logs_match_history(run):
    logged = {}
    for directory, prefix in [("train", ""), ("validation", "val_")]:
        events = EventAccumulator(str(run.path / "logs" / directory)).Reload()
        for tag in events.Tags()["scalars"]:
            assert [scalar.step for scalar in events.Scalars(tag)] == [0, 1]
            values = [scalar.value for scalar in events.Scalars(tag)]
            logged[prefix + tag.removeprefix("epoch_")] = pytest.approx(values)
    assert run.history == logged | {"epoch": [1, 2]}
    assert {"loss", "learning_rate", "val_accuracy"} <= set(logged)


def test_saved_model_reproduces_run_metrics(run, images_npz):
    data, run = np.load(images_npz), Run.open(run.path)
    logits = run.model().predict_on_batch(data["x_test"].astype("float32"))
    nll = -log_softmax(logits, axis=1)[np.arange(21), data["y_test"]].mean()
    assert run.metrics["accuracy"] == np.mean(logits.argmax(1) == data["y_test"]) > 0.9
    assert run.metrics["nll"] == pytest.approx(nll, rel=1e-4)
    interval = binomtest(round(21 * run.metrics["accuracy"]), 21).proportion_ci(method="wilson")
    assert (run.metrics["low"], run.metrics["high"]) == pytest.approx(interval)
    assert run.history["epoch"] == [1, 2]
    assert list(run.path.glob("logs/train/events.*"))


def test_temperature_requires_enough_validation_examples(
    engine, tiny_settings, images_npz, tmp_path
):
    few = tiny_settings.replace(fraction=0.3)
    with pytest.warns(UserWarning, match="too few to fit a temperature"):
        assert engine.train(few, tmp_path / "few").metrics["temperature"] == 1
    run = engine.train(tiny_settings.replace(validation_fraction=0.5), tmp_path / "enough")
    data = np.load(images_npz)
    logits = run.model().predict_on_batch(data["x_test"].astype("float32"))
    nll = -log_softmax(logits, axis=1)[np.arange(21), data["y_test"]].mean()
    assert run.metrics["uncalibrated_nll"] != run.metrics["nll"] == pytest.approx(nll, rel=1e-4)


@pytest.mark.usefixtures("small_networks")
def test_mixed_precision_metrics_match_float32_model(tiny_settings, images_npz, tmp_path):
    run = Engine(quiet=True).train(tiny_settings.replace(precision="mixed_bfloat16"), tmp_path)
    data = np.load(images_npz)
    logits = run.model().predict_on_batch(data["x_test"].astype("float32"))
    nll = -log_softmax(logits, axis=1)[np.arange(21), data["y_test"]].mean()
    assert run.metrics["nll"] == pytest.approx(nll, rel=1e-4)


def test_reused_step_matches_fresh_step(run, engine, tiny_settings, read_checkpoint, tmp_path):
    engine.run_trial(tiny_settings.replace(seed=1, gamma=0.5), tmp_path / "other")
    engine.run_trial(tiny_settings, tmp_path / "again")
    np.testing.assert_array_equal(read_checkpoint(tmp_path / "again"), read_checkpoint(run.path))
    assert not np.array_equal(read_checkpoint(tmp_path / "other"), read_checkpoint(run.path))


def test_test_labels_do_not_affect_training(
    engine, tiny_settings, images_npz, read_checkpoint, tmp_path
):
    run = engine.train(
        tiny_settings := tiny_settings.replace(validation_fraction=0.5), tmp_path / "right"
    )
    data = dict(np.load(images_npz))
    np.savez(tmp_path / "wrong.npz", **data | {"y_test": (data["y_test"] + 1) % 3})
    other = Engine(quiet=True).train(
        tiny_settings.replace(data=str(tmp_path / "wrong.npz")), tmp_path / "r"
    )
    np.testing.assert_array_equal(read_checkpoint(other.path), read_checkpoint(run.path))
    assert other.metrics["temperature"] == run.metrics["temperature"] != 1


def test_label_noise_affects_only_training_split(engine, tiny_settings):
    clean, noisy = (
        engine.prepare(tiny_settings.replace(label_noise=fraction)).dataset for fraction in (0, 1)
    )
    assert not np.array_equal(noisy.train.labels, clean.train.labels)
    np.testing.assert_array_equal(noisy.validation.labels, clean.validation.labels)
    np.testing.assert_array_equal(noisy.test.labels, clean.test.labels)


def test_methods_share_initial_weights(engine, tiny_settings):
    with_dropout, without_dropout = (
        engine.compile(
            engine.prepare(tiny_settings.replace(dropout=rate))
        ).objective.network.get_weights()
        for rate in (0.1, 0.0)
    )
    for actual, other in zip(with_dropout, without_dropout, strict=True):
        np.testing.assert_array_equal(actual, other)


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("fvr+dropout+vat+bc_plus+l1", {}),
        ("fvr+ddc+label_smoothing", {"optimizer": "adamw", "precision": "mixed_float16"}),
    ],
)
def test_methods_resume_exactly_and_keep_penalty(
    engine, tiny_settings, read_checkpoint, tmp_path, monkeypatch, method, changes
):
    settings = apply_method(tiny_settings.replace(test_data=tiny_settings.data, **changes), method)
    engine.run_trial(settings, tmp_path / "uninterrupted")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after_first_epoch(patch)
        engine.run_trial(settings, tmp_path / "resumed")
    engine.run_trial(settings.replace(gamma=0), tmp_path / "off")
    engine.run_trial(settings, tmp_path / "resumed")
    np.testing.assert_array_equal(
        read_checkpoint(tmp_path / "resumed"), read_checkpoint(tmp_path / "uninterrupted")
    )
    assert (
        np.abs(read_checkpoint(tmp_path / "off") - read_checkpoint(tmp_path / "uninterrupted"))[
            :100
        ].max()
        > 1e-6
    )
    assert keras.config.dtype_policy().name == "float32"


def test_ddc_target_domain_has_no_labels(engine, tiny_settings):
    job = engine.prepare(tiny_settings.replace(ddc=0.25, test_data=tiny_settings.data))
    assert len(job.target_domain) == 45
    assert not job.target_domain.targets.any()


def test_finished_run_is_not_modified(run, engine, tiny_settings):
    before = read_files(run.path)
    assert engine.train(tiny_settings, run.path).metrics == run.metrics
    assert read_files(run.path) == before


def test_changed_settings_or_data_raise(run, engine, tiny_settings):
    before = read_files(run.path)
    with pytest.raises(ValueError, match=r"gamma was auto, now 0\.1; epochs was 2, now 3"):
        engine.train(tiny_settings.replace(epochs=3, gamma=0.1), run.path)
    with pytest.raises(ValueError, match="fingerprint was"):
        engine.train(tiny_settings.replace(data="digits"), run.path)
    assert read_files(run.path) == before


def test_missing_stored_setting_takes_default(run, engine, tiny_settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    directory = shutil.copytree(run.path, Path("saved_models/pictures-mlp_8-000000"))
    config = json.loads((directory / "config.json").read_text())
    del config["settings"]["label_smoothing"]
    (directory / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"label_smoothing was 0\.0, now 0\.5"):
        engine.train(tiny_settings.replace(label_smoothing=0.5), directory)
    assert engine.train(tiny_settings).path == directory


def test_job_accepts_custom_data_and_network(engine, tmp_path):
    def build_network(settings, source, statistics):
        inputs = keras.Input(source.input_shape)
        features = keras.layers.Dense(7, "tanh", name="features")(inputs)
        return keras.Model(inputs, keras.layers.Dense(2, name="logits")(features))

    points = np.random.default_rng(0).normal(size=(200, 3)).astype("float32")
    original = Split.whole(points, (points[:, 0] > 0).astype(int))
    source = Dataset(
        "signs", ("no", "yes"), original.subset(slice(150)), original.subset(slice(150, 200))
    )
    run = engine.train(
        Job(Settings("signs", epochs=8), source, build_network, engine.devices), tmp_path
    )
    assert run.model().get_layer("features").units == 7
    assert run.metrics["accuracy"] > 0.9


@pytest.mark.parametrize("name", ["notes.txt", "config.json"])
def test_directory_with_foreign_files_raises(engine, tiny_settings, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(FileExistsError, match=name):
        engine.train(tiny_settings, tmp_path)
    assert read_files(tmp_path) == {tmp_path / name: b"{}"}


def test_unknown_model_creates_no_directory(engine, tiny_settings, tmp_path):
    with pytest.raises(ValueError, match="resnet18"):
        engine.train(tiny_settings.replace(model="resnet19"), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_locked_directory_raises(engine, tiny_settings, unfinished_directory):
    with (
        filelock.FileLock(unfinished_directory / ".fvr-lock"),
        pytest.raises(OSError, match="is using"),
    ):
        engine.train(tiny_settings, unfinished_directory)


@pytest.mark.parametrize("damage", ["truncated", "corrupted", "empty"])
def test_damaged_checkpoint_raises_and_is_kept(engine, tiny_settings, unfinished_directory, damage):
    path = unfinished_directory / "checkpoint.npz"
    original = path.read_bytes()
    damaged = {
        "truncated": original[:999],
        "corrupted": original[:999] + b"\x7f" * 9 + original[1008:],
        "empty": b"",
    }
    path.write_bytes(damaged[damage])
    with pytest.raises(ValueError, match=r"checkpoint\.npz is damaged"):
        engine.train(tiny_settings, unfinished_directory)
    assert path.read_bytes() == damaged[damage]


def test_full_disk_keeps_previous_checkpoint(unfinished_directory, monkeypatch):
    def raise_disk_full(path, *args, **kwargs):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    before = read_files(unfinished_directory)
    monkeypatch.setattr(np, "savez", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        checkpoint.save_checkpoint(unfinished_directory / "checkpoint.npz", {}, [])
    assert read_files(unfinished_directory) == before


def test_non_finite_loss_keeps_last_checkpoint(
    engine, tiny_settings, read_checkpoint, tmp_path, monkeypatch
):
    def assign_nan_bias(self, epoch, logs=None):
        if epoch == 1:
            self.model.network.get_layer("logits").bias.assign(np.full(3, np.nan))

    monkeypatch.setattr(CheckpointCallback, "on_epoch_begin", assign_nan_bias)
    with pytest.raises(FloatingPointError, match=r"nan in epoch 2.*checkpoint is kept"):
        engine.train(tiny_settings, tmp_path)
    assert np.isfinite(read_checkpoint(tmp_path)).all()
    with pytest.raises(ValueError, match="not finished"):
        Run.open(tmp_path)


@pytest.mark.parametrize(("version", "message"), [(99, "newer"), (2, "release.*Received: 2")])
def test_unsupported_format_raises(run, tmp_path, version, message):
    (tmp_path / "config.json").write_text(json.dumps(run.config | {"format_version": version}))
    with pytest.raises(ValueError, match=message):
        Run.open(tmp_path)


@pytest.mark.usefixtures("small_networks")
def test_ddc_control_updates_batch_norm_with_target_inputs(tiny_settings, tmp_path):
    with np.load(tiny_settings.data) as arrays:
        dark = {name: values // 8 if "x_" in name else values for name, values in arrays.items()}
    np.savez(tmp_path / "dark.npz", **dark)
    engine, means = Engine(quiet=True), []
    for method in ("baseline", "ddc:0"):
        settings = tiny_settings.replace(test_data=str(tmp_path / "dark.npz"), learning_rate=1e-9)
        job = engine.prepare(apply_method(settings, method))
        engine.run_trial(job, tmp_path / method[:3])
        compiled = engine.compile(job)
        means.append(compiled.objective.network.get_layer("feature_map").moving_mean.numpy())
        assert Run.read(tmp_path / method[:3]).history["penalty"] == [0, 0]
    assert np.abs(means[0] - means[1]).max() > 0.1
    assert job.create_batches(job.target_domain, compiled.statistics).batch(0)[0].max() < 32
