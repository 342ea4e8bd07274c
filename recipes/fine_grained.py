"""Table 3 and Figure 3: fine-tuning on birds, cars and aircraft.

python recipes/fine_grained.py --sources cub DIRECTORY cars DIRECTORY aircraft DIRECTORY
54 runs of 120 epochs at 448 pixels. The paper gains 0.9 to 5.5 points.
"""

from collections.abc import Mapping
from pathlib import Path

from fvr_keras.cli import recipe
from fvr_keras.experiments.comparison import Comparison
from fvr_keras.experiments.papers.experiment import Experiment, Table
from fvr_keras.training.settings import Settings

SETTINGS = Settings(
    "cub",
    image_size=(448,),
    epochs=120,
    batch_size=64,
    learning_rate=0.01,
    weight_decay=1e-4,
    schedule="step",
    drops=(40 / 120, 70 / 120, 100 / 120),
    warmup=0,
    validation_fraction=0,
    # Not specified by the paper:
    gamma=0.001,  # 0.01 degrades the pretrained features.
    optimizer="sgd",
    nesterov=False,
    augmentation=("resized_crop", "flip"),
)
# InceptionV3 replaces the paper's BN-Inception, for which Keras has no pretrained weights.
# For ResNet-50, "imagenet" selects weights from 2021. The paper is older, as are torchvision's.
WEIGHTS = {
    "vgg16": "imagenet",
    "resnet50": "hf://timm/resnet50.tv_in1k",
    "inception_v3": "imagenet",
}
TABLE_3 = {  # baseline and FVR, for each model
    "cub": [(79.1, 84.6), (85.4, 87.1), (83.1, 85.2)],
    "cars": [(87.0, 91.1), (91.7, 93.8), (91.2, 92.1)],
    "aircraft": [(85.1, 88.1), (88.1, 90.7), (88.4, 89.3)],
}
SPECIALIZED_METHODS = Table(
    "Specialized methods, quoted from the paper and not implemented here",
    ["method", "network", "cub", "cars", "aircraft"],
    [
        ["B-CNN", "VGG16", "84.1", "91.3", "84.1"],
        ["CBP", "VGG16", "84.0", "", ""],
        ["LRBP", "VGG16", "84.2", "90.9", "87.3"],
        ["ST-CNN", "Inception", "84.1", "", ""],
        ["FCAN", "ResNet-50", "84.3", "91.5", ""],
    ],
)
FULL = [
    Experiment(
        f"{data}_{model}",
        SETTINGS.replace(data=data, model=model, weights=weights),
        {"baseline": baseline, "fvr_features": fvr},
        gpus=4,
    )
    for data, row in TABLE_3.items()
    for (model, weights), (baseline, fvr) in zip(WEIGHTS.items(), row, strict=True)
]
CUB_RESNET = FULL[1]
QUICK = [
    CUB_RESNET.make_reduced(
        model="resnet18", weights="imagenet", image_size=(96,), epochs=3, batch_size=16
    )
]
# The paper's conv4_3, and the last block of that stage in ResNet-18.
FIGURE_3_LAYERS = {"resnet50": "stack2_block2_out", "resnet18": "stack2_block1_out"}


def write_outputs(
    output_directory: Path, comparisons: Mapping[str, Comparison], sources: Mapping[str, str]
) -> list[Table]:
    from fvr_keras.experiments.papers.figures import draw_channels

    if comparison := comparisons.get(CUB_RESNET.name):
        draw_channels(
            comparison,
            FIGURE_3_LAYERS.get(comparison.results["model"]),
            output_directory / "figure3.png",
        )
    return [SPECIALIZED_METHODS]


if __name__ == "__main__":
    recipe.run_recipe(__doc__, FULL, QUICK, write_outputs)
