"""The feature variance of the paper's Eq. 1 and 2, with an analytic gradient."""

from collections.abc import Callable
from typing import NamedTuple

import keras
from keras import ops

from fvr_keras.internal.constants import Tensor
from fvr_keras.internal.custom_gradient import custom_gradient

_MAX_FLOAT32_SUM_LENGTH = 256


def feature_variance(x: Tensor, mask: Tensor | None = None, axis: int = -1) -> Tensor:
    """Returns the unbiased variance of each feature over the samples, summed over features.

    Args:
        x: Vectors, sequences or feature maps. Half precision is computed in float32.
        mask: Marks the valid samples. Its shape is that of `x` without `axis`, or a prefix of it.
        axis: The feature axis. Every other axis indexes samples.

    Returns:
        A scalar. It is zero when there are fewer than two samples.

    Example:

    ```python
    fvr.feature_variance([[0.0, 1.0], [2.0, 1.0]])  # 2
    ```
    """
    x, mask, sample_count = prepare_samples(x, mask, axis)

    @custom_gradient
    def compute_variance(x: Tensor) -> tuple[Tensor, Callable[..., Tensor]]:
        moments = compute_moments(x, mask, sample_count)

        def gradient(*args: Tensor, upstream: Tensor | None = None) -> Tensor:
            # PyTorch passes `upstream` by keyword.
            return moments.compute_gradient(args[0] if upstream is None else upstream)

        return moments.variance, gradient

    return compute_variance(x)


class BatchMoments(NamedTuple):
    """The first two moments of a batch. `sum_of_squares` is taken over `centered`."""

    sample_count: Tensor
    mean: Tensor
    centered: Tensor
    sum_of_squares: Tensor

    @property
    def variance(self) -> Tensor:
        return self.sum_of_squares / ops.maximum(self.sample_count - 1, 1)

    @property
    def gradient_norm(self) -> Tensor:
        """The L2 norm of the gradient of `variance` with respect to the samples."""
        return 2 * ops.sqrt(self.sum_of_squares) / ops.maximum(self.sample_count - 1, 1)

    def compute_gradient(self, weight: Tensor) -> Tensor:
        """Returns the gradient of `weight * variance` with respect to the samples."""
        return self.centered * (2 * weight / ops.maximum(self.sample_count - 1, 1))


def compute_moments(x: Tensor, mask: Tensor | None, sample_count: Tensor) -> BatchMoments:
    """Computes the moments of the tensors that `prepare_samples` returns."""
    total = _sum_over_samples(x if mask is None else _apply_mask(x, mask))
    mean = total / ops.maximum(sample_count, 1)
    centered = center_samples(x, mean, mask)
    return BatchMoments(sample_count, mean, centered, sum_squares(centered))


def center_samples(x: Tensor, mean: Tensor, mask: Tensor | None) -> Tensor:
    """Subtracts `mean` from the valid samples, and sets the masked ones to zero."""
    centered = _add_offset(x, -mean)
    return centered if mask is None else _apply_mask(centered, mask)


def prepare_samples(
    x: Tensor, mask: Tensor | None, axis: int
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Returns `x` as `to_features_last` does, its broadcast mask, and the valid sample count."""
    x = to_features_last(ops.convert_to_tensor(x), axis)
    if mask is None:
        return x, None, ops.cast(ops.prod(ops.convert_to_tensor(ops.shape(x)[:-1])), x.dtype)
    mask = _broadcast_mask(ops.convert_to_tensor(mask), x)
    return x, mask, ops.cast(ops.count_nonzero(mask), x.dtype)


def to_features_last(x: Tensor, axis: int) -> Tensor:
    """Moves `axis` to the end, and casts every dtype except float64 to float32."""
    rank = len(x.shape)
    if rank < 2 or not -rank <= axis < rank:
        raise ValueError(
            "The variance needs an axis of features and at least one axis of samples. "
            f"Received: shape={tuple(x.shape)}, axis={axis}"
        )
    if keras.backend.standardize_dtype(x.dtype) != "float64":
        x = ops.cast(x, "float32")
    return x if axis % rank == rank - 1 else ops.moveaxis(x, axis, -1)


def _broadcast_mask(mask: Tensor, x: Tensor) -> Tensor:
    sample_shape = tuple(x.shape)[:-1]
    missing_axis_count = len(sample_shape) - len(mask.shape)
    sizes = zip(mask.shape, sample_shape, strict=False)
    if missing_axis_count < 0 or any(None not in pair and pair[0] != pair[1] for pair in sizes):
        raise ValueError(
            f"`mask` must have one entry per sample, shape {sample_shape}. "
            f"Received: mask.shape={tuple(mask.shape)}"
        )
    mask = ops.cast(mask, "bool")
    return ops.broadcast_to(mask[(..., *[None] * missing_axis_count)], ops.shape(x)[:-1])


# On a CPU, TensorFlow fuses no operations and broadcasts slowly over a short last axis, so each
# function uses a dedicated kernel. The generic versions are fast on JAX and PyTorch.
if keras.backend.backend() == "tensorflow":
    import tensorflow as tf

    def _sum_over_samples(x: Tensor) -> Tensor:
        # One long float32 sum would lose precision, so reduce one axis at a time, and use float64
        # for a long final axis.
        while len(x.shape) > 2:
            x = tf.reduce_sum(x, 0)
        if x.shape[0] is not None and x.shape[0] <= _MAX_FLOAT32_SUM_LENGTH:
            return tf.reduce_sum(x, 0)
        return tf.cast(tf.reduce_sum(tf.cast(x, tf.float64), 0), x.dtype)

    def _add_offset(x: Tensor, offset: Tensor) -> Tensor:
        return tf.nn.bias_add(x, offset) if len(x.shape) > 2 else x + offset

    def sum_squares(x: Tensor) -> Tensor:
        return 2 * tf.nn.l2_loss(x)

    def _apply_mask(x: Tensor, mask: Tensor) -> Tensor:
        return tf.where(mask[..., None], x, tf.zeros((), x.dtype))

else:

    def _sum_over_samples(x: Tensor) -> Tensor:
        return ops.sum(x, axis=tuple(range(len(x.shape) - 1)))

    def _add_offset(x: Tensor, offset: Tensor) -> Tensor:
        return x + offset

    def sum_squares(x: Tensor) -> Tensor:
        return ops.sum(ops.square(x))

    def _apply_mask(x: Tensor, mask: Tensor) -> Tensor:
        return ops.where(mask[..., None], x, 0)
