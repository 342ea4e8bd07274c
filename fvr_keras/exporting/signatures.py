"""Builds a model's inference graph, with named inputs and outputs, for export."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from fvr_keras.exporting import input_specs, portable_ops
from fvr_keras.exporting.metadata import Metadata
from fvr_keras.internal import outputs, private_keras, tracing
from fvr_keras.internal.constants import Tensor
from fvr_keras.penalty.layer import find_regularizers


def build_serving_module(
    model: keras.Model, metadata: Metadata, is_saved_model: bool = False
) -> tf.Module:
    """Returns a module that holds the model's state and one function, `serve`.

    Args:
        model: A built model.
        metadata: The class names and label offsets, checked against the number of classes.
        is_saved_model: Whether to add the outputs that only a SavedModel has: each example's class
            name, and those of `metadata.detect_unknown`.
    """
    signature = [
        tf.TensorSpec(shape, dtype, name) for name, shape, dtype in list_serving_specs(model)
    ]
    structure = input_specs.get_input_structure(model)

    def serve(*inputs: Tensor) -> dict[str, Tensor]:
        packed_inputs = keras.tree.pack_sequence_as(structure, inputs)
        with portable_ops.use_portable_ops(model):
            result, calls = tracing.trace_inference(model, packed_inputs)
        tensors = keras.tree.flatten(result)
        names = outputs.get_output_names(model, result)
        loss = outputs.get_loss_names(model, result)[0]
        if len(tensors) > 1 or isinstance(result, dict) or not _is_class_scores(tensors[0], loss):
            if metadata.label_offsets is not None:
                raise ValueError(
                    "`label_offsets` requires a model whose only output is class scores. "
                    f"Received: outputs {names} with loss {loss!r}"
                )
            return dict(zip(names, tensors, strict=True))
        axis = outputs.infer_channel_axis([layer for layer, _ in calls], tensors[0].shape.rank)
        is_binary = loss.startswith(("binary", "bce"))
        results = _build_class_outputs(tensors[0], axis, is_binary)
        metadata.check_class_count(tensors[0].shape[axis])
        if metadata.label_offsets is not None:
            results["class_indices"] = _select_classes(results, axis, metadata.label_offsets)
        if is_saved_model and metadata.class_names is not None and tensors[0].shape.rank == 2:
            indices = _select_classes(results, axis, metadata.label_offsets)
            results["labels"] = tf.gather(tf.constant(metadata.class_names), indices)
        if is_saved_model and metadata.detect_unknown:
            results |= metadata.detect_unknown(_find_features(calls))
        return results

    module = tf.Module()
    module.serve = tf.function(serve, input_signature=signature, autograph=False)
    module.serve.get_concrete_function()
    module.state = _list_trackables(model)
    return module


def save_module(module: tf.Module, path: Path, signatures: Mapping[str, Any]) -> None:
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, str(path), dict(signatures), options)


def load_module(path: Path) -> Any:
    """Loads a SavedModel on the CPU, outside the scope of any distribution strategy."""

    def load_on_cpu() -> Any:
        with tf.device("CPU"):
            return tf.saved_model.load(str(path))

    # A strategy's scope is thread-local, and TensorFlow has no public way to leave it.
    with ThreadPoolExecutor(max_workers=1) as executor:
        return executor.submit(load_on_cpu).result()


def make_named_input_function(module: Any) -> Callable[[Mapping[str, Any]], dict[str, Tensor]]:
    """Returns `serve` as a function of its named inputs, in signature order, on the CPU."""

    def serve_on_cpu(inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        with tf.device("CPU"):
            return module.serve(*map(tf.constant, inputs.values()))

    return serve_on_cpu


def list_serving_specs(model: keras.Model) -> list[input_specs.InputSpec]:
    """Returns the model's input specs, for any batch size."""
    specs = input_specs.list_input_specs(model)
    return [spec._replace(shape=(None, *spec.shape[1:])) for spec in specs]


def _find_features(calls: tracing.LayerOutputs) -> Tensor:
    # A nested model may have a layer of the same name, which is called earlier.
    for layer, output in reversed(calls):
        if layer.name == "features":
            return output
    raise ValueError("`detect_unknown` requires a layer named `features`. Received: no such layer")


def _is_class_scores(output: Tensor, loss: str) -> bool:
    return output.dtype.is_floating and output.shape.rank > 1 and not outputs.is_regression(loss)


def _build_class_outputs(output: Tensor, axis: int, is_binary: bool) -> dict[str, Tensor]:
    if tracing.has_output_activation(output):
        named_outputs = {"logits": tracing.find_logits(output), "probabilities": output}
        return {name: tf.cast(x, "float32") for name, x in named_outputs.items() if x is not None}
    logits = tf.cast(output, "float32")
    if is_binary or logits.shape[axis] == 1:
        return {"logits": logits, "probabilities": tf.sigmoid(logits)}
    return {"logits": logits, "probabilities": tf.nn.softmax(logits, axis)}


def _select_classes(
    results: Mapping[str, Tensor], axis: int, label_offsets: list[float] | None
) -> Tensor:
    """Returns the index of the largest logit along `axis`, after adding `label_offsets`."""
    is_single_unit = results["probabilities"].shape[axis] == 1
    if "logits" in results:
        scores = results["logits"]
        if is_single_unit:
            scores = tf.concat([tf.zeros_like(scores), scores], axis)
    else:
        probabilities = results["probabilities"]
        if is_single_unit:
            probabilities = tf.concat([1 - probabilities, probabilities], axis)
        scores = tf.math.log(probabilities)
    if label_offsets is not None:
        shape = [1] * scores.shape.rank
        shape[axis] = len(label_offsets)
        scores += tf.constant(label_offsets, "float32", shape)
    return tf.argmax(scores, axis, output_type="int32")


def _list_trackables(model: keras.Model) -> list[Any]:
    # Tracking the model itself would also save its optimizer, metrics and training functions.
    excluded = {id(variable) for layer in find_regularizers(model) for variable in layer.variables}
    variables = [variable.value for variable in model.variables if id(variable) not in excluded]
    lookup_tables = [
        value
        for layer in private_keras.list_all_layers(model)
        for value in vars(layer).values()
        if isinstance(value, tf.saved_model.experimental.TrackableResource)
    ]
    return [*variables, *lookup_tables]
