"""The six tasks of `tuning.py`: data, the user's model, and an independent test metric."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
from sklearn import datasets, metrics
from statsmodels.datasets import fair

CATEGORY_COUNTS = {"occupation": 7, "occupation_husb": 7, "religious": 5, "rate_marriage": 6}


@dataclasses.dataclass(frozen=True)
class Task:
    """`output` is "softmax", "sigmoid" or "linear". `metric` is the tuners' objective."""

    train: tuple[Any, np.ndarray]
    test: tuple[Any, np.ndarray]
    build_features: Callable[[Any], tuple[Any, Any]]
    output: str = "softmax"
    metric: str = "accuracy"
    epochs: int = 10

    def build_network(self, dropout: float = 0.0) -> keras.Model:
        inputs, features = self.build_features(self.train[0])
        if dropout:
            features = keras.layers.Dropout(dropout)(features)
        units = 10 if self.output == "softmax" else 1
        return keras.Model(inputs, keras.layers.Dense(units, self.output)(features))

    def create_metrics(self) -> list[Any]:
        if self.metric == "pr_auc":
            return [keras.metrics.AUC(curve="PR", name="pr_auc")]
        return [self.metric]

    def build_user_model(self) -> keras.Model:
        losses = {
            "softmax": "sparse_categorical_crossentropy",
            "sigmoid": "binary_crossentropy",
            "linear": "mse",
        }
        model = self.build_network()
        model.compile("adam", losses[self.output], metrics=self.create_metrics())
        return model

    def compute_test_score(self, model: keras.Model) -> float:
        """Returns accuracy, average precision or R², in percent."""
        x, y = self.test
        outputs = model.predict(x, batch_size=1024, verbose=0)
        if self.metric == "mse":
            return 100 * metrics.r2_score(y, outputs)
        if self.metric == "pr_auc":
            return 100 * metrics.average_precision_score(y, outputs)
        labels = outputs.argmax(axis=1) if self.output == "softmax" else outputs > 0.5
        return 100 * metrics.accuracy_score(y, labels)


def select_rows(x: Any, y: np.ndarray, rows: np.ndarray) -> tuple[Any, np.ndarray]:
    return keras.tree.map_structure(lambda values: values[rows], x), y[rows]


def split_rows(x: Any, y: np.ndarray, train_count: int, seed: int) -> tuple[Any, Any]:
    rows = np.random.default_rng(seed).permutation(len(y))
    return select_rows(x, y, rows[:train_count]), select_rows(x, y, rows[train_count:])


def build_mlp_features(x: np.ndarray) -> tuple[Any, Any]:
    inputs = keras.Input(x.shape[1:])
    return inputs, keras.layers.Dense(256, "relu")(inputs)


def build_table_features(x: dict[str, np.ndarray]) -> tuple[Any, Any]:
    inputs = {name: keras.Input((1,), dtype=x[name].dtype.name, name=name) for name in x}
    columns = [
        keras.layers.CategoryEncoding(CATEGORY_COUNTS[name], "one_hot")(column)
        if name in CATEGORY_COUNTS
        else column
        for name, column in inputs.items()
    ]
    return inputs, keras.layers.Dense(256, "relu")(keras.layers.Concatenate()(columns))


def build_convolutional_features(x: np.ndarray) -> tuple[Any, Any]:
    inputs = keras.Input(x.shape[1:])
    features = keras.layers.Reshape((16, 16, 1))(inputs)
    for filters in (16, 32):
        features = keras.layers.Conv2D(filters, 3, padding="same", activation="relu")(features)
        features = keras.layers.MaxPooling2D()(features)
    return inputs, keras.layers.Dense(64, "relu")(keras.layers.Flatten()(features))


def load_usps(path: Path, train_count: int, seed: int) -> tuple[Any, Any]:
    """Returns a random subset of the training split, and the official test split."""
    with np.load(path) as arrays:
        train, test = (
            (
                arrays[f"x_{split}"].reshape(-1, 256).astype("float32") / 255,
                arrays[f"y_{split}"].astype("int32"),
            )
            for split in ("train", "test")
        )
    return split_rows(*train, train_count, seed)[0], test


def create_clean_task(seed: int, usps: Path) -> Task:
    x, y = datasets.load_digits(return_X_y=True)
    return Task(*split_rows(x.astype("float32") / 16, y, 600, seed), build_mlp_features)


def create_noisy_task(seed: int, usps: Path) -> Task:
    (x, y), test = load_usps(usps, 900, seed)
    rng = np.random.default_rng(seed)
    rows = rng.choice(len(y), round(0.3 * len(y)), replace=False)
    y[rows] = y[rng.permutation(rows)]
    return Task((x, y), test, build_mlp_features, epochs=40)


def create_imbalanced_task(seed: int, usps: Path) -> Task:
    """Detects the digit 5, which is 8% of USPS."""
    train, test = ((x, (y == 5).astype("float32")[:, None]) for x, y in load_usps(usps, 600, seed))
    return Task(train, test, build_mlp_features, "sigmoid", "pr_auc")


def create_table_task(seed: int, usps: Path) -> Task:
    """Fair's 1978 survey, with four categorical and four numeric columns as named inputs."""
    table = fair.load_pandas().data
    y = (table.pop("affairs") > 0).to_numpy("float32")[:, None]
    x = {name: table[[name]].to_numpy("int32") for name in CATEGORY_COUNTS}
    numeric = table.drop(columns=list(CATEGORY_COUNTS))
    numeric = (numeric - numeric.mean()) / numeric.std()
    x |= {name: numeric[[name]].to_numpy("float32") for name in numeric}
    return Task(*split_rows(x, y, 600, seed), build_table_features, "sigmoid")


def create_regression_task(seed: int, usps: Path) -> Task:
    x, y = datasets.load_diabetes(return_X_y=True)
    x, y = (((values - values.mean(0)) / values.std(0)).astype("float32") for values in (x, y))
    return Task(*split_rows(x, y[:, None], 250, seed), build_mlp_features, "linear", "mse", 20)


def create_convolutional_task(seed: int, usps: Path) -> Task:
    return Task(*load_usps(usps, 600, seed), build_convolutional_features, epochs=20)


TASKS = {
    "noisy": create_noisy_task,
    "clean": create_clean_task,
    "imbalanced": create_imbalanced_task,
    "table": create_table_task,
    "regression": create_regression_task,
    "convolutional": create_convolutional_task,
}
