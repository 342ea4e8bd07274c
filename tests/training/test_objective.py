import keras
import numpy as np
import pytest
from scipy.special import log_softmax, softmax

from fvr_keras import attach
from fvr_keras.data.tasks import CLASSIFICATION, SEGMENTATION
from fvr_keras.training.distribution import Devices
from fvr_keras.training.objective import Objective
from fvr_keras.training.settings import Settings

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(8, 3)).astype("float32")
Y = RANDOM.integers(3, size=8).astype("int32")


def create_objective(shape=(3,), class_weights=None, **changes):
    """Returns an objective whose features equal its inputs and whose logits are twice those."""
    inputs = keras.Input(shape)
    features = keras.layers.Dense(shape[-1], kernel_initializer="identity", name="features")(inputs)
    double = keras.initializers.Identity(2)
    logits = keras.layers.Dense(3, kernel_initializer=double, name="logits")(features)
    settings = Settings("unused", **{"gamma": 0.0, **changes})
    task = CLASSIFICATION if class_weights is None else SEGMENTATION
    network = keras.Model(inputs, logits)
    model = Objective(network, settings, Devices(), np.ones(3), task, class_weights)
    model.set_gamma(settings)
    model.compile(keras.optimizers.SGD(0.0))
    return model


def train_one_batch(model, **batch):
    return model.train_on_batch(batch, return_dict=True)


def compute_total_variance(rows):
    return rows.var(axis=0, ddof=1).sum()


def test_cross_entropy_and_penalty_are_logged_separately():
    actual = train_one_batch(create_objective(gamma=0.1, label_smoothing=0.3), inputs=X, targets=Y)
    probabilities = 0.7 * np.eye(3)[Y] + 0.1
    cross_entropy = -(probabilities * log_softmax(2 * X, axis=1)).sum(axis=1).mean()
    assert actual["cross_entropy"] == pytest.approx(cross_entropy, rel=1e-5)
    assert actual["penalty"] == pytest.approx(0.1 * 5 * compute_total_variance(X), rel=1e-5)
    assert actual["loss"] == pytest.approx(actual["cross_entropy"] + actual["penalty"])
    assert actual["accuracy"] == np.mean(X.argmax(1) == Y)


@pytest.mark.parametrize(("site", "other"), [("features", "logits"), ("logits", "features")])
def test_auto_gamma_matches_attach(site, other):
    model, labels = create_objective(gamma="auto", sites=(site,)), X.argmax(axis=1).astype("int32")
    actual = train_one_batch(model, inputs=X, targets=labels)
    attached = attach(model.network, gamma={site: "auto", other: 0.0})
    attached.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    expected = attached.train_on_batch(X, labels, return_dict=True)[f"fvr_{site}_gamma"]
    assert 0 < actual[f"fvr_{site}_gamma"] == pytest.approx(expected, rel=1e-5)
    assert actual[f"fvr_{other}_gamma"] == 0


def test_ignored_pixels_are_excluded_from_loss_and_variance():
    pixels = RANDOM.normal(size=(2, 4, 5, 3)).astype("float32")
    masks = RANDOM.choice([0, 1, 2, 255], (2, 4, 5)).astype("int32")
    weights = np.array([1, 2, 5], "float32")
    actual = train_one_batch(
        create_objective((4, 5, 3), weights, gamma=1.0), inputs=pixels, targets=masks
    )
    rows, labels = pixels[masks != 255], masks[masks != 255]
    losses = -log_softmax(2 * rows, axis=1)[np.arange(len(rows)), labels]
    expected = np.average(losses, weights=weights[labels])
    assert actual["cross_entropy"] == pytest.approx(expected, rel=1e-5)
    assert actual["penalty"] == pytest.approx(5 * compute_total_variance(rows), rel=1e-5)


def test_ddc_equals_squared_distance_of_means():
    target = X[::-1] * 3 + 1
    actual = train_one_batch(
        create_objective(ddc=0.25, test_data="x"), inputs=X, targets=Y, target_inputs=target
    )
    assert actual["fvr_features_variance"] == pytest.approx(compute_total_variance(X), rel=1e-5)
    distance = np.sum((X.mean(axis=0) - target.mean(axis=0)) ** 2)
    assert actual["penalty"] == pytest.approx(0.25 * distance, rel=1e-5)


def test_vat_matches_one_power_iteration():
    model = create_objective(vat=8.0)
    seed = keras.random.SeedGenerator(int(model.adversary.seed_generator.state.numpy()[0]))
    start = keras.random.normal((1, 3), seed=seed).numpy()[0]
    divergences = []
    for x, p in zip(X, softmax(2 * X, axis=1), strict=True):
        direction = (np.diag(p) - np.outer(p, p)) @ start
        step = 8 * np.sqrt(3 / 3072) * direction / np.linalg.norm(direction)
        divergences.append(p @ (np.log(p) - log_softmax(2 * (x + step))))
    actual = train_one_batch(model, inputs=X, targets=Y)
    assert actual["penalty"] == pytest.approx(np.mean(divergences), rel=0.02)
