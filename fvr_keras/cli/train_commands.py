"""The commands that train models."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import tyro

from fvr_keras.cli import output
from fvr_keras.cli.environment import load_keras
from fvr_keras.internal.constants import Mixing
from fvr_keras.penalty.config import Gamma
from fvr_keras.training.methods import METHODS
from fvr_keras.training.settings import SEARCHED_SETTINGS, Settings, Site

if TYPE_CHECKING:
    from fvr_keras.training.engine import Engine

_METHODS_HELP = (
    f"Any of {', '.join(METHODS)}. Combine methods as bc+fvr, and set a strength as dropout:0.2."
)


@dataclasses.dataclass(frozen=True)
class Arguments(Settings):
    data: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="DATA")]
    """digits, moons, a tensorflow-datasets name, an .npz, a CSV manifest or a directory."""
    start: Annotated[str | None, tyro.conf.arg(name="from", metavar="RUN")] = dataclasses.field(
        default=None, kw_only=True
    )
    """A run to warm-start from, for more epochs, more examples or new classes."""


@dataclasses.dataclass(frozen=True)
class TuneArguments(Arguments):
    # These default to None, so that an explicit `--dropout 0` differs from no flag.
    gamma: Gamma | None = None  # type: ignore[assignment]
    """The weight of the variance penalty at each site. 0 turns it off."""
    sites: tuple[Site, ...] | None = None  # type: ignore[assignment]
    """The layers whose variance is penalized."""
    dropout: float | None = None  # type: ignore[assignment]
    """The rate of a dropout layer before the logits."""
    label_smoothing: float | None = None  # type: ignore[assignment]
    ema: float | None = dataclasses.field(default=None, kw_only=True)  # type: ignore[assignment]
    """The momentum of an exponential moving average of the weights. 0 turns it off."""
    mixing: Mixing | Literal["none"] | None = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        """Skips validation, which follows in the `Settings` that `tune` creates."""


@dataclasses.dataclass(frozen=True)
class Options:
    """Options that do not affect the result."""

    out: Path | None = None
    """The output directory. Defaults to a subdirectory of saved_models/."""
    devices: int | None = None
    """The number of GPUs. Defaults to all; in a recipe, to at most the experiment's GPU count."""
    json: output.JsonFlag = False

    def engine(self, default_devices: int | None = None) -> Engine:
        load_keras(self.devices)
        from fvr_keras.training.engine import Engine

        engine = Engine(default_devices if self.devices is None else self.devices)
        if not engine.devices.is_chief:
            output.suppress_output()
        return engine


def train(settings: Arguments, run: Options) -> None:
    """Train one model, or resume it, and export it."""
    trained = run.engine().train(settings, run.out)
    if run.json:
        output.print_json({"run": str(trained.path), **trained.metrics, "choices": trained.choices})
    else:
        if (blocks := trained.choices.get("fine_tuned_blocks")) is None:
            output.print_choices(trained.choices)
        else:
            print(f"Fine-tuned backbone blocks: {blocks} ({trained.choices['reason']}).\n")
        output.print_scores(trained.metrics, trained.metric)
        export_name = "SavedModel" if (trained.path / "saved_model").is_dir() else "model.keras"
        print(f"\nThe run and its {export_name} are in {trained.path}")


def compare(
    settings: Arguments,
    run: Options,
    methods: Annotated[tuple[str, ...], tyro.conf.arg(help=_METHODS_HELP)] = ("baseline", "fvr"),
    seeds: int = 5,
) -> None:
    """Train with and without FVR on the same seeds, and report the difference.

    Args:
        seeds: The number of seeds per method.
    """
    engine = run.engine()
    from fvr_keras.experiments.compare import compare

    comparison = compare(settings, run.out, methods, seeds, engine=engine)
    directory, results = comparison.directory, comparison.results
    if run.json:
        output.print_json({"folder": str(directory), **results})
    else:
        print(comparison)
        run_directory = directory / list(results["methods"].values())[-1]["runs"][0]
        model = f"Model: {run_directory / 'model.keras'}"
        if (run_directory / "saved_model").is_dir():
            model = f"SavedModel: {run_directory / 'saved_model'}"
        print(f"\nReport: {directory / 'report.html'}\n{model}")


def tune(
    settings: TuneArguments,
    run: Options,
    max_trials: int | None = None,
    timeout: float | None = None,
) -> None:
    """Search hyperparameters on validation data, and train the best configuration.

    Searches gamma, the sites, learning rate, weight decay, dropout, label smoothing, weight
    averaging and epochs; for images also the flip and mixing. A flag that you give fixes its value.

    Args:
        max_trials: The number of configurations: by default 16, or unlimited with --timeout.
        timeout: The seconds after which no trial starts.
    """
    values = {name: value for name, value in vars(settings).items() if value is not None}
    fixed = values.keys() & SEARCHED_SETTINGS
    if values.get("mixing") == "none":
        del values["mixing"]
    request = Settings(**values)
    engine = run.engine()
    from fvr_keras.experiments.tune import tune
    from fvr_keras.experiments.tuning.report import format_summary

    directory, results = tune(
        request, run.out, max_trials=max_trials, timeout=timeout, fixed=fixed, engine=engine
    )
    if run.json:
        output.print_json({"folder": str(directory), **results})
        return
    print(f"{format_summary(results)}\n")
    output.print_scores(results["test"], results["metric"])
    print(f"\nThe search cost {results['cost_in_full_runs']:.1f} full runs.")
    print(f"Report: {directory / 'report.html'}\nRun: {directory / results['run']}")
