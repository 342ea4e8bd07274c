"""`fvr.compare` against the loop over `fit` that a user would write."""

import contextlib
import io
from functools import partial
from typing import Any

import numpy as np
from harness import Case, Workload

# Examples, features, width, epochs and seeds.
JOBS = {"small": (1_000, 20, 64, 5, 5), "large": (40_000, 256, 1024, 3, 1)}


def create_job(size: str) -> tuple[Any, ...]:
    import keras

    examples, features, width, epochs, seeds = JOBS[size]
    x = np.random.default_rng(0).normal(size=(examples, features)).astype("float32")
    y, split = x[:, :10].argmax(axis=1), examples * 4 // 5

    def build_model() -> keras.Model:
        hidden_layers = [keras.layers.Dense(width, "relu") for _ in range(2)]
        model = keras.Sequential(
            [keras.Input((features,)), *hidden_layers, keras.layers.Dense(10, "softmax")]
        )
        model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
        return model

    return (
        build_model,
        (x[:split], y[:split]),
        (x[split:], y[split:]),
        seeds,
        {"epochs": epochs, "batch_size": 64},
    )


def create_compare_workload(size: str) -> Workload:
    import fvr_keras as fvr

    build, train, test, seeds, fit_arguments = create_job(size)

    def run_workload() -> None:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            fvr.compare(build, *train, test=test, seeds=seeds, **fit_arguments)

    return run_workload


def create_fit_loop_workload(size: str) -> Workload:
    import keras

    import fvr_keras as fvr

    build, train, test, seeds, fit_arguments = create_job(size)

    def run_workload() -> None:
        for seed in range(seeds):
            for prepare in (lambda model: model, fvr.attach):
                keras.utils.set_random_seed(seed)
                model = prepare(build())
                model.fit(*train, **fit_arguments, verbose=0)
                model.evaluate(*test, batch_size=fit_arguments["batch_size"], verbose=0)

    return run_workload


CASES = [
    Case(
        f"Your own model, {size} job",
        {
            "`fvr.compare`": partial(create_compare_workload, size),
            "a loop over `fit`": partial(create_fit_loop_workload, size),
        },
        rounds=3,
        warm_up=False,
    )
    for size in JOBS
]
