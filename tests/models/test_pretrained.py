import functools
import json

import keras
import numpy as np
import pytest

from fvr_keras import models
from fvr_keras.models import presets, pretrained

RESNET18 = "hf://timm/resnet18.a1_in1k"


def make_images(*shape):
    # With oneDNN, a batch of one is about 200 times slower than a batch of two.
    return np.random.default_rng(0).integers(0, 256, (2, *shape)).astype("float32")


def replace_download(monkeypatch, application, stub_model):
    """Makes `application` return `stub_model` instead of downloading ImageNet weights."""
    real = getattr(keras.applications, application)
    empty_cache = functools.cache(pretrained._load_network.__wrapped__)
    monkeypatch.setattr(pretrained, "_load_network", empty_cache)
    monkeypatch.setattr(
        keras.applications,
        application,
        lambda weights, **options: stub_model if weights else real(weights=None, **options),
    )


def assert_same_logits(model, reference, preprocess, images):
    expected = reference(preprocess(images.copy())).numpy()
    assert expected.any()
    np.testing.assert_allclose(model(images), expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("name", "application", "side"),
    [("mobilenet_v2", "MobileNetV2", 32), ("inception_v3", "InceptionV3", 75)],
)
def test_applications_keep_their_weights_and_preprocessing(monkeypatch, name, application, side):
    reference = getattr(keras.applications, application)(
        weights=None, input_shape=(side, side, 3), classifier_activation=None
    )
    replace_download(monkeypatch, application, reference)
    model = models.create(name, 1000, (side, side, 3), "imagenet", statistics=(9, 9))
    preprocess = getattr(keras.applications, name).preprocess_input
    assert_same_logits(model, reference, preprocess, make_images(side, side, 3))
    batch_norms = [
        layer for layer in model.get_layer("backbone").layers if hasattr(layer, "momentum")
    ]
    assert {layer.momentum for layer in batch_norms} == {0.9}
    assert batch_norms[0].name in ("bn_Conv1", "batch_normalization_1")


def test_vgg16_converts_to_bgr_and_accepts_other_sizes(monkeypatch):
    reference = keras.Sequential(  # The real layer order, with fewer and narrower layers.
        [
            keras.Input((14, 14, 3)),
            keras.layers.Conv2D(4, 3, padding="same", activation="relu"),
            keras.layers.MaxPooling2D(2),
            keras.layers.Flatten(),
            *(keras.layers.Dense(units) for units in (8, 8, 1000)),
        ]
    )
    real = keras.applications.VGG16(weights=None, input_shape=(32, 32, 3))
    assert [type(layer) for layer in real.layers[-6:]] == [
        type(layer) for layer in reference.layers
    ]
    inputs = keras.Input((224, 224, 3))
    x = keras.layers.MaxPooling2D(16)(inputs)
    for layer in reference.layers:
        x = layer(x)
    stub_model = keras.Model(inputs, x)
    replace_download(monkeypatch, "VGG16", stub_model)
    model = models.create("vgg16", 1000, weights="imagenet")
    assert_same_logits(
        model, stub_model, keras.applications.vgg16.preprocess_input, make_images(224, 224, 3)
    )
    model = models.create("vgg16", 3, (64, 448, 1), "imagenet")
    assert model(make_images(64, 448, 1)).shape == (2, 3)


def test_inception_v3_builds_from_scratch_for_grayscale_images():
    model = models.create("inception_v3", 3, (75, 107, 1))
    assert model.get_layer("feature_map").output.shape == (None, 1, 2, 2048)


@pytest.fixture(scope="module")
def timm_resnet18(imagenet_resnet18):
    hub = pytest.importorskip("keras_hub")
    return hub.models.ImageClassifier.from_preset(
        presets.download_preset(RESNET18), preprocessor=None
    )


def preprocess_like_timm(images):
    return (images / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)


def test_timm_weights_keep_their_head_and_preprocessing(timm_resnet18):
    model = models.create("resnet18", 1000, (48, 64, 3), "imagenet")
    assert_same_logits(model, timm_resnet18, preprocess_like_timm, make_images(48, 64, 3))


def test_preset_accepts_grayscale_and_saves_without_keras_hub(timm_resnet18, tmp_path):
    model = models.create("keras_hub", 7, (32, 32, 1), RESNET18)
    assert "keras_hub." not in json.dumps(model.get_config())
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    gray = make_images(32, 32, 1)
    feature_map = keras.Model(model.input, model.get_layer("feature_map").output)(gray)
    np.testing.assert_allclose(
        feature_map, timm_resnet18.backbone(preprocess_like_timm(gray)), atol=1e-3
    )
    assert model.output_shape == (None, 7)


def test_preset_of_another_architecture_raises(imagenet_resnet18):
    with pytest.raises(ValueError, match="must be a resnet50"):
        models.create("resnet50", 7, weights=RESNET18)


@pytest.mark.parametrize("preset", ["resnet18", "efficientnetv2_b0"])
def test_keras_cv_backbones_have_the_size_of_their_presets(preset):
    presets = pytest.importorskip("keras_cv").models.ImageClassifier.backbone_presets
    model = models.create(f"keras_cv:{preset}", 3, (32, 32, 3))
    assert model(make_images(32, 32, 3)).shape == (2, 3)
    assert model.get_layer("backbone").count_params() == presets[preset]["metadata"]["params"]
