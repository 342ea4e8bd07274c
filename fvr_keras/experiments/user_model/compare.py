"""`fvr.compare`: measures whether FVR, or any other change, improves a user-defined model."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from fvr_keras.experiments import runner
from fvr_keras.experiments.comparison import Comparison
from fvr_keras.experiments.report import write_report
from fvr_keras.experiments.results import read_stored_methods
from fvr_keras.experiments.user_model.cross_validation import Folds
from fvr_keras.experiments.user_model.output_directory import resolve_output_directory
from fvr_keras.experiments.user_model.trainer import VariantTrainer
from fvr_keras.experiments.user_model.variant import ModelBuilder, Variant


def compare(
    build: ModelBuilder | Mapping[str, ModelBuilder],
    x: Any,
    y: Any = None,
    *,
    test: Any = None,
    methods: Sequence[str] = ("baseline", "fvr"),
    seeds: int = 5,
    metric: Any = None,
    lower_is_better: bool | None = None,
    groups: Any = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    **fit_arguments: Any,
) -> Comparison:
    """Trains a model with and without FVR through its own `fit`, and prints the verdict.

    Within a seed, all methods share the initial weights, the examples and their order.

    Args:
        build: A function that returns a new compiled model. A dict of such functions replaces
            `methods`; each is compared with the first.
        x: Arrays, a data frame, a dict or list of them, a `tf.data.Dataset`, a `PyDataset` or a
            generator of batches.
        y: The targets, unless `x` is a dataset. String labels become class IDs in sorted order.
        test: `(x, y)` or a dataset to score on. By default each seed holds out one of five folds,
            which keep duplicate rows together and are contiguous for sliding windows.
        methods: "baseline", "fvr", "fvr_features", "fvr_logits", "weight_decay", "dropout",
            "label_smoothing", "early_stopping" or "ema". A suffix sets the strength and "+"
            combines methods, as in "label_smoothing:0.2+fvr:0.01".
        seeds: The number of runs of each method.
        metric: A compiled metric's name, "loss", or another metric. Defaults to the first one.
        lower_is_better: Defaults to the direction that Keras declares for the metric. If there is
            none, it is True when training lowers the score.
        groups: A key for each example, such as a patient ID. A group stays within one fold.
        out: The output directory. Defaults to a new one under `saved_models/`. Earlier results in
            it move to `previous/N`.
        resume: Whether to reuse the finished runs in `out`. The model's config and initial weights,
            the arguments and the array data must match. Python code is not checked.
        **fit_arguments: Passed to `fit`, such as `epochs`, `callbacks` and `sample_weight`.
            Each run gets copies of the callbacks, which write to that run's directory.

    Returns:
        The comparison. `.results` holds `results.json`, `.model("fvr")` loads a trained model, and
        `.class_names` lists the string labels.

    Example:

    ```python
    def build():
        model = keras.Sequential([keras.layers.Dense(32, "relu"), keras.layers.Dense(1)])
        model.compile("adam", "mse", metrics=["mae"])
        return model

    x = np.random.rand(100, 4)
    comparison = fvr.compare(build, x, x.sum(axis=1), seeds=2, epochs=3)
    print(comparison.results["methods"]["fvr"]["verdict"])
    ```
    """
    runner.validate_request(list(build) if isinstance(build, Mapping) else methods, seeds)
    directory = resolve_output_directory(out, "compare", resume)
    stored_methods = read_stored_methods(directory) if resume else []
    if isinstance(build, Mapping):
        variants = {name: Variant(function) for name, function in build.items()}
    else:
        names = runner.sort_methods([*methods, *stored_methods])
        variants = {name: Variant.from_method(build, name) for name in names}
    builders = [variant.build for variant in variants.values()]
    folds = Folds(x, y, test, groups, fit_arguments, build=builders)
    for name, variant in variants.items():
        if name not in stored_methods:
            variant.raise_if_inactive(name, folds.sample)
    trainer = VariantTrainer(variants, folds, metric, lower_is_better)
    comparison = trainer.compare_variants(directory, seeds, resume, stored_methods)
    print(f"{comparison}\n\nReport: {write_report(directory)}")
    return comparison
