"""The evidence for gamma="auto" in a user's own `fit`: models that are unlike the paper's.

python recipes/own_models.py --cub DIRECTORY --fortunes /usr/share/games/fortunes
About twenty minutes on one CPU core. The settings are ours; docs/gamma.md has the results.
The baseline chooses its learning rate and weight decay on a fifth of the training data.
"""

import functools
import itertools
from pathlib import Path

import keras
import numpy as np
import tyro
from keras import layers

import fvr_keras as fvr
from fvr_keras.models.presets import download_preset

GRID = list(itertools.product([1e-3, 3e-3, 1e-2], [0.004, 0.1]))
CROSS_ENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
TOPICS = ("art", "computers", "education", "food", "law", "love", "politics", "science", "sports")


def build_mlp(feature_count, *layer_list):
    return keras.Sequential([keras.Input((feature_count,)), layers.Dense(256, "relu"), *layer_list])


def create_regression_task(rng, sources):
    x = rng.normal(size=(8000, 16))
    y = np.tanh(x @ rng.normal(size=(16, 8)) / 4) @ rng.normal(size=(8, 1))
    y = 200 * y / y.std()
    return x, y, 20, lambda: (build_mlp(16, layers.Dense(1)), "mae", keras.metrics.R2Score())


def create_many_labels_task(rng, sources):
    x = rng.normal(size=(8000, 32))
    y = x @ rng.normal(size=(32, 80)) + rng.normal(size=(8000, 80))
    f1 = functools.partial(keras.metrics.F1Score, "micro", 0.5)
    y = np.float32(y > np.quantile(y, 0.92, axis=0))

    def build_parts():
        return build_mlp(32, layers.Dense(80, "sigmoid")), "binary_crossentropy", f1()

    return x, y, 15, build_parts


def create_autoencoder_task(rng, sources):
    images, _ = fvr.data.load(sources["mnist"]).train.sample(8000).read(slice(None))
    x = images.reshape(8000, -1) / 255

    def build_parts():
        layer_list = layers.Dense(32), layers.Dense(256, "relu"), layers.Dense(784, "sigmoid")
        explained = keras.metrics.R2Score("variance_weighted_average")
        return build_mlp(784, *layer_list), "binary_crossentropy", explained

    return x, x, 8, build_parts


def create_clusters_task(rng, sources):
    y = np.arange(20_000) % 1000
    x = rng.normal(size=(1000, 32))[y] + 0.9 * rng.normal(size=(20_000, 32))
    return x, y, 8, lambda: (build_mlp(32, layers.Dense(1000)), CROSS_ENTROPY, "accuracy")


def create_text_task(rng, sources):
    files = [Path(sources["fortunes"], topic).read_text("utf-8") for topic in TOPICS]
    pairs = [(item, label) for label, file in enumerate(files) for item in file.split("\n%\n")]
    pairs = [pair for pair in pairs if any(map(str.isalpha, pair[0]))]
    x, y = (rng.permutation(np.array(pairs, object))).T
    vectorizer = layers.TextVectorization(10_000, output_sequence_length=64)
    vectorizer.adapt(list(x[: len(x) * 3 // 4]))

    def build_parts():
        layer_list = [keras.Input((64,)), layers.Embedding(10_000, 32, mask_zero=True)]
        layer_list += [layers.GlobalAveragePooling1D(), layers.Dense(len(TOPICS))]
        return keras.Sequential(layer_list), CROSS_ENTROPY, "accuracy"

    return np.array(vectorizer(list(x))), y.astype(int), 15, build_parts


def compare_dinov2(out, sources, seeds):
    """Uses the learning rate and epoch count at which a fixed gamma collapses the features."""
    import keras_hub

    def build():
        preset = download_preset("hf://facebook/dinov2-small")
        backbone = keras_hub.models.Backbone.from_preset(preset, image_shape=(98, 98, 3))
        pixels = keras.Input((98, 98, 3))
        mean, std = np.array([124, 116, 104]), np.array([58.4, 57.1, 57.4])
        images = layers.Normalization(mean=mean, variance=std**2)(pixels)
        token = backbone({"images": images})[:, 0]
        model = keras.Model(pixels, layers.Dense(20, kernel_initializer="zeros")(token))
        model.compile(keras.optimizers.AdamW(2e-5), CROSS_ENTROPY, metrics=["accuracy"])
        return model

    birds = fvr.data.load(sources["cub"], image_size=98)
    train, test = (s.subset(s.labels < 20).read(slice(None)) for s in (birds.train, birds.test))
    return fvr.compare(build, *train, test=test, seeds=seeds, epochs=3, out=out)


def compare_tuned_model(create_task, out, sources, seeds):
    x, y, epochs, build_parts = create_task(np.random.default_rng(0), sources)

    def build(learning_rate, weight_decay):
        model, loss, metric = build_parts()
        model.compile(keras.optimizers.AdamW(learning_rate, weight_decay), loss, metrics=[metric])
        return model

    split, options = len(x) * 3 // 4, {"epochs": epochs, "batch_size": 64}
    builds = {
        f"{learning_rate} {weight_decay}": functools.partial(build, learning_rate, weight_decay)
        for learning_rate, weight_decay in GRID
    }
    grid = fvr.compare(builds, x[:split], y[:split], seeds=1, out=out / "grid", **options).results
    best = builds[max(builds, key=lambda name: grid["methods"][name]["mean"])]
    test = x[split:], y[split:]
    return fvr.compare(
        best, x[:split], y[:split], test=test, seeds=seeds, out=out / "test", **options
    )


TASKS = {
    "regression": functools.partial(compare_tuned_model, create_regression_task),
    "many_labels": functools.partial(compare_tuned_model, create_many_labels_task),
    "autoencoder": functools.partial(compare_tuned_model, create_autoencoder_task),
    "clusters": functools.partial(compare_tuned_model, create_clusters_task),
    "text": functools.partial(compare_tuned_model, create_text_task),
    "dinov2": compare_dinov2,
}


def main(
    only: tuple[str, ...] = tuple(TASKS),
    seeds: int = 3,
    mnist: str = "mnist",
    cub: str = "cub",
    fortunes: str = "/usr/share/games/fortunes",
    out: Path = Path("saved_models/own_models"),
) -> None:
    for name in only:
        print(f"\n{name}\n")
        TASKS[name](out / name, {"mnist": mnist, "cub": cub, "fortunes": fortunes}, seeds)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
