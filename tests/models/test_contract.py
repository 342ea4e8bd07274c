"""The contract of every model family, tested on a shallow or narrow variant of each."""

import dataclasses
import os
import subprocess
import sys
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf

from fvr_keras.exporting import export
from fvr_keras.models import enet, inception, vit
from fvr_keras.models.registry import NETWORKS, get_traits

CLASS_COUNT = 5
REDUCED_CONFIGS = {
    "mlp": ({"width": 8}, (5, 4, 3)),
    "convnet": ({"width": 4}, (8, 12, 1)),
    "cnn11": ({"width": 2}, (16, 72, 3)),
    "vgg16": ({"width": 2}, (40, 72, 3)),
    "resnet18": ({"depths": (1, 1), "width": 4}, (66, 9, 3)),
    "resnext29": ({"depths": (1,), "width": 2, "groups": 2}, (8, 8, 3)),
    "shake_shake26": ({"depths": (1, 1), "width": 4}, (9, 8, 3)),
    "densenet_bc190": ({"units": 1, "growth_rate": 2}, (9, 8, 1)),
    "mobilenet_v2": ({"stages": ((1, 32, 1, 1), (6, 8, 1, 2))}, (9, 8, 3)),
    "bn_inception": (
        {"modules": {k: inception.INCEPTION_MODULES[k] for k in ("3a", "3c")}},
        (8, 8, 3),
    ),
    "enet": ({"context": enet.CONTEXT_BLOCKS[2:3], "depths": (0, 0, 0)}, (19, 26, 3)),
    "dinov2_segmenter": (
        {"backbone": vit.Transformer(14, 8, 1, 1, 8), "patch_count": 4},
        (19, 26, 1),
    ),
    "dinov2_small": ({}, (28, 44, 3)),
}


def build_model(name, shape=None):
    config, default_shape = REDUCED_CONFIGS[name]
    network = NETWORKS[name]
    body = vit.Transformer(14, 8, 2, 2, 8) if name == "dinov2_small" else network.body
    network = dataclasses.replace(network, body=partial(body, **config))
    keras.utils.set_random_seed(0)
    return network.build(name, CLASS_COUNT, shape or default_shape, dropout=0.25)


def make_images(model):
    shape = (4, *model.input_shape[1:])
    return np.random.default_rng(0).integers(0, 256, shape).astype("float32")


def assert_close(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())


@pytest.fixture(scope="module", params=REDUCED_CONFIGS)
def model(request):
    return build_model(request.param)


def test_logits_are_a_linear_map_of_the_features(model):
    head = model.get_layer("logits")
    features, logits = keras.Model(model.input, [model.get_layer("features").output, head.output])(
        make_images(model)
    )
    kernel, bias = head.get_weights()
    if get_traits(model.name).predicts_masks:
        expected = np.einsum("nhwf,ijcf->nhiwjc", features, kernel).reshape(4, 20, 26, -1)[:, :19]
    else:
        expected = features.numpy() @ kernel
    assert model.output is head.output
    assert model.output_shape == (None, *expected.shape[1:])
    assert_close(logits, expected + bias)
    if model.name != "mlp":
        assert len(model.get_layer("feature_map").output.shape) == 4


def test_mixed_precision_matches_float32_and_trains_every_weight(model):
    keras.config.set_dtype_policy("mixed_float16")
    try:
        mixed = build_model(model.name)
    finally:
        keras.config.set_dtype_policy("float32")
    assert [type(layer) for layer in mixed.layers] == [type(layer) for layer in model.layers]
    for actual, expected in zip(mixed.get_weights(), model.get_weights(), strict=True):
        np.testing.assert_array_equal(actual, expected)
    assert mixed.get_layer("features").output.dtype == "float16"
    expected = model(make_images(model))
    errors = np.abs(mixed(make_images(model)) - expected) / np.abs(expected).max()
    # In ENet, rounding can change a max-pooling index, and so the logits of a few pixels.
    assert np.quantile(errors, 0.99 if model.name == "enet" else 1) < 0.1

    with tf.GradientTape() as tape:
        logits = mixed(make_images(model), training=True)
        loss = tf.reduce_mean(logits**2)
    assert logits.dtype == tf.float32
    gradients = tape.gradient(loss, mixed.trainable_weights)
    assert all(np.isfinite(gradient).all() and np.any(gradient) for gradient in gradients)


def test_half_precision_gradients_compile_with_xla(model):
    keras.config.set_dtype_policy("mixed_float16" if model.name == "cnn11" else "mixed_bfloat16")
    try:
        mixed = build_model(model.name, (48, 40, 3) if model.name == "cnn11" else None)
    finally:
        keras.config.set_dtype_policy("float32")

    @tf.function(jit_compile=True, autograph=False)
    def compute_gradients(images):
        loss = tf.reduce_mean(mixed(images, training=True) ** 2)
        return tf.gradients(loss, [weight.value for weight in mixed.trainable_weights])

    assert 0 < tf.linalg.global_norm(compute_gradients(make_images(mixed))) < np.inf


def test_saved_and_exported_models_predict_the_same(model, tmp_path):
    images = make_images(model)
    expected = model(images)
    model.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(images), expected)
    export(model, tmp_path / "saved_model")
    exported = tf.saved_model.load(tmp_path / "saved_model")
    assert_close(exported.serve(images)["logits"], expected)


@pytest.mark.parametrize("name", ["convnet", "shake_shake26"])
def test_seed_determines_training_pass(name):
    first, second = build_model(name), build_model(name)
    images = make_images(first)
    logits = first(images, training=True)
    np.testing.assert_array_equal(second(images, training=True), logits)
    assert not np.allclose(first(images, training=True), logits)


JAX_SCRIPT = """
import sys
sys.modules["tensorflow"] = None
import keras, numpy as np
for name in ("enet", "shake_shake26"):
    if name == "shake_shake26":
        assert "fvr_keras" not in sys.modules
        import fvr_keras.models.layers
    model = keras.saving.load_model(f"{name}.keras")
    images = np.load(f"{name}.npy")
    np.save(f"{name}.npy", model.predict_on_batch(images))
model.compile("sgd", "mse")
assert np.isfinite(model.train_on_batch(images, np.zeros((4, 5))))
"""


def test_saved_models_run_on_jax_and_most_need_only_keras(tmp_path):
    pytest.importorskip("jax")
    expected = {}
    for name in ("enet", "shake_shake26"):
        model = build_model(name, (8, 10, 3))
        model.save(tmp_path / f"{name}.keras")
        np.save(tmp_path / f"{name}.npy", make_images(model))
        expected[name] = model(make_images(model))
    environment = os.environ | {"KERAS_BACKEND": "jax", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    subprocess.run([sys.executable, "-c", JAX_SCRIPT], cwd=tmp_path, env=environment, check=True)
    for name, logits in expected.items():
        assert_close(np.load(tmp_path / f"{name}.npy"), logits)
