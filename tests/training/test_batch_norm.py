import keras
import numpy as np
import pytest
import tensorflow as tf

from fvr_keras.training.batch_norm import (
    fuse_batch_norm,
    has_stale_statistics,
    recompute_batch_norm_statistics,
)


def train_three_steps(shape, fused, **options):
    """Returns the trained weights, and whether the graph uses the fused kernel."""
    keras.utils.set_random_seed(0)
    norm = keras.layers.BatchNormalization(momentum=0.5, **options)
    model = keras.Sequential([keras.Input(shape[1:]), keras.layers.Dense(4), norm])
    if fused:
        fuse_batch_norm(model)
    model.compile(keras.optimizers.SGD(0.1), "mse")
    x, y = np.random.default_rng(0).normal(3, 2, (2, *shape)).astype("float32")
    for _ in range(3):
        model.train_on_batch(x, y)
    graph = tf.function(lambda: model(x, training=True)).get_concrete_function().graph
    return model.get_weights(), any("FusedBatchNorm" in op.type for op in graph.get_operations())


@pytest.mark.parametrize(
    ("shape", "options", "fusable"),
    [
        ((3, 2, 2, 4), {}, True),
        ((1, 1, 1, 4), {}, True),
        ((3, 2, 2, 4), {"scale": False}, False),
        ((3, 2, 2, 4), {"trainable": False}, False),
        ((3, 2, 2, 4), {"axis": 1}, False),
        ((3, 4), {}, False),
    ],
)
def test_fused_batch_norm_matches_keras_layer(shape, options, fusable):
    (expected, _), (actual, uses_fused_kernel) = (
        train_three_steps(shape, fused, **options) for fused in (False, True)
    )
    assert uses_fused_kernel == fusable
    for one, other in zip(actual, expected, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-4)


def test_recomputed_statistics_equal_batch_means():
    batches = np.random.default_rng(0).normal(5, 3, (8, 16, 2)).astype("float32")
    frozen, norm = (
        keras.layers.BatchNormalization(trainable=False),
        keras.layers.BatchNormalization(),
    )
    model = keras.Sequential([keras.Input((2,)), frozen, norm])
    assert has_stale_statistics(model, 2000)
    assert not has_stale_statistics(model, 5000)
    recompute_batch_norm_statistics(model, batches.__getitem__, example_count=128)
    np.testing.assert_allclose(norm.moving_mean, batches.mean(axis=(0, 1)), rtol=2e-3)
    np.testing.assert_allclose(norm.moving_variance, batches.var(axis=1).mean(axis=0), rtol=2e-3)
    assert (norm.momentum, frozen.moving_mean.numpy().any()) == (0.99, False)
