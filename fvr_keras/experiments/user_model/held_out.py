"""The test examples of a run."""

import math
from collections.abc import Iterator

import numpy as np

from fvr_keras.analysis.intervals import MAX_JACKKNIFE_BLOCKS, assign_jackknife_blocks
from fvr_keras.internal.array_data import Examples


class HeldOutData:
    """Test examples, with a jackknife block for each that is the same in every run.

    Attributes:
        chunks: One `Examples`, or several if they are padded to different shapes.
        fixed_batch_size: The only batch size that the model accepts, or None if it accepts any.
            `array_data.predict_batch` pads a smaller batch to it.
    """

    def __init__(
        self,
        chunks: list[Examples],
        groups: np.ndarray | None = None,
        fixed_batch_size: int | None = None,
    ) -> None:
        merged = Examples.concatenate_batches(chunks) if len(chunks) > 1 else chunks[0]
        self.chunks = chunks if merged is None else [merged]
        self.size = sum(chunk.size for chunk in chunks)
        self.fixed_batch_size = fixed_batch_size
        if groups is None:  # If chunks differ in shape, contiguous blocks keep the batches large.
            group_size = 1 if merged is not None else math.ceil(self.size / MAX_JACKKNIFE_BLOCKS)
            groups = np.arange(self.size) // group_size
        self.blocks = assign_jackknife_blocks(groups)

    def iter_batches(self, mask: np.ndarray, batch_size: int) -> Iterator[Examples]:
        """Yields the examples where `mask` is True."""
        offsets = np.cumsum([chunk.size for chunk in self.chunks])
        for chunk, chunk_mask in zip(self.chunks, np.split(mask, offsets[:-1]), strict=True):
            rows = np.flatnonzero(chunk_mask)
            for start in range(0, len(rows), batch_size):
                yield chunk.select_rows(rows[start : start + batch_size]).to_step_data()
