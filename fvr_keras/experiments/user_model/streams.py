"""Reads a `tf.data.Dataset` or a `PyDataset` into memory, if it repeats its examples."""

import collections
import dataclasses
from typing import Any

import keras
import numpy as np

from fvr_keras.experiments.user_model.hashing import compute_row_hashes
from fvr_keras.experiments.user_model.state_copy import copy_state
from fvr_keras.internal.array_data import Examples, is_infinite, iter_batches

MAX_IN_MEMORY_GIB = 4

# An epoch drops at most a third of the examples, so the chance of never reading one is below 1e-6.
_MAX_READ_EPOCHS = 12


@dataclasses.dataclass(frozen=True)
class StreamContents:
    """What was read from a training dataset.

    Attributes:
        batches: One epoch, or only the first batch of a dataset that is infinite or too large.
        examples: All examples, or None if they differ between epochs or do not fit in memory.
        is_shuffled: Whether their order differs between epochs.
    """

    batches: list[Examples]
    examples: Examples | None = None
    is_shuffled: bool = False


def copy_stream(stream: Any) -> Any:
    """Copies a PyDataset, whose shuffle state must not carry over to the next run."""
    return copy_state(stream) if isinstance(stream, keras.utils.PyDataset) else stream


def read_batches(stream: Any) -> list[Examples] | None:
    """Returns one epoch, or None if it exceeds the memory limit."""
    batches, byte_count = [], 0
    for batch in iter_batches(stream):
        batches.append(batch)
        byte_count += sum(np.prod(array.shape) * array.dtype.itemsize for array in batch.arrays)
        if byte_count > MAX_IN_MEMORY_GIB << 30:
            return None
    return batches


def read_training_stream(stream: Any, has_full_epochs: bool) -> StreamContents:
    source = copy_stream(stream)
    batches = read_batches(source) if has_full_epochs and not is_infinite(stream) else None
    if not batches:
        element = source[0] if isinstance(source, keras.utils.PyDataset) else next(iter(source))
        return StreamContents([Examples.from_data(*keras.utils.unpack_x_y_sample_weight(element))])
    examples = Examples.concatenate_batches(batches)
    if examples is None:
        return StreamContents(batches)
    first_epoch = compute_row_hashes(examples.arrays)
    second_epoch = [h for batch in iter_batches(source) for h in compute_row_hashes(batch.arrays)]
    if first_epoch == second_epoch:
        return StreamContents(batches, examples)
    if sorted(first_epoch) != sorted(second_epoch):
        examples = _add_dropped_remainder(source, batches, examples)
    return StreamContents(batches, examples and sort_examples(examples), is_shuffled=True)


def sort_examples(examples: Examples) -> Examples:
    """Orders the examples by content, so that a shuffled dataset always gives the same split."""
    return examples.select_rows(np.argsort(compute_row_hashes(examples.arrays), kind="stable"))


def _add_dropped_remainder(
    stream: Any, batches: list[Examples], examples: Examples
) -> Examples | None:
    """Returns all examples of a dataset that shuffles and drops its last, partial batch.

    Returns None if the dataset yields more new examples than that explains.
    """
    batch_size = batches[0].size
    if len(batches) < 2 or batches[-1].size != batch_size:
        return None
    counts, chunks = collections.Counter(compute_row_hashes(examples.arrays)), [examples]
    for _ in range(_MAX_READ_EPOCHS):
        epoch_counts: collections.Counter[int] = collections.Counter()
        for batch in iter_batches(stream):
            for row, row_hash in enumerate(compute_row_hashes(batch.arrays)):
                epoch_counts[row_hash] += 1
                if epoch_counts[row_hash] > counts[row_hash]:
                    counts[row_hash] += 1
                    chunks.append(batch.select_rows(slice(row, row + 1)))
            if len(chunks) > batch_size:
                return None
    return Examples.concatenate_batches(chunks)
