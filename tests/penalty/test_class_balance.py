"""The class balance factor of gamma="auto", against NumPy and on imbalanced data."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers
from sklearn import datasets, metrics

import fvr_keras as fvr
from fvr_keras.penalty import class_balance

RNG = np.random.default_rng(0)
SOFTMAX_LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
SIGMOID_LOSS = keras.losses.BinaryCrossentropy(from_logits=True)


def compute_expected_factor(class_counts):
    class_size_of_each_example = np.repeat(class_counts, class_counts)
    return min(min(class_counts) / class_size_of_each_example.mean() / 0.7, 1) ** 4


def measure_factor(x, y, loss, sites=("features", "logits"), site="features", batch_count=1):
    """Returns the penalty gradient at `site`, relative to that with balanced `class_counts`."""

    def compute_gradient(gamma, class_counts=None):
        width = x.shape[-1]
        dense = layers.Dense(width, kernel_initializer="identity", use_bias=False)
        regularizers = {name: fvr.FeatureVarianceRegularizer(0.0) for name in sites}
        regularizers[site].gamma, regularizers[site].class_counts = gamma, class_counts
        stack = dense, regularizers.get("features"), layers.Rescaling(1), regularizers.get("logits")
        model = keras.Sequential([keras.Input(x.shape[1:]), *filter(None, stack)])
        model.compile(keras.optimizers.SGD(0.0), loss)
        for batch in zip(np.split(x, batch_count), np.split(y, batch_count), strict=True):
            model.train_on_batch(*batch)
        model.optimizer.learning_rate = 1000.0
        model.train_on_batch(x, y)
        return dense.kernel.numpy()

    baseline = compute_gradient(0.0)
    reference = compute_gradient("auto", class_counts=[1, 1]) - baseline
    return np.sum((compute_gradient("auto") - baseline) * reference) / np.sum(reference**2)


def make_separable_logits(class_counts):
    labels = RNG.permutation(np.repeat(np.arange(len(class_counts)), class_counts))
    return 2 * np.eye(len(class_counts), dtype="float32")[labels], labels


@given(st.lists(st.integers(0, 500), min_size=2, max_size=30).filter(any))
def test_known_counts_match_numpy_and_ignore_absent_classes(class_counts):
    factor = class_balance.compute_balance_factor(np.array(class_counts))
    expected = compute_expected_factor([count for count in class_counts if count])
    assert float(factor) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("site", ["features", "logits"])
@pytest.mark.parametrize("class_counts", [[8, 8, 8], [12, 8, 4]])
def test_factor_is_estimated_from_softmax_predictions(site, class_counts):
    factor = measure_factor(*make_separable_logits(class_counts), SOFTMAX_LOSS, site=site)
    assert factor == pytest.approx(compute_expected_factor(class_counts), rel=0.01)


def test_counts_accumulate_over_batches_smaller_than_the_class_count():
    x, y = make_separable_logits([4] * 8)
    assert measure_factor(x, y, SOFTMAX_LOSS, batch_count=8) == pytest.approx(1, rel=0.01)


def test_features_use_the_rarest_label_of_a_sigmoid_output():
    y = (np.arange(20)[:, None] < [10, 14]).astype("float32")
    factor = measure_factor(2 * y - 1, y, SIGMOID_LOSS)
    assert factor == pytest.approx(compute_expected_factor([14, 6]), rel=0.01)


def test_pixel_predictions_are_counted():
    x, y = make_separable_logits([12, 8, 4])
    images, masks = (np.repeat(np.repeat(a[:, None, None], 5, 1), 6, 2) for a in (x, y))
    factor = measure_factor(images, masks, SOFTMAX_LOSS, site="logits")
    assert factor == pytest.approx(compute_expected_factor([12, 8, 4]), rel=0.01)


def test_features_without_a_logits_site_get_a_fifth():
    x, y = make_separable_logits([8, 8, 8])
    assert measure_factor(x, y, SOFTMAX_LOSS, sites=["features"]) == pytest.approx(0.2, rel=0.01)


def test_numeric_gamma_ignores_class_imbalance():
    x, y = make_separable_logits([20, 2, 2])
    dense = layers.Dense(3, kernel_initializer="identity", use_bias=False)
    model = keras.Sequential([keras.Input((3,)), dense, fvr.FeatureVarianceRegularizer(0.5)])
    model.compile(keras.optimizers.SGD(1.0), SOFTMAX_LOSS, loss_weights=[0.0])
    model.train_on_batch(x, y)
    np.testing.assert_allclose(np.eye(3) - dense.kernel.numpy(), np.cov(x.T), atol=1e-5)


def test_auto_keeps_balanced_accuracy_on_long_tailed_digits():
    x, y = datasets.load_digits(return_X_y=True)
    class_counts = np.geomspace(100, 3, 10).astype(int)
    rows = np.concatenate([np.flatnonzero(y[:1200] == i)[:n] for i, n in enumerate(class_counts)])

    def train_and_score(gamma, class_counts=None):
        keras.utils.set_random_seed(0)
        stack = [keras.Input((64,)), layers.Dense(128, "relu"), layers.Dense(10)]
        model = fvr.attach(keras.Sequential(stack), gamma=gamma)
        model.layers[-1].class_counts = class_counts
        model.compile(keras.optimizers.Adam(0.003), SOFTMAX_LOSS, steps_per_execution=11)
        model.optimizer.build(model.trainable_variables)  # Otherwise `fit` traces twice.
        model.fit(x[rows] / 16, y[rows], epochs=25, verbose=0)
        return metrics.balanced_accuracy_score(y[1200:], np.argmax(model(x[1200:] / 16), axis=1))

    baseline = train_and_score(0.0)
    assert train_and_score("auto") > baseline - 0.005
    assert train_and_score("auto", class_counts=[1, 1]) < baseline - 0.03


def test_reset_discards_counts_and_accepts_an_unbuilt_layer():
    site = fvr.FeatureVarianceRegularizer(role="logits")
    site.reset_prediction_counts()
    site(make_separable_logits([12, 8, 4])[0], training=True)
    np.testing.assert_array_equal(site._prediction_counts.numpy(), [12, 8, 4, 24])
    site.reset_prediction_counts()
    np.testing.assert_array_equal(site._prediction_counts.numpy(), [0, 0, 0, 0])
