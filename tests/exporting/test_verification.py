import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from fvr_keras.data.pixel_range import PixelRange
from fvr_keras.data.resize import Preprocessing
from fvr_keras.exporting import export, verification
from fvr_keras.exporting.input_specs import InputSpec

IMAGES = np.random.default_rng(0).integers(0, 256, (40, 4, 4, 3), np.uint8)


@pytest.fixture(scope="module")
def classifier():
    keras.utils.set_random_seed(0)
    images = keras.Input(IMAGES.shape[1:], name="images")
    x = layers.Conv2D(128, 3, activation="relu")(layers.Rescaling(1 / 64, -2)(images))
    x = layers.EinsumDense("abc,cd->abd", (4, 256))(layers.Reshape((4, 128))(x))
    x = layers.Dense(128, "relu")(layers.Flatten()(x))
    return keras.Model(images, layers.Dense(5)(x))


def compute_logits(path, images):
    if path.suffix == ".onnx":
        session = pytest.importorskip("onnxruntime").InferenceSession(path)
        return session.run(["logits"], {"images": images})[0]
    return tf.lite.Interpreter(str(path)).get_signature_runner()(images=images)["logits"]


@pytest.mark.parametrize("suffix", [".tflite", ".onnx"])
@pytest.mark.parametrize(
    ("quantize", "weight_bytes", "error"), [("float16", 2, 0.01), ("int8", 1, 0.1)]
)
def test_quantized_export_is_smaller_and_measured(
    classifier, suffix, quantize, weight_bytes, error, tmp_path, caplog
):
    pytest.importorskip("tf2onnx")
    path = tmp_path / f"model{suffix}"
    report = export(classifier, path, list("abcde"), quantize=quantize, sample_inputs=IMAGES)
    assert "pre-processing" not in caplog.text
    if suffix == ".onnx":
        session = pytest.importorskip("onnxruntime").InferenceSession(path)
        assert "class_names" in session.get_modelmeta().custom_metadata_map
    assert report.size_bytes == path.stat().st_size
    assert report.size_bytes / classifier.count_params() == pytest.approx(weight_bytes, abs=0.2)
    actual = np.concatenate([compute_logits(path, x[None]) for x in IMAGES.astype("float32")])
    expected = classifier(IMAGES).numpy()
    np.testing.assert_allclose(actual, expected, atol=error)
    assert report.agreement == pytest.approx(np.mean(actual.argmax(1) == expected.argmax(1)))
    assert report.latency_seconds > 0
    assert "agreement with the model on 40 examples" in str(report)


def test_quantization_that_destroys_the_outputs_is_rejected(tmp_path):
    pytest.importorskip("tf2onnx")
    model = keras.Sequential([keras.Input((64,)), layers.Dense(64), layers.Dense(64)])
    for layer, scale in zip(model.layers, (1e7, 1e-7), strict=True):  # Outside the float16 range.
        layer.kernel.assign(layer.kernel * scale)
    with pytest.raises(ValueError, match="LiteRT in float16"):
        export(model, tmp_path / "model.tflite", quantize="float16")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("expected", "actual", "agreement"),
    [
        ([[0.51, 0.49], [0.9, 0.1]], [[0.49, 0.51], [0.8, 0.2]], 0.5),
        ([[0.51], [0.9]], [[0.49], [0.8]], 0.5),
        ([[0.51, 0.9], [0.9, 0.8]], [[0.49, 0.9], [0.8, 0.9]], 0.75),
    ],
)
def test_agreement_counts_equal_decisions(expected, actual, agreement):
    def create_lookup(table):
        return lambda inputs: {"probabilities": np.array(table)[inputs["index"]]}

    verifier = verification.Verifier(verification.QUANTIZED, samples={"index": np.arange(2)})
    measurements = verifier.compare_functions(create_lookup(expected), create_lookup(actual), [])
    assert measurements.agreement == agreement


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("model.onnx", {"quantize": "int4"}, '"float16", "int8" or None'),
        ("model.keras", {"quantize": "int8"}, r"\.tflite or \.onnx"),
        ("saved", {"quantize": "float16"}, r"\.tflite or \.onnx"),
        ("saved", {"sample_inputs": IMAGES[0]}, r"\(None, 4, 4, 3\)"),
        ("saved", {"sample_inputs": IMAGES[:0]}, "one or more"),
    ],
)
def test_invalid_options_raise(classifier, name, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        export(classifier, tmp_path / name, **options)


@pytest.mark.parametrize(
    ("levels", "expected_range"), [(None, (0, 255)), (PixelRange(-1000, 3000), (-1000, 3000))]
)
def test_random_images_span_the_input_range(levels, expected_range, tmp_path, monkeypatch):
    batches = []
    monkeypatch.setattr(layers.Identity, "call", lambda _, x: batches.append(x) or x)
    model = keras.Sequential([keras.Input((32, 32, 3)), layers.Identity()])
    preprocessing = levels and Preprocessing((32, 32, 3), levels=levels)
    export(model, tmp_path / "model.keras", preprocessing=preprocessing)
    assert (np.min(batches[0]), np.max(batches[0])) == pytest.approx(expected_range, abs=3)


@pytest.mark.parametrize("tolerance", [verification.SAME_KERNELS, verification.OTHER_KERNELS])
def test_tf32_rounding_is_tolerated(tolerance):
    def round_to_tf32(values):
        return ((values.view("uint32") + 0x1000) & 0xFFFFE000).view("float32")

    kernel = np.random.default_rng(0).standard_normal((256, 10), "float32")
    specs = [InputSpec("x", (None, 256), "float32")]
    verifier = verification.Verifier(tolerance)

    def compare_with_kernel(other_kernel):
        verifier.compare_functions(
            lambda inputs: {"y": inputs["x"] @ kernel},
            lambda inputs: {"y": round_to_tf32(inputs["x"]) @ round_to_tf32(other_kernel)},
            specs,
        )

    compare_with_kernel(kernel)
    with pytest.raises(ValueError, match="differs"):
        compare_with_kernel(1.1 * kernel)


def test_model_that_rejects_random_inputs_needs_samples(tmp_path):
    model = keras.Sequential([keras.Input((None,)), layers.Reshape((5,))])
    with pytest.warns(UserWarning, match="Pass `sample_inputs`"):
        export(model, tmp_path / "saved")
    assert export(model, tmp_path / "saved", sample_inputs=np.eye(5)).agreement == 1


@pytest.mark.parametrize("samples", [None, {"x": np.ones((5, 3))}])
def test_only_stochastic_outputs_may_differ(samples):
    rng, specs = np.random.default_rng(0), [InputSpec("x", (None, 3), "float32")]
    verifier = verification.Verifier(verification.SAME_KERNELS, samples=samples)

    def create_function(factor):
        return lambda inputs: {"noise": rng.random(3), "y": factor * inputs["x"]}

    verifier.compare_functions(create_function(1), create_function(1), specs)
    with pytest.raises(ValueError, match="'y' differs"):
        verifier.compare_functions(create_function(1), create_function(2), specs)
