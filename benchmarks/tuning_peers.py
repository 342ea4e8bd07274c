"""KerasTuner's Hyperband and an Optuna loop over `fit`, on one search space.

Both validate on 20% of the training rows, run 32 steps per call, and refit on all rows.
"""

from typing import Any

import keras
import keras_tuner
import numpy as np
import optuna
from tuning_tasks import Task, split_rows

OPTUNA_TRIALS = 24
# Lower bound, upper bound, and whether the scale is logarithmic.
RANGES = {
    "learning_rate": (3e-4, 3e-2, True),
    "weight_decay": (1e-4, 1.0, True),
    "dropout": (0.0, 0.7, False),
    "label_smoothing": (0.0, 0.3, False),
}


def get_ranges(task: Task) -> dict[str, tuple[float, float, bool]]:
    excluded = "label_smoothing" if task.output == "linear" else None
    return {name: bounds for name, bounds in RANGES.items() if name != excluded}


def get_direction(task: Task) -> str:
    return "min" if task.metric == "mse" else "max"


def build_model(task: Task, values: dict[str, Any]) -> keras.Model:
    if task.output == "softmax":
        loss = keras.losses.CategoricalCrossentropy(label_smoothing=values["label_smoothing"])
    elif task.output == "sigmoid":
        loss = keras.losses.BinaryCrossentropy(label_smoothing=values["label_smoothing"])
    else:
        loss = keras.losses.MeanSquaredError()
    optimizer = keras.optimizers.Adam(
        values["learning_rate"], weight_decay=values["weight_decay"], use_ema=values["ema"]
    )
    model = task.build_network(values["dropout"])
    model.compile(optimizer, loss, metrics=task.create_metrics(), steps_per_execution=32)
    return model


def encode_training_data(task: Task) -> tuple[Any, np.ndarray]:
    """Keras smooths only one-hot labels."""
    x, y = task.train
    return x, np.eye(10, dtype="float32")[y] if task.output == "softmax" else y


def fit_with_validation(
    task: Task, model: keras.Model, seed: int, callbacks: Any = (), **fit_arguments: Any
) -> keras.callbacks.History:
    x, y = encode_training_data(task)
    train, validation = split_rows(x, y, len(y) * 4 // 5, seed)
    if model.optimizer.use_ema:
        callbacks = [keras.callbacks.SwapEMAWeights(), *callbacks]
    return model.fit(
        *train,
        validation_data=validation,
        validation_batch_size=1024,
        callbacks=list(callbacks),
        **fit_arguments | {"verbose": 0},
    )


def find_best_epoch(task: Task, history: keras.callbacks.History) -> tuple[int, float]:
    """Returns the epoch count with the best validation score, and that score."""
    scores = history.history[f"val_{task.metric}"]
    index = int(np.argmin(scores) if get_direction(task) == "min" else np.argmax(scores))
    return index + 1, scores[index]


def refit_model(task: Task, values: dict[str, Any], epochs: int) -> keras.Model:
    model = build_model(task, values)
    model.fit(*encode_training_data(task), epochs=epochs, verbose=0)
    return model


def run_hyperband(task: Task, seed: int) -> keras.Model:
    """Follows TensorFlow's KerasTuner tutorial: search, find the winner's best epoch, refit."""

    class HyperModel(keras_tuner.HyperModel):
        def build(self, hp: keras_tuner.HyperParameters) -> keras.Model:
            for name, (low, high, is_log) in get_ranges(task).items():
                hp.Float(name, low, high, sampling="log" if is_log else "linear")
            hp.Boolean("ema")
            return build_model(task, hp.values)

        def fit(self, hp: Any, model: keras.Model, **fit_arguments: Any) -> Any:
            return fit_with_validation(task, model, seed, **fit_arguments)

    objective = keras_tuner.Objective(f"val_{task.metric}", get_direction(task))
    # KerasTuner treats a seed of 0 as unset.
    tuner = keras_tuner.Hyperband(HyperModel(), objective, task.epochs, seed=seed + 1)
    tuner.search(verbose=0)
    values = tuner.get_best_hyperparameters()[0].values
    history = fit_with_validation(task, build_model(task, values), seed, epochs=task.epochs)
    return refit_model(task, values, find_best_epoch(task, history)[0])


def run_optuna(task: Task, seed: int) -> keras.Model:
    """Uses Optuna's default TPE sampler and its median pruner."""

    def evaluate_trial(trial: optuna.Trial) -> float:
        def report_epoch(epoch: int, logs: dict[str, float]) -> None:
            trial.report(logs[f"val_{task.metric}"], epoch)
            if trial.should_prune():
                raise optuna.TrialPruned

        keras.backend.clear_session()
        for name, (low, high, is_log) in get_ranges(task).items():
            trial.suggest_float(name, low, high, log=is_log)
        trial.suggest_categorical("ema", [False, True])
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=report_epoch)]
        model = build_model(task, trial.params)
        history = fit_with_validation(task, model, seed, callbacks, epochs=task.epochs)
        epochs, score = find_best_epoch(task, history)
        trial.set_user_attr("epochs", epochs)
        return score

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(
        direction=f"{get_direction(task)}imize",
        sampler=optuna.samplers.TPESampler(seed=seed),
        pruner=optuna.pruners.MedianPruner(n_warmup_steps=task.epochs // 5),
    )
    study.optimize(evaluate_trial, OPTUNA_TRIALS)
    return refit_model(task, study.best_params, study.best_trial.user_attrs["epochs"])
