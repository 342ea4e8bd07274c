"""Evaluates a finished run on data sets, and predicts on image files."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from fvr_keras.data import leakage, load_held_out
from fvr_keras.data.dataset import Split
from fvr_keras.experiments import mask_files
from fvr_keras.internal import file_io
from fvr_keras.training import evaluation
from fvr_keras.training.data_setup import get_reader_options
from fvr_keras.training.image_prediction import build_prediction, iter_image_outputs
from fvr_keras.training.predictor import Predictor
from fvr_keras.training.run import Run


def evaluate_run(run: Run, data: str | None = None) -> dict[str, Any]:
    """Scores a run on its test split, or on the held-out split of `data`.

    Examples that the run trained or validated on are excluded, and counted in "not_scored".
    """
    is_training_data = data and Path(data).resolve() == Path(run.settings.data).resolve()
    if run.settings.first_classes and is_training_data:
        data = None  # The full data set includes classes that the run was not trained on.
    if data is None:
        test_split = run.dataset().test
    else:
        options = get_reader_options(run.settings, data)
        test_split = load_held_out(data, **run.load_arguments, **options)
    if test_split.task != run.task:
        raise ValueError(f"The run in {run.path} is for {run.task}, and {data} is not.")
    if test_split.inputs.shape[1:] != run.input_shape:
        raise ValueError(
            f"The run in {run.path} takes inputs of shape {run.input_shape}. "
            f"Received: {test_split.inputs.shape[1:]}"
        )
    split = test_split if data is None else _exclude_seen(run, test_split, data)
    scores = evaluation.evaluate_split(Predictor(run.model()), split, run.metric, run.label_offsets)
    summary = scores.summarize_with_interval(run.class_names)
    summary["not_scored"] = len(test_split) - len(split)
    if run.label_offsets is not None:
        summary["label_offsets"] = run.metrics["label_offsets"]
    return summary


def _exclude_seen(run: Run, split: Split, data: str) -> Split:
    try:
        hashes = run.read_split_hashes()
    except (ValueError, OSError) as error:
        is_training_data = Path(data).resolve().name == Path(run.settings.data).name
        if run.decoding.splits_by_content or is_training_data:
            raise
        warnings.warn(f"Training examples cannot be identified: {error}", stacklevel=3)
        return split
    unseen = leakage.exclude_seen_examples(split, hashes["met"], hashes.get("thumbnails"))
    if not len(unseen):
        raise ValueError(
            f"The run in {run.path} trained or validated on all {len(split):,} examples of {data}, "
            "or on their groups, so none is left to score."
        )
    return unseen


def predict_split(model: keras.Model, split: Split) -> tuple[np.ndarray, np.ndarray]:
    """Returns the model's outputs and the labels for all examples of `split`."""
    outputs, labels = zip(*Predictor(model)(split), strict=True)
    return np.concatenate(outputs), np.concatenate(labels)


def predict(
    run: Run,
    paths: Sequence[Path],
    problems: list[str],
    masks: Path | None = None,
    overlays: Path | None = None,
) -> Iterator[dict[str, Any]]:
    """Yields the result of `Run.predict` for each image. Unreadable files go to `problems`.

    For segmentation, each image's mask is written to the directory `masks` and its color overlay
    to the directory `overlays`, if given. The keys "mask" and "overlay" hold the files' paths.
    """
    if (masks or overlays) and not run.task.has_masks:
        raise ValueError(f"Only a segmentation run predicts masks, and {run.path} is not one.")
    mask_paths = mask_files.plan_mask_paths(paths, masks) if masks else {}
    overlay_paths = mask_files.plan_overlay_paths(paths, overlays, mask_paths) if overlays else {}
    for path, outputs in iter_image_outputs(run, paths, problems):
        row, logits = build_prediction(run, path, outputs), outputs["logits"]
        if masks:
            mask_files.write_mask(logits.argmax(axis=-1), run.mask_values, path, mask_paths[path])
            row["mask"] = str(mask_paths[path])
        if overlays:
            mask_files.write_overlay(logits.argmax(axis=-1), run, path, overlay_paths[path])
            row["overlay"] = str(overlay_paths[path])
        yield row


def stream_predictions_to_csv(
    path: Path, rows: Iterable[dict[str, Any]], run: Run
) -> Iterator[dict[str, Any]]:
    """Yields the `rows` of `predict` unchanged, writing each to the CSV file at `path`."""
    flag_names = ["is_unknown"] if run.unknown_detector else []
    with file_io.open_csv_writer(path, ["path", "label", *run.class_names, *flag_names]) as write:
        for row in rows:
            probabilities = [float(f"{p:.6g}") for p in row["probabilities"]]
            write([row["path"], row["label"], *probabilities, *(row[name] for name in flag_names)])
            yield row
