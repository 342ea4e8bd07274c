import io
import json
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from PIL import Image
from scipy.special import softmax

from fvr_keras.data.resize import Preprocessing
from fvr_keras.exporting import export

LOGITS = np.array([[1, 0, 0], [3, 0, 0], [0, 0, 1], [0, 0, 2]], "float32")
OFFSETS = [0.0, 1.5, 0.0]
EXPECTED_INDICES = [1, 0, 1, 2]


def build_model(*stack, shape=(3,)):
    return keras.Sequential([keras.Input(shape), layers.Identity(), *stack])


@pytest.mark.parametrize("name", ["saved", "model.tflite", "model.onnx"])
def test_offsets_change_only_the_chosen_class(name, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    path = tmp_path / name
    for _ in range(2):  # The second export replaces the first.
        export(build_model(), path, ["a", "b", "c"], label_offsets=np.array(OFFSETS))
    if name == "saved":
        served = tf.saved_model.load(path).serve(LOGITS)
        stored = (path / "assets.extra/label_offsets.json").read_text()
        assert served["labels"].numpy().tolist() == [b"b", b"a", b"b", b"c"]
    elif name == "model.tflite":
        served = tf.lite.Interpreter(str(path)).get_signature_runner()(inputs=LOGITS)
        stored = zipfile.ZipFile(path).read("label_offsets.json")
    else:
        session = runtime.InferenceSession(path)
        names = ["class_indices", "logits", "probabilities"]
        served = dict(zip(names, session.run(names, {"inputs": LOGITS}), strict=True))
        stored = session.get_modelmeta().custom_metadata_map["label_offsets"]
    np.testing.assert_array_equal(served["class_indices"], EXPECTED_INDICES)
    np.testing.assert_array_equal(served["logits"], LOGITS)
    np.testing.assert_allclose(served["probabilities"], softmax(LOGITS, 1), atol=1e-6)
    assert json.loads(stored) == OFFSETS


def test_keras_file_stores_offsets_and_keeps_its_outputs(tmp_path):
    export(build_model(), path := tmp_path / "model.keras", label_offsets=OFFSETS)
    assert json.loads(zipfile.ZipFile(path).read("label_offsets.json")) == OFFSETS
    np.testing.assert_array_equal(keras.saving.load_model(path)(LOGITS), LOGITS)


def test_offsets_apply_to_log_probabilities_without_logits(tmp_path):
    model = build_model(layers.Softmax(), layers.Rescaling(1.0))
    export(model, tmp_path, label_offsets=OFFSETS)
    served = tf.saved_model.load(tmp_path).serve(LOGITS)
    assert "logits" not in served
    np.testing.assert_array_equal(served["class_indices"], EXPECTED_INDICES)


def test_offsets_move_the_threshold_of_a_single_logit(tmp_path):
    export(build_model(shape=(1,)), tmp_path, ["no", "yes"], label_offsets=[1, 3])
    served = tf.saved_model.load(tmp_path).serve([[-2.5], [-1.5]])
    assert served["labels"].numpy().tolist() == [b"no", b"yes"]


def test_offsets_apply_per_pixel_to_encoded_images(tmp_path):
    shape = (2, 2, 3)
    preprocessing = Preprocessing(shape, True)
    export(build_model(shape=shape), tmp_path, label_offsets=OFFSETS, preprocessing=preprocessing)
    Image.fromarray(LOGITS.reshape(shape).astype("uint8")).save(content := io.BytesIO(), "PNG")
    served = tf.saved_model.load(tmp_path).serve_encoded([content.getvalue()])
    np.testing.assert_array_equal(served["class_indices"], np.reshape(EXPECTED_INDICES, (1, 2, 2)))


@pytest.mark.parametrize(
    ("name", "offsets", "loss", "message"),
    [
        ("saved", [0, 1], None, "3 classes"),
        ("model.keras", [0, 1], None, "3 classes"),
        ("saved", [0, 1, np.nan], None, "finite numbers"),
        ("saved", "abc", None, "finite numbers"),
        ("saved", OFFSETS, "mse", "class scores"),
    ],
)
def test_invalid_offsets_raise(name, offsets, loss, message, tmp_path):
    model = build_model()
    model.compile(loss=loss)
    with pytest.raises(ValueError, match=message):
        export(model, tmp_path / name, label_offsets=offsets)
