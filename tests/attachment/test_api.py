import keras
import numpy as np
import pytest
from keras import layers

from fvr_keras.attachment import attach, detach
from fvr_keras.penalty.layer import FeatureVarianceRegularizer, find_regularizers

X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")
Y = np.arange(8) % 3
CROSS_ENTROPY = "sparse_categorical_crossentropy"


@pytest.fixture(autouse=True)
def set_seed():
    keras.utils.set_random_seed(0)


def compute_variance(x, axis=-1):
    x = np.moveaxis(np.asarray(x, "float64"), axis, -1)
    return x.reshape(-1, x.shape[-1]).var(axis=0, ddof=1).sum()


def compute_penalty(model, x=X):
    model(x, training=True)
    return float(sum(model.losses))


def get_site_names(model):
    return sorted(layer.name for layer in find_regularizers(model))


def assert_allclose_nested(actual, expected):
    keras.tree.assert_same_structure(actual, expected)
    for a, b in zip(keras.tree.flatten(actual), keras.tree.flatten(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-6)


def make_hidden(name="hidden"):
    return layers.Dense(4, activation="relu", name=name)


def make_head(activation="softmax", name="head"):
    return layers.Dense(3, activation=activation, name=name)


def build_functional(*layer_list, cls=keras.Model, name=None):
    x = inputs = keras.Input((4,))
    for layer in layer_list:
        x = layer(x)
    return cls(inputs, x, name=name)


def build_sequential(*layer_list, name=None):
    return keras.Sequential([keras.Input((4,)), *layer_list], name=name)


def build_two_heads(container=list):
    """Both heads have the same shape, so a weight file that swapped them would still load."""
    inputs = keras.Input((4,))
    features = make_hidden()(inputs)
    outputs = {"kind": make_head(name="kind")(features), "size": make_head(None, "size")(features)}
    return keras.Model(inputs, outputs if container is dict else [outputs["size"], outputs["kind"]])


def build_shared_layer():
    layer = make_hidden()
    return build_functional(layer, layer, make_head())


def build_shared_head():
    inputs, layer = keras.Input((4,)), make_head()
    return keras.Model(inputs, [layer(make_hidden("a")(inputs)), layer(make_hidden("b")(inputs))])


def build_embedding_output():
    inputs = keras.Input((4,))
    features = make_hidden()(inputs)
    return keras.Model(inputs, [features, make_head(None)(features)])


def build_frozen_base():
    base = build_functional(make_hidden("a"), layers.BatchNormalization(), name="base")
    base.trainable = False
    return build_functional(base, make_hidden(), make_head())


MODELS = {
    "logits": lambda: build_functional(make_hidden(), make_head(None)),
    "fused softmax": lambda: build_functional(make_hidden(), layers.Dropout(0.5), make_head()),
    "sequential": lambda: build_sequential(make_hidden(), make_head("sigmoid")),
    "sequential in functional": lambda: build_functional(
        make_hidden("a"), build_sequential(make_hidden(), make_head())
    ),
    "functional in sequential": lambda: build_sequential(
        build_functional(make_hidden(), make_head())
    ),
    "list of outputs": build_two_heads,
    "dict of outputs": lambda: build_two_heads(dict),
    "shared layer": build_shared_layer,
    "shared head": build_shared_head,
    "embedding output": build_embedding_output,
    "frozen base": build_frozen_base,
}


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
@pytest.mark.filterwarnings("error::UserWarning")
def test_attach_changes_only_the_training_loss(build, tmp_path):
    model = build()
    config = model.to_json()
    attached = attach(model)
    attached.save(tmp_path / "attached.keras")
    reloaded = keras.saving.load_model(tmp_path / "attached.keras")
    assert compute_penalty(attached) > 0
    assert get_site_names(reloaded) == get_site_names(attached)
    assert model.to_json() == config
    assert compute_penalty(model) == 0
    for other in (attached, detach(attached)):
        assert list(map(id, other.weights)) == list(map(id, model.weights))
        assert list(map(id, other.trainable_weights)) == list(map(id, model.trainable_weights))
    assert [x.name for x in detach(reloaded).layers] == [x.name for x in model.layers]
    assert compute_penalty(detach(reloaded)) == 0

    model.set_weights(weights := [np.random.uniform(size=w.shape) for w in model.weights])
    expected = model(X)
    for source, target in ((model, attached), (attached, model), (model, reloaded)):
        source.save_weights(tmp_path / "model.weights.h5")
        target.set_weights([np.ones_like(weight) for weight in weights])
        target.load_weights(tmp_path / "model.weights.h5")
        assert_allclose_nested(target.get_weights(), weights)
    for other in (attached, reloaded, detach(attached), detach(reloaded)):
        assert_allclose_nested(other(X), expected)
        assert getattr(other, "output_names", None) == getattr(model, "output_names", None)


@pytest.mark.parametrize("build", [build_functional, build_sequential])
@pytest.mark.parametrize(
    "make_output_layers",
    [
        lambda: [make_head(None)],
        lambda: [make_head("softmax")],
        lambda: [make_head("sigmoid")],
        lambda: [make_head(None), layers.Softmax()],
        lambda: [make_head(None), layers.Activation("log_softmax")],
        lambda: [make_head(None), layers.Lambda(lambda z: keras.ops.softmax(z / 2))],
        lambda: [make_head(lambda z: keras.ops.softmax(z))],
    ],
)
def test_default_sites_are_the_features_and_the_logits(build, make_output_layers):
    first, last = make_hidden(), make_output_layers()
    model = build(first, *last)
    features = np.asarray(first(X))
    expected = compute_variance(features) + compute_variance(features @ last[0].kernel.numpy())
    assert compute_penalty(attach(model, gamma=0.5)) == pytest.approx(0.5 * expected, rel=1e-4)


def test_features_site_precedes_dropout_in_nested_model():
    base = build_sequential(make_hidden(), layers.Dropout(0.5), name="base")
    attached = attach(
        build_functional(base, layers.GaussianNoise(1), make_head(None), keras.ops.softmax)
    )
    assert get_site_names(attached) == ["fvr_head", "fvr_hidden"]


def test_gamma_dict_sets_gamma_per_site():
    a, b = make_hidden(), make_hidden()
    model = build_functional(
        build_sequential(a, name="one"), build_functional(b, name="two"), make_head()
    )
    attached = attach(model, gamma={"one/hidden": 2.0, "two": 3.0})
    assert compute_penalty(attached) == pytest.approx(
        2 * compute_variance(a(X)) + 3 * compute_variance(b(a(X))), rel=1e-4
    )
    with pytest.raises(ValueError, match="one/hidden, two/hidden"):
        attach(model, "hidden")


@pytest.mark.parametrize("name", ["logits", "fused softmax", "functional in sequential"])
def test_attaching_again_replaces_gamma_and_keeps_other_sites(name):
    model = MODELS[name]()
    once = attach(model, gamma=1.0)
    assert [layer.gamma for layer in find_regularizers(attach(once, gamma=2.0))] == [2.0, 2.0]
    gammas = {layer.name: layer.gamma for layer in find_regularizers(attach(once, "head", 3.0))}
    assert gammas == {"fvr_hidden": 1.0, "fvr_head": 3.0}
    assert [layer.gamma for layer in find_regularizers(once)] == [1.0, 1.0]
    assert_allclose_nested(detach(attach(once))(X), model(X))


@pytest.mark.parametrize("first", ["kind", "size"])
def test_attach_to_branches_sequentially(first):
    model = build_two_heads()
    attached = attach(attach(attach(model, first)), ["kind", "size"])
    assert len(find_regularizers(attached)) == 3
    for other in (attached, detach(attached)):
        assert list(map(id, other.weights)) == list(map(id, model.weights))
        assert other.output_names == model.output_names
        assert_allclose_nested(other(X), model(X))


@pytest.mark.parametrize("build", [build_functional, build_sequential])
@pytest.mark.parametrize("activation", ["softmax", None])
@pytest.mark.parametrize(
    "mutate",
    [
        lambda model: setattr(model.get_layer("head"), "trainable", False),
        lambda model: model.get_layer("head").enable_lora(2),
        lambda model: model.get_layer("head").quantize("int8"),
        lambda model: model.quantize("int8"),
    ],
    ids=["freeze", "lora", "quantize the head", "quantize the model"],
)
def test_get_layer_supports_freezing_lora_and_quantization(build, activation, mutate, tmp_path):
    model = build(make_hidden(), make_head(activation))
    expected = keras.models.clone_model(model)
    expected.set_weights(model.get_weights())
    attached = attach(model, gamma=1.0)
    for candidate in (attached, expected):
        mutate(candidate)
    attached.save(tmp_path / "model.keras")
    reloaded = keras.saving.load_model(tmp_path / "model.keras")
    assert compute_penalty(reloaded) == pytest.approx(compute_penalty(attached))
    for other in (attached, model, detach(attached), reloaded):
        assert_allclose_nested(other(X), expected(X))
        for kind in ("weights", "trainable_weights"):
            actual_weights, expected_weights = (
                getattr(m.get_layer("head"), kind) for m in (other, expected)
            )
            assert [(w.name, w.dtype) for w in actual_weights] == [
                (w.name, w.dtype) for w in expected_weights
            ]


def test_identity_layer_names_its_site():
    model = build_functional(
        make_hidden(), layers.Identity(name="features"), layers.Dropout(0.1), make_head()
    )
    assert get_site_names(attach(model)) == ["fvr_features", "fvr_head"]


@pytest.mark.parametrize("container", [list, dict])
def test_compiled_model_keeps_losses_and_optimizer(container, tmp_path):
    model = build_two_heads(container)
    model.compile("adam", {"kind": CROSS_ENTROPY, "size": "mse"}, metrics={"kind": ["accuracy"]})
    targets = {"kind": Y, "size": X[:, :3]} if container is dict else [X[:, :3], Y]
    model.fit(X, targets, verbose=0)
    attached = attach(model, gamma=1.0)
    assert get_site_names(attached) == ["fvr_hidden", "fvr_kind"]
    baseline_logs = model.evaluate(X, targets, verbose=0, return_dict=True)
    expected = baseline_logs["loss"] + compute_penalty(attached)
    logs = attached.fit(X, targets, verbose=0).history
    assert logs["loss"][0] == pytest.approx(expected, rel=1e-4)
    fvr_logs = {f"fvr_{site}_{log}" for site in ("hidden", "kind") for log in ("variance", "gamma")}
    assert set(logs) == {*baseline_logs, *fvr_logs}
    assert attached.optimizer.iterations == 2
    attached.save(tmp_path / "model.keras")
    reloaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_allclose_nested(
        reloaded.evaluate(X, targets, verbose=0), model.evaluate(X, targets, verbose=0)
    )


def test_frozen_backbone_stays_frozen_and_has_no_default_site():
    backbone = keras.applications.MobileNet((32, 32, 3), 0.25, include_top=False, weights=None)
    backbone.trainable = False
    inputs = keras.Input((32, 32, 3))
    pooled = layers.GlobalAveragePooling2D(name="pool")(backbone(inputs, training=False))
    model = keras.Model(inputs, make_head()(pooled))
    assert get_site_names(attach(model)) == ["fvr_head"]
    with pytest.warns(UserWarning, match="No layer up to .*conv_pw_13_relu"):
        attached = attach(model, "conv_pw_13_relu")
    inner = attached.get_layer(backbone.name)
    assert inner is not backbone
    assert not inner.trainable
    assert len(attached.trainable_weights) == 2


def test_training_false_is_kept_on_a_rewritten_call():
    base, inputs = (
        build_functional(make_hidden(), layers.Dropout(0.5), name="base"),
        keras.Input((4,)),
    )
    model = keras.Model(inputs, make_head()(base(inputs, training=False)))
    attached = attach(model)
    (call,) = attached.get_config()["layers"][1]["inbound_nodes"]
    assert call["kwargs"]["training"] is False
    assert compute_penalty(attached) > 0
    for training in (None, True):
        drops = [not np.allclose(m(X, training=training), m(X)) for m in (model, attached)]
        assert drops[0] == drops[1]


def test_dropout_after_site_is_active_in_training():
    attached = attach(build_functional(make_hidden(), layers.Dropout(0.5), make_head()))
    assert not np.allclose(attached(X, training=True), attached(X))


@pytest.mark.parametrize("build", [build_functional, build_sequential])
def test_variance_excludes_masked_tokens(build):
    embedding, last = layers.Embedding(3, 4, mask_zero=True), make_head(None)
    model, tokens = (
        build(embedding, last, layers.Activation("softmax")),
        np.arange(32).reshape(8, 4) % 3,
    )
    features = embedding.embeddings.numpy()[tokens[tokens > 0]]
    expected = compute_variance(features) + compute_variance(features @ last.kernel.numpy())
    assert compute_penalty(attach(model, gamma=1.0), tokens) == pytest.approx(expected, rel=1e-4)


def test_channels_first_pixels_are_samples():
    pool = layers.AveragePooling1D(1, data_format="channels_first")
    model = build_functional(make_hidden(), layers.Reshape((2, 2)), pool, layers.ReLU(name="relu"))
    expected = compute_variance(model(X), axis=1)
    assert compute_penalty(attach(model, "relu", 1.0)) == pytest.approx(expected, rel=1e-4)


def test_mixed_precision_keeps_output_dtype():
    model = build_functional(
        make_hidden(), layers.Dense(3, activation="softmax", dtype="mixed_float16")
    )
    assert attach(model)(X).dtype == "float16"
    assert_allclose_nested(attach(model)(X), model(X))


def test_detach_removes_manual_regularizers_and_keeps_output_name():
    layer_list = (
        make_hidden(),
        FeatureVarianceRegularizer(),
        make_head(),
        FeatureVarianceRegularizer(name="out"),
    )
    model = build_functional(*layer_list)
    detached = detach(model)
    assert not find_regularizers(detached)
    assert detached.output_names == ["out"]
    assert_allclose_nested(detached(X), model(X))


def test_functional_subclass_keeps_its_train_step():
    class Counting(keras.Model):
        def train_step(self, data):
            return {**super().train_step(data), "mark": self.mark}

    model = build_functional(make_hidden(), make_head(), cls=Counting)
    model.mark = 7.0
    model.compile("sgd", CROSS_ENTROPY)
    logs = attach(model).fit(X, Y, verbose=0).history
    assert logs["mark"] == [7.0]
    assert logs["fvr_head_variance"][0] > 0


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.fvr, self.head = FeatureVarianceRegularizer(), make_head()

    def call(self, x):
        return self.head(self.fvr(x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: attach(model, "hiden"), "Nearest names: hidden"),
        (lambda model: attach(model, []), "at least one site"),
        (lambda model: attach(model, "head", {"hidden": 1.0}), "one entry for each"),
        (lambda model: attach(model, gamma=-1), "gamma"),
        (lambda _: attach(Subclassed()), r"x = self\.fvr\(x\)"),
        (lambda _: attach(build_functional(make_hidden(), Subclassed())), "hidden inside"),
        (lambda _: detach(build_functional(Subclassed())), "inside a subclassed"),
        (lambda _: attach(keras.Sequential([make_hidden(), make_head()])), "keras.Input"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call(build_functional(make_hidden(), make_head()))
