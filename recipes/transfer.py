"""Figure 2: how a source model's features separate unseen classes.

python recipes/transfer.py --sources cub DIRECTORY unseen DIRECTORY    6 runs of 120 epochs.
The paper uses ten unnamed ImageNet bird classes that are not in CUB. Pass your selection as class
directories. --quick trains on ten CUB classes and uses the others as the unseen classes.
"""

from collections.abc import Mapping
from pathlib import Path

from fine_grained import CUB_RESNET

from fvr_keras.cli import recipe
from fvr_keras.experiments.comparison import Comparison
from fvr_keras.experiments.papers.experiment import Experiment, Table

# The paper specifies no network for this figure, so this uses Table 3's ResNet-50.
FULL = [Experiment("source", CUB_RESNET.settings, dict.fromkeys(CUB_RESNET.paper), gpus=4)]
QUICK = [
    FULL[0].make_reduced(
        model="resnet18",
        weights="imagenet",
        first_classes=10,
        image_size=(96,),
        epochs=3,
        batch_size=16,
    )
]


def write_outputs(
    output_directory: Path, comparisons: Mapping[str, Comparison], sources: Mapping[str, str]
) -> list[Table]:
    from fvr_keras.experiments.papers.figures import analyze_transfer

    return [
        analyze_transfer(
            comparisons["source"], sources.get("unseen"), output_directory / "figure2.png"
        )
    ]


if __name__ == "__main__":
    recipe.run_recipe(__doc__, FULL, QUICK, write_outputs, extra_sources=["unseen"])
