import math

import keras
import numpy as np
import pytest

from fvr_keras import models

# name: classes, input side, trainable parameters, side of the feature map
PUBLISHED_SIZES = {
    "cnn11": (100, 32, 7_674_404, 8),
    "resnet18": (100, 32, 11_220_132, 4),
    "mobilenet_v2": (100, 32, 2_351_972, 4),
    "resnet29": (100, 32, 5_006_500, 8),
    "resnext29": (100, 32, 68_247_460, 8),
    "densenet_bc190": (100, 32, 25_821_620, 8),
    "shake_shake26": (100, 32, 26_227_572, 8),
    "shake_shake29": (100, 32, 34_529_700, 8),
    "resnet50": (1000, 224, 25_557_032, 7),
    # The reference implementations have redundant biases on convolutions before BatchNorm.
    "enet": (19, 64, 364_311 - 693, 32),
    "vgg16": (1000, 224, 138_365_992 - 4_224, 14),
    "bn_inception": (1000, 224, 11_295_240 - 10_016, 7),
}


@pytest.mark.parametrize("name", PUBLISHED_SIZES)
def test_networks_have_their_published_size(monkeypatch, name):
    # Sampling up to 138 million random weights takes longer than building the network.
    monkeypatch.setattr(
        keras.initializers.VarianceScaling, "__call__", keras.initializers.Zeros.__call__
    )
    classes, side, parameters, map_side = PUBLISHED_SIZES[name]
    model = models.create(name, classes, (side, side, 3))
    assert sum(math.prod(weight.shape) for weight in model.trainable_weights) == parameters
    assert model.get_layer("feature_map").output.shape[1:3] == (map_side, map_side)


@pytest.mark.parametrize(("name", "features"), [("mlp", 256), ("mlp:300", 300), ("convnet:8", 64)])
def test_name_suffix_sets_width(name, features):
    assert models.create(name, 3, (8, 8, 1)).get_layer("features").output.shape == (None, features)


@pytest.mark.parametrize(
    ("side", "map_side", "max_million_macs"),
    [(8, 4, 16), (16, 4, 20), (32, 4, 20), (64, 4, 24), (224, 7, 71)],
)
def test_convnet_multiply_adds_are_bounded(side, map_side, max_million_macs):
    model = models.create("convnet", 10, (side, side, 3))
    multiply_adds = sum(
        math.prod(layer.kernel.shape) * math.prod(layer.output.shape[1:3])
        for layer in model.layers
        if isinstance(layer, keras.layers.Conv2D)
    )
    assert multiply_adds < max_million_macs * 1e6
    assert model.get_layer("feature_map").output.shape == (None, map_side, map_side, 256)


def apply_normalization(inputs, **options):
    model = models.create("mlp:2", 2, inputs.shape[1:], **options)
    return keras.Model(model.input, model.get_layer("normalize").output)(inputs)


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
@pytest.mark.parametrize("remove_mean", [False, True])
def test_statistics_standardize_each_channel_in_float32(policy, remove_mean):
    images = np.random.default_rng(0).uniform(0, (80, 160, 255), (6, 4, 5, 3)).astype("float32")
    centered = images - images.mean((1, 2, 3), keepdims=True) if remove_mean else images
    mean, variance = centered.mean((0, 1, 2)), centered.var((0, 1, 2))
    keras.config.set_dtype_policy(policy)
    try:
        actual = apply_normalization(
            images, statistics=(mean, variance), remove_image_mean=remove_mean
        )
    finally:
        keras.config.set_dtype_policy("float32")
    np.testing.assert_allclose(actual, (centered - mean) / np.sqrt(variance), atol=1e-5)


def test_default_statistics_center_pixels_but_not_vectors():
    gray = np.full((1, 2, 2, 3), 127.5, "float32")
    np.testing.assert_allclose(apply_normalization(gray), 0)
    np.testing.assert_allclose(apply_normalization(gray + 50, remove_image_mean=True), 0)
    np.testing.assert_allclose(apply_normalization(np.array([[3.0, -2.0]])), [[3, -2]])


def test_zero_variance_feature_is_not_scaled():
    np.testing.assert_allclose(
        apply_normalization(np.array([[5.0, 5.0]]), statistics=([1, 1], [0, 4])), [[4, 2]]
    )


@pytest.mark.parametrize(("name", "dropout", "rate"), [("mlp", 0.2, 0.2), ("cnn11", 0, 0.5)])
def test_dropout_is_between_features_and_logits(name, dropout, rate):
    model = models.create(name, 2, dropout=dropout)
    assert [layer.name for layer in model.layers[-3:]] == ["features", "dropout", "logits"]
    assert model.get_layer("dropout").rate == rate


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "ResNet-18"}, "Did you mean resnet18"),
        ({"name": "keras_cv:resnet19"}, "Did you mean keras_cv:resnet"),
        ({"name": "mlp:wide"}, "positive integer. Received: 'mlp:wide'"),
        ({"name": "convnet:0"}, "positive integer"),
        ({"name": "inception_v3", "input_shape": (32, 90, 3)}, "at least 75x75 .* 32x90"),
        ({"name": "keras_hub"}, "needs a keras-hub preset"),
        ({"name": "vgg16", "weights": "hf://timm/resnet18.a1_in1k"}, "preset requires the model"),
        ({"weights": "imagenet"}, "weights exist for .*resnet18.* for convnet"),
        ({"input_shape": (10,)}, "only mlp takes vectors"),
        ({"input_shape": (None, None, 3)}, "positive integers"),
        ({"num_classes": 0}, "num_classes"),
        ({"dropout": 1.0}, "dropout"),
        ({"statistics": ([0, 0], [1, 1])}, "each of 3 channels"),
        ({"statistics": (np.nan, 1)}, "finite"),
        ({"statistics": (0, -1)}, "negative"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        models.create(**{"name": "convnet", "num_classes": 3} | arguments)
