"""Networks from keras-hub and keras.applications, with the preprocessing their weights expect."""

import collections
import functools
import random
import re
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from fvr_keras.internal.constants import DINOV2, DINOV2_PRESET
from fvr_keras.internal.optional_imports import import_optional
from fvr_keras.models import presets, vgg, vit
from fvr_keras.models.blocks import BATCH_NORM_MOMENTUM, Tensor, pool_features
from fvr_keras.models.network import Network

IMAGENET_CLASSES = 1000
IMAGENET_SHAPE = (224, 224, 3)
INCEPTION_SHAPE = (299, 299, 3)
INCEPTION_MIN_SIDE = 75
ANY_PRESET = "keras_hub"

_UNIT_RANGE_STATISTICS = (127.5, 127.5**2)  # Maps pixels to [-1, 1].
_RESNETS = {  # default preset, block type, depths
    "resnet18": ("hf://timm/resnet18.a1_in1k", "basic_block", [2, 2, 2, 2]),
    "resnet50": ("hf://timm/resnet50.a1_in1k", "bottleneck_block", [3, 4, 6, 3]),
}
_TRANSFORMERS = ("DINOV2Backbone", "ViTBackbone")
_IMAGENET_NAMES = (DINOV2, *_RESNETS, "mobilenet_v2", "vgg16", "inception_v3")


def load_pretrained(name: str, weights: str, num_classes: int) -> Network:
    """Loads `weights` ("imagenet" or a keras-hub preset) for the model `name`, once per process."""
    # Loading draws initializer seeds. A seeded model must not depend on whether the cache was hit.
    random_state = random.getstate()
    try:
        return _load_network(name, weights, num_classes == IMAGENET_CLASSES)
    finally:
        random.setstate(random_state)


@functools.cache
def _load_network(name: str, weights: str, keep_head: bool) -> Network:
    """Returns a network whose `body` creates new layers on every call, so models share no state."""
    if name in _RESNETS:
        preset = _RESNETS[name][0] if weights == "imagenet" else weights
        return _load_preset(name, preset, keep_head)
    if name == DINOV2:
        return _load_preset(name, DINOV2_PRESET if weights == "imagenet" else weights, False)
    if name == ANY_PRESET and weights != "imagenet":
        return _load_preset(name, weights, keep_head)
    if name not in _IMAGENET_NAMES or weights != "imagenet":
        raise ValueError(
            f"'imagenet' weights exist for {', '.join(_IMAGENET_NAMES)}. A keras-hub preset "
            f"requires the model {', '.join(_RESNETS)} or {ANY_PRESET}. "
            f"Received: weights {weights!r} for {name}"
        )
    return _load_vgg16(keep_head) if name == "vgg16" else _load_application(name, keep_head)


def extract_backbone_features(x: Tensor, backbone: keras.Model) -> Tensor:
    """Applies `backbone` as a nested Functional model, and pools its output."""
    # A Functional model can be loaded without the library that defines the backbone's class.
    model = keras.Model(backbone.inputs[0], backbone.outputs[0], name="backbone")
    counts: collections.Counter[str] = collections.Counter()
    for layer in model.layers:
        # Automatic names end in a number that depends on what the process has built before.
        base_name = re.sub(r"_\d+$", "", layer.name)
        if base_name.replace("_", "") == type(layer).__name__.lower():
            counts[base_name] += 1
            layer.name = f"{base_name}_{counts[base_name]}"
    _set_batch_norm_momentum(model)
    return pool_features(model(x))


def build_inception_v3(x: Tensor) -> Tensor:
    """InceptionV3 with random weights."""
    backbone = keras.applications.InceptionV3(
        include_top=False, weights=None, input_shape=x.shape[1:]
    )
    return extract_backbone_features(x, backbone)


def _set_batch_norm_momentum(model: keras.Model) -> None:
    """Lowers the momentum: at 0.99 or 0.999, a short run ends with stale moving statistics."""
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = BATCH_NORM_MOMENTUM
        elif isinstance(layer, keras.Model):
            _set_batch_norm_momentum(layer)


def _load_preset(name: str, preset: str, keep_head: bool) -> Network:
    hub = import_optional("keras_hub", "vision")
    local_preset = presets.download_preset(preset)
    try:
        backbone = hub.models.Backbone.from_preset(local_preset, dtype="float32")
    except Exception as error:  # Parser errors do not name the file that they read.
        raise ValueError(
            f"Cannot load the preset {local_preset}: {type(error).__name__}: {error}"
        ) from error
    _check_backbone(backbone, name, preset)
    try:
        converter = hub.layers.ImageConverter.from_preset(local_preset)
    except FileNotFoundError:  # A preset that was saved from a bare backbone.
        converter = None
    statistics = presets.read_normalization(local_preset, converter, type(backbone).__name__)
    if type(backbone).__name__ in _TRANSFORMERS:
        transformer = vit.convert_backbone(backbone)
        return Network(transformer, IMAGENET_SHAPE, 32, pretraining_statistics=statistics)
    head_weights = None
    if keep_head:
        classifier = hub.models.ImageClassifier.from_preset(local_preset, preprocessor=None)
        backbone, head_weights = classifier.backbone, _get_head_weights(classifier, preset)
    create_backbone, weights = _make_layer_factory(backbone), backbone.get_weights()

    def build_body(x: Tensor) -> Tensor:
        new_backbone = create_backbone()
        new_backbone.set_weights(weights)
        return extract_backbone_features(x, new_backbone)

    return Network(
        build_body,
        (*converter.image_size, 3) if converter and converter.image_size else IMAGENET_SHAPE,
        min_side=32,
        pretraining_statistics=statistics,
        head_weights=head_weights,
    )


