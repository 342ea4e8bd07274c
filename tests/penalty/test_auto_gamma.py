"""gamma="auto" against NumPy, and on models whose score a fixed gamma lowers."""

import warnings

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers
from scipy.special import softmax
from sklearn import datasets, metrics

import fvr_keras as fvr

RNG = np.random.default_rng(0)
Y = np.arange(24) % 4
X = (RNG.normal(size=(24, 4)) + 2 * np.eye(4)[Y]).astype("float32")
ON_JAX = keras.backend.backend() == "jax"


def make_cross_entropy():
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def run_train_step(x, y, loss, *output_layers, weights=None, optimizer=None, **options):
    """Returns the logs, and the gradient of an identity layer that feeds a regularizer."""
    dense = layers.Dense(x.shape[-1], kernel_initializer="identity", use_bias=False)
    site = fvr.FeatureVarianceRegularizer(name="site")
    site.class_counts = [1, 1]  # test_class_balance.py covers the class balance factor.
    model = keras.Sequential([keras.Input(x.shape[1:]), dense, site, *output_layers])
    model.compile(optimizer or keras.optimizers.SGD(1.0), loss, **options)
    logs = model.train_on_batch(x, y, weights, return_dict=True)
    return logs, np.eye(x.shape[-1]) - dense.kernel.numpy()


def compute_expected_step(x, upstream, max_gamma, max_penalty, max_norm_ratio, kappa_factor=1.0):
    x = np.float64(x)
    variance = x.var(axis=0, ddof=1).sum()
    variance_gradient = 2 * (x - x.mean(axis=0)) / (len(x) - 1)
    norm_ratio = np.linalg.norm(upstream) / np.linalg.norm(variance_gradient)
    gamma = kappa_factor * min(max_gamma, max_penalty / variance, max_norm_ratio * norm_ratio)
    gamma = min(gamma, 0.5 / variance)
    return gamma, x.T @ (upstream + gamma * variance_gradient)


def assert_step(actual, expected):
    (logs, gradient), (gamma, expected_gradient) = actual, expected
    np.testing.assert_allclose(
        gradient, expected_gradient, atol=3e-7 + 1e-5 * np.abs(expected_gradient).max()
    )
    assert ON_JAX or logs["site_gamma"] == pytest.approx(gamma, rel=1e-3)


@settings(max_examples=8)
@given(scale=st.sampled_from([0.1, 1, 30]), weight=st.sampled_from([0, 1e-2, 1]))
def test_features_gamma_is_minimum_of_three_bounds(scale, weight):
    x = X * scale
    actual = run_train_step(x, 0 * x, "mae", layers.Rescaling(1.0), loss_weights=[weight])
    assert_step(actual, compute_expected_step(x, weight * np.sign(x) / x.size, 0.005, 0.03, 0.1))


def test_feature_map_gamma_is_divided_by_ten():
    x = X.reshape(2, 3, 4, 4)
    _, gradient = run_train_step(x, 0 * x, "mae", layers.Rescaling(1.0))
    task_gradient = X.T @ np.sign(X) / X.size
    _, vector_gradient = compute_expected_step(X, np.sign(X) / X.size, 0.005, 0.03, 0.1)
    np.testing.assert_allclose(
        gradient - task_gradient, (vector_gradient - task_gradient) / 10, atol=1e-6
    )


def compute_expected_logits_step(x, y, weight=1.0):
    upstream = weight * (softmax(np.float64(x), axis=1) - np.eye(4)[y]) / len(x)
    kappa = max(metrics.cohen_kappa_score(y, x.argmax(axis=1)), 0)
    return compute_expected_step(x, upstream, 0.02, 3, 1, kappa**3)


@pytest.mark.parametrize(
    ("scale", "labels", "weight"),
    [(1, Y, 1), (10, Y, 1), (1, Y, 0.01), (1, (Y + 1) % 4, 1), (1, np.minimum(Y, 1), 1)],
)
def test_logits_gamma_is_scaled_by_kappa_cubed(scale, labels, weight):
    actual = run_train_step(X * scale, labels, make_cross_entropy(), loss_weights=[weight])
    assert_step(actual, compute_expected_logits_step(X * scale, labels, weight))


def test_gamma_is_invariant_to_xla_and_loss_scaling():
    scaled = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0), initial_scale=1024.0)
    for options in ({"jit_compile": True}, {"optimizer": scaled}):
        actual = run_train_step(X, Y, make_cross_entropy(), loss_weights=[0.01], **options)
        assert_step(actual, compute_expected_logits_step(X, Y, 0.01))


def test_bounds_exclude_masked_samples():
    x = np.concatenate([X, np.full((6, 4), -9, "float32")]).reshape(5, 6, 4)
    dense = layers.Dense(4, kernel_initializer="identity", use_bias=False)
    make_layers = [layers.Masking(-9.0), dense, fvr.FeatureVarianceRegularizer(name="site")]
    model = keras.Sequential([keras.Input((6, 4)), *make_layers])
    model.compile(keras.optimizers.SGD(1.0), make_cross_entropy())
    logs = model.train_on_batch(x, np.resize(Y, (5, 6)), return_dict=True)
    assert_step((logs, np.eye(4) - dense.kernel.numpy()), compute_expected_logits_step(X, Y))


