import keras
import numpy as np
import pytest

from fvr_keras.models import vit
from fvr_keras.models.network import Network

hub = pytest.importorskip("keras_hub")

ROWS, COLUMNS = np.mgrid[:224, :224]
PATTERN = np.stack([ROWS, COLUMNS, ROWS * COLUMNS % 256], -1)[None].astype("float32")


def get_feature_extractor(model):
    return keras.Model(model.input, model.get_layer("features").output)


@pytest.mark.parametrize(
    "make_backbone",
    [
        lambda: hub.models.ViTBackbone((32, 32, 3), 8, 2, 2, 8, 12),
        lambda: hub.models.DINOV2Backbone(
            8, 2, 8, 2, 12, image_shape=(32, 32, 3), position_embedding_shape=(56, 56)
        ),
    ],
)
def test_tokens_match_keras_hub_backbone(make_backbone):
    backbone, rng = make_backbone(), np.random.default_rng(0)
    backbone.set_weights([rng.normal(0, 0.4, w.shape) for w in backbone.weights])
    if embeddings := getattr(backbone, "embeddings", None):
        resampled = embeddings._interpolate_position_embeddings(
            embeddings.position_embeddings, 8, (56, 56), (32, 32)
        )
        embeddings.interpolated_position_embeddings.assign(resampled)
    images = rng.normal(size=(3, 32, 32, 3)).astype("float32")
    body, inputs = vit.convert_backbone(backbone), keras.Input((32, 32, 3))
    model = Network(body, pretraining_statistics=(0, 1)).build("vit", 2, (32, 32, 3))
    expected = backbone({"images": images} if embeddings else images).numpy()
    np.testing.assert_allclose(get_feature_extractor(model)(images), expected[:, 0], atol=1e-4)
    patches = keras.Model(inputs, body(inputs, returns_patches=True))(images)
    np.testing.assert_allclose(patches, expected[:, 1:].reshape(3, 4, 4, 8), atol=1e-4)


def test_network_splits_at_block_input():
    model = Network(vit.Transformer(8, 8, 3, 2, 8)).build("vit", 2, (16, 32, 3))
    tokens, images = vit.get_block_input(model, 2), PATTERN[:, :16, :32]
    values = keras.Model(model.input, tokens)(images)
    assert values.shape == (1, 1 + 2 * 4, 8)
    np.testing.assert_allclose(keras.Model(tokens, model.output)(values), model(images), atol=1e-6)


def test_dinov2_features_match_transformers_library(create_pretrained_model):
    model = create_pretrained_model("dinov2_small", 2)
    # From `Dinov2Model`, whose bicubic resampling of position embeddings differs slightly.
    expected = [-5.177, 1.788, -3.190, -1.052, -0.254, 0.584, -1.533, 2.801]
    np.testing.assert_allclose(get_feature_extractor(model)(PATTERN)[0, :8], expected, atol=0.15)
