"""Two small built-in data sets that need no download."""

import numpy as np

from fvr_keras.data.dataset import Split
from fvr_keras.data.source import DIGIT_NAMES, Source
from fvr_keras.data.splits import hold_out


def load_digits() -> Source:
    """Returns scikit-learn's 1,797 digits of 8x8 pixels, with half as the test split."""
    from sklearn.datasets import load_digits

    bunch = load_digits()
    pixels = np.rint(bunch.images[..., None] * (255 / 16)).astype(np.uint8)
    train, test = hold_out(Split.whole(pixels, bunch.target), 0.5, seed=0)
    return Source("digits", DIGIT_NAMES, {"train": train, "test": test})


def generate_moons() -> Source:
    """Returns 150 centered two-moons points; the test split is those rotated by 30 degrees."""
    from sklearn.datasets import make_moons

    points, labels = make_moons(150, noise=0.1, random_state=0)
    points -= (0.5, 0.25)
    cos, sin = np.cos(np.radians(30)), np.sin(np.radians(30))
    rotated = points @ np.array([[cos, sin], [-sin, cos]])
    train, test = (Split.whole(x.astype(np.float32), labels) for x in (points, rotated))
    return Source("moons", ("upper", "lower"), {"train": train, "test": test})
