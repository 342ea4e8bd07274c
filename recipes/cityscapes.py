"""Table 4: ENet on Cityscapes, with each labeled pixel as a sample.

python recipes/cityscapes.py --data DIRECTORY    6 runs of 300 epochs.
The paper reports 61.1% and 62.9% mIoU on val, and 60.9% and 61.9% on test. For a test score, upload
a run's submission/test directory to the evaluation server. The printed scores use the training
resolution; for full resolution, evaluate submission/val with cityscapesscripts.
"""

from collections.abc import Mapping
from pathlib import Path

from fvr_keras.cli import recipe
from fvr_keras.experiments.comparison import Comparison
from fvr_keras.experiments.papers.experiment import Experiment, Table
from fvr_keras.training.settings import Settings

SETTINGS = Settings(
    "cityscapes",
    "enet",
    batch_size=12,
    learning_rate=0.01,
    weight_decay=1e-4,
    schedule="poly",
    warmup=0,
    validation_fraction=0,
    # Not specified by the paper, nor is the site:
    gamma=0.01,
    epochs=300,
    optimizer="sgd",
    nesterov=False,
    image_size=(512, 1024),
    augmentation=("resized_crop", "flip"),
)
FULL = [Experiment("enet", SETTINGS, {"baseline": 61.1, "fvr_features": 62.9}, gpus=2)]
QUICK = [FULL[0].make_reduced(image_size=(48, 64), epochs=8, optimizer="adamw", learning_rate=5e-3)]


def write_outputs(
    output_directory: Path, comparisons: Mapping[str, Comparison], sources: Mapping[str, str]
) -> list[Table]:
    from fvr_keras.experiments.papers.cityscapes import build_iou_table, write_submissions

    for run in comparisons["enet"].get_first_seed_runs().values():
        write_submissions(run)
    return [build_iou_table(comparisons["enet"])]


if __name__ == "__main__":
    recipe.run_recipe(__doc__, FULL, QUICK, write_outputs)
