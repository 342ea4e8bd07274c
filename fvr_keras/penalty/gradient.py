"""The penalty as a custom-gradient operation that computes gamma in the backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from fvr_keras.internal.constants import Tensor
from fvr_keras.internal.custom_gradient import custom_gradient
from fvr_keras.internal.xla import compile_with_xla_if_large
from fvr_keras.penalty import class_balance, variance
from fvr_keras.penalty.auto_gamma import compute_auto_gamma, count_agreement, estimate_penalty
from fvr_keras.penalty.class_balance import RunningCounts
from fvr_keras.penalty.config import Role

AUTO = -1.0
"""Represents "auto" in a tensor. No valid gamma is negative."""

_compute_moments = compile_with_xla_if_large(variance.compute_moments)
_count_agreement = compile_with_xla_if_large(count_agreement)


def apply_penalty(
    inputs: Tensor,
    samples: tuple[Tensor, Tensor | None, Tensor],
    axis: int,
    gamma: Tensor,
    role: Role,
    balance: Tensor | list[RunningCounts],
    on_backward: Callable[[Tensor, Tensor], None],
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `inputs`, the penalty and the variance of this replica.

    The gradient is that of the penalty on the global batch. Replicas communicate only in the
    backward pass: a collective in the forward pass would switch threads while Keras collects
    losses, and corrupt the losses of other layers.

    Args:
        inputs: The tensor at the site. Later layers must use the returned tensor instead.
        samples: The result of `variance.prepare_samples` for `inputs`.
        axis: The feature axis.
        gamma: A number, or `AUTO`.
        role: The role of the site.
        balance: The class balance factor, or the counts to estimate it from.
        on_backward: Receives the effective gamma and the global sample count.
    """
    values, mask, sample_count = samples
    gamma = ops.cast(gamma, values.dtype)
    feature_count = values.shape[-1]
    statistic_count = 1 + (3 * feature_count if role == "logits" else 0)
    running_counts = balance if isinstance(balance, list) else []

    # On PyTorch a custom gradient has only one output. `compute_penalty` therefore pads its output
    # with zeros, whose gradient carries the upstream statistics back from `observe_upstream`.

    @custom_gradient
    def compute_penalty(values: Tensor) -> tuple[Tensor, Callable[..., Tensor]]:
        local_moments = _compute_moments(values, mask, sample_count)

        def gradient(*args: Tensor, upstream: Tensor | None = None) -> Tensor:
            upstream = args[0] if upstream is None else upstream  # PyTorch passes it by keyword.
            moments, (upstream, *count_sums) = _reduce_over_replicas(
                local_moments, mask, [upstream, *(counts.values for counts in running_counts)]
            )
            loss_weight, upstream_norm = upstream[0], ops.sqrt(upstream[2])
            auto_gamma = compute_auto_gamma(
                role,
                moments.variance,
                upstream_norm / (ops.abs(loss_weight) * moments.gradient_norm),
                ops.reshape(upstream[3:], (3, feature_count)) if role == "logits" else None,
                is_feature_map=len(inputs.shape) > 3,
            )
            factors = [
                class_balance.estimate_balance_factor(counts._replace(values=total))
                for counts, total in zip(running_counts, count_sums, strict=True)
            ]
            auto_gamma *= ops.cast(ops.min(ops.stack(factors)) if factors else balance, gamma.dtype)
            effective_gamma = ops.where(gamma == AUTO, auto_gamma, gamma)
            on_backward(effective_gamma, moments.sample_count)
            return moments.compute_gradient(loss_weight * effective_gamma)

        value = local_moments.variance
        penalty = ops.where(gamma == AUTO, estimate_penalty(role, value), gamma * value)
        return ops.pad(ops.stack([penalty, value]), [(0, statistic_count)]), gradient

    @custom_gradient
    def observe_upstream(inputs: Tensor, _: Tensor) -> tuple[Tensor, Callable[..., Any]]:
        def gradient(*args: Tensor, upstream: Tensor | None = None) -> tuple[Tensor, Tensor]:
            upstream = ops.convert_to_tensor(args[0] if upstream is None else upstream)
            logits, task_gradient = (variance.to_features_last(x, axis) for x in (inputs, upstream))
            statistics = [variance.sum_squares(task_gradient)]
            if role == "logits":
                statistics.append(_count_agreement(logits, task_gradient))
            return upstream, ops.concatenate([ops.reshape(part, (-1,)) for part in statistics])

        return inputs, gradient

    packed = compute_penalty(values)
    return observe_upstream(inputs, packed[2:]), packed[0], ops.stop_gradient(packed[1])


def _reduce_over_replicas(
    local: variance.BatchMoments, mask: Tensor | None, summands: list[Tensor]
) -> tuple[variance.BatchMoments, list[Tensor]]:
    """Returns the moments about the global mean, and the sum of each of `summands`."""
    if (context := get_replica_context()) is None:
        return local, summands
    # In float32, a large mean would cancel the variance between the replicas.
    count, mean, squares = (
        ops.cast(x, "float64") for x in (local.sample_count, local.mean, local.sum_of_squares)
    )
    count, total, squares, *sums = _sum_over_replicas(
        context, [count, count * mean, squares + count * ops.sum(mean**2), *summands]
    )
    mean = total / ops.maximum(count, 1)
    squares = ops.maximum(squares - count * ops.sum(mean**2), 0)
    count, mean, squares, *sums = (
        ops.cast(x, local.mean.dtype) for x in (count, mean, squares, *sums)
    )
    centered = variance.center_samples(local.centered, mean - local.mean, mask)
    return variance.BatchMoments(count, mean, centered, squares), sums


def _sum_over_replicas(context: Any, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Sums all `tensors` in float64, with one all-reduce."""
    import tensorflow as tf

    flat = [tf.reshape(tf.cast(tensor, "float64"), [-1]) for tensor in tensors]
    sums = tf.split(context.all_reduce("SUM", tf.concat(flat, 0)), [tf.size(x) for x in flat])
    return [tf.reshape(total, tf.shape(x)) for total, x in zip(sums, tensors, strict=True)]


def get_replica_context() -> Any:
    """Returns the `tf.distribute` replica context, or None unless there are several replicas."""
    if keras.backend.backend() != "tensorflow":
        return None
    import tensorflow as tf

    context = tf.distribute.get_replica_context()
    return context if context and context.num_replicas_in_sync > 1 else None
