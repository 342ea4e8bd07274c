"""Indexes the inputs of `fit` by row: arrays, nested structures of arrays, and datasets."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import keras
import numpy as np
import scipy.sparse


class PaddedRows(NamedTuple):
    """A `tf.RaggedTensor` as two arrays, which can be indexed and hashed like any others."""

    values: np.ndarray
    lengths: np.ndarray


class Examples(NamedTuple):
    """Inputs, targets and sample weights. Each is None, an array or a structure of arrays."""

    x: Any
    y: Any = None
    weights: Any = None

    @classmethod
    def from_data(cls, *parts: Any) -> Self:
        """Converts `x`, `y` and `weights`. As in `fit`, a Series in `x` or `y` is one column."""
        examples = cls(*(_convert_to_arrays(part, index < 2) for index, part in enumerate(parts)))
        sizes = {(array.shape or [None])[0] for array in examples.arrays}
        if len(sizes) != 1 or not all(sizes):
            shapes = [array.shape for array in examples.arrays]
            raise ValueError(f"Every array needs one row for each example. Received: {shapes}")
        return examples

    @classmethod
    def concatenate_batches(cls, batches: Sequence[Self]) -> Self | None:
        """Returns all batches as one, or None if they are padded to different shapes."""
        if len({tuple(array.shape[1:] for array in batch.arrays) for batch in batches}) > 1:
            return None
        return cls(*keras.tree.map_structure(_concatenate_arrays, *map(tuple, batches)))

    @property
    def arrays(self) -> list[Any]:
        return [array for array in keras.tree.flatten(tuple(self)) if array is not None]

    @property
    def size(self) -> int:
        return self.arrays[0].shape[0]

    def select_rows(self, rows: np.ndarray | slice) -> Self:
        return self._map_arrays(lambda array: array[rows])

    def iter_batches(self, batch_size: int) -> Iterator[Self]:
        for start in range(0, self.size, batch_size):
            yield self.select_rows(slice(start, start + batch_size))

    def resize(self, size: int) -> Self:
        """Returns the first `size` examples, and repeats the examples if there are fewer."""
        return self.select_rows(np.arange(size) % self.size)

    def copy_arrays(self) -> Self:
        return self._map_arrays(lambda array: array.copy())

    def to_fit_arguments(self) -> Self:
        parts = tuple(self._map_arrays(_convert_strings_to_tensor))
        return type(self)(*keras.tree.traverse(_restore_ragged_tensor, parts))

    def to_step_data(self) -> Self:
        dense = self._map_arrays(
            lambda array: array.toarray() if scipy.sparse.issparse(array) else array
        )
        return dense.to_fit_arguments()

    def to_tensors(self) -> Self:
        return self.to_step_data()._map_arrays(keras.ops.convert_to_tensor)

    def _map_arrays(self, function: Callable[[Any], Any]) -> Self:
        mapped = keras.tree.map_structure(lambda a: a if a is None else function(a), tuple(self))
        return type(self)(*mapped)


def is_stream(data: Any) -> bool:
    """Returns whether `data` is a tf.data.Dataset or a PyDataset."""
    tf = sys.modules.get("tensorflow")
    return isinstance(data, (keras.utils.PyDataset, *([tf.data.Dataset] if tf else [])))


def is_ragged_tensor(values: Any) -> bool:
    return hasattr(values, "ragged_rank")


def is_infinite(stream: Any) -> bool:
    if isinstance(stream, keras.utils.PyDataset):
        return stream.num_batches is None
    return int(stream.cardinality()) == -1


def iter_batches(stream: Any) -> Iterator[Examples]:
    """Yields one epoch of a tf.data.Dataset or a PyDataset."""
    if is_infinite(stream):
        raise ValueError("Held-out data must be finite. Received: an infinite dataset")
    if isinstance(stream, keras.utils.PyDataset):
        stream.on_epoch_begin()
        yield from (unpack_batch(stream[index]) for index in range(stream.num_batches))
        stream.on_epoch_end()
    else:
        yield from map(unpack_batch, stream)


def unpack_batch(element: Any) -> Examples:
    try:
        return Examples.from_data(*keras.utils.unpack_x_y_sample_weight(element))
    except ValueError as error:
        raise ValueError(
            f"A dataset must yield batches; call its `batch` method. {error}"
        ) from error


def get_declared_batch_size(model: keras.Model) -> int | None:
    """Returns the `batch_size` of the model's `keras.Input`, if it has one."""
    return model.inputs[0].shape[0] if getattr(model, "inputs", None) else None


