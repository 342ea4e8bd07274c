"""An array in a temporary file, for cached activations that may not fit in memory."""

import math
import tempfile
import threading
import weakref
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike


class DiskArray:
    """A `RowArray` that grows by `append`. Its file is deleted with it, or when the process ends.

    Unlike a memory map, it keeps no rows resident, and a full disk raises `OSError`. The file is
    on the file system of `directory`, by default the system's temporary directory.
    """

    def __init__(
        self, row_shape: tuple[int, ...], dtype: DTypeLike, directory: Path | None = None
    ) -> None:
        self.shape, self.dtype = (0, *row_shape), np.dtype(dtype)
        self._row_bytes = math.prod(row_shape) * self.dtype.itemsize
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def append(self, rows: np.ndarray) -> None:
        with self._lock:
            self._file.seek(self.shape[0] * self._row_bytes)
            self._file.write(rows.astype(self.dtype, copy=False).tobytes())
            self.shape = (self.shape[0] + len(rows), *self.shape[1:])

    def __getitem__(self, rows: Any, /) -> np.ndarray:
        indices = np.arange(self.shape[0])[rows]
        values = np.empty((indices.size, *self.shape[1:]), self.dtype)
        with self._lock:
            for position, index in enumerate(indices.ravel().tolist()):
                self._file.seek(index * self._row_bytes)
                self._file.readinto(values[position : position + 1].data)
        return values.reshape(*indices.shape, *self.shape[1:])
