"""Finds the feature map and the logits in a traced call of an image model."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from fvr_keras.internal import outputs, private_keras, tracing
from fvr_keras.internal.constants import Tensor
from fvr_keras.internal.graph import match_path

# These layers output rank-4 tensors inside attention blocks, or padding outside the image.
_NOT_FEATURE_MAPS = (
    keras.layers.Dropout,
    keras.layers.EinsumDense,
    keras.layers.Softmax,
    keras.layers.ZeroPadding2D,
)
_MAX_PREFIX_TOKENS = 8  # Class, distillation and register tokens precede the patch tokens.
_NORM_LAYERS = (keras.layers.LayerNormalization, keras.layers.RMSNormalization)

Grid = tuple[int, int]


@dataclasses.dataclass
class FeatureMapTrace:
    """One traced model call. Logits, maps and gradients are float32 and channels-last."""

    logits: Tensor
    image_size: tuple[int, int]
    _activations: Tensor
    _to_map: Callable[[Tensor], Tensor]

    def get_maps(self) -> Tensor:
        return tf.cast(self._to_map(self._activations), "float32")

    def compute_gradients(self, scores: Tensor) -> Tensor:
        """Returns the gradient of `scores` with respect to the feature map."""
        (gradients,) = tf.gradients(scores, self._activations)
        if gradients is None:
            raise ValueError("The output has no gradient with respect to `layer`. Choose another.")
        return tf.cast(self._to_map(tf.convert_to_tensor(gradients)), "float32")


def find_layer(model: keras.Model, name: str) -> keras.Layer:
    layers = dict(_iter_layer_paths(model))
    return layers[match_path(name, layers)]


def trace_feature_map(
    model: keras.Model, images: Tensor, layer: keras.Layer | None, output: str | None
) -> FeatureMapTrace:
    """Traces `model` and selects the output of `layer`, or the last feature map or token grid."""
    structure = model.input if isinstance(model, keras.Function) else images
    inputs = keras.tree.pack_sequence_as(structure, [images])
    result, calls = tracing.trace_inference(model, inputs)
    scores = _select_output(model, result, output)
    upstream_ops = tracing.find_upstream_ops(scores)
    calls = [(called, tensor) for called, tensor in calls if tensor.op in upstream_ops]
    layers = [called for called, _ in calls]
    _require_image_input(images, calls)
    logits = tracing.find_logits(scores)
    logits = scores if logits is None else logits
    logits = _to_channels_last(logits, outputs.infer_channel_axis(layers, logits.shape.rank))
    size = _get_image_size(images, layers)
    index = _find_layer_index(layer, calls) if layer else _find_last_spatial(calls, logits)
    activations = None if index is None else calls[index][1]
    if any(tensor.shape.rank == 4 for _, tensor in [(None, images), *calls[:2]]):
        reference_size = _get_reference_size(calls, size)
        if layer is None and not _is_spatial(logits, axis=-1):
            tokens = find_last_patch_tokens(calls[index or 0 :], reference_size)
            activations = activations if tokens is None else tokens
        if activations is not None and (grid := infer_token_grid(activations, reference_size)):
            to_map = functools.partial(reshape_tokens_to_map, grid=grid)
            return FeatureMapTrace(logits, size, activations, to_map)
    if index is None:
        raise ValueError("Grad-CAM needs a layer with a height and a width. The model has none.")
    if calls[index][1].shape.rank != 4:
        raise _make_layer_error(calls[index][0])
    axis = outputs.infer_channel_axis(layers[: index + 1], 4)
    to_map = functools.partial(_to_channels_last, axis=axis)
    return FeatureMapTrace(logits, size, activations, to_map)


def _get_reference_size(calls: tracing.LayerOutputs, image_size: Grid) -> Grid:
    """Returns the output size of the last Conv2D (the patch grid of a ViT), or `image_size`."""
    for layer, tensor in reversed(calls):
        if isinstance(layer, keras.layers.Conv2D):
            return _to_channels_last(tensor, outputs.infer_channel_axis([layer], 4)).shape[1:3]
    return image_size


def _require_image_input(images: Tensor, calls: tracing.LayerOutputs) -> None:
    """Raises if the model reshapes non-image inputs, such as audio or flat pixels, to images."""
    first = next((tensor for _, tensor in calls if tensor.shape.rank == 4), None)
    if images.shape.rank == 4 or first is None:
        return
    layer = next(layer for layer, tensor in calls if tensor is first)
    size = tuple(images.shape[1:])
    shape = tuple(first.shape)
    if len(input_shape := (layer.get_build_config() or {}).get("input_shape", ())) == 4:
        shape = tuple(input_shape)
    image_sizes = tf.TensorShape(shape[1:3]), tf.TensorShape(shape[2:])  # Channels last or first.
    if min(size) == 1 or not any(image_size.is_compatible_with(size) for image_size in image_sizes):
        raise ValueError(
            f"Grad-CAM needs images, but the model reshapes inputs of shape {size} to "
            f"{shape[1:]}, so a map would not align with them."
        )


def _select_output(model: keras.Model, result: Any, name: str | None) -> Tensor:
    names = outputs.get_output_names(model, result)
    if name is not None and name not in names:
        raise ValueError(f"`output` must be one of {names}. Received: {name!r}")
    return keras.tree.flatten(result)[0 if name is None else names.index(name)]


def _find_layer_index(layer: keras.Layer, calls: tracing.LayerOutputs) -> int:
    for index, (called, tensor) in reversed(list(enumerate(calls))):
        if called is layer and tensor.shape.rank in (3, 4):
            return index
    raise _make_layer_error(layer)


def _make_layer_error(layer: keras.Layer) -> ValueError:
    return ValueError(
        "`layer` must output a feature map (with a height and a width) that the output depends on. "
        f"Received: {layer.name!r}"
    )


def _find_last_spatial(calls: tracing.LayerOutputs, logits: Tensor) -> int | None:
    layers = [layer for layer, _ in calls]
    end = len(calls)
    if _is_spatial(logits, axis=-1):  # In segmentation, the last convolution outputs logits.
        end = max((i for i, layer in enumerate(layers) if hasattr(layer, "kernel")), default=end)
    for index in reversed(range(end)):
        layer, tensor = calls[index]
        axis = outputs.infer_channel_axis(layers[: index + 1], 4)
        if _is_spatial(tensor, axis) and not isinstance(layer, _NOT_FEATURE_MAPS):
            return index
    return None


def _is_spatial(tensor: Tensor, axis: int) -> bool:
    size = tensor.shape[2:] if axis == 1 else tensor.shape[1:3]
    return tensor.shape.rank == 4 and tuple(size) != (1, 1)


def _get_image_size(images: Tensor, layers: list[keras.Layer]) -> tuple[int, int]:
    shape = tuple(images.shape)
    # The shape test covers a model whose first layer transposes to channels-last.
    if len(shape) == 4 and (
        outputs.infer_channel_axis(layers[::-1], 4) == 1 or shape[1] < 4 < shape[3]
    ):
        return shape[2], shape[3]
    return shape[1], shape[2]


def _to_channels_last(tensor: Tensor, axis: int) -> Tensor:
    return tf.cast(keras.ops.moveaxis(tensor, 1, -1) if axis == 1 else tensor, "float32")


def _iter_layer_paths(parent: keras.Layer) -> Iterator[tuple[str, keras.Layer]]:
    if not isinstance(parent, keras.Model):
        yield from ((layer.name, layer) for layer in private_keras.list_all_layers(parent)[1:])
        return
    for layer in parent.layers:
        yield layer.name, layer
        yield from ((f"{layer.name}/{path}", inner) for path, inner in _iter_layer_paths(layer))


def infer_token_grid(tokens: Tensor, reference_size: Grid) -> Grid | None:
    """Returns the (height, width) of the patch grid with the aspect ratio of `reference_size`."""
    if tokens.shape.rank != 3 or not (count := tokens.shape[1]):
        return None
    for patches in range(count, max(count - _MAX_PREFIX_TOKENS - 1, 3), -1):
        height = round(math.sqrt(patches * reference_size[0] / reference_size[1]))
        if height and patches % height == 0:
            width = patches // height
            if abs(width - height * reference_size[1] / reference_size[0]) < 0.5:
                return height, width
    return None


def reshape_tokens_to_map(tokens: Tensor, grid: Grid) -> Tensor:
    return tf.reshape(tokens[:, -math.prod(grid) :], (-1, *grid, tokens.shape[-1]))


def find_last_patch_tokens(calls: tracing.LayerOutputs, reference_size: Grid) -> Tensor | None:
    """Returns the last patch tokens that affect the output, or None if no token layer has weights.

    These are the inputs of the last attention layer; after it, only the class token may be used.
    """
    tokens = [(layer, x) for layer, x in calls if infer_token_grid(x, reference_size)]
    if not any(layer.weights for layer, _ in tokens):
        return None
    upstream = tracing.find_upstream_ops(calls[-1][1])
    attentions = [op for op in upstream if op.type == "Softmax" and op.outputs[0].shape.rank > 2]
    if attentions:
        last = max(attentions, key=lambda op: len(tracing.find_upstream_ops(op.outputs[0])))
        attention_inputs = tracing.find_upstream_ops(last.outputs[0])
        tokens = [(layer, x) for layer, x in tokens if x.op in attention_inputs] or tokens
        tokens = [(layer, x) for layer, x in tokens if isinstance(layer, _NORM_LAYERS)] or tokens
    return tokens[-1][1]
