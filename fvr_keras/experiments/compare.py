"""`fvr compare`: compares methods by training them with the engine."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fvr_keras.experiments import runner
from fvr_keras.experiments.comparison import COMPARISON_FILE, Comparison
from fvr_keras.experiments.report import write_report
from fvr_keras.experiments.results import RESULTS_FILE, read_stored_methods
from fvr_keras.experiments.statistics import RunScore
from fvr_keras.internal.constants import FOLD_COUNT
from fvr_keras.training import run_directory
from fvr_keras.training.engine import Engine, OutputDirectory
from fvr_keras.training.methods import apply_method, resolve_shared_settings
from fvr_keras.training.run import Run
from fvr_keras.training.settings import Settings


def compare(
    settings: Settings,
    out: OutputDirectory = None,
    methods: Sequence[str] = ("baseline", "fvr"),
    seeds: int = 5,
    *,
    engine: Engine | None = None,
    report: bool = True,
) -> Comparison:
    """Trains each method on each seed, and writes `results.json` and `report.html`.

    Within a seed, all methods share the initial weights, splits, order and augmentation. A repeated
    call reuses finished runs, and may add methods and seeds. If the data has no test split, each
    seed tests on a different fold.

    Args:
        settings: The settings that all methods share. `settings.seed` is the first seed.
        out: The output directory. Defaults to one under `saved_models/` named after the settings.
        methods: Names for `apply_method`. The reference is "baseline", or else the first method.
        seeds: The number of seeds.
        engine: An engine to share with other experiments.
        report: Whether to write `report.html`.
    """
    runner.validate_request(methods, seeds)
    engine = engine or Engine()
    shared_job = engine.prepare(resolve_shared_settings(settings, methods), out, COMPARISON_FILE)
    plan = Run.from_job(out, shared_job, kind="compare")
    run_directory.check_directory(plan.path, COMPARISON_FILE, plan.config)
    methods = runner.sort_methods([*read_stored_methods(plan.path), *methods])
    jobs = {
        method: shared_job.with_settings(apply_method(shared_job.settings, method))
        for method in methods
    }
    engine.validate_network(jobs[methods[0]])
    config_path = plan.path / COMPARISON_FILE
    stored_config = run_directory.read_json(config_path) if config_path.is_file() else {}
    rotates = shared_job.source.has_random_test_split and stored_config.get("rotates", True)

    def train_run(method: str, seed: int, path: Path) -> runner.RunResult:
        fold_offset = seed - settings.seed if rotates else 0
        fold = (settings.test_fold + fold_offset) % FOLD_COUNT
        job = jobs[method].with_settings(jobs[method].settings.replace(seed=seed, test_fold=fold))
        run = engine.train(job, path, title=f"{method:{max(map(len, methods))}}  seed {seed}")
        details: dict[str, Any] = run.metrics | {"blocks": run.choices.get("blocks")}
        score = RunScore(details.pop(run.metric), run.jackknife_scores, fold)
        return runner.RunResult(run, run.metric, score, details=details)

    with engine.lock_directory(plan.path, COMPARISON_FILE, plan.config):
        seed_range = range(settings.seed, settings.seed + seeds)
        results = runner.run_comparison(plan.path, methods, seed_range, train_run) | {
            "model": shared_job.settings.model,
            "settings": dataclasses.asdict(shared_job.settings),
            "rotates": rotates,
        }
        if engine.devices.is_chief:
            run_directory.write_json(plan.path / RESULTS_FILE, results)
            if report:
                write_report(plan.path)
    return Comparison(plan.path, results)
