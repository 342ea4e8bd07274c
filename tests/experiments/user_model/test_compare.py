import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy.special import softmax
from sklearn import metrics

import fvr_keras as fvr
from fvr_keras.experiments.user_model.cross_validation import Folds
from fvr_keras.training.methods import METHOD_TABLE, Method

RNG = np.random.default_rng(0)
X = RNG.normal(size=(160, 4)).astype("float32")
Y = (X[:, :3] + RNG.normal(0, 0.5, (160, 3))).argmax(axis=1)
TRAIN, TEST = (X[:100], Y[:100]), (X[100:], Y[100:])


def build_classifier(learning_rate=0.03, **compile_arguments):
    layer_list = [layers.Dense(8, "relu"), layers.Dropout(0.2), layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((4,)), *layer_list])
    compile_arguments = {
        "loss": "sparse_categorical_crossentropy",
        "metrics": ["accuracy"],
    } | compile_arguments
    model.compile(keras.optimizers.Adam(learning_rate), **compile_arguments)
    return model


def get_scores(comparison):
    return {name: method["scores"] for name, method in comparison.results["methods"].items()}


def test_scores_match_plain_fit_loop(capsys):
    def create_arguments():
        reduce_rate = keras.callbacks.ReduceLROnPlateau("loss", patience=0, min_delta=0.2)
        stop = keras.callbacks.EarlyStopping("loss", min_delta=0.05, restore_best_weights=True)
        weights = {"sample_weight": np.arange(100) % 3 + 0.5}
        return {"epochs": 5, "batch_size": 16, "callbacks": [reduce_rate, stop], **weights}

    def run_plain_fit(seed, prepare):
        keras.utils.set_random_seed(seed)
        model = prepare(build_classifier())
        keras.utils.set_random_seed(seed)
        model.fit(*TRAIN, **create_arguments(), verbose=0)
        return metrics.log_loss(TEST[1], model.predict_on_batch(TEST[0]))

    comparison = fvr.compare(
        build_classifier, *TRAIN, test=TEST, seeds=2, metric="loss", **create_arguments()
    )
    assert get_scores(comparison) == {
        "baseline": pytest.approx([run_plain_fit(seed, lambda m: m) for seed in (0, 1)], rel=1e-5),
        "fvr": pytest.approx([run_plain_fit(seed, fvr.attach) for seed in (0, 1)], rel=1e-5),
    }
    predictions = comparison.model("fvr").predict_on_batch(TEST[0])
    assert metrics.log_loss(TEST[1], predictions) == pytest.approx(
        get_scores(comparison)["fvr"][0], rel=1e-5
    )
    mean = f"{np.mean(get_scores(comparison)['fvr']):.4g}"
    report = (comparison.directory / "report.html").read_text()
    for text in (capsys.readouterr().out, comparison._repr_html_(), report):
        assert mean in text and "60 test examples. Lower is better." in text


class Batches(keras.utils.PyDataset):
    def __init__(self, noise):
        super().__init__()
        self.noise, self.order, self.rng = noise, np.arange(100), np.random.default_rng(0)

    def __len__(self):
        return 5

    def __getitem__(self, index):
        rows = self.order[20 * index :][:20]
        return X[rows] + np.float32(self.noise * self.rng.normal(size=(20, 4))), Y[rows]

    def on_epoch_end(self):
        self.rng.shuffle(self.order)


def make_shuffled_dataset(x, y):
    return tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(y)).batch(16)


@pytest.mark.parametrize(
    "data",
    [
        lambda: {"x": make_shuffled_dataset(X, Y)},
        lambda: {"x": make_shuffled_dataset(*TRAIN), "test": make_shuffled_dataset(*TEST)},
        lambda: {"x": Batches(0.0)},
        lambda: {"x": Batches(0.1), "test": TEST},
    ],
    ids=["tf.data", "tf.data with a test set", "PyDataset", "augmented PyDataset"],
)
def test_methods_share_weights_and_order_and_resume_adds_method(data, capsys):
    options = {"seeds": 2, "metric": "loss", "epochs": 2, "out": "out", "resume": True}
    first = fvr.compare({"a": build_classifier}, **data(), **options)
    modified_time = (first.directory / "a/seed_1/metrics.json").stat().st_mtime_ns
    actual = get_scores(fvr.compare({"../<b>": build_classifier}, **data(), **options))
    assert actual["../<b>"] == actual["a"] == get_scores(first)["a"]
    assert actual["a"][0] != actual["a"][1]
    assert (first.directory / "a/seed_1/metrics.json").stat().st_mtime_ns == modified_time
    assert "../<b>" not in (first.directory / "report.html").read_text()


def test_real_difference_is_detected():
    builds = {"slow": lambda: build_classifier(1e-5), "quick": build_classifier}
    results = fvr.compare(builds, X, Y, epochs=6).results
    assert results["methods"]["quick"]["verdict"] == "better"
    assert (results["metric"], results["examples"]["test"]) == ("accuracy", 160)


