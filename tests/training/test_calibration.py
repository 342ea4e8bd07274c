"""Calibration on out-of-fold predictions."""

import numpy as np
import pytest
from scipy.special import log_softmax

from fvr_keras.training import compilation
from fvr_keras.training.calibration import calibrate_result
from fvr_keras.training.engine import Engine
from fvr_keras.training.evaluation import TrainingResult
from fvr_keras.training.settings import Settings


def write_data(path, train_count, labels=None):
    """Writes two overlapping classes, with enough noise features for a network to memorize them."""
    labels = np.arange(train_count + 1000) % 2 if labels is None else labels
    x = np.random.default_rng(0).normal(size=(len(labels), 30)).astype("float32")
    x[:, :3] += labels[:, None]
    x_test, x_train, y_test, y_train = x[:1000], x[1000:], labels[:1000], labels[1000:]
    np.savez(path, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
    return str(path)


def record_training_labels(settings):
    """Returns the training labels of each fold that calibration trains."""
    job, training_labels = Engine(1).prepare(settings), []

    def predict(split):
        yield np.eye(job.dataset.num_classes)[split.labels] * 2, split.labels

    def retrain(train, title):
        training_labels.append(train.labels)
        return TrainingResult(predict, None)

    calibrate_result(job, TrainingResult(predict, None, retrain=retrain))
    return training_labels


@pytest.fixture(scope="module")
def small_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("small_run")
    data = write_data(directory / "data.npz", 100)
    settings = Settings(data, "mlp:32", gamma=0.0, epochs=40, precision="mixed_bfloat16")
    settings = settings.replace(optimizer="adamw", learning_rate=0.05)  # Makes it overconfident.
    engine = Engine(1, quiet=True)
    engine.compile(engine.prepare(settings))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.delattr(compilation, "compile_objective")  # The folds must reuse the trace.
        return engine.train(settings, directory / "run")


def test_100_examples_are_calibrated(small_run):
    metrics = small_run.metrics
    assert metrics["ece"] < metrics["uncalibrated_ece"] - 0.05
    assert metrics["nll"] < metrics["uncalibrated_nll"] / 2


def test_scores_and_export_are_those_of_the_full_model(small_run):
    with np.load(small_run.path / "checkpoint.npz") as checkpoint:
        (expected,) = (
            values
            for name, values in checkpoint.items()
            if name.startswith("network/logits/kernel")
        )
    model, data = small_run.model(), np.load(small_run.settings.data)
    kernel = model.get_layer("logits").kernel * small_run.metrics["temperature"]
    np.testing.assert_allclose(kernel, expected, rtol=1e-5)
    log_probabilities = log_softmax(model.predict_on_batch(data["x_test"]), axis=1)
    nll = -log_probabilities[np.arange(1000), data["y_test"]].mean()
    assert small_run.metrics["nll"] == pytest.approx(nll, rel=1e-4)


@pytest.mark.parametrize(
    ("train_count", "options", "expected_sizes"),
    [
        (100, {}, [60, 60]),
        (180, {}, [108]),
        (200, {}, []),
        (100, {"calibrate": False}, []),
        (100, {"validation_fraction": 0}, []),
    ],
)
def test_at_most_two_folds_are_trained(tmp_path, train_count, options, expected_sizes):
    settings = Settings(write_data(tmp_path / "data.npz", train_count), **options)
    assert list(map(len, record_training_labels(settings))) == expected_sizes


def test_every_fold_trains_on_every_class(tmp_path):
    labels = np.append(np.arange(1090) % 2, [2, 3, 4, 5, 6, 6])
    folds = record_training_labels(Settings(write_data(tmp_path / "data.npz", 96, labels)))
    assert [set(fold) for fold in folds] == [set(range(7))] * 2


def test_warm_start_holds_out_only_new_examples(small_run, tmp_path):
    settings = Settings(write_data(tmp_path / "data.npz", 160), start=str(small_run.path))
    train_count = len(Engine(1).prepare(settings).dataset.train)
    held_out_counts = [train_count - len(fold) for fold in record_training_labels(settings)]
    assert 30 <= sum(held_out_counts) <= 40  # Two thirds of the 60 new examples, less validation.
