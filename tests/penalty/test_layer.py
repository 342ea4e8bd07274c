import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import layers

import fvr_keras as fvr

X = np.random.default_rng(0).normal(size=(16, 5)).astype("float32")
Y = np.zeros((16, 5), "float32")
VARIANCE = X.var(axis=0, ddof=1).sum()

skip_on_jax = pytest.mark.skipif(
    keras.backend.backend() == "jax", reason="JAX cannot update a metric inside a layer"
)


def make_identity_dense(**kwargs):
    return layers.Dense(5, kernel_initializer="identity", use_bias=False, **kwargs)


def compile_penalty_only(model, **options):
    """Compiles `model` with a task loss weight and a learning rate of 0."""
    model.compile(keras.optimizers.SGD(0.0), "mse", loss_weights=0.0, **options)
    return model


def build_sequential(*sites, **options):
    return compile_penalty_only(
        keras.Sequential([keras.Input((5,)), make_identity_dense(), *sites]), **options
    )


def fit_model(model, x=X, y=Y, **options):
    return model.fit(x, y, batch_size=len(x), verbose=0, **options).history


@pytest.mark.parametrize("jit_compile", [False, True])
def test_one_step_follows_equation_13(jit_compile):
    model = keras.Sequential([make_identity_dense(), fvr.FeatureVarianceRegularizer(0.3)])
    model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=jit_compile)
    assert fit_model(model)["loss"] == pytest.approx([np.mean(X**2) + 0.3 * VARIANCE], rel=1e-5)
    gradient = 2 * X.T @ X / X.size + 0.3 * 2 * np.cov(X.T)
    np.testing.assert_allclose(model.get_weights(), [np.eye(5) - 0.1 * gradient], atol=1e-5)


def test_evaluation_and_prediction_have_no_penalty():
    model = build_sequential(fvr.FeatureVarianceRegularizer(1.0))
    assert fit_model(model, validation_data=(X, Y))["val_loss"] == [0]
    assert model.evaluate(X, Y, verbose=0) == 0
    np.testing.assert_array_equal(model(X), X)
    assert model.losses == []


class AfterFrozenBackbone(keras.Model):
    def __init__(self):
        super().__init__()
        self.backbone = keras.Sequential([layers.Dropout(0.5), make_identity_dense()])
        self.regularizer = fvr.FeatureVarianceRegularizer(1.0)

    def call(self, x, training=None):
        return self.regularizer(self.backbone(x, training=False))


class WithoutTrainingArgument(AfterFrozenBackbone):
    def call(self, x):
        return self.regularizer(self.backbone(x))


def build_functional(in_backbone):
    site = fvr.FeatureVarianceRegularizer(1.0)
    backbone = keras.Sequential(
        [keras.Input((5,)), make_identity_dense(), *([site] if in_backbone else [])]
    )
    inputs = keras.Input((5,))
    features = backbone(inputs, training=False)
    return keras.Model(inputs, features if in_backbone else site(features))


@pytest.mark.parametrize(
    "build_model",
    [
        AfterFrozenBackbone,
        WithoutTrainingArgument,
        lambda: build_functional(in_backbone=False),
        lambda: build_functional(in_backbone=True),
    ],
)
def test_penalty_is_active_in_fit_despite_inner_training_false(build_model):
    history = fit_model(compile_penalty_only(build_model()), validation_data=(X, Y))
    assert history["loss"] == pytest.approx([VARIANCE], rel=1e-5)
    assert history["val_loss"] == [0]


def test_penalty_is_active_in_custom_loop():
    model = AfterFrozenBackbone()
    model(X, training=True)
    np.testing.assert_allclose(model.losses, [VARIANCE], rtol=1e-5)


def test_mask_excludes_padding_and_is_propagated():
    tokens = np.array([[1, 2, 0], [3, 0, 0]])
    embedding = layers.Embedding(4, 5, mask_zero=True)
    model = keras.Sequential(
        [embedding, fvr.FeatureVarianceRegularizer(1.0), layers.GlobalAveragePooling1D()]
    )
    loss = fit_model(compile_penalty_only(model), tokens, Y[:2])["loss"]
    (table,) = embedding.get_weights()
    assert loss == pytest.approx([table[1:].var(axis=0, ddof=1).sum()], rel=1e-4)
    np.testing.assert_allclose(model(tokens)[1], table[3], rtol=1e-5)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision(policy):
    site = fvr.FeatureVarianceRegularizer(1.0, dtype=policy)
    model = compile_penalty_only(
        keras.Sequential([keras.Input((5,)), make_identity_dense(dtype=policy), site])
    )
    assert fit_model(model, X * 200)["loss"] == pytest.approx([VARIANCE * 200**2], rel=1e-2)
    assert keras.backend.standardize_dtype(model(X).dtype) == policy.removeprefix("mixed_")


