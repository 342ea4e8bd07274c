"""The structure of every built-in model: raw pixels, normalization, body, dropout and logits."""

import dataclasses
import random
from collections.abc import Callable, Sequence
from numbers import Integral

import keras
import numpy as np
from keras import layers, ops
from numpy.typing import ArrayLike

from fvr_keras.models.blocks import Tensor, apply_classification_head

Shape = tuple[int, ...]
Statistics = tuple[ArrayLike, ArrayLike]

PIXEL_STATISTICS = (127.5, 64.0**2)
VECTOR_STATISTICS = (0.0, 1.0)


@dataclasses.dataclass(frozen=True)
class Network:
    """An architecture, independent of the input shape and the number of classes.

    Attributes:
        body: Maps normalized inputs to the output of a layer named `features`.
        input_shape: The default input shape.
        min_side: The minimum image height and width.
        takes_vectors: Whether inputs may be rank-1 feature vectors.
        dropout: The default dropout rate before the head.
        head: Maps features, the number of classes and the input shape to `logits`.
        pretraining_statistics: The RGB mean and variance that pretrained weights expect.
        head_weights: The kernel and bias of a pretrained head.
    """

    body: Callable[..., Tensor]
    input_shape: Shape = (32, 32, 3)
    min_side: int = 8
    takes_vectors: bool = False
    dropout: float = 0.0
    head: Callable[[Tensor, int, Shape], Tensor] = apply_classification_head
    pretraining_statistics: Statistics | None = None
    head_weights: list[np.ndarray] | None = None

    def build(
        self,
        name: str,
        num_classes: int,
        input_shape: Sequence[int] | None = None,
        *,
        dropout: float = 0.0,
        statistics: Statistics | None = None,
        remove_image_mean: bool = False,
    ) -> keras.Model:
        """Returns the model. `fvr_keras.models.create` describes the arguments."""
        shape = self._validate_shape(name, self.input_shape if input_shape is None else input_shape)
        inputs = keras.Input(shape, dtype="float32", name="inputs")
        features = self.body(self._preprocess_inputs(inputs, statistics, remove_image_mean))
        # Sampled even without dropout, so the head's initial weights do not depend on the rate.
        seed = random.getrandbits(30)
        if rate := dropout or self.dropout:
            features = layers.Dropout(rate, seed=seed, name="dropout")(features)
        logits = self.head(features, num_classes, shape)
        model = keras.Model(inputs, logits, name=name.replace(":", "_"))
        if self.head_weights is not None:
            model.get_layer("logits").set_weights(self.head_weights)
        return model

    def _validate_shape(self, name: str, shape: Sequence[int]) -> Shape:
        ranks = (1, 3) if self.takes_vectors else (3,)
        is_valid_rank = np.ndim(shape) == 1 and len(shape) in ranks
        if not is_valid_rank or not all(map(is_positive_integer, shape)):
            suffix = " or (features,)" if self.takes_vectors else "; only mlp takes vectors"
            raise ValueError(
                f"The input shape of {name} must be positive integers (height, width, channels)"
                f"{suffix}. Received: {shape}"
            )
        if len(shape) == 3 and min(shape[:2]) < self.min_side:
            raise ValueError(
                f"{name} needs images of at least {self.min_side}x{self.min_side} pixels. "
                f"Received: {shape[0]}x{shape[1]}"
            )
        if self.pretraining_statistics is not None and shape[-1] not in (1, 3):
            raise ValueError(f"Pretrained weights need 1 or 3 channels. Received: {shape[-1]}")
        return tuple(int(size) for size in shape)

    def _preprocess_inputs(
        self, x: Tensor, statistics: Statistics | None, remove_image_mean: bool
    ) -> Tensor:
        is_image = len(x.shape) == 4
        if remove_image_mean:
            x = x - ops.mean(x, axis=tuple(range(1, len(x.shape))), keepdims=True)
        if self.pretraining_statistics is not None and x.shape[-1] == 1:
            x = layers.Concatenate(dtype="float32", name="grey_to_rgb")([x, x, x])
        if self.pretraining_statistics is not None or statistics is None:
            mean, variance = self.pretraining_statistics or (
                PIXEL_STATISTICS if is_image else VECTOR_STATISTICS
            )
            # These statistics describe raw inputs, and the image mean was subtracted above.
            image_mean = np.mean(np.asarray(mean)) if remove_image_mean else 0.0
            statistics = (np.asarray(mean) - image_mean, variance)
        return normalize_inputs(x, statistics)


def is_positive_integer(value: object) -> bool:
    return isinstance(value, Integral) and int(value) > 0


def normalize_inputs(x: Tensor, statistics: Statistics) -> Tensor:
    """Standardizes the last axis in float32."""
    channels = x.shape[-1]
    mean, variance = (np.asarray(values, "float64") for values in statistics)
    if not {mean.shape, variance.shape} <= {(), (channels,)}:
        raise ValueError(
            f"`statistics` must hold one mean and one variance for each of {channels} channels. "
            f"Received shapes: {mean.shape} and {variance.shape}"
        )
    if not (np.isfinite(mean + variance).all() and (variance >= 0).all()):
        raise ValueError(
            "`statistics` must be finite, with no negative variance. "
            f"Received: mean={mean}, variance={variance}"
        )
    # Avoids dividing by zero for a feature that was constant in training.
    variance = np.where(variance == 0, 1.0, variance)
    return layers.Normalization(
        mean=np.broadcast_to(mean, channels).tolist(),
        variance=np.broadcast_to(variance, channels).tolist(),
        dtype="float32",
        name="normalize",
    )(x)
