"""A training step that omits the penalty raises an error, and one that includes it does not."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import fvr_keras as fvr

X = np.random.default_rng(0).random((16, 4), "float32")
requires_tensorflow = pytest.mark.skipif(
    keras.backend.backend() != "tensorflow", reason="The step uses tf.GradientTape"
)


class ModelWithoutAddedLosses(keras.Model):
    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return ops.mean(keras.losses.mean_squared_error(y, y_pred))


class ModelWithAddedLosses(keras.Model):
    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return ops.mean(keras.losses.mean_squared_error(y, y_pred)) + sum(self.losses)


class Wrapper(keras.Model):
    """Computes one gradient for each entry of `includes_penalty`, as a GAN's step does."""

    def __init__(self, network, includes_penalty):
        super().__init__()
        self.network, self.includes_penalty = network, includes_penalty

    @property
    def metrics(self):
        return []

    def train_step(self, data):
        import tensorflow as tf

        for includes_penalty in self.includes_penalty:
            with tf.GradientTape() as tape:
                loss = ops.mean((self.network(data, training=True) - data) ** 2)
                loss += sum(self.losses) if includes_penalty else 0
            weights = self.trainable_weights
            self.optimizer.apply(tape.gradient(loss, weights), weights)
        return {"loss": loss}


def build_network(model_class=keras.Model, gamma="auto"):
    inputs = keras.Input((4,))
    return fvr.attach(model_class(inputs, layers.Dense(4)(layers.Dense(8)(inputs))), gamma=gamma)


def fit_model(model, *data, **compile_arguments):
    model.compile("sgd", **compile_arguments)
    return model.fit(*data, batch_size=4, verbose=0).history["loss"][0]


@pytest.mark.parametrize("options", [{}, {"jit_compile": True}, {"run_eagerly": True}])
def test_compute_loss_must_add_the_penalty(options):
    model = build_network(ModelWithoutAddedLosses)
    with pytest.raises(ValueError, match=r"inactive: ModelWithoutAddedLosses .*self\.losses"):
        fit_model(model, X, X, **options)
    assert np.isfinite(model(X)).all()
    assert fit_model(build_network(ModelWithAddedLosses), X, X, **options) > 0


def test_zero_gamma_is_not_checked():
    assert fit_model(build_network(ModelWithoutAddedLosses, gamma=0.0), X, X) > 0


@requires_tensorflow
@pytest.mark.parametrize("run_eagerly", [False, True])
def test_one_gradient_of_a_wrapper_must_include_the_penalty(run_eagerly):
    network = build_network(gamma=1.0)
    assert fit_model(Wrapper(network, [False, True]), X, run_eagerly=run_eagerly) > 0
    with pytest.raises(ValueError, match="inactive: Wrapper"):
        fit_model(Wrapper(network, [False]), X, run_eagerly=run_eagerly)


@requires_tensorflow
def test_frozen_network_is_not_checked():
    frozen = build_network(gamma=1.0)
    frozen.trainable = False
    network = keras.Sequential([keras.Input((4,)), layers.Dense(4), frozen])
    assert fit_model(Wrapper(network, [False]), X) > 0
