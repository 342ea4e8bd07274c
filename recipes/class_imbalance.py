"""The evidence for gamma="auto" on imbalanced classes, through `fvr.attach` and a plain `fit`.

python recipes/class_imbalance.py --usps DIRECTORY
About twenty minutes on one CPU core. The settings are ours; docs/gamma.md has the results.
Each test set has equal class counts, so accuracy equals balanced accuracy.
"""

from functools import partial
from pathlib import Path

import keras
import numpy as np
import tyro

import fvr_keras as fvr


def select_examples(split, labels, class_counts):
    """Returns the first `class_counts[i]` flattened images that have label `i`."""
    indices = [np.flatnonzero(labels == i)[:count] for i, count in enumerate(class_counts)]
    indices = np.random.default_rng(0).permutation(np.concatenate(indices))
    images, _ = split.read(indices)
    return images.reshape(len(indices), -1).astype("float32") / 255, labels[indices]


def load_usps(sources, class_counts, noise_fraction=0.0):
    data = fvr.data.load(sources["usps"])
    x, y = select_examples(data.train, data.train.labels, class_counts)
    noisy_count = int(noise_fraction * len(y))
    y[:noisy_count] = np.random.default_rng(0).permutation(y[:noisy_count])
    return (x, y), select_examples(data.test, data.test.labels, [147] * 10)


def load_binary_mnist(sources, class_counts):
    """The positive class is the digit 8."""
    data = fvr.data.load(sources["mnist"])
    train = select_examples(data.train, (data.train.labels == 8).astype(int), class_counts)
    return train, select_examples(data.test, (data.test.labels == 8).astype(int), [974, 974])


def generate_clusters(sources, class_counts):
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(len(class_counts), 32))
    labels = (np.repeat(np.arange(len(centers)), counts) for counts in (class_counts, 50))
    return [((centers[y] + rng.normal(size=(len(y), 32))).astype("float32"), y) for y in labels]


LONG_TAIL = np.geomspace(600, 6, 10).astype(int)
# The loader, the training class counts, and any arguments that differ from the defaults.
TASKS = {
    "long_tail": (load_usps, LONG_TAIL, {}),
    "long_tail_batch_8": (load_usps, LONG_TAIL, {"batch_size": 8, "epochs": 10}),
    "long_tail_100_classes": (generate_clusters, np.geomspace(150, 3, 100).astype(int), {}),
    "step": (load_usps, [300] * 5 + [15] * 5, {}),
    "mild_step": (load_usps, [150] * 5 + [50] * 5, {}),
    "binary_softmax": (load_binary_mnist, [1960, 40], {}),
    "binary_sigmoid": (load_binary_mnist, [1960, 40], {"unit_count": 1}),
    "balanced": (load_usps, [90] * 10, {}),
    "balanced_noise": (partial(load_usps, noise_fraction=0.3), [90] * 10, {}),
}


def build_model(feature_count, unit_count):
    activation = "sigmoid" if unit_count == 1 else "softmax"
    layers = [keras.layers.Dense(128, "relu"), keras.layers.Dense(unit_count, activation)]
    model = keras.Sequential([keras.Input((feature_count,)), *layers])
    loss = "binary_crossentropy" if unit_count == 1 else "sparse_categorical_crossentropy"
    model.compile("adam", loss, metrics=["accuracy"], steps_per_execution=32)
    return model


def main(
    only: tuple[str, ...] = tuple(TASKS),
    seeds: int = 10,
    usps: str = "usps",
    mnist: str = "mnist",
    out: Path = Path("saved_models/class_imbalance"),
) -> None:
    for name in only:
        load_task, class_counts, overrides = TASKS[name]
        (x, y), test = load_task({"usps": usps, "mnist": mnist}, class_counts)
        arguments = {"epochs": 20, "batch_size": 32, **overrides}
        build = partial(build_model, x.shape[1], arguments.pop("unit_count", len(class_counts)))
        variants = {name: None}
        if min(class_counts) < max(class_counts):
            variants[f"{name}_weighted"] = dict(enumerate(np.mean(class_counts) / class_counts))
        for variant, class_weight in variants.items():
            print(f"\n{variant}\n")
            arguments |= {"class_weight": class_weight, "out": out / variant}
            fvr.compare(build, x, y, test=test, seeds=seeds, **arguments)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
