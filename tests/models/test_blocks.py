import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from fvr_keras.models import blocks, enet
from fvr_keras.models.layers import ShakeShake, pool_with_argmax, unpool_with_argmax


@given(st.tuples(*[st.integers(1, 3)] * 4), st.integers(0, 99))
def test_unpooling_writes_each_value_at_the_first_argmax(shape, seed):
    batch_size, height, width, channels = shape
    rng = np.random.default_rng(seed)
    images = rng.integers(-2, 1, (batch_size, 2 * height, 2 * width, channels)).astype("float32")
    values = rng.normal(size=shape).astype("float32")
    pooled, masks = pool_with_argmax(images, "down")
    expected = np.zeros_like(images)
    for n, row, column, channel in np.ndindex(shape):
        window = np.s_[n, 2 * row : 2 * row + 2, 2 * column : 2 * column + 2, channel]
        expected[window][divmod(images[window].argmax(), 2)] = values[n, row, column, channel]
    np.testing.assert_array_equal(
        pooled, images.reshape(batch_size, height, 2, width, 2, -1).max((2, 4))
    )
    np.testing.assert_array_equal(unpool_with_argmax(tf.constant(values), masks, "up"), expected)


@pytest.mark.parametrize("size", [(8, 8), (9, 14), (12, 15)])
def test_enet_output_size_equals_input_size(size):
    keras.utils.clear_session(free_memory=False)  # Checks that initial automatic names are unique.
    inputs = keras.Input((*size, 1))
    model = keras.Model(
        inputs, enet.apply_segmentation_head(enet.build_enet(inputs, context=()), 2, size)
    )
    assert model(np.ones((1, *size, 1))).shape == (1, *size, 2)
    assert model.output_shape == (None, *size, 2)


def run_shake_shake(layer, training):
    """Returns the weight of the first branch in the output, and each branch's gradient."""
    branches = [tf.ones((2000, 2, 2, 1)), tf.zeros((2000, 2, 2, 1))]
    with tf.GradientTape() as tape:
        tape.watch(branches)
        output = layer(branches, training=training)
    return [
        tensor.numpy().reshape(2000, 4) for tensor in (output, *tape.gradient(output, branches))
    ]


def test_shake_shake_samples_independent_forward_and_backward_weights():
    forward, first, second = run_shake_shake(ShakeShake(seed=0), training=True)
    for weights in (forward, first):
        assert np.ptp(weights, axis=1).max() == 0
        np.testing.assert_allclose(np.sort(weights[:, 0]), np.linspace(0, 1, 2000), atol=0.04)
    assert abs(np.corrcoef(forward[:, 0], first[:, 0])[0, 1]) < 0.07
    np.testing.assert_allclose(first + second, 1, atol=1e-6)


def test_shake_even_splits_the_gradient_in_half():
    forward, *gradients = run_shake_shake(ShakeShake("even", seed=0), training=True)
    assert forward.std() == pytest.approx(12**-0.5, rel=0.05)
    np.testing.assert_array_equal(gradients, 0.5)


def test_shake_shake_averages_outside_training():
    np.testing.assert_array_equal(run_shake_shake(ShakeShake(), training=False), 0.5)


def test_shake_shake_rejects_unknown_backward_mode():
    with pytest.raises(ValueError, match="Received: 'keep'"):
        ShakeShake("keep")


def test_strided_grouped_conv_matches_separate_conv_gradients():
    inputs = keras.Input((6, 6, 4))
    model = keras.Model(inputs, blocks.apply_conv(inputs, 6, 3, 2, groups=2, name="grouped"))
    kernel = model.weights[0].value
    images = tf.Variable(np.random.default_rng(0).normal(size=(2, 6, 6, 4)).astype("float32"))
    with tf.GradientTape(persistent=True) as tape:
        actual = tf.reduce_sum(model(tf.identity(images)) ** 2)
        expected = sum(
            tf.reduce_sum(tf.nn.conv2d(x, k, 2, [[0, 0], [1, 1], [1, 1], [0, 0]]) ** 2)
            for x, k in zip(tf.split(images, 2, -1), tf.split(kernel, 2, -1), strict=True)
        )
    for source in (images, kernel):
        np.testing.assert_allclose(
            tape.gradient(actual, source), tape.gradient(expected, source), atol=1e-4
        )
