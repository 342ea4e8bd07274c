"""Table 6: CIFAR-100 with a fraction of the training labels permuted.

python recipes/label_noise.py    27 runs of 150 epochs. The paper gains 2 to 3 points.
Its scores are high for last-epoch results on noisy labels, so the best epoch is also reported.
"""

from cifar100 import SETTINGS

from fvr_keras.cli import recipe
from fvr_keras.experiments.papers.experiment import Experiment

METHODS = ("baseline", "label_smoothing", "fvr_features")
TABLE_6 = {20: (66.11, 67.92, 69.23), 40: (62.96, 63.30, 65.00), 60: (52.64, 52.26, 54.73)}
FULL = [
    Experiment(
        f"noise_{percent}",
        # The paper does not specify weight_decay, gamma or label_smoothing.
        SETTINGS.replace(label_noise=percent / 100, weight_decay=5e-4, gamma=0.01),
        dict(zip(METHODS, row, strict=True)),
        shows_best_epoch=True,
    )
    for percent, row in TABLE_6.items()
]
QUICK = [
    experiment.make_reduced(
        model="convnet:8", first_classes=10, fraction=0.2, epochs=10, batch_size=32
    )
    for experiment in FULL
]

if __name__ == "__main__":
    recipe.run_recipe(__doc__, FULL, QUICK)
