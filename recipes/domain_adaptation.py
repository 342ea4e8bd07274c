"""Table 5: from SVHN and from USPS to MNIST, source only and with DDC.

python recipes/domain_adaptation.py --sources usps DIRECTORY    30 runs of 30 epochs.
Without DDC, the paper gains 4.2 and 11.3 points. DDC uses MNIST's training images without labels.
Both domains share BatchNorm, which alone adapts the model; ddc:0 is the control for that effect.
"""

from fvr_keras.cli import recipe
from fvr_keras.experiments.papers.experiment import Experiment
from fvr_keras.training.settings import Settings

SETTINGS = Settings(
    "svhn",
    "resnet18",
    test_data="mnist",
    validation_fraction=0,
    # Not specified by the paper, nor is the DDC loss weight:
    gamma=0.01,
    image_size=(32,),
    channels=1,
    augmentation=("crop",),
    epochs=30,
    batch_size=128,
    optimizer="sgd",
    learning_rate=0.05,
    weight_decay=5e-4,
)
METHODS = ("baseline", "fvr_features", "ddc:0", "ddc", "ddc+fvr_features")
TABLE_5 = {"svhn": (77.2, 81.4, None, 93.4, 94.2), "usps": (69.3, 80.6, None, 82.5, 85.2)}
FULL = [
    Experiment(
        f"{data}_to_mnist", SETTINGS.replace(data=data), dict(zip(METHODS, row, strict=True))
    )
    for data, row in TABLE_5.items()
]
QUICK = [
    experiment.make_reduced(model="convnet:8", fraction=0.4, epochs=4, batch_size=32)
    for experiment in FULL
]

if __name__ == "__main__":
    recipe.run_recipe(__doc__, FULL, QUICK)
