"""Generates random data in the formats that the commands read."""

from pathlib import Path

import numpy as np
from PIL import Image

Shape = tuple[int, ...]


def generate_examples(
    count: int, shape: Shape, class_count: int, masks: bool
) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(count, *shape), dtype="uint8")
    if masks:
        return images, rng.integers(class_count, size=(count, *shape[:2]), dtype="int32")
    return images, np.arange(count, dtype="int32") % class_count


def write_dataset(
    directory: Path, count: int, shape: Shape, class_count: int, masks: bool = False
) -> str:
    """Writes class directories, or images and masks, and returns the DATA argument."""
    for index, (image, target) in enumerate(
        zip(*generate_examples(count, shape, class_count, masks), strict=True)
    ):
        files = (
            {"images": image, "masks": target.astype("uint8")} if masks else {str(target): image}
        )
        for name, pixels in files.items():
            (directory / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(directory / name / f"{index}.png")
    return str(directory)
