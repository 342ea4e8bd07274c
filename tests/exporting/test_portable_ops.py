import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from fvr_keras.exporting import export
from fvr_keras.internal.private_keras import import_private_name

IMAGES = np.random.default_rng(0).random((3, 8, 8, 4), "float32")
FIRST = {"data_format": "channels_first"}

SERVE_SAVED_MODEL = """
import numpy as np, tensorflow as tf
loaded = tf.saved_model.load("saved")
np.savez("outputs.npz", **loaded.serve(np.load("images.npy")))
"""


def build_convolutions():
    images = keras.Input(IMAGES.shape[1:])
    sequence, volume = layers.Reshape((64, 4))(images), layers.Reshape((4, 4, 4, 4))(images)
    outputs = {
        "grouped_1d": layers.Conv1D(6, 3, padding="causal", groups=2)(sequence),
        "grouped_2d": layers.Conv2D(6, 3, 2, "same", groups=2)(images),
        "grouped_3d": layers.Conv3D(6, 3, groups=2)(volume),
        "grouped_dilated": layers.Conv2D(6, 3, dilation_rate=2, groups=2)(images),
        "one_channel_per_group": layers.Conv2D(8, 3, groups=4)(images),
        "one_channel_1d": layers.Conv1D(8, 3, 2, groups=4)(sequence),
        "one_channel_unequal_strides": layers.Conv2D(8, 3, (1, 2), groups=4)(images),
        "channels_first": layers.Conv2D(6, 3, groups=2, **FIRST)(images),
        "depthwise_channels_first": layers.DepthwiseConv2D(3, **FIRST)(images),
        "separable_channels_first": layers.SeparableConv2D(2, 3, **FIRST)(images),
        "pooling_channels_first": layers.MaxPooling2D(2, **FIRST)(images),
        "transposed_channels_first": layers.Conv2DTranspose(2, 3, **FIRST)(images),
        "float16_mean": layers.GlobalAveragePooling2D(dtype="mixed_float16")(images),
    }
    return keras.Model(images, outputs)


def read_graph(path):
    """Returns the nodes of a SavedModel, and the attributes of its nodes and functions."""
    graph = SavedModel.FromString((path / "saved_model.pb").read_bytes()).meta_graphs[0].graph_def
    functions = graph.library.function
    nodes = [*graph.node, *(node for function in functions for node in function.node_def)]
    return nodes, [item for owner in (*nodes, *functions) for item in owner.attr.items()]


def test_convolutions_are_served_without_xla_and_onednn(tmp_path, monkeypatch):
    model = build_convolutions()
    expected = model(IMAGES)
    nn = import_private_name("keras.src.backend.tensorflow.ops.nn")
    keras_conv = nn.conv
    monkeypatch.setattr(nn, "_cpu_only", lambda: False)  # As with a visible GPU.
    export(model, tmp_path / "saved")
    assert nn.conv is keras_conv

    _, attributes = read_graph(tmp_path / "saved")
    assert not any(value.b for name, value in attributes if name == "_XlaMustCompile")
    np.save(tmp_path / "images.npy", IMAGES)
    environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": "0"}
    command = [sys.executable, "-c", SERVE_SAVED_MODEL]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    for name, actual in np.load(tmp_path / "outputs.npz").items():
        tolerance = 1e-3 if name == "float16_mean" else 1e-5
        np.testing.assert_allclose(actual, expected[name], atol=tolerance, err_msg=name)


@pytest.mark.parametrize("suffix", [".tflite", ".onnx"])
def test_grouped_convolution_is_converted(suffix, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model = keras.Sequential([keras.Input(IMAGES.shape[1:]), layers.Conv2D(6, 3, groups=2)])
    export(model, path := tmp_path / f"model{suffix}")
    if suffix == ".onnx":
        (logits,) = runtime.InferenceSession(path).run(["logits"], {"inputs": IMAGES})
    else:
        logits = tf.lite.Interpreter(str(path)).get_signature_runner()(inputs=IMAGES)["logits"]
    np.testing.assert_allclose(logits, model(IMAGES), atol=1e-5)


def test_onnx_resize_keeps_size_when_float32_scale_rounds_down(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    images = np.random.default_rng(0).random((2, 11, 7, 3), "float32")
    model = keras.Sequential([keras.Input((11, 7, 3)), layers.Resizing(13, 31)])
    export(model, path := tmp_path / "model.onnx")
    (logits,) = runtime.InferenceSession(path).run(["logits"], {"inputs": images})
    np.testing.assert_allclose(logits, model(images), atol=1e-4)


def test_recurrent_layers_are_traced_without_cudnn(tmp_path, monkeypatch):
    sequences = IMAGES[:, 0]
    lstm = layers.Bidirectional(layers.LSTM(3, return_sequences=True))
    model = keras.Sequential([keras.Input(sequences.shape[1:]), lstm, gru := layers.GRU(2)])
    expected = model(sequences)
    rnn = import_private_name("keras.src.backend.tensorflow.rnn")
    monkeypatch.setattr(rnn, "_is_gpu_available", lambda: True)
    export(model, tmp_path)
    assert gru.use_cudnn == "auto"
    assert not any(node.op.startswith("Cudnn") for node in read_graph(tmp_path)[0])
    loaded = tf.saved_model.load(tmp_path)
    actual = loaded.serve(sequences)["logits"]
    np.testing.assert_allclose(actual, expected, atol=1e-5)
