"""Table 2: ResNet-50 on 100%, 30% and 10% of ImageNet.

python recipes/imagenet.py --data DIRECTORY    18 runs of 120 epochs. The paper gains 0.6 to 1.7.
--quick uses ten classes of CIFAR-100 instead of ImageNet.
"""

from fvr_keras.cli import recipe
from fvr_keras.experiments.papers.experiment import Experiment
from fvr_keras.training.settings import Settings

SETTINGS = Settings(
    "imagenet",
    "resnet50",
    epochs=120,
    batch_size=256,
    optimizer="sgd",
    learning_rate=0.1,
    weight_decay=1e-4,
    schedule="step",
    drops=(30 / 120, 60 / 120, 90 / 120, 110 / 120),
    warmup=0,
    validation_fraction=0,
    # Not specified by the paper, nor is gamma ("auto" is bounded for any feature count):
    nesterov=False,
    image_size=(224,),
    augmentation=("resized_crop:0.08", "flip"),
)
METHODS = ("baseline", "fvr_features")
TABLE_2 = {  # top-1, top-5
    100: [(76.23, 76.80), (92.97, 93.24)],
    30: [(66.91, 67.66), (87.16, 87.75)],
    10: [(50.68, 52.39), (74.71, 76.46)],
}
FULL = [
    Experiment(
        f"data_{percent}",
        SETTINGS.replace(fraction=percent / 100),
        paper=dict(zip(METHODS, top1, strict=True)),
        paper_top5=dict(zip(METHODS, top5, strict=True)),
        gpus=8,
    )
    for percent, (top1, top5) in TABLE_2.items()
]
QUICK = [
    experiment.make_reduced(
        data="cifar100",
        first_classes=10,
        image_size=None,
        model="convnet:8",
        epochs=4,
        batch_size=32,
    )
    for experiment in FULL
]

if __name__ == "__main__":
    recipe.run_recipe(__doc__, FULL, QUICK)
