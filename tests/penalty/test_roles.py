import keras
import numpy as np
import pytest
from keras import layers, ops

import fvr_keras as fvr
from fvr_keras.penalty.layer import find_regularizers

X = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")
Y = np.eye(3, dtype="float32")[np.arange(8) % 3]
FROM_LOGITS = keras.losses.CategoricalCrossentropy(from_logits=True)
FROM_PROBABILITIES = "categorical_crossentropy"


def compute_custom_loss(y_true, y_pred):
    return ops.mean(ops.abs(y_true - y_pred))


class CustomSoftmax(layers.Layer):
    def call(self, x):
        return ops.exp(x / 2) / ops.sum(ops.exp(x / 2), axis=-1, keepdims=True)


def train_and_get_roles(model, loss, y=Y):
    model.compile("sgd", loss)
    model.train_on_batch(X, y)
    return [layer.get_config()["role"] for layer in find_regularizers(model)]


@pytest.mark.parametrize(
    ("make_output_layers", "loss", "role"),
    [
        (lambda: [], FROM_LOGITS, "logits"),
        (lambda: [layers.Softmax()], FROM_PROBABILITIES, "logits"),
        (lambda: [layers.Lambda(lambda z: ops.softmax(z))], "kld", "logits"),
        (lambda: [CustomSoftmax(), layers.Flatten()], FROM_PROBABILITIES, "logits"),
        (lambda: [layers.Activation("log_softmax")], FROM_LOGITS, "logits"),
        (lambda: [], "mae", "outputs"),
        (lambda: [], keras.losses.BinaryCrossentropy(from_logits=True), "outputs"),
        (lambda: [layers.Softmax()], keras.losses.Dice(), "outputs"),
        (lambda: [layers.Lambda(lambda z: 1 / (1 + ops.exp(-z)))], compute_custom_loss, "outputs"),
        (lambda: [layers.Softmax()], compute_custom_loss, "features"),
        (lambda: [layers.Dense(3)], FROM_LOGITS, "features"),
    ],
)
@pytest.mark.filterwarnings('ignore:gamma="auto" has no effect')
def test_manual_site_infers_role_from_graph_and_loss(make_output_layers, loss, role):
    layer_list = [layers.Dense(3), fvr.FeatureVarianceRegularizer(), *make_output_layers()]
    assert train_and_get_roles(keras.Sequential(layer_list), loss) == [role]


def test_roles_are_inferred_per_head_regardless_of_width():
    inputs = keras.Input((3,))
    hidden = layers.Dense(3, "relu")(inputs)
    heads = [layers.Dense(3)(hidden), layers.Dense(2, lambda z: ops.softmax(z))(hidden)]
    model = fvr.attach(keras.Model(inputs, [*heads, layers.Dense(3, "sigmoid")(hidden)]))
    model = fvr.attach(model, model.output_names[0])
    roles = train_and_get_roles(model, [FROM_LOGITS, FROM_PROBABILITIES, "bce"], [Y, Y[:, :2], Y])
    assert sorted(roles) == ["features", "logits", "logits", "outputs"]


class TokensAndPositions(layers.Layer):
    def __init__(self):
        super().__init__()
        self.tokens = layers.Embedding(9, 3)

    def build(self, shape):
        self.tokens.build(shape)

    def call(self, ids):
        return self.tokens(ids)


@pytest.mark.parametrize(
    ("make_input_layers", "role"),
    [
        (lambda: [keras.Input((2,)), layers.Embedding(9, 3)], "outputs"),
        (lambda: [keras.Input((2,), dtype="int32"), TokensAndPositions()], "outputs"),
        (lambda: [keras.Input((5000,)), layers.Dense(3)], "outputs"),
        (lambda: [keras.Input((2,)), layers.Embedding(9, 3, trainable=False)], "logits"),
        (lambda: [keras.Input((32, 32, 3))], "logits"),
        (lambda: [keras.Input((3,)), layers.Dense(2000)], "logits"),
    ],
)
def test_logits_of_trainable_vocabulary_get_outputs_role(make_input_layers, role):
    model = keras.Sequential([*make_input_layers(), layers.Flatten(), layers.Dense(3)])
    model.compile("sgd", FROM_LOGITS)
    assert fvr.attach(model).layers[-1].role == role


def test_role_is_updated_after_recompiling():
    model = fvr.attach(keras.Sequential([keras.Input((3,)), layers.Dense(3), layers.Dense(3)]))
    assert train_and_get_roles(model, FROM_LOGITS) == ["features", "logits"]
    assert train_and_get_roles(model, "mse") == ["features", "outputs"]


class HeadCreatedFirst(keras.Model):
    def __init__(self):
        super().__init__()
        self.head, self.hidden = layers.Dense(3), layers.Dense(3)
        self.inferred_site = fvr.FeatureVarianceRegularizer()
        self.explicit_site = fvr.FeatureVarianceRegularizer(role="logits")

    def call(self, x):
        return self.explicit_site(self.head(self.inferred_site(self.hidden(x))))


def test_subclassed_model_defaults_to_features_role():
    assert train_and_get_roles(HeadCreatedFirst(), FROM_LOGITS) == ["features", "logits"]


@pytest.mark.filterwarnings('ignore:gamma="auto" has no effect')
def test_missing_logits_warn():
    inputs = keras.Input((3,))
    members = [layers.Dense(3, "softmax")(inputs) for _ in range(2)]
    model = fvr.attach(keras.Model(inputs, layers.Average()(members)))
    with pytest.warns(UserWarning, match="no softmax was found"):
        assert train_and_get_roles(model, FROM_PROBABILITIES) == ["outputs"]


def test_site_after_softmax_warns():
    layer_list = [layers.Dense(3, "softmax"), fvr.FeatureVarianceRegularizer()]
    with pytest.warns(UserWarning, match="no effect"):
        assert train_and_get_roles(keras.Sequential(layer_list), FROM_PROBABILITIES) == ["outputs"]


def test_unknown_role_raises():
    with pytest.raises(ValueError, match="role='logit'"):
        fvr.FeatureVarianceRegularizer(role="logit")
