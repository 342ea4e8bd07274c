import os
import subprocess
import sys

import keras
import numpy as np
import pytest

from fvr_keras.optimizers import SGD, Muon, learning_rate_schedule

RATES = [0.1, 0.1, 0.01, 0.01]
INITIAL_WEIGHTS = np.array([1.0, -2.0, 0.0], "float32")
GRADIENTS = np.random.default_rng(0).normal(size=(4, 3)).astype("float32")


def compute_pytorch_weights(gradients, momentum=0.9, nesterov=False, l2=0.0, l1=0.0):
    weights, buffer = INITIAL_WEIGHTS.astype("float64"), 0.0
    for rate, gradient in zip(RATES, gradients, strict=True):
        gradient = gradient + l2 * weights + l1 * np.sign(weights)
        buffer = momentum * buffer + gradient
        weights = weights - rate * (gradient + momentum * buffer if nesterov else buffer)
    return weights


def make_step_decay_sgd(**options):
    return SGD(learning_rate_schedule("step", 0.1, 4, drop_steps=[2]), **options)


@pytest.mark.parametrize(
    "options",
    [{}, {"l2": 0.1}, {"l2": 0.1, "l1": 0.05, "nesterov": True}, {"momentum": 0, "l2": 0.1}],
)
def test_sgd_matches_pytorch_across_learning_rate_drop(options):
    optimizer, variables = (
        make_step_decay_sgd(**options),
        [keras.Variable(INITIAL_WEIGHTS) for _ in range(2)],
    )
    for gradient in GRADIENTS:
        optimizer.apply([keras.ops.array(gradient), keras.ops.array(-gradient)], variables)
    for variable, gradients in zip(variables, [GRADIENTS, -GRADIENTS], strict=True):
        np.testing.assert_allclose(
            variable, compute_pytorch_weights(gradients, **options), atol=1e-6
        )


def test_loss_scaling_does_not_scale_the_decay():
    optimizer = keras.optimizers.LossScaleOptimizer(make_step_decay_sgd(l2=0.1), initial_scale=64.0)
    variable = keras.Variable(INITIAL_WEIGHTS)
    for gradient in GRADIENTS:
        optimizer.apply([keras.ops.array(64 * gradient)], [variable])
    np.testing.assert_allclose(variable, compute_pytorch_weights(GRADIENTS, l2=0.1), atol=1e-6)


@pytest.mark.parametrize("l2", [0.0, 0.1])
def test_sparse_gradient_updates_all_rows(l2):
    import tensorflow as tf

    optimizer, variable = make_step_decay_sgd(l2=l2, nesterov=True), keras.Variable(INITIAL_WEIGHTS)
    dense = np.zeros((4, 3))
    for step, row in enumerate([0, 1, 1, 2]):
        dense[step, row] = 3
        parts = map(tf.constant, ([1.0, 2.0], [row, row], [3]))
        optimizer.apply([tf.IndexedSlices(*parts)], [variable])
    np.testing.assert_allclose(
        variable, compute_pytorch_weights(dense, l2=l2, nesterov=True), atol=1e-6
    )


def test_muon_orthogonalizes_kernels_and_uses_sgd_elsewhere():
    def scale_to_unit_norm(x):
        return x / np.linalg.norm(x)

    start, *gradients = np.random.default_rng(0).normal(size=(5, 8, 3)).astype("float32")
    kernel, bias = keras.Variable(start.reshape(2, 2, 2, 3)), keras.Variable(INITIAL_WEIGHTS)
    optimizer = Muon(learning_rate_schedule("step", 0.1, 4, drop_steps=[2]), 0.8, l2=0.1)
    expected, buffer = start, 0.0
    for rate, gradient, bias_gradient in zip(RATES, gradients, GRADIENTS, strict=True):
        optimizer.apply(
            [keras.ops.reshape(gradient, kernel.shape), keras.ops.array(bias_gradient)],
            [kernel, bias],
        )
        buffer = 0.6 * buffer + gradient
        left, values, right = np.linalg.svd(scale_to_unit_norm(buffer), full_matrices=False)
        for _ in range(3):
            values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
        expected = scale_to_unit_norm(
            scale_to_unit_norm(expected) - rate / 5 * scale_to_unit_norm(left * values @ right)
        )
    np.testing.assert_allclose(
        kernel.numpy().reshape(8, 3), expected * np.linalg.norm(start), atol=1e-5
    )
    np.testing.assert_allclose(bias, compute_pytorch_weights(GRADIENTS, 0.8, l2=0.1), atol=1e-6)


