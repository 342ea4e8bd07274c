"""Caches of decoded images and of the results of scanning image files."""

import contextlib
import contextvars
import dataclasses
import functools
import gzip
import io
import json
import os
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from fvr_keras.data.decoding import DECODING_ERRORS
from fvr_keras.data.identity import compute_content_hash
from fvr_keras.internal import file_io

CACHE_BYTES = 2**30
_MIN_FILES_FOR_PROGRESS = 5000
_THREAD_NAME = "fvr_data"

THREAD_POOL = ThreadPoolExecutor(os.process_cpu_count(), _THREAD_NAME)
"""Runs all reading and decoding, also for `tf.data`. Python joins these threads at exit, whereas
a TensorFlow thread that is inside OpenCV at exit aborts the process."""


@dataclasses.dataclass(frozen=True)
class EncodedFiles:
    """Encoded images, indexed by row.

    Attributes:
        names: The name of each image in error messages.
        read: Returns the bytes of a row.
        banner_height: The number of pixel rows to remove from the bottom of each image.
    """

    names: Sequence[str]
    read: Callable[[int], bytes]
    banner_height: int = 0

    @classmethod
    def from_paths(cls, paths: Sequence[str | os.PathLike[str]], banner_height: int = 0) -> Self:
        names = [os.fspath(path) for path in paths]

        def read_file(row: int) -> bytes:
            with io.FileIO(names[row]) as file:  # pathlib holds the GIL much longer.
                return file.readall()

        return cls(names, read_file, banner_height)

    def __len__(self) -> int:
        return len(self.names)


class Decoder(Protocol):
    @property
    def name(self) -> str:
        """The `ScanCache` key; equal for decoders that give equal sizes and metadata."""

    def decode_file(self, data: bytes) -> tuple[np.ndarray, Any]:
        """Returns the upright, full-size values and the context for `resize_values`."""

    def resize_values(self, values: np.ndarray, context: Any, /) -> np.ndarray: ...

    def extract_metadata(self, data: bytes, values: np.ndarray, context: Any, /) -> Any:
        """Returns the JSON-serializable metadata that a scan records for the file."""


@dataclasses.dataclass(frozen=True)
class ScanResult:
    """The result of decoding each file. An unreadable file has None metadata and a NaN size."""

    checksums: np.ndarray
    sizes: np.ndarray
    metadata: list[Any]
    problems: list[str]

    @property
    def aspect_ratios(self) -> np.ndarray:
        return self.sizes[:, 1] / self.sizes[:, 0]


