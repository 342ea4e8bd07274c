"""The result of a comparison. Importable without Keras."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fvr_keras.training.run import Run

if TYPE_CHECKING:
    import keras

COMPARISON_FILE = "comparison.json"
REPORT_FILE = "report.html"


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """A comparison's directory and the contents of its `results.json`. It prints as a table.

    Attributes:
        model_loader: Loads a method's model, for runs that store only their weights.
    """

    directory: Path
    results: dict[str, Any]
    model_loader: Callable[[str], keras.Model] | None = dataclasses.field(
        default=None, kw_only=True
    )

    @property
    def class_names(self) -> list[str] | None:
        """The label of each class ID, if `fvr.compare` encoded string labels."""
        return self.results.get("class_names")

    def runs(self, method: str) -> list[Run]:
        """Returns a method's runs, one for each seed."""
        return [Run.open(self.directory / run) for run in self.results["methods"][method]["runs"]]

    def model(self, method: str) -> keras.Model:
        """Returns a method's trained model of the first seed."""
        return self.model_loader(method) if self.model_loader else self.runs(method)[0].model()

    def get_first_seed_runs(self) -> dict[str, Run]:
        return {method: self.runs(method)[0] for method in self.results["methods"]}

    def __repr__(self) -> str:
        from fvr_keras.experiments.results import format_results

        return format_results(self.results)

    def _repr_html_(self) -> str:
        from fvr_keras.experiments.report import render_notebook_summary

        return render_notebook_summary(self.results)
