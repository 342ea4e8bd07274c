"""The Between-Class supplement: Table 6's networks, Table 5, and Figures 7 and 8.

python recipes/between_class.py    90 runs of 250 to 1,800 epochs; --only selects experiments.
The published error of cnn11 on CIFAR-10 falls from 6.07% to 5.22%.
"""

from collections.abc import Mapping
from pathlib import Path

from fvr_keras.cli import recipe
from fvr_keras.experiments.comparison import Comparison
from fvr_keras.experiments.papers.experiment import Experiment, Table
from fvr_keras.training.settings import Settings

SETTINGS = Settings(
    "cifar10",
    batch_size=128,
    optimizer="sgd",
    learning_rate=0.1,
    weight_decay=5e-4,
    schedule="step",
    epochs=375,
    drops=(150 / 375, 225 / 375, 300 / 375),
    warmup=0,
    validation_fraction=0,
    augmentation=("crop", "flip"),
)
CIFAR_DATASETS = ("cifar10", "cifar100")
# Table 6 omits weight decay. DenseNet's 1e-4 comes from its original training recipe.
TABLE_6 = {
    "cnn11": (
        CIFAR_DATASETS,
        SETTINGS.replace(epochs=250, drops=(100 / 250, 150 / 250, 200 / 250)),
    ),
    "resnet29": (CIFAR_DATASETS, SETTINGS.replace(learning_rate=0.0125, batch_size=16)),
    "resnext29": (CIFAR_DATASETS, SETTINGS),
    "densenet_bc190": (CIFAR_DATASETS, SETTINGS.replace(batch_size=64, weight_decay=1e-4)),
    "shake_shake26": (
        ("cifar10",),
        SETTINGS.replace(epochs=1800, schedule="cosine", learning_rate=0.2),
    ),
    "shake_shake29": (
        ("cifar100",),
        SETTINGS.replace(epochs=1800, schedule="cosine", learning_rate=0.025, batch_size=32),
    ),
}
GPU_COUNTS = {"resnext29": 8, "densenet_bc190": 4, "shake_shake26": 2, "shake_shake29": 2}
METHODS = ("baseline", "bc", "bc_plus")
PAPER_ACCURACY = {"cifar10_cnn11": (93.93, 94.60, 94.78), "cifar100_cnn11": (73.32, 75.72, 76.32)}
TABLE_5 = {"baseline": 1.76, "bc": 1.97}
FULL = [
    Experiment(
        f"{data}_{model}",
        settings.replace(data=data, model=model),
        dict(zip(METHODS, PAPER_ACCURACY.get(f"{data}_{model}", [None] * 3), strict=True)),
        gpus=GPU_COUNTS.get(model, 1),
    )
    for model, (datasets, settings) in TABLE_6.items()
    for data in datasets
]
QUICK = [FULL[1].make_reduced(model="convnet:8", first_classes=10, epochs=12, batch_size=64)]


def write_outputs(
    output_directory: Path, comparisons: Mapping[str, Comparison], sources: Mapping[str, str]
) -> list[Table]:
    from fvr_keras.experiments.papers.figures import analyze_between_class

    # The supplement analyzes only the 11-layer CNN.
    cnn11_comparisons = [
        comparison for name, comparison in comparisons.items() if name.endswith("cnn11")
    ]
    return [
        analyze_between_class(comparison, TABLE_5, output_directory)
        for comparison in cnn11_comparisons[:1]
    ]


if __name__ == "__main__":
    recipe.run_recipe(__doc__, FULL, QUICK, write_outputs)
