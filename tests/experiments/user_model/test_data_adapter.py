import itertools

import h5py
import hypothesis
import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import strategies
from keras import layers, ops
from scipy.special import softmax
from sklearn import metrics

import fvr_keras as fvr
from fvr_keras.experiments.user_model.cross_validation import Folds
from fvr_keras.experiments.user_model.scoring import Scorer

X = np.random.default_rng(0).normal(size=(90, 4)).astype("float32")
Y = X[:, :3].argmax(axis=1)
FRAME = pd.DataFrame(X, columns=list("abcd"))
NAMES = np.array(["ant", "bee", "cat"])


def build_model(*stack, units=3, loss="sparse_categorical_crossentropy", batch_size=None):
    head = layers.Dense(units, "softmax" if units > 1 else "sigmoid")
    model = keras.Sequential([keras.Input((4,), batch_size), *stack, head])
    model.compile("sgd", loss, metrics=["accuracy"])
    return model


def create_folds(x, y, test=None, build=build_model, **arguments):
    return Folds(x, y, test, None, arguments, build=build)


@hypothesis.settings(max_examples=5)
@hypothesis.given(order=strategies.permutations([*"abcd", "unused"]))
def test_columns_are_matched_by_name(order):
    held_out = FRAME[60:].assign(unused="text")[order], Y[60:]
    folds = create_folds(FRAME[:60], Y[:60], held_out, validation_data=held_out)
    np.testing.assert_array_equal(folds.get_test_data(0).chunks[0].x, X[60:])
    np.testing.assert_array_equal(folds.get_fit_arguments(0)["validation_data"][0], X[60:])


def test_target_columns_and_nested_frames_are_matched_by_name():
    targets = pd.get_dummies(NAMES[Y])
    test = {"table": FRAME[60:][list("dcba")]}, targets[60:][["cat", "ant", "bee"]]
    (chunk,) = create_folds({"table": FRAME[:60]}, targets[:60], test, None).get_test_data(0).chunks
    np.testing.assert_array_equal(chunk.x["table"], X[60:])
    np.testing.assert_array_equal(chunk.y.argmax(axis=1), Y[60:])


def test_unnamed_columns_are_matched_by_position():
    folds = create_folds(FRAME[:60], Y[:60], (pd.DataFrame(X[60:]), Y[60:]))
    np.testing.assert_array_equal(folds.get_test_data(0).chunks[0].x, X[60:])


def test_nullable_and_categorical_columns_become_numbers():
    columns = {"a": X[:, 0], "b": Y, "c": Y > 0, "d": 10 * Y}
    dtypes = {"a": "Float64", "b": "Int64", "c": "boolean", "d": "category"}
    folds = create_folds(pd.DataFrame(columns).astype(dtypes), pd.Series(Y, dtype="Int64"))
    arguments = folds.get_fit_arguments(None)
    np.testing.assert_array_equal(arguments["x"], np.stack(list(columns.values()), axis=1))
    np.testing.assert_array_equal(arguments["y"], Y[:, None])


@pytest.mark.parametrize(
    "labels",
    [
        NAMES[Y],
        NAMES[Y].tolist(),
        NAMES[Y].astype("S"),
        pd.Series(NAMES[Y], index=np.arange(90)[::-1]),
        pd.Series(NAMES[Y], dtype="category"),
        pd.DataFrame({"label": NAMES[Y]}),
    ],
    ids=["array", "list", "bytes", "Series", "categorical", "frame"],
)
def test_string_labels_become_class_ids(labels):
    folds = create_folds(X, labels, class_weight={"cat": 3, "ant": 1, "bee": 2})
    arguments = folds.get_fit_arguments(None)
    assert folds.class_names == list(NAMES)
    assert arguments["y"].ravel().tolist() == Y.tolist()
    assert arguments["class_weight"] == {0: 1, 1: 2, 2: 3}


def test_string_labels_follow_category_order_and_loss():
    labels = pd.Series(pd.Categorical(NAMES[Y], NAMES[::-1]))
    test = X[60:][Y[60:] > 0], NAMES[Y[60:][Y[60:] > 0]]  # One class is absent.
    folds = create_folds(X[:60], labels[:60], test, lambda: build_model(loss="cce"))
    assert folds.class_names == ["cat", "bee", "ant"]
    np.testing.assert_array_equal(folds.get_fit_arguments(0)["y"], np.eye(3)[2 - Y[:60]])
    assert set(folds.get_test_data(0).chunks[0].y.argmax(axis=1)) == {0, 1}

    dataset = tf.data.Dataset.from_tensor_slices((X, np.where(Y, "yes", "no"))).batch(30)
    folds = create_folds(dataset, None, build=lambda: build_model(units=1, loss="bce"))
    assert folds.class_names == ["no", "yes"]
    np.testing.assert_array_equal(folds.get_fit_arguments(None)["y"], Y > 0)


