import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from fvr_keras.attachment import attach
from fvr_keras.gradcam import GradCAM

IMAGES = np.random.default_rng(0).normal(size=(5, 6, 10, 3)).astype("float32")
CLASSES = np.array([0, 1, 2, 1, 0])


@pytest.fixture(autouse=True)
def set_seed():
    keras.utils.set_random_seed(1)


def rescale_maps(maps):
    maps = maps - maps.min((-2, -1), keepdims=True)
    return maps / np.maximum(maps.max((-2, -1), keepdims=True), 1e-30)


def compute_expected_maps(maps, kernel, classes):
    """After global average pooling, Grad-CAM is the head's weighted sum of the channels."""
    weights = np.asarray(kernel)[:, classes]
    expected = rescale_maps(np.maximum(np.einsum("nhwc,cn->nhw", maps, weights), 0))
    assert expected.max() == 1
    return expected


def make_layers(units=3, activation=None, dtype=None):
    return [
        layers.Conv2D(8, 3, padding="same", activation="relu", name="conv", dtype=dtype),
        layers.GlobalAveragePooling2D(name="pool", dtype=dtype),
        layers.Dense(units, activation=activation, name="head", dtype=dtype),
    ]


def build_sequential(stack):
    return keras.Sequential([keras.Input((6, 10, 3)), *stack])


def build_functional(stack):
    x = inputs = keras.Input((6, 10, 3))
    for layer in stack:
        x = layer(x)
    return keras.Model(inputs, x)


class Subclassed(keras.Model):
    def __init__(self, stack):
        super().__init__()
        self.stack = stack
        self(IMAGES)

    def call(self, x):
        for layer in self.stack:
            x = layer(x)
        return x


BUILDERS = {
    "sequential": build_sequential,
    "functional": build_functional,
    "nested": lambda stack: build_sequential(
        [build_functional(stack[:2]), keras.Sequential(stack[2:])]
    ),
    "attached": lambda stack: attach(build_functional(stack)),
    "subclassed": Subclassed,
}


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_matches_closed_form_with_saturated_softmax(build):
    conv, _, head = stack = make_layers(activation="softmax")
    model = build(stack)
    head.kernel.assign(head.kernel * 1e5)
    assert np.isin(model(IMAGES), (0, 1)).all()
    maps = GradCAM(model)(IMAGES, CLASSES)
    assert maps.dtype == np.float32
    expected = compute_expected_maps(conv(IMAGES), head.kernel, CLASSES)
    np.testing.assert_allclose(maps, expected, atol=1e-4)
    assert not any("call" in vars(layer) for layer in stack)


def test_reloaded_model_uses_current_weights_and_predicted_class(tmp_path):
    build_functional(make_layers()).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    conv, head = model.get_layer("conv"), model.get_layer("head")
    gradcam = GradCAM(model)
    for _ in range(2):
        expected = compute_expected_maps(conv(IMAGES), head.kernel, np.argmax(model(IMAGES), -1))
        np.testing.assert_allclose(gradcam(IMAGES), expected, atol=1e-4)
        head.kernel.assign(-head.kernel)


def test_one_sigmoid_unit_represents_two_classes():
    conv, _, head = stack = make_layers(1, "sigmoid")
    gradcam = GradCAM(build_sequential(stack))
    head.bias.assign([1e3])
    kernel = np.concatenate([-head.kernel, head.kernel], axis=1)
    for classes, expected_class in ((0, 0), (1, 1), (None, 1)):
        expected = compute_expected_maps(conv(IMAGES), kernel, [expected_class] * 5)
        np.testing.assert_allclose(gradcam(IMAGES, classes), expected, atol=1e-4)


@pytest.mark.parametrize("method", ["gradcam", "gradcam++", "layercam"])
def test_methods_match_formulas(method):
    conv, head = make_layers()[0], layers.Dense(3)
    model = build_sequential([conv, layers.Flatten(), head])
    maps = np.asarray(conv(IMAGES), "float64")
    head.kernel.assign(head.kernel * 0.1)
    g = head.kernel.numpy().T[CLASSES].reshape(maps.shape).astype("float64")
    alpha = g**2 / (2 * g**2 + maps.sum((1, 2), keepdims=True) * g**3)
    weights = {
        "gradcam": g.mean((1, 2), keepdims=True),
        "gradcam++": (alpha * np.maximum(g, 0)).sum((1, 2), keepdims=True),
        "layercam": np.maximum(g, 0),
    }[method]
    expected = rescale_maps(np.maximum((weights * maps).sum(-1), 0))
    np.testing.assert_allclose(GradCAM(model, method=method)(IMAGES, CLASSES), expected, atol=1e-4)


