"""Grad-CAM figures for image files, with one row per run."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.special import softmax

from fvr_keras.gradcam import GradCAM, Method
from fvr_keras.overlays import draw_grid, overlay
from fvr_keras.training.image_prediction import read_run_images
from fvr_keras.training.label_offsets import select_labels
from fvr_keras.training.run import Run

MAX_IMAGES = 64


def draw_gradcam_maps(
    runs: Mapping[str, Run],
    paths: Sequence[Path],
    layer: str | None = None,
    method: Method = "gradcam",
    label: str | None = None,
) -> Figure:
    """Draws the maps for class `label`, or by default for the class that the last run predicts."""
    if len(paths) > MAX_IMAGES:
        raise ValueError(f"A figure takes at most {MAX_IMAGES} images. Received: {len(paths)}")
    *_, last_run = runs.values()
    if label is not None and label not in last_run.class_names:
        raise ValueError(f"The class must be one of {last_run.class_names}. Received: {label!r}")
    images = _read_images(runs, paths)
    models = {title: run.model() for title, run in runs.items()}
    *_, model = models.values()
    logits = model.predict(images, verbose=0)
    # The shape is (images, pixels, classes); a classifier has one pixel.
    probabilities = softmax(logits, axis=-1).reshape(len(paths), -1, logits.shape[-1])
    predicted = select_labels(logits, last_run.label_offsets).reshape(len(paths), -1)
    classes = [int(np.bincount(pixels).argmax()) for pixels in predicted]
    if label is not None:
        classes = [last_run.class_names.index(label)] * len(paths)
    titles = [
        f"{path.name}\n{last_run.class_names[index]} {pixels[:, index].mean():.0%}"
        for path, index, pixels in zip(paths, classes, probabilities, strict=True)
    ]
    rows = {
        title: overlay(images, GradCAM(model, layer, method)(images, classes))
        for title, model in models.items()
    }
    return draw_grid({"": images, **rows}, titles)


def draw_top_channels(
    runs: Mapping[str, Run], paths: Sequence[Path], layer: str | None = None
) -> Figure:
    """Draws the five channels with the highest mean activation, as in the paper's Figure 3."""
    if len(paths) != 1:
        raise ValueError(f"Channels are drawn for one image. Received: {len(paths)}")
    return draw_channel_grid(runs, _read_images(runs, paths)[0], layer)


def draw_channel_grid(
    runs: Mapping[str, Run], image: np.ndarray, layer: str | None = None
) -> Figure:
    rows = {
        title: [image, *overlay(image, GradCAM(run.model(), layer).top_channels(image[None])[0])]
        for title, run in runs.items()
    }
    return draw_grid(rows, ["image", *(f"rank {rank}" for rank in range(1, 6))])


def _read_images(runs: Mapping[str, Run], paths: Sequence[Path]) -> np.ndarray:
    if len({(run.input_shape, run.class_names) for run in runs.values()}) > 1:
        raise ValueError("Runs in one figure must have the same input shape and classes.")
    return read_run_images(next(iter(runs.values())), paths)