def build_named_input_model():
    inputs = [keras.Input((1,), name="size"), keras.Input((1,), dtype="string", name="color")]
    colors = layers.StringLookup(vocabulary=["red", "green", "blue"], output_mode="one_hot")
    hidden = layers.Dense(8)(layers.Concatenate()([inputs[0], colors(inputs[1])]))
    model = keras.Model(inputs, layers.Dense(3, "softmax")(hidden))
    model.compile(keras.optimizers.Adam(0.1), "sparse_categorical_crossentropy", metrics=["acc"])
    return model


def test_frame_with_strings_trains_calibrates_and_keeps_class_names():
    colors = pd.Categorical(np.array(["red", "green", "blue"])[Y])
    frame = pd.DataFrame({"color": colors, "note": None, "size": X[:, 3]})
    labels = pd.Series(NAMES[Y])
    options = {"methods": ["fvr"], "seeds": 1, "epochs": 8}
    options["validation_data"] = frame[:9][["size", "color"]], labels[:9]
    comparison = fvr.compare(build_named_input_model, frame, labels, **options)
    assert comparison.results["methods"]["fvr"]["scores"] == [1]
    assert comparison.class_names == list(NAMES)
    calibrated = fvr.calibrate(comparison.model("fvr"), frame[Y > 0], labels[Y > 0])
    fvr.export(calibrated, "saved")
    loaded = tf.saved_model.load("saved")
    assert loaded.serve(tf.zeros((1, 1)), tf.constant([["blue"]]))["labels"] == "cat"


def test_model_with_unnamed_classes_gets_no_class_names():
    folds = create_folds(X, NAMES[Y], build=lambda: build_model(units=5))
    assert folds.class_names == list(NAMES)
    assert not hasattr(folds.annotate_model(build_model(units=5)), "class_names")


def replace_value(values, index, value):
    values = np.array(values, object if value is None else float)
    values[index] = value
    return values


NAN_FRAME = pd.DataFrame(replace_value(X, (7, 2), np.nan), columns=list("abcd"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": NAN_FRAME}, r"training data has missing.*columns \['c'\] \(1 of 90 rows.* row 7\)"),
        ({"x": NAN_FRAME.astype("Float64")}, r"missing.*columns \['c'\]"),
        ({"x": replace_value(X, (3, 1), np.inf)}, r"infinite.*columns \[1\].*row 3"),
        ({"y": replace_value(Y, 5, np.nan)}, r"missing.* y \(1 of 90 rows, first row 5"),
        ({"y": replace_value(NAMES[Y], 5, None)}, "no missing labels.*row 5"),
        ({"test": (NAN_FRAME + 1, Y)}, r"test data has missing.*\['c'\]"),
        ({"validation_data": (NAN_FRAME, Y)}, "validation data has missing"),
        ({"test": (FRAME.rename(columns={"d": "e"}), Y)}, r"must have the columns \['d'\]"),
        ({"x": FRAME.assign(b="text")}, r"must be numeric.*\['b'\]"),
        ({"x": FRAME.assign(b=pd.Timestamp(0))}, "column 'b'.*Dates"),
        ({"y": NAMES[Y], "test": (FRAME, ["dog"] * 90)}, r"among the classes.*\['dog'\]"),
        ({"y": np.arange(90).astype(str)}, "outputs for 3 classes"),
        ({"build": build_named_input_model}, r"must have the columns \['size', 'color'\]"),
        (
            {"build": build_named_input_model, "x": {"size": Y, "color": ["red", None] * 45}},
            r"missing.*x\['color'\] \(45 of 90 rows",
        ),
    ],
)
def test_invalid_data_is_named(changes, message):
    def build():
        model = build_model(layers.Dense(4, "relu"))
        model.run_eagerly = True  # Faster than tracing, for one step.
        return model

    with pytest.raises(ValueError, match=message):
        create_folds(**{"x": FRAME, "y": Y, "build": build} | changes)


def test_model_that_imputes_keeps_missing_values():
    def build():
        return build_model(layers.Lambda(lambda x: ops.where(ops.isnan(x), 0.0, x)))

    assert np.isnan(create_folds(NAN_FRAME, Y, build=build).get_fit_arguments(None)["x"][7, 2])


