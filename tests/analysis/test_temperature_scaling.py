import hypothesis
import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import strategies
from keras import layers
from scipy.optimize import minimize_scalar
from scipy.special import expit, softmax

import fvr_keras as fvr
from fvr_keras.analysis.temperature_scaling import apply_temperature

RNG = np.random.default_rng(0)
X = RNG.normal(size=(3000, 3)).astype("float32")
# The true logits are 3 times the logits of the models below.
SOFTMAX_TRUTH, SIGMOID_TRUTH = softmax(3 * X, axis=1), expit(3 * X)
CLASSES = (RNG.random((3000, 1)) > SOFTMAX_TRUTH.cumsum(axis=1)).sum(axis=1)
BINARY_LABELS = (RNG.random(X.shape) < SIGMOID_TRUTH).astype("float32")


def build_model(activation, *output_layers, units=3, loss=None):
    head = layers.Dense(units, activation, kernel_initializer="identity", name="head")
    inputs = x = keras.Input((3,))
    for layer in (head, *output_layers):
        x = layer(x)
    model = keras.Model(inputs, x)
    if loss:
        model.compile("sgd", loss)
    return model


class Subclassed(keras.Model):
    def __init__(self, output_activation):
        super().__init__()
        self.output_activation = output_activation

    def call(self, x):
        return self.output_activation(x)


BINARY_LOSS = keras.losses.BinaryCrossentropy(from_logits=True)
CASES = {
    "softmax": (lambda: fvr.attach(build_model("softmax")), CLASSES, SOFTMAX_TRUTH),
    "one-hot": (lambda: build_model(None, layers.Softmax()), np.eye(3)[CLASSES], SOFTMAX_TRUTH),
    "logits": (lambda: build_model(None), CLASSES[:, None], 3 * X),
    "one sigmoid": (
        lambda: build_model("sigmoid", units=1),
        BINARY_LABELS[:, 0],
        SIGMOID_TRUTH[:, :1],
    ),
    "many sigmoids": (lambda: build_model("sigmoid"), BINARY_LABELS, SIGMOID_TRUTH),
    "binary logits": (lambda: build_model(None, loss=BINARY_LOSS), BINARY_LABELS, 3 * X),
    "subclassed softmax": (lambda: Subclassed(keras.ops.softmax), CLASSES, SOFTMAX_TRUTH),
    "subclassed sigmoid": (lambda: Subclassed(keras.ops.sigmoid), BINARY_LABELS, SIGMOID_TRUTH),
}


@pytest.mark.parametrize(("build", "y", "expected"), CASES.values(), ids=CASES)
def test_calibrate_recovers_true_probabilities_and_exports(build, y, expected, tmp_path):
    model = build()
    before = model.predict_on_batch(X)
    calibrated = fvr.calibrate(model, X, y)
    after = calibrated.predict_on_batch(X)
    assert np.abs(after - expected).mean() < 0.1 * np.abs(before - expected).mean()
    np.testing.assert_array_equal(after.argmax(axis=1), before.argmax(axis=1))
    np.testing.assert_array_equal(model.predict_on_batch(X), before)
    fvr.export(calibrated, tmp_path / "saved")
    loaded = tf.saved_model.load(tmp_path / "saved")
    served = loaded.serve(X)
    np.testing.assert_allclose(
        served["logits" if expected.min() < 0 else "probabilities"], after, 1e-4, 1e-5
    )


def test_masked_padding_is_ignored():
    padded = np.concatenate([X.reshape(-1, 3, 3), np.full((1000, 2, 3), 9, "float32")], axis=1)
    labels = np.pad(CLASSES.reshape(-1, 3), [(0, 0), (0, 2)])
    head = layers.Dense(3, kernel_initializer=keras.initializers.Identity())
    model = keras.Sequential([keras.Input((5, 3)), layers.Masking(9.0), head])
    head.bias.assign([-2, 0, 0])  # Misclassifies the padding, which has label 0.
    padded[:, :3, 0] += 2
    batches = tf.data.Dataset.from_tensor_slices((padded, labels)).batch(250)
    scale = fvr.calibrate(model, batches).layers[-1].kernel.numpy()[0, 0]
    assert 1 / scale == pytest.approx(fvr.analysis.fit_temperature(X, CLASSES), rel=2e-3)


def test_probabilities_and_binary_logits_match_two_class_logits():
    logits, labels = np.stack([0 * X[:, 0], X[:, 0]], axis=1), BINARY_LABELS[:, 0]
    for measure in (fvr.analysis.fit_temperature, fvr.analysis.calibration_error):
        expected = measure(logits, labels.astype(int))
        for scores in (X[:, 0], X[:, :1], expit(X[:, :1]), softmax(logits, axis=1)):
            assert measure(scores, labels) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: (build_model(None), X[:2], CLASSES[:2]), r"at least \d+ examples\. Received: 2"),
        (lambda: (build_model(None), X), "labels"),
        (lambda: (build_model(None, loss="mse"), X, X), "Only a classifier"),
        (lambda: (build_model(None), np.where(X > 3, np.nan, X), CLASSES), r"missing.* x, columns"),
        (lambda: (build_model(None), X, np.where(X[:, 0] > 3, np.nan, CLASSES)), r"missing.* y "),
        (lambda: (build_model(None), X, np.where(CLASSES, "a", "b")), "include all 3 classes"),
        (lambda: (build_model(None), X, CLASSES + 1), "from 0 to 2"),
    ],
)
def test_invalid_input_raises(arguments, message):
    with pytest.raises(ValueError, match=message):
        fvr.calibrate(*arguments())


