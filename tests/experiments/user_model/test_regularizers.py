import itertools

import keras
import numpy as np
import pytest
from keras import layers
from scipy.optimize import minimize_scalar
from scipy.special import softmax
from sklearn.metrics import brier_score_loss, log_loss

import fvr_keras as fvr
from fvr_keras.experiments.user_model.cross_validation import Folds
from fvr_keras.experiments.user_model.variant import Variant
from fvr_keras.internal.array_data import Examples
from fvr_keras.training.regularizers.calibrated_losses import compute_calibrated_losses

RNG = np.random.default_rng(0)
X = RNG.normal(size=(100, 4)).astype("float32")
Y = X[:, :3].argmax(axis=1)


def build_model(units=3, activation="softmax", loss="sparse_categorical_crossentropy"):
    hidden = [layers.Dense(32, "relu"), layers.Dropout(0.1), layers.Dense(32, "relu")]
    model = keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(units, activation)])
    model.compile(keras.optimizers.Adam(0.03), loss, metrics=["accuracy"])
    return model


def apply_method(method, build=build_model, arguments=None):
    return Variant.from_method(build, method).build_model(0, Examples(X[:2]), arguments or {})


def test_compare_applies_combined_methods(tmp_path):
    method = "weight_decay:0.2+dropout:0.3+label_smoothing:0.2+early_stopping:2+ema:0.5+fvr"
    comparison = fvr.compare(build_model, X, Y, methods=["baseline", method], seeds=2, epochs=3)
    comparison.model(method).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert [layer.rate for layer in model.layers if isinstance(layer, layers.Dropout)] == [0.3, 0.3]
    assert (model.optimizer.weight_decay, model.optimizer.ema_momentum) == (0.2, 0.5)
    assert model.loss.get_config()["label_smoothing"] == 0.2
    assert np.mean(model.predict(X, verbose=0).argmax(axis=1) == Y) > 0.6


@pytest.mark.parametrize("is_binary", [False, True])
def test_label_smoothing_matches_its_definition(is_binary):
    arguments = (1, "sigmoid", "binary_crossentropy") if is_binary else ()
    model = apply_method("label_smoothing:0.2", lambda: build_model(*arguments))
    labels, probabilities = Y % 2 if is_binary else Y, np.array(model(X))
    if is_binary:
        probabilities = np.hstack([1 - probabilities, probabilities])
    class_count = probabilities.shape[1]
    targets = 0.8 * np.eye(class_count)[labels] + 0.2 / class_count
    expected = -(targets * np.log(probabilities)).sum(axis=1).mean()
    assert model.evaluate(X, labels, verbose=0)[0] == pytest.approx(expected, rel=1e-4)


def test_early_stopping_holds_out_training_rows_and_restores_best_epoch():
    folds = Folds(X, RNG.integers(0, 3, 100), None, None, {"epochs": 100, "verbose": 0})
    arguments = folds.get_fit_arguments(None, stops_early=True)
    model = apply_method("early_stopping:3+ema:0.5", arguments=arguments)
    (callback,) = arguments["callbacks"]
    held_out = Examples(*callback.validation)
    rows = np.concatenate([arguments["x"], held_out.x])
    assert (len(arguments["x"]), len(np.unique(rows, axis=0))) == (86, 100)
    assert len(model.fit(**arguments).epoch) == callback.best_epoch + 4 < 100
    losses = compute_calibrated_losses(model, [held_out], [model(held_out.x)])
    assert losses.log_loss == pytest.approx(callback.best, rel=1e-4)


def test_early_stopping_on_a_stream_is_refused_before_training(tmp_path):
    options = {"methods": ["baseline", "early_stopping"], "steps_per_epoch": 1, "test": (X, Y)}
    with pytest.raises(ValueError, match="early_stopping needs `validation_data`"):
        fvr.compare(build_model, itertools.repeat((X, Y)), **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("scale", [0.1, 1, 10])
def test_calibrated_loss_does_not_depend_on_confidence(scale):
    labels = np.arange(3000) % 3
    logits = np.eye(3)[labels] * 2 + np.random.default_rng(0).normal(size=(3000, 3))
    expected = minimize_scalar(lambda t: log_loss(labels, softmax(logits / t, 1)), bounds=(0.1, 2))
    model = build_model(3, None, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    losses = compute_calibrated_losses(model, [Examples(logits, labels)], [scale * logits])
    probabilities = softmax(logits / expected.x, 1)
    assert losses.brier_score == pytest.approx(brier_score_loss(labels, probabilities), rel=1e-2)
    assert losses.log_loss == pytest.approx(expected.fun, rel=1e-3)
    assert losses.temperature == pytest.approx(scale * expected.x, rel=0.02)


class SubclassedModel(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(1)
        self.compile("adam", "mse")

    def call(self, inputs):
        return self.dense(inputs)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("dropout", "dropout needs a Functional or Sequential model"),
        ("label_smoothing", "label_smoothing needs a Keras cross-entropy"),
        ("ema:1.5", "ema must be in"),
        ("weight_decay:-1", "weight_decay must be"),
        ("early_stopping:0.5", "whole number"),
    ],
)
def test_inapplicable_method_is_refused_before_training(method, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        fvr.compare(lambda: SubclassedModel(), X, X[:, :1], methods=["baseline", method])
    assert not list(tmp_path.iterdir())
