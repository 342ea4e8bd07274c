"""The experiments that a recipe declares and the tables it reports. Does not import Keras."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from fvr_keras.training.settings import Settings


@dataclasses.dataclass(frozen=True)
class Experiment:
    """One column of a paper's table.

    Attributes:
        name: The name of its output directory and its table.
        settings: The settings shared by its methods.
        paper: The paper's score in percent for each method, or None if it reports none.
        paper_top5: The paper's top-5 accuracy for each method that has one.
        seeds: The number of seeds per method.
        gpus: The maximum number of GPUs to distribute a batch over.
        shows_best_epoch: Whether to print the best epoch's test score as well as the final one.
        full: The full-size experiment, if this is a reduced version.
    """

    name: str
    settings: Settings
    paper: Mapping[str, float | None]
    paper_top5: Mapping[str, float] = dataclasses.field(default_factory=dict)
    seeds: int = 3
    gpus: int = 1
    shows_best_epoch: bool = False
    full: Experiment | None = None

    def make_reduced(self, seeds: int = 1, **changes: Any) -> Self:
        settings = self.settings.replace(**changes)
        return dataclasses.replace(self, settings=settings, seeds=seeds, full=self.full or self)

    @property
    def changes(self) -> dict[str, tuple[Any, Any]]:
        """Maps each setting that differs from the full experiment to (full, reduced) values."""
        full, reduced = (vars(e.settings) | {"seeds": e.seeds} for e in (self.full or self, self))
        return {key: (full[key], value) for key, value in reduced.items() if full[key] != value}


@dataclasses.dataclass(frozen=True)
class Table:
    """An additional result table of a recipe, with formatted cells."""

    title: str
    header: list[str]
    rows: list[list[str]]
