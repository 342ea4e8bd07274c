"""Predicts on image files with a finished run's model."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import softmax

from fvr_keras.data.cache import EncodedFiles
from fvr_keras.data.images import Images, read_images
from fvr_keras.internal.constants import MIN_INFERENCE_BATCH_SIZE
from fvr_keras.training.label_offsets import select_labels
from fvr_keras.training.predictor import select_inference_batch_size

if TYPE_CHECKING:
    from fvr_keras.training.run import Run


def read_run_images(run: Run, paths: Sequence[Path]) -> np.ndarray:
    """Reads image files with the run's evaluation preprocessing."""
    return read_images(paths, _get_image_shape(run), run.task.has_masks, run.decoding)


def iter_image_outputs(
    run: Run, paths: Sequence[Path], problems: list[str]
) -> Iterator[tuple[Path, dict[str, np.ndarray]]]:
    """Yields each readable image with the outputs of `run.prediction_model` and its detector.

    Read errors are appended to `problems`.
    """
    shape, model, detector = _get_image_shape(run), run.prediction_model, run.unknown_detector
    batch_size = select_inference_batch_size(model, shape)
    for start in range(0, len(paths), batch_size):
        batch = paths[start : start + batch_size]
        images = Images(EncodedFiles.from_paths(batch), shape, run.task.has_masks, run.decoding)
        problems += images.cache.scan_result.problems
        if rows := np.flatnonzero(np.isfinite(images.cache.scan_result.aspect_ratios)).tolist():
            padded_rows = np.resize(rows, max(len(rows), MIN_INFERENCE_BATCH_SIZE))
            outputs = model.predict_on_batch(images[padded_rows].astype("float32"))
            if detector:
                outputs["is_unknown"] = np.asarray(detector(outputs["features"])["is_unknown"])
            for index, row in enumerate(rows):
                yield batch[row], {name: values[index] for name, values in outputs.items()}


def iter_image_logits(
    run: Run, paths: Sequence[Path], problems: list[str]
) -> Iterator[tuple[Path, np.ndarray]]:
    for path, outputs in iter_image_outputs(run, paths, problems):
        yield path, outputs["logits"]


def build_prediction(run: Run, path: Path, outputs: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Returns an image's entry in `Run.predict`. A mask's probabilities are averaged."""
    logits = outputs["logits"]
    per_pixel = softmax(logits, axis=-1).reshape(-1, logits.shape[-1])
    probabilities = per_pixel.mean(axis=0, dtype=float)
    scores = probabilities if run.task.has_masks else logits
    label = run.class_names[select_labels(scores, run.label_offsets)]
    return {
        "path": str(path),
        "label": label,
        "probabilities": probabilities.tolist(),
        "is_unknown": bool(outputs["is_unknown"]) if "is_unknown" in outputs else None,
    }


def _get_image_shape(run: Run) -> tuple[int, ...]:
    if len(run.input_shape) != 3:
        raise ValueError(f"The run in {run.path} takes vectors, not images.")
    return run.input_shape
