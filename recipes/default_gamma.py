"""The evidence for gamma="auto" on images: small tasks, against a tuned baseline.

python recipes/default_gamma.py --sources cub DIRECTORY camvid DIRECTORY usps DIRECTORY
Takes about 3.5 hours on one CPU core. No setting is from a paper. Results: docs/gamma.md.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from fvr_keras.cli import recipe
from fvr_keras.experiments.comparison import Comparison
from fvr_keras.experiments.papers.experiment import Experiment, Table
from fvr_keras.training.settings import Settings

# Flips are explicit, because a path from --sources may not get them by default.
CIFAR = Settings(
    "cifar100",
    "convnet:16",
    optimizer="sgd",
    precision="mixed_bfloat16",
    augmentation=("crop", "flip"),
)
UNDERFIT = CIFAR.replace(fraction=2 / 9, epochs=4)
OVERFIT = CIFAR.replace(fraction=1 / 9, epochs=60)
CONVNET = OVERFIT.replace(model="convnet", optimizer="muon", epochs=30)
DOMAIN_SHIFT = Settings(
    "usps", "convnet:8", test_data="mnist", channels=1, epochs=6, optimizer="sgd"
)
CUB = Settings(
    "cub",
    weights="imagenet",
    first_classes=20,
    image_size=(96,),
    epochs=6,
    augmentation=("resized_crop", "flip"),
)

# Each entry is (settings, seed count, learning rate, weight decay). The last two maximized the
# baseline's validation score, and FVR uses the same values.
TASKS = {
    "digits": (Settings("digits"), 5, 0.1, 2e-3),
    "cifar_overfit": (OVERFIT, 3, 0.1, 2e-3),
    "cifar_noise": (OVERFIT.replace(label_noise=0.4), 3, 0.1, 2e-3),
    "usps_to_mnist": (DOMAIN_SHIFT, 10, 0.05, 5e-3),
    "svhn_to_mnist": (DOMAIN_SHIFT.replace(data="svhn", fraction=0.11, epochs=10), 40, 0.05, 5e-4),
    "cub": (CUB, 3, 2e-3, 0.05),
    "camvid": (Settings("camvid", "enet", image_size=(72, 96), epochs=20), 8, 0.01, 0.05),
    "cifar_underfit": (UNDERFIT, 5, 0.1, 5e-4),
    "cifar_overfit_muon": (CONVNET.replace(model="convnet:16"), 3, 0.5, 1e-4),
    "usps_to_mnist_muon": (DOMAIN_SHIFT.replace(optimizer="muon"), 10, 0.5, 1e-4),
    "cifar_underfit_muon": (UNDERFIT.replace(optimizer="muon"), 5, 0.25, 1e-4),
    "convnet_overfit": (CONVNET, 3, 0.5, 1e-3),
    "convnet_noise": (CONVNET.replace(label_noise=0.4), 3, 0.5, 1e-3),
    "cub_noise": (CUB.replace(label_noise=0.4), 10, 4e-3, 0.05),
}
UNTUNED_TASKS = ("convnet_overfit", "convnet_noise")
METHODS = dict.fromkeys(["baseline", "fvr"])
FULL = [
    Experiment(
        name,
        settings.replace(learning_rate=learning_rate, weight_decay=weight_decay),
        METHODS,
        seeds=seeds,
    )
    for name, (settings, seeds, learning_rate, weight_decay) in TASKS.items()
] + [
    Experiment(f"{name}_untuned", TASKS[name][0], METHODS, seeds=TASKS[name][1])
    for name in UNTUNED_TASKS
]
QUICK = [dataclasses.replace(FULL[0], seeds=2)]


def write_outputs(
    output_directory: Path, comparisons: Mapping[str, Comparison], sources: Mapping[str, str]
) -> list[Table]:
    from fvr_keras.experiments.papers import tables

    tables.write_runs_csv(comparisons, output_directory / "runs.csv")
    return [tables.build_gain_table(comparisons), tables.build_calibration_table(comparisons)]


if __name__ == "__main__":
    recipe.run_recipe(__doc__, FULL, QUICK, write_outputs)
