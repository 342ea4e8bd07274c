import http.server
import json
import threading

import keras
import numpy as np
import pytest

from fvr_keras import models
from fvr_keras.models import presets

keras_hub = pytest.importorskip("keras_hub")
huggingface_hub = pytest.importorskip("huggingface_hub")
hub_constants = pytest.importorskip("huggingface_hub.constants")

IMAGES = np.random.default_rng(0).uniform(0, 255, (2, 32, 32, 3)).astype("float32")


@pytest.fixture
def vit_preset(tmp_path):
    keras_hub.models.ViTBackbone((32, 32, 3), 8, 1, 2, 8, 12).save_to_preset(str(tmp_path))
    return tmp_path


@pytest.fixture
def resnet_preset(tmp_path):
    backbone = keras_hub.models.ResNetBackbone([64], [3], [64], [1], [1], block_type="basic_block")
    backbone.save_to_preset(str(tmp_path))
    keras_hub.layers.ResNetImageConverter(scale=1 / 255).save_to_preset(str(tmp_path))
    return tmp_path


@pytest.fixture
def hub_server(tmp_path, monkeypatch):
    """Replaces the hub with a local server that responds with 503, and empties the cache."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(503)

    monkeypatch.setattr(hub_constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub_constants, "HF_HUB_OFFLINE", False)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(hub_constants, "ENDPOINT", endpoint)
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def create_model(preset):
    keras.utils.set_random_seed(0)
    return models.create("keras_hub", 3, (32, 32, 3), str(preset))


def normalize_images(model):
    return model.get_layer("normalize")(IMAGES)


def test_preset_is_read_once_and_models_are_independent(resnet_preset):
    first = create_model(resnet_preset)
    expected = first.get_weights()
    first.set_weights([weight + 1 for weight in expected])
    (resnet_preset / "model.weights.h5").unlink()
    np.testing.assert_equal(create_model(resnet_preset).get_weights(), expected)
    np.testing.assert_equal(first.get_weights(), [weight + 1 for weight in expected])


def test_cached_preset_follows_global_dtype_policy(resnet_preset):
    def get_convolution_dtypes():
        layers = create_model(resnet_preset).get_layer("backbone").layers
        return {layer.compute_dtype for layer in layers if isinstance(layer, keras.layers.Conv2D)}

    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        assert get_convolution_dtypes() == {"bfloat16"}
    finally:
        keras.config.set_dtype_policy("float32")
    assert get_convolution_dtypes() == {"float32"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (IMAGES / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)),  # As in DINO v1.
        ({"do_normalize": False}, IMAGES / 255),
        ({"do_rescale": False, "image_mean": 100, "image_std": 50}, (IMAGES - 100) / 50),
    ],
)
def test_normalization_comes_from_preprocessor_config(vit_preset, options, expected):
    config = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]} | options
    (vit_preset / "preprocessor_config.json").write_text(json.dumps(config))
    np.testing.assert_allclose(normalize_images(create_model(vit_preset)), expected, atol=1e-5)


def test_normalization_comes_from_image_converter(vit_preset):
    converter = keras_hub.layers.ViTImageConverter(scale=0.01, offset=-2.0)
    converter.save_to_preset(str(vit_preset))
    actual = normalize_images(create_model(vit_preset))
    np.testing.assert_allclose(actual, IMAGES / 100 - 2, atol=1e-5)


def test_missing_normalization_warns(vit_preset):
    with pytest.warns(UserWarning, match="mean=127.5"):
        model = create_model(vit_preset)
    np.testing.assert_allclose(normalize_images(model), IMAGES / 127.5 - 1, atol=1e-5)


def test_damaged_weights_report_directory_and_cause(vit_preset):
    (vit_preset / "model.weights.h5").write_bytes(b"truncated" * 100)
    with pytest.raises(ValueError, match=rf"{vit_preset.name}.*file signature not found"):
        create_model(vit_preset)


def test_http_error_is_not_reported_as_connection_error(hub_server):
    with pytest.raises(OSError, match="503") as raised:
        presets.download_preset("hf://owner/name")
    assert not isinstance(raised.value, ConnectionError)


def test_unreachable_hub_raises_connection_error(hub_server):
    hub_server.shutdown()
    hub_server.server_close()
    with pytest.raises(ConnectionError, match=r"(?s)hf://owner/name.*refused.*--weights none"):
        presets.download_preset("hf://owner/name")


def test_cached_pinned_revision_needs_no_request(imagenet_resnet18, monkeypatch):
    client_class = type(huggingface_hub.get_session())
    monkeypatch.setattr(client_class, "send", lambda *_, **__: pytest.fail("Request sent."))
    directory = presets.download_preset("hf://timm/resnet18.a1_in1k")
    assert directory.endswith("491b427b45c94c7fb0e78b5474cc919aff584bbf")