def get_temperature(calibrated):
    return 1 / calibrated.get_layer("head").kernel.numpy()[0, 0]


def find_best_temperature(compute_loss):
    return minimize_scalar(lambda t: float(compute_loss(t)), bounds=(0.05, 50)).x


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_fractional_sample_weights_are_used(scale):
    is_clean = np.arange(3000) % 2 == 0
    labels, weights = np.where(is_clean, CLASSES, CLASSES[::-1]), np.where(is_clean, 1, 0.05)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    expected = find_best_temperature(lambda t: loss(labels, X / t, weights))
    model = build_model(None, loss=loss)
    dataset = tf.data.Dataset.from_tensor_slices((X, labels, scale * weights)).batch(1000)
    from_arrays = fvr.calibrate(model, X, labels, sample_weight=scale * weights)
    for calibrated in (from_arrays, fvr.calibrate(model, dataset)):
        assert get_temperature(calibrated) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(
    ("activation", "loss", "y"),
    [
        ("softmax", keras.losses.CategoricalCrossentropy(label_smoothing=0.2), np.eye(3)[CLASSES]),
        ("softmax", keras.losses.CategoricalFocalCrossentropy(1.0), np.eye(3)[CLASSES]),
        ("softmax", keras.losses.kl_divergence, softmax(X / 2, axis=1)),
        ("sigmoid", keras.losses.BinaryCrossentropy(), expit(X / 2)),
        ("sigmoid", keras.losses.BinaryFocalCrossentropy(), BINARY_LABELS),
    ],
    ids=["smoothing", "focal", "distillation", "soft binary labels", "binary focal"],
)
def test_compiled_loss_is_minimized(activation, loss, y):
    activate = keras.activations.get(activation)
    expected = find_best_temperature(lambda t: np.mean(loss(y, activate(X / np.float32(t)))))
    calibrated = fvr.calibrate(build_model(activation, loss=loss), X, y)
    assert get_temperature(calibrated) == pytest.approx(expected, rel=0.03)


def test_temperature_is_fitted_to_saturated_probabilities():
    calibrated = fvr.calibrate(build_model("sigmoid"), 60 * X, BINARY_LABELS)
    assert get_temperature(calibrated) == pytest.approx(20, rel=0.05)


@hypothesis.settings(max_examples=10)
@hypothesis.given(
    start=strategies.integers(0, 2000),
    scale=strategies.sampled_from([0.1, 3.0, 30.0]),
    is_separable=strategies.booleans(),
)
def test_loss_on_calibration_data_never_increases(start, scale, is_separable):
    x = scale * X[start : start + 20]
    y = x.argmax(axis=1) if is_separable else CLASSES[start : start + 20]
    model = build_model(None)
    model.run_eagerly = True  # Faster than tracing, for one batch.
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    assert loss(y, fvr.calibrate(model, x, y)(x)) <= loss(y, model(x))


@pytest.mark.parametrize("loss", [BINARY_LOSS, None])
def test_multi_label_logits_without_dense_head_export_as_sigmoid(loss, tmp_path):
    model = Subclassed(keras.ops.copy)
    if loss:
        model.compile("sgd", loss)
    fvr.export(fvr.calibrate(model, X, BINARY_LABELS), tmp_path / "saved")
    loaded = tf.saved_model.load(tmp_path / "saved")
    np.testing.assert_allclose(loaded.serve(X)["probabilities"], SIGMOID_TRUTH, atol=0.02)


def test_columns_and_labels_are_matched_by_name():
    model, names = build_model("softmax", loss="categorical_crossentropy"), ["z", "y", "x"]
    model.column_names, model.class_names = list("abc"), names
    frame = pd.DataFrame(X, columns=list("abc"))[list("cab")]
    calibrated = fvr.calibrate(model, frame, pd.Series(np.array(names)[CLASSES]))
    assert get_temperature(calibrated) == pytest.approx(1 / 3, rel=0.05)
    assert calibrated.class_names == names


@pytest.mark.parametrize("activation", [None, "sigmoid", "softmax", "log_softmax"])
def test_apply_temperature_divides_logits(activation):
    model = build_model(activation)
    model.get_layer("head").bias.assign([0.2, 0.5, 0.3])  # Logits that resemble probabilities.
    logits = (X[:5] + np.float32([0.2, 0.5, 0.3])) / 4
    expected = keras.activations.get(activation)(logits)
    np.testing.assert_allclose(apply_temperature(model, 4)(X[:5]), expected, rtol=1e-5)
