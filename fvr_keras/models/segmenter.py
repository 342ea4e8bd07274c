"""A segmentation model: a DINOv2 backbone and a small convolutional decoder."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable

from keras import layers

from fvr_keras.internal.constants import DINOV2_PRESET
from fvr_keras.models import pretrained, vit
from fvr_keras.models.blocks import (
    Tensor,
    apply_batch_norm,
    apply_conv_norm,
    apply_conv_norm_relu,
    apply_relu,
)
from fvr_keras.models.enet import apply_segmentation_head
from fvr_keras.models.network import Network

NAME = "dinov2_segmenter"

_PIXELS_PER_PATCH = 9.5**2  # Enlarges the image about 1.5 times.
_MIN_PATCH_COUNT, _MAX_PATCH_COUNT = 256, 1024
_TOKEN_WIDTH = 128
_FEATURE_WIDTH = 16


def build_segmenter(
    images: Tensor, backbone: Callable[..., Tensor] = vit.DINOV2_SMALL, patch_count: int = 0
) -> Tensor:
    """Returns features at half the resolution, from patch tokens and the images' own pixels.

    Args:
        images: The normalized images.
        backbone: A transformer body with the arguments of `vit.Transformer.__call__`.
        patch_count: The approximate number of patches. 0 selects it from the image size.
    """
    grid = _select_patch_grid(images.shape[1], images.shape[2], patch_count)
    height, width = (side * vit.DINOV2_SMALL.patch for side in grid)
    resized_images = layers.Resizing(height, width, name="backbone_resize")(images)
    tokens = backbone(resized_images, returns_patches=True)
    if tokens.shape[1:3] != grid:
        raise ValueError(
            f"The preset for {NAME} must have patches of {vit.DINOV2_SMALL.patch} pixels. "
            f"Received: {tokens.shape[1]}x{tokens.shape[2]} patches for {height}x{width} pixels"
        )
    return layers.Identity(name="features")(_apply_decoder(tokens, images))


NETWORK = Network(build_segmenter, pretrained.IMAGENET_SHAPE, head=apply_segmentation_head)


def load_backbone(network: Network, weights: str) -> Network:
    """Returns the segmenter `network` with the backbone of `weights`: "imagenet" or a preset."""
    preset = DINOV2_PRESET if weights == "imagenet" else weights
    backbone = pretrained.load_pretrained(pretrained.ANY_PRESET, preset, 1)
    if "returns_patches" not in inspect.signature(backbone.body).parameters:
        raise ValueError(f"The preset for {NAME} must be a DINOv2. Received: {weights!r}")
    return dataclasses.replace(
        network,
        body=functools.partial(network.body, backbone=backbone.body),
        pretraining_statistics=backbone.pretraining_statistics,
    )


def _select_patch_grid(height: int, width: int, patch_count: int) -> tuple[int, int]:
    default_count = min(max(height * width / _PIXELS_PER_PATCH, _MIN_PATCH_COUNT), _MAX_PATCH_COUNT)
    scale = math.sqrt((patch_count or default_count) / (height * width))
    return max(round(height * scale), 1), max(round(width * scale), 1)


def _apply_decoder(tokens: Tensor, images: Tensor) -> Tensor:
    """Upsamples `tokens`, and adds pixel features at a quarter and at half of the resolution."""
    width = _FEATURE_WIDTH
    half_skip = apply_conv_norm_relu(images, width, 3, 2, name="half_skip")
    quarter_skip = apply_conv_norm(half_skip, 2 * width, 3, 2, name="quarter_skip")

    x = apply_conv_norm_relu(tokens, _TOKEN_WIDTH, 1, name="projection")
    x = apply_conv_norm(x, 2 * width, 3, name="context")
    x = layers.Resizing(*quarter_skip.shape[1:3], name="quarter_resize")(x)
    x = apply_relu(layers.Add(name="quarter_add")([x, quarter_skip]), "quarter_add")
    x = apply_conv_norm_relu(x, 2 * width, 3, name="quarter")

    x = layers.Conv2DTranspose(width, 2, 2, use_bias=False, name="upsampling_conv")(x)
    extra_rows, extra_columns = (side % 2 for side in half_skip.shape[1:3])
    if extra_rows or extra_columns:
        x = layers.Cropping2D(((0, extra_rows), (0, extra_columns)), name="upsampling_crop")(x)
    x = layers.Add(name="half_add")([apply_batch_norm(x, "upsampling"), half_skip])
    return apply_conv_norm_relu(x, width, 3, name="half")
