import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from fvr_keras.training.cpu_kernels import optimize_for_cpu
from fvr_keras.training.segmentation_ops import compute_pixel_losses


def test_optimized_layers_match_keras_layers():
    weights = []
    for prepare in (lambda model: None, optimize_for_cpu):
        keras.utils.set_random_seed(0)
        stack = [
            layers.Conv2D(16, 1),
            layers.PReLU("random_normal", shared_axes=(1, 2)),
            layers.SpatialDropout2D(0.5),
            layers.Conv2D(3, 1, 2),
            layers.PReLU(),
        ]
        prepare(model := keras.Sequential([keras.Input((4, 6, 3)), *stack]))
        model.compile(keras.optimizers.SGD(0.5), "mse")
        x = np.random.default_rng(0).normal(size=(5, 4, 6, 3))
        for _ in range(3):
            model.train_on_batch(x, x[:, ::2, ::2])
        weights.append(
            np.concatenate([w.ravel() for w in [*model.get_weights(), model(x).numpy()]])
        )
    assert [type(layer).__module__.startswith("fvr") for layer in stack] == [True] * 3 + [False] * 2
    np.testing.assert_allclose(*weights, atol=1e-5)


@pytest.mark.parametrize("padding", ["same", "valid"])
def test_strided_pointwise_gradient_matches_numpy_on_few_channels(padding):
    convolution = layers.Conv2D(16, 1, 2, padding)
    optimize_for_cpu(model := keras.Sequential([keras.Input((8, 6, 3)), convolution]))
    random = np.random.default_rng(0)
    inputs = random.random((5, 8, 6, 3), "float32")
    upstream = random.random((5, 4, 3, 16), "float32")

    @tf.function
    def compute_gradient(inputs):
        return tf.gradients(model(inputs), convolution.kernel.value.handle, upstream)[0]

    expected = np.einsum("nhwc,nhwk->ck", inputs[:, ::2, ::2], upstream)
    np.testing.assert_allclose(compute_gradient(inputs)[0, 0], expected, rtol=1e-5)


def test_pixel_loss_and_gradient_match_tensorflow():
    random = np.random.default_rng(0)
    logits = tf.constant(random.normal(0, 60, (2, 3, 4, 5)), "float32")
    labels, weights = random.integers(5, size=(2, 3, 4), dtype="int32"), random.random((2, 3, 4))
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(logits)
        actual, predicted = compute_pixel_losses(logits, tf.constant(labels))
        builtin = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        totals = [tf.reduce_sum(losses * weights) for losses in (actual, builtin)]
    np.testing.assert_allclose(actual, builtin, atol=1e-4)
    np.testing.assert_allclose(*(tape.gradient(total, logits) for total in totals), atol=1e-5)
    np.testing.assert_array_equal(predicted, np.argmax(logits, axis=-1))
