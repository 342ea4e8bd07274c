import itertools

import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def write_image():
    """Writes and returns the given pixels, or random noise that differs between calls."""
    seeds = itertools.count()

    def write(path, pixels=None, size=(12, 12), **options):
        if pixels is None:
            pixels = np.random.default_rng(next(seeds)).integers(0, 256, (*size, 3), np.uint8)
        path.parent.mkdir(parents=True, exist_ok=True)
        # PNG content under any suffix keeps pixels exact.
        Image.fromarray(np.asarray(pixels, np.uint8)).save(path, **{"format": "PNG", **options})
        return pixels

    return write


@pytest.fixture
def get_label_names():
    return lambda data, split: [data.class_names[label] for label in split.labels]