def _make_layer_factory(layer: keras.Layer) -> Callable[[], keras.Layer]:
    """Returns a constructor of layers configured like `layer`, under the global dtype policy."""
    return functools.partial(type(layer).from_config, layer.get_config() | {"dtype": None})


def _make_layer_function(layer: keras.Layer) -> Callable[[Tensor], Tensor]:
    """Returns a function that applies a new copy of `layer` to a symbolic tensor."""
    create_layer, weights = _make_layer_factory(layer), layer.get_weights()

    def apply_layer(x: Tensor) -> Tensor:
        new_layer = create_layer()
        outputs = new_layer(x)
        new_layer.set_weights(weights)
        return outputs

    return apply_layer


def _check_backbone(backbone: Any, name: str, preset: str) -> None:
    is_transformer = type(backbone).__name__ in _TRANSFORMERS
    if name == DINOV2 and getattr(backbone, "hidden_dim", 0) != vit.DINOV2_SMALL.width:
        raise ValueError(
            f"The preset for {name} must be a DINOv2-small; the model {ANY_PRESET} takes any "
            f"preset. Received: {preset!r}"
        )
    ranks = [len(tensor.shape) for tensor in backbone.inputs + backbone.outputs]
    if ranks != [4, 4] and not is_transformer:
        raise ValueError(
            "A preset must be a ViT or a DINOv2, or map images to one spatial feature map. "
            f"Received: {preset!r}, a {type(backbone).__name__}"
        )
    config = backbone.get_config()
    architecture = (config.get("block_type"), list(config.get("stackwise_num_blocks", ())))
    if name in _RESNETS and architecture != _RESNETS[name][1:]:
        raise ValueError(
            f"The preset for {name} must be a {name}; the model {ANY_PRESET} takes any preset. "
            f"Received: {preset!r}"
        )


def _get_head_weights(classifier: Any, preset: str) -> list[np.ndarray]:
    head = [
        layer for layer in classifier.layers if layer.weights and layer is not classifier.backbone
    ]
    is_linear = len(head) == 1 and getattr(head[0], "units", None) == IMAGENET_CLASSES
    if not is_linear or getattr(classifier, "pooling", None) != "avg":
        raise ValueError(
            f"With {IMAGENET_CLASSES} classes the preset's head is kept, so it must be average "
            f"pooling and one dense layer of that size. Received: {preset!r}"
        )
    return head[0].get_weights()


def _load_application(name: str, keep_head: bool) -> Network:
    application, shape, min_side = {
        "mobilenet_v2": (keras.applications.MobileNetV2, IMAGENET_SHAPE, 32),
        "inception_v3": (keras.applications.InceptionV3, INCEPTION_SHAPE, INCEPTION_MIN_SIDE),
    }[name]
    # A model with its head has a fixed input size, so only its weights are used.
    source_model = application(include_top=keep_head, weights="imagenet", input_shape=shape)
    weights = source_model.get_weights()

    def build_body(x: Tensor) -> Tensor:
        backbone = application(include_top=False, weights=None, input_shape=x.shape[1:])
        backbone.set_weights(weights[: len(backbone.weights)])
        return extract_backbone_features(x, backbone)

    head_weights = weights[-2:] if keep_head else None
    return Network(
        build_body,
        shape,
        min_side,
        pretraining_statistics=_UNIT_RANGE_STATISTICS,
        head_weights=head_weights,
    )


def _load_vgg16(keep_head: bool) -> Network:
    source_layers = keras.applications.VGG16(weights="imagenet").layers
    *convolutions, _, _, hidden, features = map(_make_layer_function, source_layers[1:-1])

    def build_body(x: Tensor) -> Tensor:
        x = ops.flip(x, axis=-1)  # The weights were trained on BGR.
        for layer in convolutions:
            x = layer(x)
        x = layers.Dropout(vgg.DROPOUT, name="hidden_dropout")(hidden(vgg.pool_and_flatten(x, 7)))
        return layers.Identity(name="features")(features(x))

    return Network(
        build_body,
        IMAGENET_SHAPE,
        min_side=32,
        dropout=vgg.DROPOUT,
        pretraining_statistics=((123.68, 116.779, 103.939), 1.0),
        head_weights=source_layers[-1].get_weights() if keep_head else None,
    )
