import shutil

import numpy as np
import pytest
import tensorflow as tf

from fvr_keras.training import callbacks
from fvr_keras.training.callbacks import CheckpointCallback
from fvr_keras.training.engine import Engine
from fvr_keras.training.run import Run

pytestmark = pytest.mark.usefixtures("small_networks", "skip_saved_model")


@pytest.fixture(scope="module")
def noisy_settings(tiny_settings):
    """Random training labels make the validation score peak early."""
    changes = {"label_noise": 1.0, "validation_fraction": 0.3, "dropout": 0.2, "calibrate": False}
    return tiny_settings.replace(epochs=12, ema=0.5, early_stopping=3, metric="accuracy", **changes)


def read_weights(directory):
    with np.load(directory / "checkpoint.npz") as stored:
        return {name: stored[name] for name in stored if name.startswith("network/")}


def test_ema_saves_average_with_matching_batch_norm_statistics(
    tiny_settings, tmp_path, monkeypatch
):
    settings = tiny_settings.replace(epochs=4, batch_size=64, augmentation=(), calibrate=False)
    engine, kernels = Engine(1, quiet=True), []

    def record_kernel(self, epoch, logs=None):
        kernels.append(self.model.network.get_weights()[0])
        save_epoch(self, epoch, logs)

    save_epoch = CheckpointCallback.on_epoch_end
    with monkeypatch.context() as patch:
        patch.setattr(CheckpointCallback, "on_epoch_end", record_kernel)
        engine.run_trial(settings, tmp_path / "plain")
    run = engine.train(settings.replace(ema=0.75), tmp_path / "ema")
    np.testing.assert_equal(read_weights(run.path), read_weights(tmp_path / "plain"))

    model = run.model()
    expected_kernel = np.average(kernels, axis=0, weights=[27, 9, 12, 16])  # One step per epoch.
    np.testing.assert_allclose(model.get_weights()[0], expected_kernel, atol=1e-6)
    images = run.dataset().train.read(slice(None))[0].astype("float32")
    maps = tf.nn.conv2d(images / 64 - 2, expected_kernel.astype("float32"), 1, "SAME").numpy()
    moving_variance = model.get_layer("feature_map").moving_variance
    np.testing.assert_allclose(moving_variance, maps.var(axis=(0, 1, 2)), rtol=1e-4)


def test_early_stopping_restores_best_epoch_and_resumes_exactly(
    noisy_settings, read_checkpoint, tmp_path, monkeypatch
):
    engine = Engine(2, quiet=True)
    scores = engine.run_trial(noisy_settings, tmp_path / "uninterrupted")
    history = Run.read(tmp_path / "uninterrupted").history
    best_index = np.lexsort((history["val_nll"], np.negative(history["val_accuracy"])))[0]
    assert len(history["epoch"]) == best_index + 1 + 3 < 12
    assert scores["nll"] == pytest.approx(history["val_nll"][best_index], rel=1e-6)

    def raise_interrupt(self, epoch, logs=None):
        if epoch == best_index + 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(callbacks, "_CHECKPOINT_TIME_FRACTION", np.inf)
        patch.setattr(CheckpointCallback, "on_epoch_begin", raise_interrupt)
        engine.run_trial(noisy_settings, tmp_path / "resumed")
    shutil.copytree(tmp_path / "uninterrupted", tmp_path / "stopped")
    (tmp_path / "stopped/validation.json").unlink()
    for name in ("resumed", "stopped"):
        assert engine.run_trial(noisy_settings, tmp_path / name) == scores
        np.testing.assert_array_equal(
            read_checkpoint(tmp_path / name), read_checkpoint(tmp_path / "uninterrupted")
        )


def test_early_stopping_without_validation_split_raises(noisy_settings, tmp_path):
    with pytest.raises(ValueError, match="early_stopping needs a validation split"):
        Engine().train(noisy_settings.replace(validation_fraction=0), tmp_path / "run")
    assert not (tmp_path / "run").exists()