def test_muon_keeps_kernel_with_zero_gradient():
    kernel = keras.Variable(np.ones((1, 1, 2, 2), "float32"))
    Muon(0.5).apply([keras.ops.zeros_like(kernel)], [kernel])
    np.testing.assert_allclose(kernel, 1)


FIT_SCRIPT = """
import contextlib, keras, numpy as np
from fvr_keras.optimizers import SGD, learning_rate_schedule
scope = contextlib.nullcontext()
if keras.backend.backend() == "tensorflow":
    import tensorflow as tf
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    scope = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope()
with scope:
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, use_bias=False)])
    model.set_weights([np.array({start})[:, None]])
    rate = learning_rate_schedule("step", 0.1, 4, warmup_steps=1, drop_steps=[2])
    model.compile(SGD(rate, nesterov=True, l2=0.1), lambda _, output: output[:, 0])
inputs = np.repeat(np.array({gradients}, "float32"), 2, axis=0)
model.fit(inputs, np.zeros(8), batch_size=2, shuffle=False, verbose=0)
print(*model.get_weights()[0][:, 0])
"""


@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_fit_on_two_replicas_and_on_jax(backend):
    pytest.importorskip(backend)
    script = FIT_SCRIPT.format(start=INITIAL_WEIGHTS.tolist(), gradients=GRADIENTS.tolist())
    environment = os.environ | {"KERAS_BACKEND": backend}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    expected = compute_pytorch_weights(GRADIENTS, nesterov=True, l2=0.1)
    np.testing.assert_allclose(np.array(output.split(), float), expected, atol=1e-6)


def test_reloaded_optimizer_resumes_identically(tmp_path):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    rate = learning_rate_schedule("cosine", 0.1, 5, warmup_steps=2)
    model.compile(SGD(rate, 0.8, nesterov=True, l2=0.1, l1=0.01), "mse", run_eagerly=True)
    model.train_on_batch(GRADIENTS, np.ones(4))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for candidate in (model, loaded, model, loaded):
        candidate.train_on_batch(GRADIENTS, np.ones(4))
    np.testing.assert_allclose(loaded.get_weights()[0], model.get_weights()[0], atol=1e-6)


@pytest.mark.parametrize("warmup", [0, 2])
@pytest.mark.parametrize("kind", ["step", "cosine", "poly", "constant"])
def test_schedules_follow_their_formulas(kind, warmup):
    steps = np.arange(11)
    progress = (steps - warmup).clip(0) / (10 - warmup)
    expected = {
        "step": 0.1 ** np.digitize(steps, [5, 8]),
        "cosine": (1 + np.cos(np.pi * progress)) / 2,
        "poly": (1 - progress) ** 0.9,
        "constant": np.ones(11),
    }[kind]
    expected[:warmup] = [0.5, 1][:warmup]
    schedule = learning_rate_schedule(kind, 2, 10, warmup, drop_steps=(8, 5))
    np.testing.assert_allclose([schedule(step) for step in range(11)], 2 * expected, atol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SGD(0.1, momentum=1), "momentum"),
        (lambda: SGD(0.1, l2=-1), "l2=-1"),
        (lambda: learning_rate_schedule("linear", 0.1, 10), "'linear'"),
        (lambda: learning_rate_schedule("step", 0, 10), "above 0"),
        (lambda: learning_rate_schedule("poly", 0.1, 10, 11), "warmup_steps=11"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()