class ImageCache:
    """Decodes and resizes `files` on demand, and caches up to `CACHE_BYTES` of the results."""

    def __init__(self, files: EncodedFiles, decoder: Decoder) -> None:
        self.files = files
        self._decoder = decoder
        self._cache: dict[int, np.ndarray] = {}
        self._free_bytes = CACHE_BYTES
        self._lock = threading.Lock()

    def get(self, row: int) -> np.ndarray:
        if row in self._cache:
            return self._cache[row]
        return self.process_file(
            row, lambda data: self._resize_and_cache(row, *self._decoder.decode_file(data))
        )

    def process_file(self, row: int, process: Callable[[bytes], Any]) -> Any:
        try:
            return process(self.files.read(row))
        except DECODING_ERRORS as error:
            raise ValueError(f"Cannot read {self._describe_error(row, error)}") from error

    def gather_rows(
        self, rows: Any, shape: tuple[int, ...], view: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Returns `view` of each image in `rows`, as a uint8 array whose rows have `shape`."""
        if isinstance(rows, slice):
            rows = range(len(self.files))[rows]
        row_list = np.ravel(rows).tolist()
        batch = np.empty((len(row_list), *shape), np.uint8)

        def fill_row(index: int) -> None:
            batch[index] = view(self.get(row_list[index]))

        uncached = [index for index, row in enumerate(row_list) if row not in self._cache]
        futures = {index: THREAD_POOL.submit(fill_row, index) for index in uncached}
        for index in range(len(row_list)):
            # Waiting for a queued task could deadlock, as this may be a pool thread too.
            if index not in futures or futures[index].cancel():
                fill_row(index)
        for future in futures.values():
            if not future.cancelled():
                future.result()
        return batch.reshape(*np.shape(rows), *shape)

    @functools.cached_property
    def scan_result(self) -> ScanResult:
        """Decodes and caches every file that the active `ScanCache` does not list."""
        from rich.console import Console
        from rich.progress import track

        count = len(self.files)
        checksums, sizes = np.zeros(count, np.int64), np.full((count, 2), np.nan)
        metadata, entries = [None] * count, ScanCache.get_active_entries(self._decoder.name)

        def scan_file(row: int) -> str | None:
            try:
                data = self.files.read(row)
                if (digest := f"{compute_content_hash(data):x}") not in entries:
                    values, context = self._decoder.decode_file(data)
                    self._resize_and_cache(row, values, context)
                    file_metadata = self._decoder.extract_metadata(data, values, context)
                    entries[digest] = values.shape[:2], file_metadata
            except DECODING_ERRORS as error:
                return self._describe_error(row, error)
            checksums[row], (sizes[row], metadata[row]) = zlib.crc32(data), entries[digest]
            return None

        errors: Any = map_in_threads(scan_file, range(count))
        if count >= _MIN_FILES_FOR_PROGRESS:
            errors = track(errors, "Checking images", count, console=Console(stderr=True))
        return ScanResult(checksums, sizes, metadata, list(filter(None, errors)))

    def _resize_and_cache(self, row: int, values: np.ndarray, context: Any) -> np.ndarray:
        pixels = self._decoder.resize_values(values, context)
        # No eviction: with shuffled epochs, every subset of rows has the same hit rate.
        with self._lock:
            if row not in self._cache and pixels.nbytes <= self._free_bytes:
                self._cache[row] = pixels
                self._free_bytes -= pixels.nbytes
        return pixels

    def _describe_error(self, row: int, error: Exception) -> str:
        return f"{self.files.names[row]}: {getattr(error, 'strerror', None) or error}"


def map_in_threads(
    function: Callable[[int], Any], indices: Iterable[int], buffer_size: int = 32
) -> Iterator[Any]:
    """Maps `function` over `indices` in `THREAD_POOL`, in order and `buffer_size` results ahead."""
    if threading.current_thread().name.startswith(_THREAD_NAME):
        return map(function, indices)  # A pool thread that waits for the pool could deadlock.
    return THREAD_POOL.map(function, indices, buffersize=buffer_size)


_SCAN_FILE_NAME = "decoded.json.gz"

ScanEntries = dict[str, Any]
"""Maps a file's content hash to its image size and metadata."""

_ACTIVE_SCAN_CACHE: contextvars.ContextVar[ScanCache] = contextvars.ContextVar("scan_cache")


class ScanCache:
    """Scan results by decoder and content hash, initialized from those saved in `directories`."""

    def __init__(self, directories: Iterable[Path] = ()) -> None:
        self._by_decoder: dict[str, ScanEntries] = {}
        self._loaded_directories: set[Path] = set()
        self.load_directories(directories)

    def load_directories(self, directories: Iterable[Path]) -> None:
        for directory in set(directories) - self._loaded_directories:
            # A missing or corrupt file only means that the images are decoded again.
            with contextlib.suppress(OSError, EOFError, ValueError, zlib.error):
                stored = json.loads(gzip.decompress((directory / _SCAN_FILE_NAME).read_bytes()))
                for decoder, entries in stored.items():
                    self._by_decoder.setdefault(decoder, {}).update(entries)
                self._loaded_directories.add(directory)

    def save(self, directory: Path) -> None:
        if self._by_decoder and not (directory / _SCAN_FILE_NAME).exists():
            with file_io.replace_atomically(directory / _SCAN_FILE_NAME) as temporary_path:
                temporary_path.write_bytes(gzip.compress(json.dumps(self._by_decoder).encode(), 1))

    @contextlib.contextmanager
    def set_active(self) -> Iterator[None]:
        """Makes scans that start inside the context read from and write to this cache."""
        token = _ACTIVE_SCAN_CACHE.set(self)
        try:
            yield
        finally:
            _ACTIVE_SCAN_CACHE.reset(token)

    @classmethod
    def get_active_entries(cls, decoder: str) -> ScanEntries:
        return _ACTIVE_SCAN_CACHE.get(cls())._by_decoder.setdefault(decoder, {})
