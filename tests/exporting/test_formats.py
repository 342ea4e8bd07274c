import json
import subprocess
import sys
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy import stats
from scipy.special import expit, softmax

from fvr_keras.attachment import attach
from fvr_keras.exporting import export
from fvr_keras.penalty.layer import FeatureVarianceRegularizer

X = np.random.default_rng(0).normal(size=(5, 4)).astype("float32")
NAMES = ["cat", "dog", "émeu"]

LOAD_WITHOUT_THE_PACKAGE = """
import sys
sys.modules["fvr_keras"] = None
import keras, numpy as np, tensorflow as tf
x = np.load("x.npy")
served = tf.saved_model.load("saved").signatures["serving_default"](pixels=x)["logits"]
model = keras.saving.load_model("model.keras")
assert not model.compiled
np.save("y.npy", [served, model(x)])
"""


def build_classifier(*output_layers, units=3):
    stack = [layers.Dense(6), layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(units)]
    return keras.Sequential([keras.Input((4,), name="pixels"), *stack, *output_layers])


@pytest.fixture(scope="module")
def trained_model():
    model = attach(build_classifier())
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(X, np.arange(5) % 3, verbose=0)
    return model


@pytest.fixture
def mixed_precision_case():
    """A mixed-precision model with a Normalization layer, and its float32 outputs for X."""
    conv = layers.Conv1D(3, 4, dtype="mixed_float16")
    stack = [
        layers.Normalization(mean=[1, 2, 3, 4], variance=[4] * 4),
        layers.Reshape((4, 1)),
        conv,
    ]
    model = attach(keras.Sequential([keras.Input((4,), name="pixels"), *stack, layers.Flatten()]))
    yield model, (X - [1, 2, 3, 4]) / 2 @ conv.kernel.numpy()[:, 0]
    assert conv.compute_dtype == "float16"


def export_and_serve(model, directory, inputs=None, **options):
    export(model, directory / "saved", **options)
    loaded = tf.saved_model.load(directory / "saved")
    outputs = loaded.signatures["serving_default"](**(inputs or {"pixels": X}))
    return {name: value.numpy() for name, value in outputs.items()}


def test_exports_load_without_this_package(trained_model, tmp_path, capfd):
    export(trained_model, tmp_path / "saved", NAMES)
    export(trained_model, tmp_path / "model.keras", NAMES)
    assert capfd.readouterr().out == ""
    assert trained_model.compiled
    np.save(tmp_path / "x.npy", X)
    subprocess.run([sys.executable, "-c", LOAD_WITHOUT_THE_PACKAGE], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), [trained_model(X)] * 2, atol=1e-5)

    assert b"fvr" not in (tmp_path / "saved/saved_model.pb").read_bytes().lower()
    stored = tf.train.list_variables(str(tmp_path / "saved/variables/variables"))
    assert sum(np.prod(shape) for _, shape in stored if shape) <= trained_model.count_params() + 2
    assert json.loads((tmp_path / "saved/assets.extra/class_names.json").read_text()) == NAMES
    with zipfile.ZipFile(tmp_path / "model.keras") as archive:
        assert json.loads(archive.read("class_names.json")) == NAMES
        assert b"optimizer" not in archive.read("model.weights.h5")


@pytest.mark.parametrize(
    "make_output_layers",
    [list, lambda: [layers.Softmax()], lambda: [layers.Softmax(), layers.Reshape((3,))]],
)
def test_softmax_is_applied_exactly_once(make_output_layers, tmp_path):
    base = build_classifier()
    model = keras.Sequential([keras.Input((4,), name="pixels"), base, *make_output_layers()])
    served = export_and_serve(model, tmp_path, class_names=NAMES)
    np.testing.assert_allclose(served["logits"], base(X), atol=1e-5)
    np.testing.assert_allclose(served["probabilities"], softmax(base(X), axis=1), atol=1e-5)
    assert [label.decode() for label in served["labels"]] == [
        NAMES[i] for i in np.argmax(base(X), 1)
    ]


def test_class_names_default_to_those_of_the_model(tmp_path):
    model = build_classifier()
    model.class_names = NAMES
    indices = np.argmax(model(X), 1)
    for class_names, expected in [(None, NAMES), (NAMES[::-1], NAMES[::-1])]:
        labels = export_and_serve(model, tmp_path, class_names=class_names)["labels"]
        assert [label.decode() for label in labels] == [expected[index] for index in indices]


def test_averaged_probabilities_get_no_second_softmax(tmp_path):
    inputs = keras.Input((4,), name="pixels")
    members = [layers.Dense(3, activation="softmax")(inputs) for _ in range(2)]
    model = keras.Model(inputs, layers.Average()(members))
    served = export_and_serve(model, tmp_path)
    assert list(served) == ["probabilities"]
    np.testing.assert_allclose(served["probabilities"], model(X), atol=1e-6)


@pytest.mark.parametrize(("units", "loss"), [(1, None), (3, "binary_crossentropy")])
def test_binary_logits_use_sigmoid(units, loss, tmp_path):
    model = build_classifier(units=units)
    model.compile(loss=loss)
    np.testing.assert_allclose(
        export_and_serve(model, tmp_path)["probabilities"], expit(model(X)), atol=1e-6
    )