def test_multi_output_metric_is_selected_by_log_name():
    def build():
        hidden = layers.Dense(8)(inputs := keras.Input((4,)))
        heads = [
            layers.Dense(3, "softmax", name="kind")(hidden),
            layers.Dense(1, name="size")(hidden),
        ]
        model = keras.Model(inputs, heads)
        losses = ["sparse_categorical_crossentropy", "mse"]
        model.compile("adam", losses, metrics=[["accuracy"], ["mae"]])
        return model

    y = {"kind": Y, "size": X[:, :1]}
    comparison = fvr.compare(build, X, y, test=(X, y), methods=["fvr"], seeds=1, metric="size_mae")
    error = np.abs(comparison.model("fvr").predict_on_batch(X)[1] - y["size"]).mean()
    assert get_scores(comparison)["fvr"] == [pytest.approx(error, rel=1e-4)]


def test_diverged_model_raises():
    with pytest.raises(FloatingPointError, match="baseline diverged on seed 0"):
        fvr.compare(lambda: build_classifier(1e38), X, Y, methods=["baseline"])


def test_folds_test_every_example_once_and_do_not_split_groups():
    rows, groups = np.arange(160)[:, None], np.array([f"p{i // 4}" for i in range(160)])
    folds = Folds({"row": rows}, Y, None, groups, {"sample_weight": rows[:, 0]})
    tested = [folds.get_test_data(seed).chunks[0].x["row"].ravel() for seed in range(5)]
    assert sorted(np.concatenate(tested)) == list(range(160))
    for seed, test_rows in enumerate(tested):
        training = folds.get_fit_arguments(seed)
        trained = training["x"]["row"].ravel()
        assert len(trained) + len(test_rows) == 160
        assert not set(groups[trained]) & set(groups[test_rows])
        np.testing.assert_array_equal(training["sample_weight"], trained)


def compute_batch_rmse(true, predicted):
    return keras.ops.sqrt(keras.ops.mean((true - predicted) ** 2))


@pytest.mark.parametrize(
    ("metric", "expected", "lower"),
    [
        (None, metrics.mean_absolute_error, True),
        (keras.metrics.R2Score, metrics.r2_score, False),
        (lambda: compute_batch_rmse, metrics.root_mean_squared_error, True),
    ],
)
def test_regression_metric_direction_is_inferred(metric, expected, lower):
    def build():
        inputs = {name: keras.Input((2,), name=name) for name in "ab"}
        hidden = layers.Dense(8)(layers.Concatenate()(list(inputs.values())))
        model = keras.Model(inputs, layers.Dense(1)(hidden))
        model.compile(keras.optimizers.Adam(0.05), "mse", metrics=["mae"])
        return model

    x, y = {"a": X[:, :2], "b": X[:, 2:]}, X.sum(axis=1, keepdims=True) + Y[:, None] % 2
    options = {"methods": ["fvr"], "seeds": 1, "epochs": 9, "batch_size": 160}
    comparison = fvr.compare(build, x, y, test=(x, y), metric=metric and metric(), **options)
    actual = expected(y, comparison.model("fvr").predict_on_batch(x))
    assert get_scores(comparison)["fvr"] == [pytest.approx(actual, rel=1e-4)]
    assert comparison.results["lower_is_better"] == lower


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.head, self.site = layers.Dense(3), fvr.FeatureVarianceRegularizer(0.5)
        self.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))

    def call(self, x):
        return self.site(self.head(x))


def test_existing_regularizer_is_disabled_only_in_baseline():
    comparison = fvr.compare(Subclassed, X, Y, seeds=2, methods=["fvr", "baseline", "fvr:0.25"])
    for method, gamma in {"baseline": 0, "fvr": 0.5, "fvr:0.25": 0.25}.items():
        for run in comparison.results["methods"][method]["runs"]:
            history = np.genfromtxt(
                comparison.directory / run / "history.csv", delimiter=",", names=True
            )
            (column,) = (name for name in history.dtype.names if name.endswith("gamma"))
            assert history[column] == gamma


def test_seeds_share_one_traced_step(monkeypatch):
    traced_models = set()
    make_train_function = keras.Model.make_train_function

    def record_model(model, force=False):
        traced_models.add(model)
        return make_train_function(model, force)

    monkeypatch.setattr(keras.Model, "make_train_function", record_model)
    fvr.compare(build_classifier, X, Y, seeds=2, methods=["baseline", "fvr", "fvr:0.01"])
    assert len(traced_models) == 2  # With and without regularizers.


@pytest.mark.parametrize(
    "create_layer",
    [
        lambda value: layers.Rescaling(value),
        lambda value: Scale(value),
        lambda value: layers.Lambda(lambda x: x * value),
    ],
    ids=["config", "private attribute", "closure"],
)
def test_step_is_retraced_if_constant_depends_on_seed(create_layer):
    def build():
        inputs = keras.Input((4,))
        model = keras.Model(inputs, layers.Dense(1)(create_layer(np.random.rand())(inputs)))
        model.compile(keras.optimizers.SGD(0.0), "mse")
        return model

    expected = []
    for seed in range(2):
        keras.utils.set_random_seed(seed)
        expected.append(metrics.mean_squared_error(Y, build()(X)))
    comparison = fvr.compare(build, X, Y, test=(X, Y), seeds=2, methods=["baseline"])
    assert get_scores(comparison)["baseline"] == pytest.approx(expected, rel=1e-5)


