import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import fvr_keras as fvr
from fvr_keras.penalty.layer import find_regularizers

RNG = np.random.default_rng(0)
X = RNG.normal(size=(36, 6)).astype("float32")
Y = X[:, :3].argmax(axis=1)


def create_strategy(device_count):
    names = [f"CPU:{index}" for index in range(device_count)]
    return tf.distribute.MirroredStrategy(names, tf.distribute.ReductionToOneDevice())


class MeanSquarePenalty(layers.Layer):
    def call(self, x):
        self.add_loss(0.01 * keras.ops.mean(x**2))
        return x


def make_multi_loss_layers(gamma):
    return [
        keras.Input((6,)),
        layers.Dense(8, use_bias=False, kernel_regularizer="l2"),
        layers.BatchNormalization(synchronized=True),
        layers.ReLU(activity_regularizer=keras.regularizers.L1(0.01)),
        fvr.FeatureVarianceRegularizer(gamma),
        MeanSquarePenalty(),
        layers.Dense(3),
        fvr.FeatureVarianceRegularizer(gamma),
    ]


def make_linear_layers(gamma):
    dense = layers.Dense(3, kernel_initializer="identity")
    return [keras.Input((6,)), dense, fvr.FeatureVarianceRegularizer(gamma)]


def make_large_mean_layers(gamma):
    """The gradient bound determines gamma, and the large mean tests the precision of the sums."""
    site = fvr.FeatureVarianceRegularizer(gamma)
    shifted = [layers.Rescaling(1, 30), site, layers.Rescaling(0.05, -1.5)]
    return [keras.Input((6,)), layers.Dense(3), *shifted]


def make_masked_layers(gamma):
    return [
        keras.Input((6,)),
        layers.Lambda(lambda x: keras.ops.cast(keras.ops.clip(x + 1, 0, 3), "int32")),
        layers.Embedding(4, 3, mask_zero=True),
        layers.Dense(3, kernel_initializer=keras.initializers.Identity(20)),
        fvr.FeatureVarianceRegularizer(gamma),
        layers.Lambda(lambda x: keras.ops.mean(x, axis=1), mask=lambda x, mask: None),
    ]


@functools.cache
def train_weights(make_layers, gamma, device_count):
    keras.utils.set_random_seed(0)
    with (
        create_strategy(device_count) if device_count > 1 else tf.distribute.get_strategy()
    ).scope():
        model = keras.Sequential(make_layers(gamma))
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.SGD(0.1), loss)
    for site in find_regularizers(model) if make_layers is not make_linear_layers else ():
        site.class_counts = np.bincount(Y)  # These models predict too few classes for an estimate.
    model.fit(X, Y, batch_size=12, epochs=2, shuffle=False, verbose=0)
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


@pytest.mark.parametrize(
    ("make_layers", "gamma", "device_count"),
    [
        (make_multi_loss_layers, 0.1, 2),
        (make_multi_loss_layers, "auto", 3),
        (make_multi_loss_layers, 0.1, 4),
        (make_linear_layers, "auto", 4),
        (make_large_mean_layers, "auto", 2),
        (make_masked_layers, 0.01, 3),
        (make_masked_layers, "auto", 3),
    ],
)
def test_multi_device_weights_match_single_device(make_layers, gamma, device_count):
    expected = train_weights(make_layers, gamma, 1)
    np.testing.assert_allclose(train_weights(make_layers, gamma, device_count), expected, atol=1e-5)
    assert np.abs(expected - train_weights(make_layers, 0.0, 1)).max() > 1e-3


@pytest.mark.parametrize("device_count", [1, 2])
def test_xla_compiled_masked_step_matches_numpy(device_count):
    x = RNG.normal(size=(4, 128, 128, 4)).astype("float32")
    x[:, :9] = 0
    with create_strategy(device_count).scope():
        dense = layers.Dense(4, kernel_initializer="identity", use_bias=False)
        site = fvr.FeatureVarianceRegularizer(0.5)
        model = keras.Sequential([keras.Input(x.shape[1:]), layers.Masking(), dense])
        model.add(layers.Lambda(lambda x: x + 100, mask=lambda x, mask: mask))
        model.add(site)
        model.compile(keras.optimizers.SGD(1.0), lambda _, y: 0 * y[..., 0])
    model.fit(x, x, batch_size=4, verbose=0)
    covariance = np.cov(x[:, 9:].reshape(-1, 4).T)
    np.testing.assert_allclose(np.eye(4) - dense.kernel.numpy(), covariance, atol=1e-4)