def test_several_inputs_and_outputs_keep_their_names(tmp_path):
    a, b = keras.Input((4,), batch_size=2, name="a"), keras.Input((1,), 2, "string", name="b")
    encoded = layers.StringLookup(vocabulary=NAMES, output_mode="multi_hot")(b)
    features = layers.Concatenate()([a, keras.ops.cast(encoded, "float32")])
    outputs = [layers.Dense(3, name="kind")(features), layers.Dense(2, name="box")(features)]
    model = attach(keras.Model([a, b], outputs))
    inputs = {"a": tf.constant(X[:3]), "b": tf.constant(NAMES)[:, None]}
    served = export_and_serve(model, tmp_path, inputs)
    for name, expected in zip(("kind", "box"), model(list(inputs.values())), strict=True):
        np.testing.assert_allclose(served[name], expected, atol=1e-5)


def test_subclassed_model_exports_once_built(tmp_path):
    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            self.fvr, self.head = FeatureVarianceRegularizer(), layers.Dense(3, "softmax")

        def call(self, x):
            return self.head(self.fvr(x))

    model = Subclassed()
    with pytest.raises(ValueError, match="Build or call"):
        export(model, tmp_path / "saved")
    expected = model(X)
    served = export_and_serve(model, tmp_path, {"inputs": X[:2]})
    np.testing.assert_allclose(served["probabilities"], expected[:2], atol=1e-6)


def test_litert_matches_float32_outputs(mixed_precision_case, tmp_path):
    model, expected = mixed_precision_case
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    export(model, tmp_path / "model.tflite", NAMES)
    served = litert.Interpreter(str(tmp_path / "model.tflite")).get_signature_runner()(pixels=X)
    np.testing.assert_allclose(served["logits"], expected, atol=1e-5)
    with zipfile.ZipFile(tmp_path / "model.tflite") as archive:
        assert json.loads(archive.read("class_names.json")) == NAMES


def test_onnx_matches_float32_outputs(mixed_precision_case, tmp_path):
    model, expected = mixed_precision_case
    pytest.importorskip("tf2onnx")
    runtime = pytest.importorskip("onnxruntime")
    export(model, tmp_path / "model.onnx", NAMES)
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    np.testing.assert_allclose(session.run(["logits"], {"pixels": X})[0], expected, atol=1e-5)
    assert json.loads(session.get_modelmeta().custom_metadata_map["class_names"]) == NAMES


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_export_replaces_atomically(trained_model, tmp_path, monkeypatch):
    export(build_classifier(), tmp_path / "saved", NAMES)
    np.testing.assert_allclose(
        export_and_serve(trained_model, tmp_path)["logits"], trained_model(X), atol=1e-5
    )
    before = read_files(tmp_path)

    def raise_disk_full(module, path, *_):
        tf.io.write_file(f"{path}/saved_model.pb", "partial")
        raise OSError("No space left on device")

    monkeypatch.setattr(tf.saved_model, "save", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        export(build_classifier(), tmp_path / "saved")
    assert read_files(tmp_path) == before


@pytest.mark.parametrize(
    "files",
    [
        ["notes.txt"],
        ["variables/variables.index"],
        ["saved_model.pb", "notes.txt"],
        ["saved_model.pb", "assets/logo.png"],
    ],
)
def test_directory_with_other_files_is_not_replaced(trained_model, files, tmp_path):
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("user data")
    before = read_files(tmp_path)
    with pytest.raises(ValueError, match=files[-1]):
        export(trained_model, tmp_path)
    with pytest.raises(ValueError, match="Received"):
        export(trained_model, tmp_path / files[0])
    assert read_files(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "class_names", "message"),
    [
        ("model.h5", None, r"\.keras, \.tflite or \.onnx"),
        ("saved", ["cat"], "3 classes"),
        ("model.keras", ["cat"], "3 classes"),
        ("saved", "cat", "list of names"),
    ],
)
def test_invalid_input_raises(trained_model, name, class_names, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        export(trained_model, tmp_path / name, class_names)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
def test_exact_gelu_is_converted(tmp_path, suffix):
    runtime = pytest.importorskip("onnxruntime")
    model = keras.Sequential([keras.Input((4,)), layers.Activation("gelu")])
    export(model, path := tmp_path / f"model{suffix}")
    if suffix == ".onnx":
        (logits,) = runtime.InferenceSession(path).run(["logits"], {"inputs": X})
    else:
        logits = tf.lite.Interpreter(str(path)).get_signature_runner()(inputs=X)["logits"]
    np.testing.assert_allclose(logits, X * stats.norm.cdf(X), atol=1e-5)


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
def test_converter_error_is_one_line_and_keeps_existing_file(tmp_path, suffix):
    pytest.importorskip("tf2onnx")
    (path := tmp_path / f"model{suffix}").write_text("earlier")
    model = keras.Sequential([keras.Input((4,)), layers.Lambda(tf.math.digamma)])
    with pytest.raises(ValueError, match=r"^[^\n]*no operator for Digamma[^\n]{,40}$"):
        export(model, path)
    assert path.read_text() == "earlier"


def test_output_mismatch_raises(tmp_path):
    model = build_classifier()
    model.layers[0].call = lambda x: keras.ops.tile(x[:, :3], [1, 2])  # Not serialized.
    with pytest.raises(ValueError, match="differs from the model's"):
        export(model, tmp_path / "model.keras")
    assert not list(tmp_path.iterdir())


def test_write_error_includes_path(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"Cannot write .*file/model\.keras"):
        export(build_classifier(), tmp_path / "file/model.keras")