def build_fixed_batch_model():
    return build_model(layers.Lambda(lambda x: ops.reshape(x, (8, 4))), batch_size=8)


def test_fixed_batch_size_scores_every_test_example():
    options = {"methods": ["fvr"], "seeds": 1, "metric": "loss", "validation_split": 0.3}
    comparison = fvr.compare(
        build_fixed_batch_model, X[:61], Y[:61], test=(X[61:], Y[61:]), **options
    )
    kernel, bias = comparison.model("fvr").get_weights()
    probabilities = softmax(X[61:] @ kernel + bias, axis=1)
    expected = metrics.log_loss(Y[61:], probabilities)
    assert comparison.results["methods"]["fvr"]["mean"] == pytest.approx(expected, rel=1e-5)
    assert comparison.results["examples"] == {"train": 40, "validation": 16, "test": 29}
    calibrated = fvr.calibrate(comparison.model("fvr"), X[61:], Y[61:])
    assert np.array_equal(np.argmax(calibrated(X[61:69]), 1), np.argmax(probabilities[:8], 1))


@pytest.mark.parametrize("metric", ["accuracy", lambda true, predicted: predicted[:, 0]])
def test_fixed_batch_size_does_not_change_jackknife_scores(metric):
    scores = []
    for build in (build_model, build_fixed_batch_model):
        folds = create_folds(X[:61], Y[:61], (X[61:], Y[61:]), build)
        keras.utils.set_random_seed(0)
        model = build()
        model.run_eagerly = True
        scores.append(np.hstack(Scorer(model, metric, folds.sample)(folds.get_test_data(0), 8)))
    np.testing.assert_allclose(*scores, rtol=1e-5)


def generate_batches(rows, is_endless=False):
    inputs = np.zeros((10, 4), "float32")
    for batch in (itertools.cycle if is_endless else iter)(rows.reshape(-1, 10)):
        inputs[:] = X[batch]
        yield inputs, Y[batch]


def test_finite_generators_are_read_into_memory():
    folds = create_folds(generate_batches(np.arange(60)), None, generate_batches(np.arange(60, 90)))
    np.testing.assert_array_equal(folds.get_fit_arguments(0)["x"], X[:60])
    assert sorted(folds.get_test_data(0).chunks[0].x[:, 0]) == sorted(X[60:, 0])


def test_endless_generators_follow_their_step_counts():
    arguments = {"steps_per_epoch": 6, "validation_steps": 2}
    arguments["validation_data"] = generate_batches(np.arange(60, 90), is_endless=True)
    folds = create_folds(generate_batches(np.arange(60), True), None, (X, Y), **arguments)
    assert len(folds.get_fit_arguments(0)["validation_data"]) == 2
    model = build_model()
    for seed in range(2):
        model.fit(**folds.get_fit_arguments(seed), shuffle=False, verbose=0)
    assert model.optimizer.iterations.numpy() == 12
    folds = create_folds(generate_batches(np.arange(10)), None, (X, Y), steps_per_epoch=1)
    with pytest.raises(ValueError, match="must be endless"):
        folds.get_fit_arguments(0)["x"][0]


def test_ragged_rows_are_split_without_padding():
    rows = [[index] * (index % 4) + [0] for index in range(90)]
    folds = create_folds({"tokens": tf.ragged.constant(rows)}, np.arange(90.0), build=None)
    arguments = folds.get_fit_arguments(0)
    assert arguments["x"]["tokens"].to_list() == [rows[int(index)] for index in arguments["y"]]


class Hdf5Batches(keras.utils.PyDataset):
    def __init__(self, file, noise):
        super().__init__()
        self.file, self.x, self.noise, self.rng = file, file["x"], noise, np.random.default_rng(0)

    def __len__(self):
        return 3

    def __getitem__(self, index):
        rows = slice(20 * index, 20 * index + 20)
        return self.x[rows] + self.noise * self.rng.normal(size=(20, 4)), self.file["y"][rows]


def test_py_dataset_with_open_file_is_read_or_streamed():
    with h5py.File("data.h5", "w") as file:
        file["x"], file["y"] = X, Y
        folds = create_folds(Hdf5Batches(file, 0), None)
        np.testing.assert_array_equal(folds.get_fit_arguments(None)["x"], X[:60])
        folds = create_folds(Hdf5Batches(file, 0.1), None, (X[60:], Y[60:]))
        first, second = (folds.get_fit_arguments(0)["x"][0][0] for _ in range(2))
        np.testing.assert_array_equal(first, second)