def test_batch_size_one_keeps_weights_finite():
    model = build_sequential(fvr.FeatureVarianceRegularizer(1.0))
    with pytest.warns(UserWarning, match="batch of one"):
        assert fit_model(model, X[:1], Y[:1])["loss"] == [0]
    np.testing.assert_array_equal(model.get_weights(), [np.eye(5)])


def test_gamma_changes_during_training():
    model = build_sequential(fvr.FeatureVarianceRegularizer(), make_identity_dense())
    schedule = fvr.GammaScheduler(lambda epoch: [0.0, 2.0, "auto"][epoch])
    losses = fit_model(model, epochs=3, callbacks=[schedule])["loss"]
    assert losses == pytest.approx([0, 2 * VARIANCE, min(0.005 * VARIANCE, 0.03)], rel=1e-5)


@skip_on_jax
def test_each_site_logs_its_variance_and_gamma_in_training_only():
    inner = keras.Sequential([layers.Rescaling(2), fvr.FeatureVarianceRegularizer(0.0, name="a")])
    model = build_sequential(fvr.FeatureVarianceRegularizer(0.5, name="a"), inner)
    history = fit_model(model, epochs=2, validation_data=(X, Y))
    assert set(history) == {
        "loss",
        "val_loss",
        "a_variance",
        "a_2_variance",
        "a_gamma",
        "a_2_gamma",
    }
    assert (history["a_gamma"], history["a_2_gamma"]) == ([0.5] * 2, [0] * 2)
    assert history["a_variance"] == pytest.approx([VARIANCE] * 2, rel=1e-5)
    assert history["a_2_variance"] == pytest.approx([4 * VARIANCE] * 2, rel=1e-5)


def test_weight_files_load_with_and_without_the_layer(tmp_path):
    regularized, baseline = (
        build_sequential(fvr.FeatureVarianceRegularizer(0.5)),
        build_sequential(),
    )
    for source, target, scale in [(regularized, baseline, 2), (baseline, regularized, 3)]:
        source.set_weights([scale * np.eye(5)])
        source.save_weights(tmp_path / "model.weights.h5")
        target.load_weights(tmp_path / "model.weights.h5")
        np.testing.assert_array_equal(target.get_weights(), [scale * np.eye(5)])
    assert fit_model(regularized)["loss"] == pytest.approx([0.5 * 9 * VARIANCE], rel=1e-5)


def test_reloads_in_a_new_process_with_the_latest_gamma(tmp_path):
    model = build_sequential(fvr.FeatureVarianceRegularizer(name="site"))
    model.get_layer("site").gamma = 0.25
    model.save(tmp_path / "model.keras")
    np.save(tmp_path / "x.npy", X)
    script = (
        "import os; before = dict(os.environ); import fvr_keras; assert before == os.environ\n"
        "import keras, numpy; model = keras.saving.load_model('model.keras')\n"
        "x = numpy.load('x.npy'); print(model.fit(x, x, verbose=0).history['loss'][0])"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    assert float(output) == pytest.approx(0.25 * VARIANCE, rel=1e-5)


@pytest.mark.parametrize("gamma", [-0.1, float("nan"), float("inf"), "high", None, True])
def test_invalid_gamma_raises(gamma):
    with pytest.raises(ValueError, match="Received: gamma"):
        fvr.FeatureVarianceRegularizer(gamma)
    with pytest.raises(ValueError, match="Received: gamma"):
        fvr.FeatureVarianceRegularizer().gamma = gamma


@pytest.mark.parametrize(("shape", "axis"), [((), -1), ((3,), 0), ((3,), 2)])
def test_invalid_feature_axis_raises(shape, axis):
    with pytest.raises(ValueError, match="axis of the features"):
        fvr.FeatureVarianceRegularizer(axis=axis)(keras.Input(shape))
