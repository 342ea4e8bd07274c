"""The compiled loop and the printed code must both agree with plain `fit`."""

import keras
import numpy as np
import pytest
from keras import layers

import fvr_keras as fvr
from fvr_keras.experiments.tuning import hyperparameters, trainers
from fvr_keras.experiments.tuning.code_lines import format_training_code
from fvr_keras.experiments.user_model.cross_validation import Folds
from fvr_keras.internal.array_data import Examples

RNG = np.random.default_rng(0)
X = RNG.normal(size=(64, 4)).astype("float32")
Y = X[:, :3].argmax(axis=1)


def create_schedule(rate):
    return keras.optimizers.schedules.CosineDecay(rate, decay_steps=8)


def build_sequential(rate=0.02, smoothing=0.0, **optimizer_arguments):
    model = keras.Sequential(
        [keras.Input((4,)), layers.Dense(8, "relu"), layers.Dense(3, "softmax")]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(label_smoothing=smoothing)
    optimizer = keras.optimizers.Adam(create_schedule(rate), **optimizer_arguments)
    model.compile(optimizer, loss, metrics=["accuracy"])
    return model


def build_functional():
    inputs = keras.Input((4,))
    x = layers.Dropout(0.1)(layers.Dense(8, "relu")(inputs))
    model = keras.Model(inputs, layers.Dense(1)(layers.Dense(8, "relu")(x)))
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    model.compile("adamw", loss, metrics=[keras.metrics.AUC(from_logits=True, name="auc")])
    return model


def build_with_regularizer():
    regularizer = fvr.FeatureVarianceRegularizer(0.5)
    model = keras.Sequential([keras.Input((4,)), layers.Dense(8), regularizer, layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def test_compiled_loop_gives_the_weights_of_fit():
    arguments = {"shuffle": False, "batch_size": 16, "class_weight": {0: 3.0, 1: 1.0, 2: 0.5}}
    folds = Folds(X, Y, None, None, arguments, build=build_sequential)
    built, _ = hyperparameters.read_hyperparameters(build_sequential())
    assert trainers.supports_compiled_loop(build_sequential(), folds)
    trainer = trainers.CompiledTrainer(build_sequential, built, folds, None)
    changes = {"learning_rate": 0.05, "weight_decay": 0.3, "label_smoothing": 0.2, "ema": 0.8}
    for values, gamma, reference_arguments in [
        (changes, 0.1, (0.05, 0.2, {"weight_decay": 0.3, "use_ema": True, "ema_momentum": 0.8})),
        ({}, 0.0, (0.02, 0.0, {})),
    ]:
        weights = trainer.fit_weights(built | values | {"gamma": gamma, "epochs": 2})
        keras.utils.set_random_seed(0)
        reference = build_sequential(*reference_arguments[:2], **reference_arguments[2])
        fvr.attach(reference, gamma=gamma).fit(X, Y, epochs=2, verbose=0, **arguments)
        for actual, expected in zip(weights, reference.get_weights(), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_variable_dropout_drops_the_given_fraction():
    def build():
        hidden = layers.Dense(4000, bias_initializer="ones", kernel_initializer="zeros")
        hidden.trainable = False
        output = layers.Dense(1, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input((4,)), hidden, output])
        model.compile(keras.optimizers.SGD(1e-6), "mae")
        return model

    # Each of the 10 steps adds 1e-6 / (1 - rate) to the weight of each unit that it keeps.
    folds = Folds(X[:10], np.full((10, 1), 9.0), None, None, {"batch_size": 1}, build=build)
    trainer = trainers.CompiledTrainer(build, {"dropout": 0.0}, folds, None)
    kernel = trainer.fit_weights({"dropout": 0.3, "epochs": 1})[2]
    kept_counts = kernel * 0.7 / 1e-6
    assert kept_counts.mean() == pytest.approx(7, abs=0.1)
    assert kept_counts.var() == pytest.approx(10 * 0.3 * 0.7, abs=0.2)


@pytest.mark.parametrize(
    ("build", "changes"),
    [
        (build_sequential, {"learning_rate": 0.08, "dropout": 0.5, "label_smoothing": 0.1}),
        (build_sequential, {"gamma": 0.1, "sites": "logits", "dropout": 0.2, "ema": 0.9}),
        (build_functional, {"gamma": "auto", "sites": "features", "weight_decay": 0.5}),
        (build_functional, {"dropout": 0.4, "label_smoothing": 0.2}),
        (build_with_regularizer, {"gamma": 0.02, "sites": "features", "learning_rate": 0.03}),
    ],
)
def test_printed_code_builds_the_model_that_attach_builds(build, changes):
    def describe_model(model):
        values, _ = hyperparameters.read_hyperparameters(model)
        model_layers = [layer for layer in model.layers if not isinstance(layer, layers.InputLayer)]
        return values, [(layer.__class__, getattr(layer, "gamma", None)) for layer in model_layers]

    code = format_training_code(build(), changes, {"epochs": 3}, Examples(X[:2]), has_y=True)
    assert "tuning" not in code
    assert code.endswith("model.fit(x, y, epochs=3)")
    variables = {"build": build, "keras": keras, "fvr": fvr}
    exec(code.rpartition("\n")[0], variables)
    actual, actual_layers = describe_model(variables["model"])
    _, expected_layers = describe_model(hyperparameters.apply_changes(build(), changes))
    assert changes.items() <= actual.items()
    assert [x for x in actual_layers if x[1]] == [x for x in expected_layers if x[1]]
    dropouts = [
        [x for x in found if x[0] is layers.Dropout] for found in (actual_layers, expected_layers)
    ]
    assert dropouts[0] == dropouts[1]