def predict_batch(model: keras.Model, batch: Examples, fixed_batch_size: int | None = None) -> Any:
    """Returns the predictions for `batch`, which is padded to `fixed_batch_size` if that is set."""
    padded = batch.resize(max(fixed_batch_size, batch.size)) if fixed_batch_size else batch
    predictions = model.predict_on_batch(padded.to_step_data().x)
    return keras.tree.map_structure(lambda array: array[: batch.size], predictions)


def is_string_array(array: Any) -> bool:
    """Returns whether an array in `Examples` holds strings. Its missing values are None."""
    return isinstance(array, np.ndarray) and array.dtype == object


def convert_to_array(values: Any) -> np.ndarray:
    """Returns numbers with NaN for missing values, or objects that are strings or None."""
    array = np.asarray(values)
    if array.dtype == object and array.size:
        array = _convert_objects(array)
    if array.dtype.kind in "Mm":
        raise ValueError(
            f"Dates and durations must be converted to numbers. Received: {array.dtype}"
        )
    if array.dtype.kind == "f":
        return array.astype(keras.config.floatx(), copy=False)
    return array.astype(object) if array.dtype.kind in "SUT" else array


def _convert_objects(array: np.ndarray) -> np.ndarray:
    """Converts an object array, as pandas returns for mixed, nullable and string dtypes."""
    if array.ndim == 1 and isinstance(array[0], np.ndarray | list):
        return np.stack(list(array))
    pandas = sys.modules.get("pandas")
    is_missing = (
        pandas.isna(array) if pandas else np.equal(array, np.array(None)) | (array != array)
    )
    types = set(map(type, array[~is_missing]))
    if types and all(issubclass(cls, str | bytes) for cls in types):
        return np.where(is_missing, np.array(None), array)
    if any(issubclass(cls, str | bytes) or not hasattr(cls, "__float__") for cls in types):
        names = sorted(cls.__name__ for cls in types)
        raise ValueError(f"An array must hold only numbers or only strings. Received: {names}")
    return np.where(is_missing, np.nan, array).astype(float)


def _convert_to_arrays(values: Any, expand_series: bool) -> Any:
    if is_ragged_tensor(values):
        return _pad_ragged_tensor(values)
    if isinstance(values, PaddedRows):
        return values
    if isinstance(values, Mapping):
        return {key: _convert_to_arrays(value, expand_series) for key, value in values.items()}
    if is_array_sequence(values):
        return type(values)(_convert_to_arrays(value, expand_series) for value in values)
    if hasattr(values, "dense_shape") and len(values.shape) == 2:  # A tf.SparseTensor.
        coordinates = np.asarray(values.indices).T
        values = scipy.sparse.coo_matrix((values.values, tuple(coordinates)), tuple(values.shape))
    if values is None or scipy.sparse.issparse(values):
        return values if values is None else values.tocsr()
    if isinstance(values, Iterable) and not (
        hasattr(values, "shape") or isinstance(values, Sequence)
    ):
        raise ValueError(
            "The data must be arrays, data frames, a tf.data.Dataset, a PyDataset or a generator "
            f"of batches. Received: {type(values).__name__}"
        )
    array = convert_to_array(values)
    is_series = hasattr(values, "iloc") and array.ndim == 1
    return array[:, None] if is_series and expand_series else array


def _pad_ragged_tensor(tensor: Any) -> PaddedRows:
    if tensor.ragged_rank > 1:
        raise ValueError(
            "A ragged tensor must have one ragged axis. Pad the others. "
            f"Received: ragged_rank={tensor.ragged_rank}"
        )
    return PaddedRows(convert_to_array(tensor.to_tensor()), np.asarray(tensor.row_lengths()))


def _restore_ragged_tensor(values: Any) -> Any:
    """Returns None for any other node, on which `keras.tree.traverse` then recurses."""
    if not isinstance(values, PaddedRows):
        return None
    import tensorflow as tf

    return tf.RaggedTensor.from_tensor(values.values, values.lengths)


def is_array_sequence(values: Any) -> bool:
    """Returns whether `values` lists several inputs or outputs, rather than the rows of one."""
    if isinstance(values, PaddedRows):
        return False
    return isinstance(values, list | tuple) and bool(values) and _is_array(values[0])


def _is_array(value: Any) -> bool:
    return isinstance(value, dict | PaddedRows) or len(getattr(value, "shape", ())) > 0


def _concatenate_arrays(*arrays: Any) -> Any:
    if scipy.sparse.issparse(arrays[0]):
        return scipy.sparse.vstack(arrays, "csr")
    return None if arrays[0] is None else np.concatenate(arrays)


def _convert_strings_to_tensor(array: Any) -> Any:
    return keras.ops.convert_to_tensor(array, "string") if is_string_array(array) else array
