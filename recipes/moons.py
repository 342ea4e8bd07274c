"""Figure 1: two moons, with the test set rotated by 30 degrees.

python recipes/moons.py    60 runs of a few seconds. The paper reports no scores.
"""

from collections.abc import Mapping
from pathlib import Path

from fvr_keras.cli import recipe
from fvr_keras.experiments.comparison import Comparison
from fvr_keras.experiments.papers.experiment import Experiment
from fvr_keras.training.settings import Settings

SETTINGS = Settings(
    "moons",
    weight_decay=0.0,
    validation_fraction=0,
    # Not specified by the paper:
    epochs=200,
    batch_size=32,
    learning_rate=0.05,
)
METHODS = dict.fromkeys(["baseline", "fvr"])
FULL = [
    Experiment(f"hidden_{width}", SETTINGS.replace(model=f"mlp:{width}"), METHODS, seeds=10)
    for width in (100, 300, 500)
]
QUICK = [experiment.make_reduced(seeds=2, epochs=50) for experiment in FULL]


def write_outputs(
    output_directory: Path, comparisons: Mapping[str, Comparison], sources: Mapping[str, str]
) -> None:
    from fvr_keras.experiments.papers.figures import draw_boundaries

    draw_boundaries(comparisons, output_directory / "figure1.png")


if __name__ == "__main__":
    recipe.run_recipe(__doc__, FULL, QUICK, write_outputs)
