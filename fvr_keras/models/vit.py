"""The vision transformers ViT and DINOv2, built from standard Keras layers."""

import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from fvr_keras.models.blocks import Tensor, mark_feature_map

_EPSILON = 1e-6


@dataclasses.dataclass(frozen=True)
class Transformer:
    """A transformer body whose features are the class token.

    Attributes:
        scales: DINOv2's constant LayerScale factors, one per attention and MLP output.
    """

    patch: int
    width: int
    depth: int
    heads: int
    hidden: int
    scales: Sequence[np.ndarray] = ()

    def __call__(self, images: Tensor, returns_patches: bool = False) -> Tensor:
        """Returns the class token as `features`, or the final patch tokens as `feature_map`.

        The patch tokens have the shape (batch, height // patch, width // patch, channels).
        """
        patches = layers.Conv2D(self.width, self.patch, self.patch, name="patches")(images)
        grid = patches.shape[1:3]
        x = layers.ZeroPadding1D((1, 0))(layers.Reshape((-1, self.width))(patches))
        # The class token and position embeddings are the kernel of a Dense with constant input 1.
        embeddings = layers.Dense(x.shape[1] * self.width, use_bias=False, name="positions")
        x += layers.Reshape(x.shape[1:])(embeddings(ops.ones_like(x[:, :1, 0])))
        for index in range(self.depth):
            keeps_patches = returns_patches or index < self.depth - 1
            x = self._apply_block(x, index, grid, keeps_patches)
        x = layers.LayerNormalization(epsilon=_EPSILON, name="last_norm")(x)
        if returns_patches:
            return mark_feature_map(layers.Reshape((*grid, self.width))(x[:, 1:]))
        return layers.Flatten(name="features")(x)

    def _apply_block(
        self, x: Tensor, index: int, grid: tuple[int, int], keeps_patches: bool
    ) -> Tensor:
        name = f"block{index + 1}"
        query = y = layers.LayerNormalization(epsilon=_EPSILON, name=f"{name}_norm1")(x)
        if not keeps_patches:  # Only the class token is needed after this attention.
            x, query = x[:, :1], y[:, :1]
            patches = mark_feature_map(layers.Reshape((*grid, self.width))(y[:, 1:]))
            y = ops.concatenate([query, layers.Reshape((-1, self.width))(patches)], axis=1)
        head_dim = self.width // self.heads
        y = layers.MultiHeadAttention(self.heads, head_dim, name=f"{name}_attention")(query, y)
        x += self._apply_layer_scale(y, 2 * index)
        y = layers.LayerNormalization(epsilon=_EPSILON, name=f"{name}_norm2")(x)
        y = layers.Dense(self.hidden, "gelu", name=f"{name}_dense1")(y)
        y = layers.Dense(self.width, name=f"{name}_dense2")(y)
        return x + self._apply_layer_scale(y, 2 * index + 1)

    def _apply_layer_scale(self, x: Tensor, index: int) -> Tensor:
        return layers.Rescaling(self.scales[index].tolist())(x) if self.scales else x


DINOV2_SMALL = Transformer(patch=14, width=384, depth=12, heads=6, hidden=1536)


def convert_backbone(backbone: Any) -> Callable[..., Tensor]:
    """Returns a body with the weights of keras-hub's DINOv2 or ViT, for images of any size.

    The body takes the arguments of `Transformer.__call__`.

    The original backbone needs keras-hub to load, and resamples its position embeddings on saving.
    """
    config = backbone.get_config()
    if config.get("use_swiglu_ffn") or config.get("num_register_tokens"):
        raise ValueError("A DINOv2 preset must have neither register tokens nor SwiGLU.")
    values = {weight.path: weight.numpy() for weight in backbone.weights}

    def extract_weights(*suffixes: str) -> list[np.ndarray]:
        return [values.pop(path) for path in list(values) if path.endswith(suffixes)]

    extract_weights("mask_token", "interpolated_position_embeddings")
    class_token, positions = extract_weights(
        "cls_token", "class_token", "position_embeddings", "/embeddings"
    )
    scales = extract_weights("lambda1")
    width = config["hidden_dim"]
    hidden = config.get("intermediate_dim") or config["mlp_dim"]
    patch = int(np.ravel(config["patch_size"])[0])
    body = Transformer(patch, width, config["num_layers"], config["num_heads"], hidden, scales)

    def build_body(images: Tensor, returns_patches: bool = False) -> Tensor:
        features = body(images, returns_patches)
        grid = tuple(side // patch for side in images.shape[1:3])
        embeddings = _resize_position_embeddings(positions.reshape(-1, width), grid)
        embeddings[0] += class_token.ravel()
        kernel, bias, *remaining = values.values()
        stem_weights = {"patches": [kernel, bias], "positions": [embeddings.reshape(1, -1)]}
        for layer in keras.Model(images, features).layers:
            if layer.name in stem_weights:
                layer.set_weights(stem_weights[layer.name])
            else:
                layer.set_weights([remaining.pop(0) for _ in layer.weights])
        return features

    return build_body


def _resize_position_embeddings(positions: np.ndarray, grid: tuple[int, ...]) -> np.ndarray:
    side = math.isqrt(len(positions) - 1)
    patches = ops.image.resize(positions[1:].reshape(side, side, -1), grid, "bicubic")
    return np.concatenate([positions[:1], np.reshape(patches, (-1, positions.shape[1]))])


def count_blocks(network: keras.Model) -> int:
    """Returns the number of transformer blocks, or 1 for a convolutional backbone."""
    blocks = [layer for layer in network.layers if re.fullmatch(r"block\d+_attention", layer.name)]
    return len(blocks) or 1


def get_block_input(network: keras.Model, number: int) -> Tensor:
    """Returns the symbolic tokens that enter the 1-based block `number`, class token first.

    `keras.Model(tokens, network.output)` is the rest of the network, and shares its weights.
    """
    return network.get_layer(f"block{number}_norm1").input


def get_last_blocks_input(network: keras.Model, blocks: int) -> Tensor:
    """Returns the symbolic tokens that enter the last `blocks` blocks, or else the first."""
    return get_block_input(network, _get_first_block_number(network, blocks))


def apply_last_blocks(network: keras.Model, blocks: int, tokens: Tensor) -> Tensor:
    """Applies the layers of a classifier from its last `blocks` blocks on to symbolic `tokens`.

    The layers are shared, and `tokens` may hold any number of patches.
    """
    last_blocks = keras.Model(get_last_blocks_input(network, blocks), network.output)
    outputs = []

    def call_unless_reshape(layer: keras.Operation, *args: Any, **kwargs: Any) -> Tensor:
        # Only `feature_map` needs the patches as a grid.
        outputs.append(args[0] if isinstance(layer, layers.Reshape) else layer(*args, **kwargs))
        return outputs[-1]

    # The returned model is a copy of the graph, and so disconnected from the source of `tokens`.
    keras.models.clone_model(
        last_blocks, tokens, clone_function=lambda layer: layer, call_function=call_unless_reshape
    )
    return outputs[-1]


def freeze_except_last_blocks(network: keras.Model, blocks: int) -> None:
    """Freezes all layers before the last `blocks` transformer blocks."""
    if count_blocks(network) > 1:
        first_trainable = network.get_layer(
            f"block{_get_first_block_number(network, blocks)}_norm1"
        )
        for layer in network.layers[: network.layers.index(first_trainable)]:
            layer.trainable = False


def _get_first_block_number(network: keras.Model, last_block_count: int) -> int:
    return max(count_blocks(network) - last_block_count, 0) + 1
