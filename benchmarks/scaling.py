"""Scaling of the commands and public functions, at a typical input size and at ten times that.

The commands run in a process that has imported Keras, so that startup does not dominate.
"""

import contextlib
import io
import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import synthetic_data
from harness import Case, Workload

SHAPE, CLASS_COUNT = (32, 32, 3), 10


def suppress_output(workload: Workload) -> Workload:
    def call() -> None:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            workload()

    return call


def run_command(line: str) -> None:
    from fvr_keras.cli import main

    suppress_output(partial(main, line.split()))()


def prepare_command(line: str, image_count: int) -> Workload:
    """`line` may refer to the directory `data`, its `{files}`, and a `run` trained on it."""
    import keras  # noqa: F401

    synthetic_data.write_dataset(
        Path("data"), max(image_count, 5 * CLASS_COUNT), SHAPE, CLASS_COUNT
    )
    if " run" in line:
        run_command("train data --model convnet:8 --epochs 1 --out run")
    files = " ".join(map(str, itertools.islice(Path("data").glob("*/*.png"), image_count)))
    return partial(run_command, line.format(files=files))


def prepare_mask_command(line: str, image_count: int) -> Workload:
    """Like `prepare_command`, for images and masks of 80x80 pixels and the default model."""
    import keras  # noqa: F401

    synthetic_data.write_dataset(Path("data"), image_count, (80, 80, 3), CLASS_COUNT, masks=True)
    if " run" in line:
        run_command("train data --epochs 1 --unfreeze 0 --out run")
    return partial(run_command, line)


def prepare_run_predict(image_count: int) -> Workload:
    import fvr_keras as fvr

    prepare_command("evaluate run", image_count)
    return lambda: fvr.Run.open("run").predict(list(Path("data").glob("*/*.png")))


def prepare_attach_and_detach(layer_count: int) -> Workload:
    import keras

    import fvr_keras as fvr

    model = keras.Sequential(
        [keras.Input((8,)), *(keras.layers.Dense(8) for _ in range(layer_count))]
    )
    return lambda: fvr.detach(fvr.attach(model))


def prepare_load(image_count: int) -> Workload:
    from fvr_keras.data import load

    return partial(
        load, synthetic_data.write_dataset(Path("data"), image_count, SHAPE, CLASS_COUNT)
    )


def prepare_mix_dataset(image_count: int) -> Workload:
    import tensorflow as tf

    from fvr_keras.between_class import mix_dataset

    examples = synthetic_data.generate_examples(image_count, SHAPE, CLASS_COUNT, masks=False)
    mixed = mix_dataset(tf.data.Dataset.from_tensor_slices(examples).batch(128), CLASS_COUNT)
    return lambda: sum(1 for _ in mixed)


def prepare_analysis(
    name: str, row_count: int, width: int = 256, class_count: int = CLASS_COUNT
) -> Workload:
    from fvr_keras import analysis

    features = np.random.default_rng(0).standard_normal((row_count, width), "float32")
    labels = np.arange(row_count) % class_count
    extra_arguments = {"feature_deviation": [features], "pca": [], "tsne": []}.get(name, [labels])
    return partial(getattr(analysis, name), features, *extra_arguments)


def prepare_user_model(name: str, row_count: int) -> Workload:
    import keras

    import fvr_keras as fvr

    x = np.random.default_rng(0).standard_normal((row_count, 20), "float32")
    y = x[:, :CLASS_COUNT].argmax(axis=1)

    def build() -> keras.Model:
        stack = [keras.layers.Dense(64, "relu"), keras.layers.Dense(CLASS_COUNT, "softmax")]
        model = keras.Sequential([keras.Input((20,)), *stack])
        model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
        return model

    if name == "calibrate":
        return partial(fvr.calibrate, build(), x, y)
    if name == "compare":
        methods = ["baseline", "early_stopping", "dropout+label_smoothing+ema+fvr"]
        arguments = {"methods": methods, "seeds": 2, "epochs": 2, "batch_size": 128}
        return suppress_output(partial(fvr.compare, build, x, y, **arguments))
    return suppress_output(partial(fvr.tune, build, x, y, epochs=2, batch_size=128))


def prepare_linear_probe(row_count: int) -> Workload:
    from fvr_keras.training.transfer.linear_probe import fit_linear_probe

    random, labels = np.random.default_rng(0), np.arange(row_count) % 50
    features = random.standard_normal((row_count, 384)) + random.normal(0, 0.3, (50, 384))[labels]
    labels[::5] = random.permutation(labels[::5])
    return partial(fit_linear_probe, features.astype("float32"), labels, 50)


def make_scaling_case(
    title: str, create_workload: Callable[[int], Workload], size: int, unit: str
) -> Case:
    sizes = {f"{count:,} {unit}": partial(create_workload, count) for count in (size, 10 * size)}
    return Case(f"Growth of {title}", sizes, rounds=1, warm_up=False)


def format_title(line: str) -> str:
    name, *words = line.split()
    return " ".join([name, *sorted({"--csv", "--from", "--overlays", "--quantize"} & set(words))])


SMALL_MODEL_OPTIONS = "data --model convnet:8 --out out"
COMMANDS = {
    f"train {SMALL_MODEL_OPTIONS} --epochs 2": 1_000,
    f"tune {SMALL_MODEL_OPTIONS} --epochs 4 --max-trials 4": 1_000,
    "evaluate run data": 1_000,
    "predict run data": 1_000,
    "explain run {files}": 2,
    "analyze run": 1_000,
    "predict run data --csv out.csv": 1_000,
    "review run": 500,
    "train data --from run --epochs 1 --out out": 500,
    "export run out.tflite --quantize int8": 500,
}
MASK_COMMANDS = {
    "train data --epochs 2 --out out": 20,
    "predict run data/images --overlays out": 20,
    "review run": 20,
}
FUNCTIONS = ("fisher_criterion", "feature_deviation", "class_logit_matrix", "calibration_error")
CASES = [
    *(
        make_scaling_case(
            f"`fvr {format_title(line)}`", partial(prepare_command, line), size, "images"
        )
        for line, size in COMMANDS.items()
    ),
    *(
        make_scaling_case(
            f"`fvr {format_title(line)}` on masks",
            partial(prepare_mask_command, line),
            size,
            "images",
        )
        for line, size in MASK_COMMANDS.items()
    ),
    make_scaling_case("`Run.predict`", prepare_run_predict, 1_000, "images"),
    make_scaling_case("`attach` and `detach`", prepare_attach_and_detach, 30, "layers"),
    *(
        make_scaling_case(f"`fvr.{name}`", partial(prepare_user_model, name), 2_000, "rows")
        for name in ("tune", "compare", "calibrate")
    ),
    make_scaling_case("linear probe, 50 classes", prepare_linear_probe, 1_000, "rows"),
    make_scaling_case("`data.load`", prepare_load, 1_000, "images"),
    make_scaling_case("`mix_dataset`", prepare_mix_dataset, 5_000, "images"),
    *(
        make_scaling_case(f"`{name}`", partial(prepare_analysis, name), 10_000, "rows")
        for name in (*FUNCTIONS, "fit_temperature", "pca")
    ),
    make_scaling_case("`tsne`", partial(prepare_analysis, "tsne"), 300, "rows"),
    Case(
        "Fisher's criterion, 100 classes of 1,024 features",
        {"50,000 rows": partial(prepare_analysis, "fisher_criterion", 50_000, 1024, 100)},
        rounds=1,
        warm_up=False,
    ),
]
