"""Wraps a Python generator of batches in a `PyDataset`, which several runs can read."""

import itertools
import threading
from collections.abc import Iterator
from typing import Any

import keras

from fvr_keras.internal.array_data import Examples, is_infinite, is_stream, unpack_batch


def convert_generator(data: Any, is_endless: bool = False) -> Any:
    """Returns a dataset if `data` is a generator, and otherwise `data`.

    Args:
        data: Any input of `fit`.
        is_endless: Whether each run continues the generator. Otherwise it is read to its end now.
    """
    if not isinstance(data, Iterator):
        return data
    return _EndlessBatches(data) if is_endless else _StoredBatches(data)


def take_batches(data: Any, batch_count: int | None) -> Any:
    """Returns the first `batch_count` batches of a generator or of an infinite dataset."""
    if batch_count and is_stream(data) and is_infinite(data):
        is_indexed = isinstance(data, keras.utils.PyDataset)
        data = map(data.__getitem__, itertools.count()) if is_indexed else iter(data)
    if isinstance(data, Iterator):
        return _StoredBatches(itertools.islice(data, batch_count))
    return data


class _StoredBatches(keras.utils.PyDataset):
    def __init__(self, generator: Iterator[Any]) -> None:
        super().__init__()
        # A generator may fill the same arrays again for its next batch.
        self._batches = [unpack_batch(element).copy_arrays() for element in generator]
        if not self._batches:
            raise ValueError("A generator must yield one or more batches. Received an empty one.")

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: int) -> Any:
        batch: Examples = self._batches[index].to_fit_arguments()
        return (batch.x,) if batch.y is None else keras.utils.pack_x_y_sample_weight(*batch)


class _EndlessBatches(keras.utils.PyDataset):
    num_batches = None

    def __init__(self, generator: Iterator[Any]) -> None:
        super().__init__()
        self._generator = generator
        self._lock = threading.Lock()  # The previous run's prefetching thread may still read.

    def __getitem__(self, index: int) -> Any:
        with self._lock:
            element = next(self._generator, None)
        if element is None:
            raise ValueError(
                "With `steps_per_epoch`, a generator must be endless, because every run reads from "
                "it. Omit `steps_per_epoch` for a generator that yields one epoch."
            )
        return element
