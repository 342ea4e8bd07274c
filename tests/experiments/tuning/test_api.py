import os
import subprocess
import sys

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers
from sklearn.metrics import log_loss

import fvr_keras as fvr

RNG = np.random.default_rng(0)
X = RNG.normal(size=(1320, 4)).astype("float32")
Y = np.where(RNG.random(1320) < 0.3, RNG.integers(0, 3, 1320), X[:, :3].argmax(axis=1))
TRAIN, TEST = (X[:320], Y[:320]), (X[320:], Y[320:])


def build_classifier():
    model = keras.Sequential(
        [keras.Input((4,)), layers.Dense(16, "relu"), layers.Dense(3, "softmax")]
    )
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def build_linear_model():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


@pytest.fixture(scope="module")
def tuning(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("tuning")
    return fvr.tune(
        build_classifier, *TRAIN, epochs=8, max_trials=4, test=TEST, out=output_directory
    )


def test_winner_beats_undertrained_model_on_test_data(tuning):
    accuracy = np.mean(tuning.model().predict(TEST[0], verbose=0).argmax(axis=1) == TEST[1])
    assert tuning.results["test_scores"]["tuned"] == pytest.approx(accuracy)
    assert accuracy > tuning.results["test_scores"]["default"] + 0.05
    assert tuning.hyperparameters["learning_rate"] > 0.001


def test_model_is_calibrated_and_reloads(tuning, tmp_path):
    tuning.model().save(tmp_path / "model.keras")
    probabilities = keras.saving.load_model(tmp_path / "model.keras").predict(TEST[0], verbose=0)
    assert abs(fvr.analysis.fit_temperature(probabilities, TEST[1]) - 1) < 0.25
    assert log_loss(TEST[1], probabilities) < 0.9
    fvr.export(tuning.model(), tmp_path / "exported")
    assert (tmp_path / "exported/saved_model.pb").is_file()


def test_printed_code_trains_an_equally_good_model(tuning):
    variables = {"build": build_classifier, "keras": keras, "fvr": fvr, "x": X[:320], "y": Y[:320]}
    exec(tuning.results["code"], variables)
    accuracy = variables["model"].evaluate(*TEST, verbose=0)[1]
    assert accuracy == pytest.approx(tuning.results["test_scores"]["tuned"], abs=0.04)


def test_resume_reuses_trials_and_test_data_chooses_nothing(tuning):
    options = {"epochs": 8, "max_trials": 4, "out": tuning.directory, "resume": True}
    resumed = fvr.tune(build_classifier, *TRAIN, **options)
    assert resumed.results["trials"] == tuning.results["trials"]
    assert resumed.hyperparameters == tuning.hyperparameters
    for actual, expected in zip(resumed.model().weights, tuning.model().weights, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    with pytest.raises(ValueError, match="other settings"):
        fvr.tune(build_classifier, *TRAIN, **options | {"epochs": 9})


def test_methods_find_known_optimal_gamma():
    # Least squares with gamma * V shrinks the slope by 1 + gamma, and the validation slope is 0.5.
    options = {"methods": ["fvr_logits:1", "fvr_logits:4"], "seeds": 1, "epochs": 2}
    validation = X[500:600], X[500:600, :1] / 2
    result = fvr.tune(
        build_linear_model, X[:500], X[:500, :1], validation_data=validation, **options
    )
    assert (result.gamma, result.sites, result.results["clear"]) == (1, ("logits",), True)
    assert result.results["method"] == "fvr_logits:1"
    assert result.attach(build_linear_model()).layers[-1].gamma == 1
    assert result.model().get_weights()[0][0, 0] == pytest.approx(0.5, abs=0.05)


def test_subclassed_model_with_callback_uses_fit(capsys):
    class Network(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(1)

        def call(self, inputs):
            return self.dense(inputs)

    def build():
        model = Network()
        model.compile(keras.optimizers.SGD(0.001), "mse")
        return model

    options = {"space": {"learning_rate": [0.1], "ema": 0, "weight_decay": [0, 50]}, "seeds": 1}
    callbacks = [keras.callbacks.CSVLogger("log.csv")]
    result = fvr.tune(build, X[:200], X[:200, :1], epochs=3, callbacks=callbacks, **options)
    assert result.hyperparameters == {
        "learning_rate": 0.1,
        "weight_decay": 0,
        "ema": 0,
        "epochs": 3,
    }
    assert result.model().evaluate(X, X[:, :1], verbose=0) < 0.05
    assert len(list(result.directory.glob("trials/*/*/callbacks/log.csv"))) == 3
    output = capsys.readouterr().out
    for name in ("gamma", "dropout", "label_smoothing"):
        assert f"Not searching {name}" in output


def test_data_frame_with_string_column_and_labels():
    frame = pd.DataFrame({"size": X[:200, 0], "color": np.where(X[:200, 1] > 0, "red", "blue")})

    dtypes = {"size": "float32", "color": "string"}

    def build():
        inputs = {name: keras.Input((1,), dtype=dtype, name=name) for name, dtype in dtypes.items()}
        color = layers.StringLookup(vocabulary=["red", "blue"], output_mode="one_hot")
        features = layers.Concatenate()([inputs["size"], color(inputs["color"])])
        model = keras.Model(inputs, layers.Dense(1, "sigmoid")(layers.Dense(8, "relu")(features)))
        model.compile(keras.optimizers.Adam(0.03), "binary_crossentropy", metrics=["auc"])
        return model

    labels = np.where(frame["color"] == "red", "ripe", "green")
    options = {"class_weight": {"green": 1, "ripe": 2}, "epochs": 3, "max_trials": 2}
    result = fvr.tune(build, frame, labels, **options)
    assert result.class_names == list(result.model().class_names) == ["green", "ripe"]
    assert result.results["score"] > 0.95
    variables = {"build": build, "keras": keras, "np": np, "fvr": fvr, "tuning": result}
    variables |= {"x": frame, "y": labels}
    exec(result.results["code"], variables)
    assert np.mean((variables["model"](variables["x"])[:, 0] > 0.5) == (labels == "ripe")) > 0.9


def test_fit_trials_are_scored_with_the_total_loss_as_built():
    def build():
        inputs = keras.Input((4,))
        heads = [layers.Dense(3, "softmax")(inputs), layers.Dense(1)(inputs)]
        model = keras.Model(inputs, heads)
        losses = [keras.losses.SparseCategoricalCrossentropy(label_smoothing=0.3), "mse"]
        model.compile(keras.optimizers.SGD(1e-9), losses, metrics=[["accuracy"], ["mae"]])
        return model

    targets = [Y[:100], X[:100, :1]]
    options = {"methods": ["label_smoothing:0"], "seeds": 1, "epochs": 1, "steps_per_epoch": 1}
    result = fvr.tune(build, X[100:200], targets, validation_data=(X[:100], targets), **options)
    expected = result.model().evaluate(X[:100], targets, verbose=0)[0]
    assert result.results["metric"] == "loss"
    assert [trial["score"] for trial in result.results["trials"]] == pytest.approx([expected] * 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": {"momentum": 0.9}}, "keys of `space`"),
        ({"space": {"ema": [0.9, 1.5]}}, r"ema must be in \[0, 1\)"),
        ({"space": {"label_smoothing": 0.1}}, "label_smoothing, which cannot apply"),
        ({"space": {"sites": "features"}}, "only site is 'logits'"),
        ({"methods": ["dropout"]}, "'dropout' cannot apply"),
        ({"epochs": 0}, "positive integer"),
        ({"validation_data": (X[:2], X[:2, :1])}, "20 or more held-out examples"),
    ],
)
def test_invalid_arguments_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        fvr.tune(build_linear_model, X[100:200], X[100:200, :1], **options)


def test_tune_runs_on_jax():
    pytest.importorskip("jax")
    script = f"""
import sys
sys.modules["tensorflow"] = None
import runpy, fvr_keras as fvr
from keras import Input, Sequential, layers
module = runpy.run_path({__file__!r})
tuning = fvr.tune(module["build_classifier"], *module["TRAIN"], epochs=8, max_trials=3)
assert tuning.model().evaluate(*module["TEST"], verbose=0)[1] > 0.7

def build_convolutional():
    dense = module["build_classifier"]()
    width = dense.input_shape[1]
    front = [layers.Reshape((width, 1)), layers.Conv1D(1, 1, kernel_initializer="ones")]
    model = Sequential([Input((width,)), *front, layers.Flatten(), *dense.layers])
    model.compile("adam", dense.loss, metrics=["accuracy"])
    return model

tuning = fvr.tune(build_convolutional, *module["TRAIN"], epochs=8, max_trials=3)
assert tuning.model().evaluate(*module["TEST"], verbose=0)[1] > 0.7
fvr.compare(
    module["build_classifier"], *module["TRAIN"], methods=["ema+early_stopping"], seeds=1, epochs=2
)
"""
    environment = os.environ | {"KERAS_BACKEND": "jax", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
