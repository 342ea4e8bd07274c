"""Converts a model's TensorFlow graph to LiteRT or ONNX."""

import contextlib
import logging
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from fvr_keras.exporting import signatures, verification
from fvr_keras.exporting.metadata import Metadata
from fvr_keras.internal import optional_imports, private_keras

_ONNX_OPSET = 17


def write_litert(
    model: keras.Model,
    path: Path,
    metadata: Metadata,
    verifier: verification.Verifier,
    quantize: str | None,
) -> verification.Measurements:
    with tempfile.TemporaryDirectory(dir=path.parent) as directory, _disable_mixed_precision(model):
        module = signatures.build_serving_module(model, metadata)
        signatures.save_module(module, Path(directory), {"serving_default": module.serve})
        with _wrap_conversion_errors("LiteRT", quantize):
            converter = tf.lite.TFLiteConverter.from_saved_model(directory)
            if quantize:  # Without a target type, this is dynamic-range int8 quantization.
                converter.optimizations = [tf.lite.Optimize.DEFAULT]
            if quantize == "float16":
                converter.target_spec.supported_types = [tf.float16]
            content = converter.convert()
            with warnings.catch_warnings(action="ignore"):  # tf.lite.Interpreter is deprecated.
                runner = tf.lite.Interpreter(model_content=content).get_signature_runner()
            measurements = verifier.compare_functions(
                signatures.make_named_input_function(module),
                lambda inputs: runner(**inputs),
                signatures.list_serving_specs(model),
            )
    path.write_bytes(content)
    metadata.append_to_archive(path)  # LiteRT's associated-files convention.
    return measurements


def write_onnx(
    model: keras.Model,
    path: Path,
    metadata: Metadata,
    verifier: verification.Verifier,
    quantize: str | None,
) -> verification.Measurements:
    tf2onnx = optional_imports.import_optional("tf2onnx", "onnx")
    runtime = optional_imports.import_optional("onnxruntime", "onnx")
    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
    with _disable_mixed_precision(model):
        module = signatures.build_serving_module(model, metadata)
    with _wrap_conversion_errors("ONNX", quantize):
        proto, _ = tf2onnx.convert.from_function(
            module.serve,
            module.serve.input_signature,
            opset=_ONNX_OPSET,
            custom_op_handlers={"Erfc": (_convert_erfc, [])},
        )
        _embed_captured_tensors(proto.graph, module.serve)
        _round_up_resize_scales(proto.graph)
        if quantize:
            proto = _quantize_onnx(proto, quantize, path)
        for name, text in metadata.serialize_entries().items():
            proto.metadata_props.add(key=name, value=text)
        content = proto.SerializeToString()
        session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
        outputs = [output.name for output in session.get_outputs()]
        measurements = verifier.compare_functions(
            signatures.make_named_input_function(module),
            lambda inputs: dict(zip(outputs, session.run(outputs, inputs), strict=True)),
            signatures.list_serving_specs(model),
        )
    path.write_bytes(content)
    return measurements


def _wrap_conversion_errors(
    format_name: str, quantize: str | None
) -> contextlib.AbstractContextManager[None]:
    if quantize is None:
        return verification.wrap_export_errors(format_name)
    advice = "choose another format or `quantize` value"
    return verification.wrap_export_errors(f"{format_name} in {quantize}", advice)


def _quantize_onnx(proto: Any, quantize: str, path: Path) -> Any:
    """Returns the quantized model, with float32 inputs and outputs. Overwrites `path`."""
    import onnx
    from onnxruntime.quantization import quant_pre_process, quantize_dynamic
    from onnxruntime.transformers.float16 import convert_float_to_float16

    if quantize == "float16":
        return convert_float_to_float16(proto, keep_io_types=True)
    onnx.save(proto, path)
    quant_pre_process(path, path, skip_symbolic_shape=True)
    quantize_dynamic(path, path, per_channel=True)
    return onnx.load(path)


def _convert_erfc(graph: Any, node: Any, *_: Any) -> None:
    """Converts Erfc, which exact GELU uses and tf2onnx does not support, to 1 - Erf."""
    one = graph.make_const(f"{node.name}_one", np.ones((), np.float32))
    erf = graph.make_node("Erf", node.input)
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], erf.output[0]])


def _round_up_resize_scales(graph: Any) -> None:
    """Raises the float32 scales of each Resize by one step, so that no output side is truncated."""
    onnx = optional_imports.import_optional("onnx", "onnx")
    names = {node.input[2] for node in graph.node if node.op_type == "Resize"}
    for tensor in (tensor for tensor in graph.initializer if tensor.name in names):
        scales = onnx.numpy_helper.to_array(tensor)
        scales = np.where(scales % 1, np.nextafter(scales, np.float32(np.inf)), scales)
        tensor.CopyFrom(onnx.numpy_helper.from_array(scales, tensor.name))


def _embed_captured_tensors(graph: Any, serve: Any) -> None:
    """Converts captured tensors, such as a Normalization mean, from graph inputs to constants."""
    onnx = optional_imports.import_optional("onnx", "onnx")
    function_graph = serve.get_concrete_function().graph
    captures = {tensor.name: value for value, tensor in function_graph.captures}
    for graph_input in [x for x in graph.input if x.name in captures]:
        graph.input.remove(graph_input)
        name = graph_input.name
        if any(name in node.input for node in graph.node):
            graph.initializer.append(onnx.numpy_helper.from_array(captures[name].numpy(), name))


@contextlib.contextmanager
def _disable_mixed_precision(model: keras.Model) -> Iterator[None]:
    # LiteRT and ONNX Runtime lack many half-precision kernels.
    policies = {layer: layer.dtype_policy for layer in private_keras.list_all_layers(model)}
    mixed_layers = [layer for layer, policy in policies.items() if policy.name.startswith("mixed_")]
    try:
        for layer in mixed_layers:
            layer.dtype_policy = "float32"
        yield
    finally:
        for layer in mixed_layers:
            layer.dtype_policy = policies[layer]