@pytest.mark.parametrize("name", ["first", "first_norm", "depthwise", "last"])
def test_layer_between_batch_norms_matches_gradient_tape(name):
    stack = [
        layers.Conv2D(4, 3, strides=2, padding="same", name="first"),
        layers.BatchNormalization(name="first_norm"),
        layers.DepthwiseConv2D(3, padding="same", depth_multiplier=2, name="depthwise"),
        layers.BatchNormalization(scale=False),
        layers.Conv2D(4, 1, use_bias=False),
        layers.BatchNormalization(center=False),
        layers.ReLU(name="last"),
        layers.Flatten(),
        layers.Dense(3),
    ]
    model = build_functional(stack)
    for weight in model.weights:
        if len(weight.shape) == 1:
            weight.assign(np.random.uniform(0.5, 1.5, weight.shape))
    with tf.GradientTape() as tape:
        maps, logits = keras.Model(model.input, [model.get_layer(name).output, model.output])(
            IMAGES
        )
        score = logits[:, 1]
    heatmaps = np.maximum((np.maximum(tape.gradient(score, maps), 0) * maps.numpy()).sum(-1), 0)
    expected = rescale_maps(tf.image.resize(heatmaps[..., None], (6, 10)).numpy()[..., 0])
    np.testing.assert_allclose(GradCAM(model, name, "layercam")(IMAGES, 1), expected, atol=1e-4)


def test_segmentation_model_matches_closed_form():
    conv, head = make_layers()[0], layers.Conv2D(3, 1, activation="softmax")
    model = build_sequential([conv, head])
    kernel = head.kernel.numpy()[0, 0]
    predicted_mask = np.argmax(model(IMAGES), -1) == 1
    assert predicted_mask.any((1, 2)).all()
    assert not predicted_mask.all()
    maps = np.asarray(conv(IMAGES))
    expected = compute_expected_maps(maps, kernel, [1] * 5)
    np.testing.assert_allclose(GradCAM(model)(IMAGES, 1), expected, atol=1e-4)
    expected = rescale_maps(predicted_mask * (maps @ np.maximum(kernel[:, 1], 0)))
    np.testing.assert_allclose(GradCAM(model, method="layercam")(IMAGES, 1), expected, atol=1e-4)


def test_mixed_precision():
    conv, _, head = stack = make_layers(dtype="mixed_float16")
    model = build_sequential([*stack, layers.Activation("softmax", dtype="float32")])
    expected = compute_expected_maps(np.float32(conv(IMAGES)), head.kernel, CLASSES)
    np.testing.assert_allclose(GradCAM(model)(IMAGES, CLASSES), expected, atol=1e-2)


def test_channels_first():
    first = {"data_format": "channels_first"}
    head = layers.Dense(3)
    stack = [layers.Cropping2D(0, **first), layers.ReLU(), layers.GlobalAveragePooling2D(**first)]
    model = keras.Sequential([keras.Input((3, 6, 10)), *stack, head])
    expected = compute_expected_maps(np.maximum(IMAGES, 0), head.kernel, CLASSES)
    maps = GradCAM(model)(IMAGES.transpose(0, 3, 1, 2), CLASSES)
    np.testing.assert_allclose(maps, expected, atol=1e-4)


def test_named_output_across_batches(monkeypatch):
    monkeypatch.setattr("fvr_keras.gradcam.cam._PIXELS_PER_BATCH", 2 * 6 * 10)
    conv, pool, head = make_layers()
    inputs = keras.Input((None, None, 3))
    features = pool(conv(inputs))
    model = keras.Model(inputs, {"box": layers.Dense(4)(features), "kind": head(features)})
    gradcam = GradCAM(model, output="kind")
    expected = compute_expected_maps(conv(IMAGES), head.kernel, CLASSES)
    np.testing.assert_allclose(gradcam(IMAGES, CLASSES), expected, atol=1e-4)
    assert gradcam(IMAGES[:0, :4]).shape == (0, 4, 10)


