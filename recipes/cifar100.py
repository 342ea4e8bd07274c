"""Table 1 and Figure 4: FVR against other regularizers on CIFAR-100.

python recipes/cifar100.py    108 runs of 150 epochs. The paper's best ResNet-18 has 77.56%.
"""

from collections.abc import Mapping
from pathlib import Path

from fvr_keras.cli import recipe
from fvr_keras.experiments.comparison import Comparison
from fvr_keras.experiments.papers.experiment import Experiment
from fvr_keras.training.settings import Settings

SETTINGS = Settings(
    "cifar100",
    "resnet18",
    epochs=150,
    batch_size=128,
    optimizer="sgd",
    learning_rate=0.1,
    nesterov=False,
    schedule="step",
    drops=(60 / 150, 90 / 150, 130 / 150),
    warmup=0,
    weight_decay=0.0,  # Table 1's baseline (ERM) has none; the l2 method adds it.
    validation_fraction=0,
    # Not specified by the paper, nor are gamma and the strengths of the other methods:
    augmentation=("crop", "flip"),
)
TABLE_1 = {  # ResNet-18, MobileNetV2
    "baseline": (72.94, 73.05),
    "l2": (74.76, 74.26),
    "l1": (73.06, 73.08),
    "dropout": (74.18, 73.30),
    "vat": (71.39, 71.97),
    "label_smoothing": (74.70, 74.12),
    "fvr_features:0.01": (75.20, 74.44),
    "fvr_logits": (74.96, 73.68),
    "fvr": (76.22, 74.98),
    "l2+dropout": (75.87, 74.55),
    "l2+vat": (74.36, 74.10),
    "l2+label_smoothing": (76.40, 74.96),
    "l2+fvr_features:0.01": (77.07, 75.52),
    "l2+fvr_logits": (76.44, 75.38),
    "l2+fvr": (77.56, 76.33),
}
GAMMAS = (0.001, 0.003, 0.01, 0.03, 0.1)  # Not specified by the paper.
RESNET, MOBILENET = (
    Experiment(
        model,
        SETTINGS.replace(model=model),
        {method: row[index] for method, row in TABLE_1.items()},
    )
    for index, model in enumerate(["resnet18", "mobilenet_v2"])
)
SWEEP = Experiment(
    "gamma_sweep",
    SETTINGS,
    dict.fromkeys(["l2", *(f"l2+fvr_features:{gamma}" for gamma in GAMMAS)]),
)
FULL = [RESNET, MOBILENET, SWEEP]
QUICK = [
    experiment.make_reduced(
        model="convnet:8", first_classes=10, fraction=0.2, epochs=8, batch_size=32
    )
    for experiment in (RESNET, SWEEP)
]


def write_outputs(
    output_directory: Path, comparisons: Mapping[str, Comparison], sources: Mapping[str, str]
) -> None:
    from fvr_keras.experiments.papers.figures import draw_curves, draw_gamma_sweep

    for name, comparison in comparisons.items():
        if name == SWEEP.name:
            draw_gamma_sweep(comparison, output_directory / "figure4b.png")
        else:
            draw_curves(comparison, ["l2", "l2+fvr"], output_directory)


if __name__ == "__main__":
    recipe.run_recipe(__doc__, FULL, QUICK, write_outputs)
