"""`fvr.tune` against KerasTuner's Hyperband, an Optuna loop and the untuned model.

python benchmarks/tuning.py --usps usps.npz

The .npz file holds x_train, y_train, x_test and y_test, with pixels from 0 to 255. Each result is
appended to `--results`, and a repeated command runs only the missing ones. Requires Linux.
"""

import contextlib
import csv
import itertools
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import tyro

TASKS = ("noisy", "clean", "imbalanced", "table", "regression", "convolutional")
TUNERS = ("untuned", "hyperband", "optuna", "fvr")
MEASUREMENTS = ("test_score", "cpu_seconds", "wall_seconds", "peak_megabytes")
SINGLE_THREAD_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TF_NUM_INTRAOP_THREADS": "1",
    "TF_NUM_INTEROP_THREADS": "1",
    "TF_ENABLE_ONEDNN_OPTS": "1",
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "CUDA_VISIBLE_DEVICES": "",
}


def train_untuned(task: Any, seed: int) -> Any:
    model = task.build_user_model()
    model.fit(*task.train, epochs=task.epochs, verbose=0)
    return model


def load_tuner(name: str) -> Callable[[Any, int], Any]:
    """Imports a tuner, as a function from a task and a seed to a trained model."""
    from tuning_peers import run_hyperband, run_optuna

    peers = {"untuned": train_untuned, "hyperband": run_hyperband, "optuna": run_optuna}
    if name in peers:
        return peers[name]
    from fvr_keras import tune

    max_trials = None if name == "fvr" else int(name.removeprefix("fvr:"))
    return lambda task, seed: tune(
        task.build_user_model, *task.train, epochs=task.epochs, max_trials=max_trials
    ).model()


def measure_tuner(task_name: str, tuner: str, seed: int, usps: Path) -> list[float]:
    """Returns `MEASUREMENTS`. Times include the refit, but not imports, loading or testing."""
    import keras
    import tuning_tasks

    task = tuning_tasks.TASKS[task_name](seed, usps)
    train_model = load_tuner(tuner)
    keras.utils.set_random_seed(seed)
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.chdir(directory),
        contextlib.redirect_stdout(sys.stderr),
    ):
        cpu_start, wall_start = time.process_time(), time.perf_counter()
        model = train_model(task, seed)
        cpu_seconds = time.process_time() - cpu_start
        wall_seconds = time.perf_counter() - wall_start
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return [task.compute_test_score(model), cpu_seconds, wall_seconds, peak_megabytes]


def read_results(path: Path) -> dict[tuple[str, str, int], dict[str, str]]:
    with path.open(newline="") as file:
        return {(row["task"], row["tuner"], int(row["seed"])): row for row in csv.DictReader(file)}


def append_row(path: Path, row: list[Any]) -> None:
    with path.open("a", newline="") as file:
        csv.writer(file, lineterminator="\n").writerow(row)


def format_cell(rows: list[dict[str, str]]) -> str:
    scores = [float(row["test_score"]) for row in rows]
    spread = f" ± {statistics.stdev(scores):.1f}" if len(scores) > 1 else ""
    seconds = statistics.mean(float(row["cpu_seconds"]) for row in rows)
    return f"{statistics.mean(scores):.1f}{spread}, {seconds:.0f} s"


def main(
    usps: Path,
    results: Path = Path("tuning_runs.csv"),
    tasks: tuple[str, ...] = TASKS,
    tuners: tuple[str, ...] = TUNERS,
    seeds: int = 3,
) -> None:
    """Runs each task, tuner and seed in its own single-threaded process.

    Args:
        usps: The USPS digits.
        results: The CSV file of results.
        tasks: The tasks to run.
        tuners: The tuners to run. `fvr:N` is `fvr.tune` with `max_trials=N`.
        seeds: The number of seeds. A seed selects the training rows and the initial weights.
    """
    os.environ.update(SINGLE_THREAD_ENVIRONMENT)
    multiprocessing.set_forkserver_preload(["tuning_peers"])
    if not results.exists():
        append_row(results, ["task", "tuner", "seed", *MEASUREMENTS])
    for seed, task, tuner in itertools.product(range(seeds), tasks, tuners):
        if (task, tuner, seed) not in read_results(results):
            with ProcessPoolExecutor(1) as executor:
                values = executor.submit(measure_tuner, task, tuner, seed, usps.resolve()).result()
            append_row(results, [task, tuner, seed, *(f"{value:.2f}" for value in values)])
    rows = read_results(results)
    print(f"| Task | {' | '.join(tuners)} |\n|{'---|' * (len(tuners) + 1)}")
    for task in tasks:
        cells = [
            format_cell([rows[task, tuner, seed] for seed in range(seeds)]) for tuner in tuners
        ]
        print(f"| {task} | {' | '.join(cells)} |")


if __name__ == "__main__":
    tyro.cli(main)