def test_top_channels_have_highest_mean():
    stack = make_layers()
    gradcam = GradCAM(build_sequential(stack))
    maps = np.asarray(stack[0](IMAGES)).transpose(0, 3, 1, 2)
    order = np.argsort(-maps.mean((2, 3)))[:, :5]
    expected = rescale_maps(np.take_along_axis(maps, order[..., None, None], axis=1))
    np.testing.assert_allclose(gradcam.top_channels(IMAGES), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("call_gradcam", "message"),
    [
        (lambda model: GradCAM(model, "cnov"), "Nearest names: conv"),
        (lambda model: GradCAM(model, "pool")(IMAGES), "height and a width"),
        (lambda model: GradCAM(model, method="cam"), "layercam"),
        (lambda model: GradCAM(model, output="box")(IMAGES), "head"),
        (lambda model: GradCAM(model)(IMAGES[0]), "batch of images"),
        (lambda model: GradCAM(model)(IMAGES, 3), "from 0 to 2"),
        (lambda model: GradCAM(model)(IMAGES, -1), "from 0 to 2"),
        (lambda model: GradCAM(model)(IMAGES, "cat"), "from 0 to 2"),
        (lambda model: GradCAM(model)(IMAGES, [0, 1]), "each of the 5"),
        (lambda model: GradCAM(model).top_channels(IMAGES, 9), "from 1 to 8"),
        (
            lambda _: GradCAM(build_sequential([layers.Flatten(), layers.Dense(2)]))(IMAGES),
            "has none",
        ),
    ],
)
def test_invalid_arguments_raise(call_gradcam, message):
    with pytest.raises(ValueError, match=message):
        call_gradcam(build_functional(make_layers()))


@pytest.mark.parametrize(
    "images", [{"x": IMAGES}, [IMAGES[0], IMAGES[1, 1:]], ["a.jpg"], IMAGES[0], IMAGES * np.nan]
)
def test_invalid_images_raise(images):
    with pytest.raises(ValueError, match="`images` must be"):
        GradCAM(build_functional(make_layers()))(images)


@pytest.mark.parametrize(
    ("shape", "image_shape"),
    [((64,), (8, 8, 1)), ((64, 1), (8, 8, 1)), ((32, 2), (8, 8, 1)), ((2, 8, 8, 1), (16, 8, 1))],
)
def test_audio_or_video_model_raises(shape, image_shape):
    stack = [layers.Reshape(image_shape), layers.Conv2D(2, 3), layers.Flatten(), layers.Dense(2)]
    with pytest.raises(ValueError, match=r"needs (a model of )?images"):
        GradCAM(keras.Sequential([keras.Input(shape), *stack]))(np.ones((3, *shape)))


@pytest.mark.parametrize("patching", ["convolution", "extraction"])
def test_transformer_tokens_are_reshaped_to_a_grid(patching):
    inputs = keras.Input((8, 12, 3))
    if patching == "convolution":
        x = layers.Reshape((6, 5))(layers.Conv2D(5, 4, 4)(inputs))
    else:
        x = layers.Dense(5)(
            keras.ops.reshape(keras.ops.image.extract_patches(inputs, 4), (-1, 6, 48))
        )
    x = layers.ZeroPadding1D((1, 0))(x)
    for _ in range(2):
        tokens = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(2, 4)(tokens, tokens)
    logits = layers.Dense(3)(layers.LayerNormalization()(x)[:, 0])
    images = np.random.default_rng(0).normal(size=(4, 8, 12, 3)).astype("float32")
    with tf.GradientTape() as tape:
        activations, scores = keras.Model(inputs, [tokens, logits])(images)
        scores = scores[:, 1]
    weights = tape.gradient(scores, activations)[:, 1:].numpy().mean(axis=1, keepdims=True)
    grid = (activations[:, 1:].numpy() * weights).sum(-1).clip(0).reshape(4, 2, 3, 1)
    expected = tf.image.resize(grid, (8, 12)).numpy()[..., 0]
    expected -= expected.min((1, 2), keepdims=True)
    expected /= expected.max((1, 2), keepdims=True) + 1e-12
    np.testing.assert_allclose(GradCAM(keras.Model(inputs, logits))(images, 1), expected, atol=1e-3)
