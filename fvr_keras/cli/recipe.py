"""The command-line interface shared by the scripts in `recipes/`."""

import dataclasses
import functools
import statistics
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import tyro

from fvr_keras.cli import output
from fvr_keras.cli.environment import configure_process, load_keras
from fvr_keras.cli.train_commands import Options
from fvr_keras.experiments.comparison import COMPARISON_FILE, Comparison
from fvr_keras.experiments.papers.experiment import Experiment, Table
from fvr_keras.internal.console import sanitize_text
from fvr_keras.training.settings import Settings

Finish = Callable[[Path, Mapping[str, Comparison], Mapping[str, str]], Iterable[Table] | None]
"""Writes figures and returns tables, given the output directory, comparisons and `--sources`."""

_USE_RECIPE_VALUE = "recipe"
_Overrides: Any = dataclasses.make_dataclass(
    "Overrides",
    [(f.name, Literal["recipe"] | f.type, _USE_RECIPE_VALUE) for f in dataclasses.fields(Settings)],
    namespace={"__doc__": "Each overrides the recipe's setting. See `fvr train --help`."},
    frozen=True,
)


@dataclasses.dataclass(frozen=True)
class _RecipeOptions(Options):
    quick: tyro.conf.FlagCreatePairsOff[bool] = False
    """Run a reduced version sized for two CPU cores."""
    only: tuple[str, ...] = ()
    """The experiments to run. By default all."""
    methods: tuple[str, ...] = ()
    """The methods to run. By default the paper's."""
    seeds: int | None = None
    sources: dict[str, str] = dataclasses.field(default_factory=dict)
    """Data set locations, as pairs of name and path."""


@dataclasses.dataclass(frozen=True)
class _Arguments:
    run: _RecipeOptions
    overrides: _Overrides


def run_recipe(
    description: str | None,
    full: Sequence[Experiment],
    quick: Sequence[Experiment],
    finish: Finish | None = None,
    extra_sources: Sequence[str] = (),
) -> None:
    """Runs or resumes a recipe's experiments, and prints the results next to the paper's."""
    with configure_process():
        arguments = tyro.cli(
            _Arguments, description=description, config=[tyro.conf.OmitArgPrefixes]
        )
        options = arguments.run
        experiments = [
            _apply_overrides(experiment, arguments)
            for experiment in _select_experiments(quick if options.quick else full, options.only)
        ]
        _check_sources(options.sources, [*full, *quick], extra_sources)
        name = Path(sys.argv[0]).stem + ("_quick" if options.quick else "")
        directory = options.out or Path("saved_models", name)
        load_keras(options.devices or max(experiment.gpus for experiment in experiments))
        get_engine = functools.lru_cache(maxsize=1)(options.engine)
        # Load every data set first, so that missing data fails before any training.
        by_data = {(e.settings.data, e.settings.test_data): e for e in experiments[::-1]}
        for first in by_data.values():
            engine = get_engine(_get_gpu_count(first))
            engine.prepare(first.settings, directory / first.name, COMPARISON_FILE)
        from fvr_keras.experiments.compare import compare

        comparisons = {}
        for experiment in experiments:
            methods = options.methods or list(experiment.paper)
            out, engine = directory / experiment.name, get_engine(_get_gpu_count(experiment))
            comparisons[experiment.name] = comparison = compare(
                experiment.settings, out, methods, experiment.seeds, engine=engine, report=False
            )
            if not options.json:
                _print_results(experiment, comparison)
        tables = []
        if finish and engine.devices.is_chief:
            tables = list(finish(directory, comparisons, options.sources) or ())
        if options.json:
            results = {name: comparison.results for name, comparison in comparisons.items()}
            for experiment in experiments:
                results[experiment.name] |= {"changes": experiment.changes}
                if experiment.shows_best_epoch:
                    comparison = comparisons[experiment.name]
                    results[experiment.name]["best_epoch"] = _compute_best_accuracy(comparison)
            output.print_json({"experiments": results, "tables": list(map(vars, tables))})
            return
        for table in tables:
            print(f"\n{table.title}")
            output.print_table(table.header, table.rows)
        print(f"\nThe runs and figures are in {directory}")


def _get_gpu_count(experiment: Experiment) -> int | None:
    from fvr_keras.training.distribution import list_gpus

    return min(experiment.gpus, len(list_gpus())) or None


def _select_experiments(experiments: Sequence[Experiment], only: Sequence[str]) -> list[Experiment]:
    names = [experiment.name for experiment in experiments]
    if not set(only) <= set(names):
        raise ValueError(f"--only takes {', '.join(names)}. Received: {' '.join(only)}")
    return [experiment for experiment in experiments if experiment.name in (only or names)]


def _check_sources(
    sources: Mapping[str, str], experiments: Sequence[Experiment], extra_sources: Sequence[str]
) -> None:
    known = {name for e in experiments for name in (e.settings.data, e.settings.test_data) if name}
    known.update(extra_sources)
    if unknown := [name for name in sources if name not in known]:
        raise ValueError(f"--sources takes {', '.join(sorted(known))}. Received: {unknown[0]}")


def _apply_overrides(experiment: Experiment, arguments: _Arguments) -> Experiment:
    sources, seeds = arguments.run.sources, arguments.run.seeds
    specs = {"data": experiment.settings.data, "test_data": experiment.settings.test_data}
    changes = {name: sources[spec] for name, spec in specs.items() if spec in sources}
    overrides = vars(arguments.overrides)
    changes |= {name: value for name, value in overrides.items() if value != _USE_RECIPE_VALUE}
    return experiment.make_reduced(experiment.seeds if seeds is None else seeds, **changes)


def _compute_best_accuracy(comparison: Comparison) -> dict[str, float]:
    """Returns each method's test accuracy at its best epoch, as the mean over the seeds."""
    curves = {
        method: [run.history.get("test_accuracy") for run in comparison.runs(method)]
        for method in comparison.results["methods"]
    }
    return {
        method: statistics.fmean(max(curve or ()) for curve in seeds)
        for method, seeds in curves.items()
        if all(seeds)
    }


def _print_results(experiment: Experiment, comparison: Comparison) -> None:
    from fvr_keras.experiments.results import build_results_table

    results = comparison.results
    settings, methods = results["settings"], results["methods"]
    print(
        f"\n{experiment.name}: {results['model']} on {results['examples']['train']} examples of "
        f"{sanitize_text(results['data'])}, "
        f"epochs {settings['epochs']}, seeds {experiment.seeds}, "
        f"test examples {results['examples']['test']}"
    )
    if changes := [f"{name} {new} for {old}" for name, (old, new) in experiment.changes.items()]:
        print(sanitize_text(f"Changed from the full recipe: {'; '.join(changes)}."))

    def format_paper_scores(scores: Mapping[str, float | None]) -> list[str]:
        return ["" if scores.get(name) is None else f"{scores[name]}%" for name in methods]

    best = _compute_best_accuracy(comparison) if experiment.shows_best_epoch else {}
    columns = {"best epoch, chosen on test": [f"{score:.2%}" for score in best.values()]}
    columns["paper, full size"] = format_paper_scores(experiment.paper)
    if experiment.paper_top5:
        top5 = [method.get("top5", ()) for method in methods.values()]
        columns["top-5"] = [f"{sum(seeds) / len(seeds):.2%}" if seeds else "" for seeds in top5]
        columns["paper's top-5"] = format_paper_scores(experiment.paper_top5)
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    header, rows = build_results_table(results)
    extended_rows = zip(rows, *columns.values(), strict=True)
    output.print_table([*header, *columns], ([*row, *cells] for row, *cells in extended_rows))
