"""Layers and operations that the built-in models need and Keras does not provide."""

from typing import Any

import keras
from keras import layers, ops

from fvr_keras.internal.constants import Tensor


@keras.saving.register_keras_serializable(package="fvr_keras")
class ShakeShake(keras.layers.Layer):
    """Blends two branches with a random weight per image in training, and equally at inference.

    Args:
        backward: How the gradient is split between the branches in training. `"shake"` samples an
            independent weight per image; `"even"` gives each branch half.
        seed: Seed of the random weights.
    """

    def __init__(self, backward: str = "shake", seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if backward not in ("shake", "even"):
            raise ValueError(f"`backward` must be 'shake' or 'even'. Received: {backward!r}")
        self.backward = backward
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed)

    def call(self, branches: list[Tensor], training: bool = False) -> Tensor:
        first, second = branches
        if not training:
            return 0.5 * (first + second)
        forward = self._sample_weights(first)
        backward = self._sample_weights(first) if self.backward == "shake" else 0.5
        difference = first - second
        # The value is second + forward * gap, but only the `backward` term carries a gradient.
        return second + backward * difference + ops.stop_gradient((forward - backward) * difference)

    def _sample_weights(self, branch: Tensor) -> Tensor:
        shape = (ops.shape(branch)[0],) + (1,) * (len(branch.shape) - 1)
        return keras.random.uniform(shape, dtype=self.compute_dtype, seed=self.seed_generator)

    def compute_output_shape(self, input_shape: list[tuple[int, ...]]) -> tuple[int, ...]:
        return input_shape[0]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "backward": self.backward, "seed": self.seed}


@keras.saving.register_keras_serializable(package="fvr_keras")
class CroppedConv2DTranspose(keras.layers.Conv2DTranspose):
    """A channels-last `Conv2DTranspose` that keeps the top left `size` (height, width) pixels."""

    def __init__(self, *args: Any, size: tuple[int, int], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.size = tuple(size)

    def call(self, inputs: Tensor) -> Tensor:
        height, width = self.size
        return super().call(inputs)[:, :height, :width]

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return (input_shape[0], *self.size, self.filters)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "size": self.size}


ArgmaxMasks = list[Tensor]
"""Four boolean masks, one per element of a 2x2 window in row-major order. Exactly one is true."""


def pool_with_argmax(x: Tensor, name: str) -> tuple[Tensor, ArgmaxMasks]:
    """Max-pools a feature map of even height and width. Ties resolve to the first element."""
    pooled = layers.MaxPooling2D(2, name=f"{name}_pool")(x)
    masks = [ops.equal(x[:, ::2, ::2], pooled)]
    unassigned = ops.logical_not(masks[0])
    for corner in (x[:, ::2, 1::2], x[:, 1::2, ::2]):
        masks.append(ops.logical_and(unassigned, ops.equal(corner, pooled)))
        unassigned = ops.logical_and(unassigned, ops.logical_not(masks[-1]))
    return pooled, [*masks, unassigned]


def unpool_with_argmax(x: Tensor, masks: ArgmaxMasks, name: str) -> Tensor:
    """Doubles the resolution, with each value at its argmax index and zeros elsewhere."""
    _, height, width, channels = x.shape
    corners = [x * ops.cast(mask, x.dtype) for mask in masks]
    # After the reshape, concatenating on axis 3 interleaves columns, and on axis 2, rows.
    upper, lower = ops.concatenate(corners[:2], axis=3), ops.concatenate(corners[2:], axis=3)
    reshape = layers.Reshape((2 * height, 2 * width, channels), name=f"{name}_unpool")
    return reshape(ops.concatenate([upper, lower], axis=2))
