"""Per-pixel losses and counts, computed on the device that holds the logits."""

from typing import Any

from keras import ops

from fvr_keras.analysis.calibration import DEFAULT_BIN_COUNT, compute_bin_indices
from fvr_keras.data.tasks import IGNORED_LABEL
from fvr_keras.internal.constants import Tensor
from fvr_keras.internal.custom_gradient import custom_gradient
from fvr_keras.internal.xla import compile_with_xla


def compute_pixel_losses(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each pixel's cross-entropy, and its predicted class."""
    losses, predicted, _ = _score_pixels(ops.stop_gradient(logits), labels)

    @custom_gradient
    def attach_gradient(logits: Tensor, labels: Tensor, losses: Tensor) -> Any:
        def compute_gradient(*args: Tensor, upstream: Tensor | None = None) -> Any:
            return (
                _compute_loss_gradient(logits, labels, args[0] if upstream is None else upstream),
                None,
                None,
            )

        return losses, compute_gradient

    return attach_gradient(logits, labels, losses), predicted


@compile_with_xla
def _score_pixels(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    confidence = ops.max(ops.softmax(logits), axis=-1)
    margin = ops.max(logits, axis=-1) - ops.take_along_axis(logits, labels[..., None], -1)[..., 0]
    return margin - ops.log(confidence), ops.argmax(logits, axis=-1), confidence


@compile_with_xla
def _compute_loss_gradient(logits: Tensor, labels: Tensor, upstream: Tensor) -> Tensor:
    return (ops.softmax(logits) - ops.one_hot(labels, logits.shape[-1])) * upstream[..., None]


@compile_with_xla
def compute_pixel_counts(logits: Tensor, masks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each image's confusion matrix, and the two sums that `Calibration.add` takes."""
    batch_size, height, _, class_count = ops.shape(logits)
    masks = ops.cast(masks, "int32")
    valid_mask = masks != IGNORED_LABEL
    labels = ops.where(valid_mask, masks, 0)
    loss, predicted, confidence = _score_pixels(logits, labels)
    bins = ops.cast(compute_bin_indices(confidence, DEFAULT_BIN_COUNT, ops), "int32")

    def sum_segments(
        values: Tensor, group_ids: Tensor, group_count: Tensor, ids: Tensor, size: int
    ) -> Tensor:
        segment_ids = ops.reshape(ops.where(valid_mask, group_ids * size + ids, -1), (-1,))
        return ops.segment_sum(ops.reshape(values, (-1,)), segment_ids, group_count * size)

    image_ids = ops.arange(batch_size, dtype="int32")[:, None, None]
    confusion = sum_segments(
        ops.ones_like(labels),
        image_ids,
        batch_size,
        labels * class_count + predicted,
        class_count**2,
    )
    # Sum per row first, because a float32 sum over a whole image loses precision.
    row_ids = image_ids * height + ops.arange(height, dtype="int32")[:, None]
    bin_sums = []
    for values in (ops.ones_like(confidence), confidence, ops.cast(predicted == labels, "float32")):
        sums = sum_segments(values, row_ids, batch_size * height, bins, DEFAULT_BIN_COUNT)
        bin_sums.append(ops.reshape(sums, (batch_size, height, DEFAULT_BIN_COUNT)))
    return (
        ops.reshape(confusion, (batch_size, class_count, class_count)),
        ops.sum(ops.stack(bin_sums, axis=1), axis=2),
        ops.sum(loss * ops.cast(valid_mask, loss.dtype), axis=2),
    )