@pytest.mark.skipif(ON_JAX, reason="JAX cannot update a metric inside a layer")
def test_pixel_kappa_uses_strided_samples():
    pixels, masks = np.resize(X, (3, 9, 10, 4)), np.resize(Y, (3, 9, 10))
    kappa = metrics.cohen_kappa_score(*(a[:, ::4, ::4].ravel() for a in (masks, pixels.argmax(-1))))
    logs, _ = run_train_step(pixels, masks, make_cross_entropy())
    assert logs["site_gamma"] == pytest.approx(0.02 * kappa**3, rel=1e-4)


@pytest.mark.parametrize("known_size", [True, False])
def test_batch_size_one_warns_once_except_for_remainder(known_size):
    def count_warnings(batch_size):
        model = keras.Sequential([layers.Dense(4), fvr.FeatureVarianceRegularizer()])
        model.compile("sgd", make_cross_entropy())
        data = {"x": X[:5], "y": Y[:5], "batch_size": batch_size}
        if not known_size:
            data = {"x": tf.data.Dataset.from_tensor_slices((X[:5], Y[:5])).batch(batch_size)}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model.fit(**data, epochs=3, shuffle=False, verbose=0)
        return sum("batch of one" in str(warning.message) for warning in caught)

    tf = pytest.importorskip("tensorflow")
    assert (count_warnings(1), count_warnings(2)) == (1, 0)


def make_mlp_factory(width, *head):
    return lambda: [layers.Dense(width, "relu"), *(make_layer() for make_layer in head)]


def make_regression_case():
    x = RNG.normal(size=(1024, 8))
    y = 200 * x[:, :1] + 500
    return x, y, make_mlp_factory(64, lambda: layers.Dense(1)), "mae", 0.1, metrics.r2_score


def make_multi_label_case():
    x = RNG.normal(size=(2048, 8))
    y = x @ RNG.normal(size=(8, 80))
    y = y > np.quantile(y, 0.92, axis=0)

    def compute_f1(y, p):
        return metrics.f1_score(y, p > 0.5, average="micro")

    return (
        x,
        y,
        make_mlp_factory(128, lambda: layers.Dense(80, "sigmoid")),
        "binary_crossentropy",
        0.01,
        compute_f1,
    )


def make_autoencoder_case():
    x = RNG.permutation(datasets.load_digits().data / 16)

    def compute_r2(y, p):
        return metrics.r2_score(y, p, multioutput="variance_weighted")

    return x, x, make_mlp_factory(128, lambda: layers.Dense(64, "sigmoid")), "bce", 0.01, compute_r2


def compute_accuracy(y, logits):
    return np.mean(logits.argmax(axis=1) == y)


def make_pretrained_features_case():
    """A zero-initialized head on wide, normalized, informative features, at a low learning rate."""
    y = np.arange(1024) % 16
    x = RNG.normal(size=(16, 256))[y] + 3 * RNG.normal(size=(1024, 256))

    def make_layers():
        # Small weights in the body, as in a deep one, let the features move faster than the head.
        body = layers.Dense(256, kernel_initializer=keras.initializers.Identity(1e-3))
        rest = layers.Rescaling(1e3), layers.LayerNormalization()
        return [body, *rest, layers.Dense(16, kernel_initializer="zeros")]

    return x, y, make_layers, make_cross_entropy(), 5e-5, compute_accuracy


def make_many_class_case():
    y = np.arange(6000) % 300
    x = RNG.normal(size=(300, 32))[y] + RNG.normal(size=(6000, 32))
    return (
        x,
        y,
        make_mlp_factory(256, lambda: layers.Dense(300)),
        make_cross_entropy(),
        0.003,
        compute_accuracy,
    )


def test_logits_penalty_bound_decreases_with_class_count():
    logits = 30 * np.eye(200, dtype="float32") + RNG.normal(size=(200, 200)).astype("float32")
    logits[0, 1] = 40  # One error makes the gradient bound exceed the penalty bound.
    _, gradient = run_train_step(logits, np.arange(200), make_cross_entropy())
    upstream = (softmax(np.float64(logits), axis=1) - np.eye(200)) / 200
    gamma, expected_gradient = compute_expected_step(
        logits, upstream, 0.02, 0.5 * (100 / 200) ** 2, 1
    )
    assert gamma < 0.001
    np.testing.assert_allclose(gradient, expected_gradient, atol=1e-5)


@pytest.mark.parametrize(
    "make_case",
    [
        make_regression_case,
        make_multi_label_case,
        make_autoencoder_case,
        make_pretrained_features_case,
        make_many_class_case,
    ],
)
def test_auto_gamma_keeps_score_that_fixed_gamma_lowers(make_case):
    x, y, make_layers, loss, rate, score = make_case()
    x, y, split = x.astype("float32"), y.astype("float32"), len(x) * 3 // 4

    def train_and_score(gamma):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input(x.shape[1:]), *make_layers()])
        model = model if gamma is None else fvr.attach(model, gamma=gamma)
        decay = keras.optimizers.schedules.CosineDecay(rate, 10 * split // 64)
        model.compile(keras.optimizers.AdamW(decay), loss)
        model.optimizer.build(model.trainable_variables)  # Otherwise `fit` traces twice.
        model.fit(x[:split], y[:split], batch_size=64, epochs=10, verbose=0)
        return score(y[split:], model.predict_on_batch(x[split:]))

    baseline = train_and_score(None)
    assert baseline > 0.7
    assert train_and_score("auto") > baseline - 0.015
    assert train_and_score(0.03) < baseline - 0.03
