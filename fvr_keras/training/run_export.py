"""Exports a run's network so that it accepts the pixel values of the stored data."""

import os
from pathlib import Path
from typing import Literal

import keras
import numpy as np

from fvr_keras import exporting
from fvr_keras.data.resize import Preprocessing
from fvr_keras.exporting.formats import ExportReport
from fvr_keras.training.run import CONFIG_FILE, METRICS_FILE, PIXEL_RANGE_LAYER, Run
from fvr_keras.training.unknown_detector import UnknownDetector

_MODEL_NAMES = ("model.keras", "saved_model")
_MAX_SAMPLE_INPUTS = 200


def export_run(
    run: Run,
    network: keras.Model,
    path: str | os.PathLike[str],
    label_offsets: np.ndarray | None,
    detector: UnknownDetector | None,
    quantize: Literal["float16", "int8"] | None = None,
) -> ExportReport:
    """Exports `network`, preceded by a rescaling to 0-255 if the data has another range.

    A quantized export is verified on the run's validation examples, or else its training examples.
    """
    pixel_range = run.decoding.levels
    if pixel_range and pixel_range.is_standard:
        pixel_range = None
    if pixel_range:
        inputs = keras.Input(network.input_shape[1:], name="inputs")
        x = keras.layers.Rescaling(1, -pixel_range.black, name=PIXEL_RANGE_LAYER)(inputs)
        x = keras.layers.ReLU(max_value=255)(keras.layers.Rescaling(255 / pixel_range.span)(x))
        network = keras.Model(inputs, network(x), name=f"{network.name}_on_stored_values")
    has_image_inputs = len(run.input_shape) == 3 and run.input_shape[2] in (1, 3)
    preprocessing = None
    if has_image_inputs:
        preprocessing = Preprocessing(run.input_shape, run.task.has_masks, run.decoding.levels)
    sample_inputs = None
    if quantize:
        dataset = run.dataset()
        split = (dataset.validation or dataset.train).sample(_MAX_SAMPLE_INPUTS)
        sample_inputs = split.read(slice(None))[0].astype("float32")
        if pixel_range:
            sample_inputs = pixel_range.black + sample_inputs * (pixel_range.span / 255)
    return exporting.export(
        network,
        path,
        run.class_names,
        label_offsets=label_offsets,
        preprocessing=preprocessing,
        detect_unknown=detector,
        quantize=quantize,
        sample_inputs=sample_inputs,
    )


def check_export_path(run: Run, path: Path) -> None:
    """Raises if `path` is the stored model of a run other than `run`."""
    directory = path.resolve().parent
    is_run = (directory / CONFIG_FILE).is_file() and (directory / METRICS_FILE).is_file()
    if is_run and path.resolve().name in _MODEL_NAMES and not directory.samefile(run.path):
        raise FileExistsError(f"{path} is the model of another run. Choose another path.")


def get_next_version_directory(directory: Path) -> Path:
    """Returns the subdirectory for the next TensorFlow Serving version."""
    if (
        directory.suffix in (".keras", ".tflite", ".onnx")
        or (directory / "saved_model.pb").exists()
    ):
        raise ValueError(f"Versions are SavedModels in their own directory. Received: {directory}")
    numbers = [int(path.name) for path in directory.glob("*") if path.name.isdecimal()]
    return directory / str(max(numbers, default=0) + 1)