class Scale(keras.Layer):
    def __init__(self, factor):
        super().__init__()
        self._factor = factor

    def call(self, x):
        return x * self._factor

    def get_config(self):
        return {}


def test_table_entry_applies_to_user_model(monkeypatch):
    def set_epochs(model, fit_arguments, strength):
        fit_arguments["epochs"] = int(strength)
        return model

    monkeypatch.setitem(METHOD_TABLE, "longer", Method("epochs", 2, apply_to_model=set_epochs))
    comparison = fvr.compare(build_classifier, X, Y, seeds=1, methods=["baseline", "longer:3+fvr"])
    (baseline,), (longer,) = map(comparison.runs, ["baseline", "longer:3+fvr"])
    assert (baseline.history["epoch"], longer.history["epoch"]) == ([1], [1, 2, 3])
    assert any(column.endswith("gamma") for column in longer.history)


SHARED_MODEL = build_classifier()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"build": SHARED_MODEL}, "function that returns"),
        ({"build": lambda: keras.Sequential([layers.Dense(3)])}, "compiled"),
        ({"build": lambda: SHARED_MODEL}, "new layers on every call"),
        ({"y": Y[:-1]}, "one row for each example"),
        ({"x": Batches(0.1), "y": None}, "test="),
        ({"x": iter([]), "y": None}, "one or more batches"),
        ({"x": {1, 2}}, "must be arrays.*Received: set"),
        ({"x": tf.ragged.constant([[[1], [2, 3]]])}, "one ragged axis"),
        ({"x": X[:6], "y": Y[:6]}, "10 or more"),
        ({"methods": ["mixup"]}, "dict of build functions"),
        ({"metric": "acuracy"}, "must be one of"),
        ({"methods": ["fvr:-1"]}, "gamma"),
        ({"resume": True}, "out=None"),
        ({"build": {"a:1": build_classifier, "a=1": build_classifier}}, "distinct"),
        ({"groups": [1, 2]}, "one entry for each"),
    ],
)
def test_invalid_arguments_raise_before_writing(changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        fvr.compare(**{"build": build_classifier, "x": X, "y": Y} | changes)
    assert not list(tmp_path.iterdir())


def test_method_without_active_site_raises(tmp_path):
    def build():
        layer_list = [keras.Input((4,)), keras.layers.Dense(8), keras.layers.Dense(1, "sigmoid")]
        model = keras.Sequential(layer_list)
        model.compile("adam", "binary_crossentropy")
        return model

    x = np.random.default_rng(0).normal(size=(40, 4))
    with pytest.raises(ValueError, match="'fvr_logits' has no effect"):
        fvr.compare(build, x, x[:, 0] > 0, methods=["baseline", "fvr_logits"], out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_log_loss_is_also_compared_after_calibration():
    def build(weights):
        model = keras.Sequential([keras.Input((3,)), layers.Dense(3, "softmax", use_bias=False)])
        model.set_weights([np.diag(weights)])
        model.compile(keras.optimizers.SGD(0.0), "sparse_categorical_crossentropy")
        return model

    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 3))
    y = (3 * x + rng.gumbel(size=x.shape)).argmax(axis=1)
    builds = {"biased": lambda: build([2, 2, 0]), "underconfident": lambda: build([0.3] * 3)}
    comparison = fvr.compare(builds, x[:10], y[:10], test=(x[10:], y[10:]), seeds=2)
    method = comparison.results["methods"]["underconfident"]
    assert (method["verdict"], method["calibrated"]["verdict"]) == ("worse", "better")
    expected = metrics.log_loss(y[10:], softmax(3 * x[10:], axis=1))
    assert method["calibrated"]["mean"] == pytest.approx(expected, rel=0.01)
    sentence = "underconfident is better than biased after calibration"
    assert sentence in str(comparison)
    assert sentence in (comparison.directory / "report.html").read_text()


def test_verdict_says_that_imbalance_disabled_auto_gamma():
    labels = np.where(np.arange(160) < 6, Y, 0)
    methods = ["baseline", "fvr", "fvr:0.00001"]
    comparison = fvr.compare(build_classifier, X, labels, methods=methods, seeds=1, epochs=10)
    auto, numeric = str(comparison).splitlines()[-3:-1]
    assert "imbalanced classes" in auto and "test data" not in auto
    assert "fvr:0.00001" in numeric and "imbalanced" not in numeric


def test_label_smoothing_is_scored_with_the_unsmoothed_loss():
    options = {"methods": ["label_smoothing:0.3"], "seeds": 1, "metric": "loss", "epochs": 2}
    comparison = fvr.compare(build_classifier, *TRAIN, test=TEST, **options)
    probabilities = comparison.model("label_smoothing:0.3")(TEST[0]).numpy()
    expected = metrics.log_loss(TEST[1], probabilities)
    assert get_scores(comparison)["label_smoothing:0.3"] == [pytest.approx(expected, rel=1e-5)]
