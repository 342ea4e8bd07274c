"""A segmenter's tokens for each example, computed once and stored in a temporary file.

The depth of a tensor is the number of transformer blocks after it: 0 for the final patch tokens.
A packed row holds an example's flattened tokens at one depth, followed by its pixels.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from fvr_keras.data.dataset import Split
from fvr_keras.internal.constants import Tensor
from fvr_keras.models import vit
from fvr_keras.training.predictor import Predictor
from fvr_keras.training.transfer.disk_array import DiskArray
from fvr_keras.training.transfer.feature_cache import cast_to_float16, track_batches

_BATCH_SIZE = 4

_RowKey = tuple[int, int]  # The ID of a split's inputs, and a row index.


class TokenCache:
    """Caches the tokens of `network` at `depths` for the splits of one data set.

    Args:
        network: A segmenter.
        depths: The depths to cache in one forward pass, including 0.
        directory: Selects the file system of the temporary file, which has no name there.
        quiet: Whether to hide progress.
    """

    def __init__(
        self, network: keras.Model, depths: Sequence[int], directory: Path, quiet: bool
    ) -> None:
        tensors = {str(depth): _get_tokens(network, depth) for depth in depths}
        outputs = {name: cast_to_float16(tokens) for name, tokens in tensors.items()}
        backbone = keras.Model(network.input, outputs)
        self._predict = Predictor(backbone, batch_size=_BATCH_SIZE, jit_compile=True)
        self._quiet = quiet
        # Not in the system's temporary directory, which is often in memory.
        self._arrays = {
            name: DiskArray(tuple(tokens.shape[1:]), "float16", directory)
            for name, tokens in tensors.items()
        }
        self._array_indices: dict[_RowKey, int] = {}

    def pack_split(self, split: Split, depth: int) -> Split:
        """Returns `split` with packed rows as its inputs, after computing the missing tokens."""
        array, inputs_id = self._arrays[str(depth)], id(split.inputs)
        is_missing = np.array([(inputs_id, row) not in self._array_indices for row in split.rows])
        if is_missing.any():
            self._compute_tokens(split.subset(is_missing))

        def read_packed_rows(rows: np.ndarray) -> np.ndarray:
            tokens = array[[self._array_indices[inputs_id, row] for row in rows.tolist()]]
            parts = [values.reshape(len(rows), -1) for values in (tokens, split.inputs[rows])]
            return np.concatenate(parts, axis=1, dtype="float32")

        row_size = math.prod(array.shape[1:]) + math.prod(split.inputs.shape[1:])
        return Split.whole(
            _LazyRows(split.rows, (row_size,), read_packed_rows),
            _LazyRows(split.rows, split.targets.shape[1:], split.targets.__getitem__),
        )

    def _compute_tokens(self, split: Split) -> None:
        first_index = self._arrays["0"].shape[0]
        for outputs, _ in track_batches(self._predict(split), split, _BATCH_SIZE, self._quiet):
            for name, tokens in outputs.items():
                self._arrays[name].append(tokens)
        for index, row in enumerate(split.rows.tolist(), first_index):
            self._array_indices[id(split.inputs), row] = index


@dataclasses.dataclass(frozen=True, eq=False)
class _LazyRows:
    """A `RowArray` of the values that `read_rows` returns for `source_rows`."""

    source_rows: np.ndarray
    row_shape: tuple[int, ...]
    read_rows: Callable[[np.ndarray], np.ndarray]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.source_rows), *self.row_shape

    def __getitem__(self, rows: Any, /) -> np.ndarray:
        return self.read_rows(self.source_rows[rows])


def build_packed_network(network: keras.Model, depth: int) -> keras.Model:
    """Returns the layers of `network` after `depth` as a model of packed rows, sharing weights."""
    tensors = [_get_tokens(network, depth), network.input]
    token_size, pixel_count = (math.prod(tensor.shape[1:]) for tensor in tensors)
    rows = keras.Input((token_size + pixel_count,), dtype="float32")
    parts = rows[:, :token_size], rows[:, token_size:]
    inputs = [
        keras.ops.reshape(part, (-1, *tensor.shape[1:]))
        for part, tensor in zip(parts, tensors, strict=True)
    ]
    return keras.Model(rows, keras.Model(tensors, network.output, name="tail")(inputs))


def _get_tokens(network: keras.Model, depth: int) -> Tensor:
    if depth == 0:
        return network.get_layer("feature_map").output
    return vit.get_last_blocks_input(network, depth)
