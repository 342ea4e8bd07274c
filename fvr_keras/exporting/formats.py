"""Writes a model for inference: SavedModel, .keras, LiteRT or ONNX."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import keras
from numpy.typing import ArrayLike

from fvr_keras.data.pixel_range import UINT8_RANGE
from fvr_keras.data.resize import Preprocessing
from fvr_keras.exporting import input_specs, verification
from fvr_keras.exporting.keras_file import write_keras
from fvr_keras.exporting.metadata import Metadata, parse_class_names, parse_label_offsets
from fvr_keras.internal import file_io
from fvr_keras.internal.constants import Tensor
from fvr_keras.internal.optional_imports import require_tensorflow

_CONVERTED_SUFFIXES = (".tflite", ".onnx")
_UNSUPPORTED_SUFFIXES = (".h5", ".hdf5", ".pb", ".pt", ".pth")
_SAVED_MODEL_FILES = (
    *("saved_model.pb", "fingerprint.pb", "keras_metadata.pb"),
    *("assets.extra/class_names.json", "assets.extra/label_offsets.json"),
    "assets.extra/preprocessing.json",
    *("variables/variables.index", "variables/variables.data-"),
)


@dataclasses.dataclass(frozen=True)
class ExportReport:
    """The size of an export, and how it performs on the `sample_inputs` of `export`.

    Attributes:
        size_bytes: The total size of its files.
        sample_count: The number of examples in `sample_inputs`.
        latency_seconds: The median time for one example, or None without `sample_inputs`.
        agreement: The fraction of examples (or pixels, or labels) for which the export chooses the
            model's class. None without `sample_inputs` or without the output `probabilities`.
    """

    size_bytes: int
    sample_count: int
    latency_seconds: float | None
    agreement: float | None

    def __str__(self) -> str:
        parts = [f"{self.size_bytes / 1e6:.2f} MB"]
        if self.latency_seconds is not None:
            parts.append(f"{self.latency_seconds * 1000:.1f} ms per example")
        if self.agreement is not None:
            parts.append(
                f"{self.agreement:.1%} agreement with the model on {self.sample_count:,} examples"
            )
        return ", ".join(parts)


def export(
    model: keras.Model,
    path: str | os.PathLike[str],
    class_names: Sequence[str] | None = None,
    *,
    label_offsets: ArrayLike | None = None,
    quantize: Literal["float16", "int8"] | None = None,
    sample_inputs: Any = None,
    preprocessing: Preprocessing | None = None,
    detect_unknown: Callable[[Tensor], dict[str, Tensor]] | None = None,
) -> ExportReport:
    """Writes `model` for inference, without its regularizers and its optimizer.

    An earlier export at `path` is replaced only after the new one is verified on a test batch.

    Args:
        model: A built model.
        path: A file ending in .keras, .tflite or .onnx, or otherwise a SavedModel directory.
        class_names: The name of each class, in order, to store with the model. Defaults to
            `model.class_names`, if the model has that attribute.
        label_offsets: One number per class, added to the logits only to choose the outputs
            `class_indices` and `labels`. The served logits and probabilities do not change.
        quantize: The type in which a .tflite or .onnx file stores its weights.
        sample_inputs: Real examples, structured as the model's inputs. The export is verified and
            timed on these rather than verified on a random batch.
        preprocessing: The steps that convert an image to the model's input. The CLI sets this.
        detect_unknown: Maps the output of the layer named `features` to additional outputs of a
            SavedModel. The CLI sets this.

    Returns:
        The export's size, and with `sample_inputs` its latency and agreement with `model`.

    Example:

    ```python
    fvr.export(fvr.models.create("mlp", 2), "saved_model", class_names=["cat", "dog"])
    ```
    """
    target = Path(path)
    if not model.built:
        raise ValueError(f"Build or call the model before exporting it. Received: {model.name}")
    if class_names is None:
        class_names = getattr(model, "class_names", None)
    metadata = Metadata(
        parse_class_names(class_names),
        parse_label_offsets(label_offsets),
        preprocessing,
        detect_unknown,
    )
    suffix = target.suffix.lower()
    _check_quantize(quantize, target)
    if suffix != ".keras":
        require_tensorflow("This export format")
    if suffix not in (".keras", *_CONVERTED_SUFFIXES):
        _check_saved_model_target(target)
    elif target.is_dir():
        raise ValueError(f"A {target.suffix} export must be a file. Received a directory: {target}")
    tolerance = verification.SAME_KERNELS if suffix == ".keras" else verification.OTHER_KERNELS
    verifier = verification.Verifier(
        verification.QUANTIZED if quantize else tolerance,
        (metadata.get_stored_range() or UINT8_RANGE) if preprocessing else None,
        _parse_samples(model, sample_inputs),
    )
    file_io.remove_abandoned_directories(target.resolve().parent)
    with file_io.replace_atomically(target) as temporary_path:
        if suffix == ".keras":
            measurements = write_keras(model, temporary_path, metadata, verifier)
        elif suffix in _CONVERTED_SUFFIXES:
            from fvr_keras.exporting.converters import write_litert, write_onnx

            write = write_litert if suffix == ".tflite" else write_onnx
            measurements = write(model, temporary_path, metadata, verifier, quantize)
        else:
            measurements = _write_saved_model(model, temporary_path, metadata, verifier)
    size = sum(file.stat().st_size for file in (target, *target.rglob("*")) if file.is_file())
    return ExportReport(size, *measurements)


def _check_quantize(quantize: str | None, target: Path) -> None:
    if quantize not in (None, "float16", "int8"):
        raise ValueError(f'`quantize` must be "float16", "int8" or None. Received: {quantize!r}')
    if quantize and target.suffix.lower() not in _CONVERTED_SUFFIXES:
        raise ValueError(f"`quantize` requires a .tflite or .onnx file. Received: {target}")


def _parse_samples(model: keras.Model, sample_inputs: Any) -> verification.Arrays | None:
    if sample_inputs is None:
        return None
    return verification.parse_sample_inputs(sample_inputs, input_specs.list_input_specs(model))


def _check_saved_model_target(target: Path) -> None:
    if target.suffix.lower() in _UNSUPPORTED_SUFFIXES:
        raise ValueError(
            f"`path` must be a .keras, .tflite or .onnx file, or a directory. Received: {target}"
        )
    if target.is_file():
        raise ValueError(f"A SavedModel must be a directory. Received an existing file: {target}")
    graph_path = target / "saved_model.pb"
    for file in sorted(target.rglob("*")):
        name = file.relative_to(target).as_posix()
        if file.is_dir() and not file.is_symlink():
            continue
        if graph_path.is_file() and (
            name in _SAVED_MODEL_FILES
            or name.startswith(_SAVED_MODEL_FILES[-1])
            or (name == f"assets/{file.name}" and os.fsencode(file.name) in graph_path.read_bytes())
        ):
            continue
        raise ValueError(
            "An existing directory is replaced only if it contains just a SavedModel. "
            f"Received: {target}, which contains {name}"
        )


def _write_saved_model(
    model: keras.Model, path: Path, metadata: Metadata, verifier: verification.Verifier
) -> verification.Measurements:
    from fvr_keras.exporting import image_decoding, signatures

    module = signatures.build_serving_module(model, metadata, is_saved_model=True)
    endpoints = dict.fromkeys(["serving_default", "serve"], module.serve)  # TFSMLayer uses "serve".
    if preprocessing := metadata.preprocessing:
        module.serve_encoded = image_decoding.build_encoded_image_signature(module, preprocessing)
        endpoints["serve_encoded"] = module.serve_encoded
    signatures.save_module(module, path, endpoints)
    with verification.wrap_export_errors("a SavedModel"):
        original = signatures.make_named_input_function(module)
        exported = signatures.make_named_input_function(signatures.load_module(path))
        specs = signatures.list_serving_specs(model)
        measurements = verifier.compare_functions(original, exported, specs)
    for name, text in metadata.serialize_entries().items():
        (path / "assets.extra").mkdir(exist_ok=True)
        (path / "assets.extra" / f"{name}.json").write_text(text)
    return measurements
