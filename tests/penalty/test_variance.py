import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from keras import ops

import fvr_keras as fvr


def compute_expected(x, mask=None, axis=-1):
    rows = np.moveaxis(np.asarray(x, "float64"), axis, -1)
    rows = rows.reshape(-1, rows.shape[-1]) if mask is None else rows[mask]
    rows = rows.reshape(-1, rows.shape[-1])
    return np.trace(np.atleast_2d(np.cov(rows.T))) if len(rows) > 1 else 0.0


def compute_variance(*args, **kwargs):
    return float(ops.convert_to_numpy(fvr.feature_variance(*args, **kwargs)))


def compute_gradient(x, mask=None, axis=-1):
    x = ops.convert_to_tensor(x)
    if keras.backend.backend() == "jax":
        import jax

        return np.asarray(jax.grad(lambda x: 3 * fvr.feature_variance(x, mask, axis))(x)) / 3
    import tensorflow as tf

    with tf.GradientTape() as tape:
        tape.watch(x)
        scaled = 3 * fvr.feature_variance(x, mask, axis)
    return tape.gradient(scaled, x).numpy() / 3


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


@given(array_shapes(min_dims=2, max_dims=4, max_side=4), st.integers(0, 99), st.booleans())
def test_equals_the_trace_of_the_covariance(shape, seed, masked):
    x, axis = sample_normal(*shape, seed=seed), seed % len(shape)
    mask = sample_normal(*np.delete(shape, axis), seed=seed + 1) > -0.5 if masked else None
    assert compute_variance(x, mask, axis) == pytest.approx(
        compute_expected(x, mask, axis), rel=1e-4, abs=1e-6
    )


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("shape", "axis"), [((5, 3), -1), ((2, 3, 2, 2), 1)])
def test_gradient_matches_finite_differences(shape, axis, masked):
    x = sample_normal(*shape)
    mask = sample_normal(*np.delete(shape, axis), seed=3) > -0.5 if masked else None
    offsets = 1e-4 * np.eye(x.size).reshape(-1, *shape)
    differences = [
        (compute_expected(x + h, mask, axis) - compute_expected(x - h, mask, axis)) / 2e-4
        for h in offsets
    ]
    np.testing.assert_allclose(compute_gradient(x, mask, axis).ravel(), differences, atol=1e-5)


@pytest.mark.parametrize(
    ("rows", "mask"), [(0, None), (1, None), (3, [False] * 3), (3, [False, True, False])]
)
def test_fewer_than_two_samples_give_zero_and_no_gradient(rows, mask):
    x = sample_normal(rows, 4)
    assert compute_variance(x, mask) == 0
    np.testing.assert_array_equal(compute_gradient(x, mask), np.zeros_like(x))


@pytest.mark.parametrize("shape", [(200_000, 3), (4, 200, 200, 3)])
def test_large_mean_keeps_precision(shape):
    x = sample_normal(*shape) + 10_000
    assert compute_variance(x) == pytest.approx(compute_expected(x), rel=1e-3)


def test_half_precision_is_computed_in_float32():
    x = (sample_normal(64, 8) * 300).astype("float16")
    assert compute_expected(x) > np.finfo("float16").max
    assert compute_variance(x) == pytest.approx(compute_expected(x), rel=1e-5)


def test_nan_in_masked_samples_is_ignored():
    x, mask = sample_normal(4, 3, 2), np.array([True, True, False, True])
    x[2] = np.nan
    assert compute_variance(x, mask) == pytest.approx(compute_expected(x, mask), rel=1e-5)
    assert np.isfinite(compute_gradient(x, mask)).all()


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4,), {}, "axis of samples"),
        ((4, 2), {"axis": 2}, "axis=2"),
        ((4, 2), {"mask": np.ones((4, 2))}, "one entry per sample"),
        ((4, 2), {"mask": np.ones(3)}, "one entry per sample"),
    ],
)
def test_invalid_arguments_raise(shape, options, message):
    with pytest.raises(ValueError, match=message):
        fvr.feature_variance(sample_normal(*shape), **options)
