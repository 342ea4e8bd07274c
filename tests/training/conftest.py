import numpy as np
import pytest
from PIL import Image

from fvr_keras.training.settings import Settings


@pytest.fixture(scope="session")
def tiny_settings(images_npz):
    return Settings(images_npz, "mlp:8", epochs=2, batch_size=12, augmentation=("crop", "flip"))


@pytest.fixture(scope="session")
def read_checkpoint():
    """Returns a function that flattens a run's weights, optimizer state and random state."""

    def read_values(directory):
        with np.load(directory / "checkpoint.npz") as stored:
            return np.concatenate([stored[k].ravel() for k in stored if k != "history"])

    return read_values


@pytest.fixture
def segmentation_directory(tmp_path):
    random = np.random.default_rng(0)
    for kind in ("images", "masks"):
        (tmp_path / "street" / kind).mkdir(parents=True)
    for index in range(14):
        mask = random.choice([0, 1, 2, 255], (8, 8)).astype("uint8")
        mask[: index % 8] = 255  # Replicas get different numbers of labeled pixels.
        image = random.integers(0, 255, (8, 8, 3), "uint8")
        Image.fromarray(image).save(tmp_path / f"street/images/{index}.png")
        Image.fromarray(mask).save(tmp_path / f"street/masks/{index}.png")
    return str(tmp_path / "street")
