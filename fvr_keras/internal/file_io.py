"""Atomic file writes, and CSV output that escapes spreadsheet formulas."""

import contextlib
import csv
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import filelock

TEMPORARY_PREFIX = ".fvr-draft-"
# The entries of a temporary directory. Its writer holds the lock before it creates the others.
_LOCK_FILE, _OUTPUT_DIRECTORY, _BACKUP_DIRECTORY = "lock", "output", "backup"
_MAX_UNLOCKED_AGE_SECONDS = 24 * 3600
_FORMULA_PATTERN = re.compile(r"'*(?!-\d+(\.\d+)?$)[=+\-@\t\r]")


@contextlib.contextmanager
def replace_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a temporary path for a file or directory, and moves it to `path` on success."""
    target = Path(path).resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with _create_locked_directory(target.parent) as directory:
            temporary_path = directory / _OUTPUT_DIRECTORY / target.name
            yield temporary_path
            _flush_to_disk(temporary_path)
            if temporary_path.is_dir() and target.is_dir():
                # A rename cannot replace a non-empty directory.
                (directory / _BACKUP_DIRECTORY).mkdir()
                target.rename(directory / _BACKUP_DIRECTORY / target.name)
            temporary_path.replace(target)
    except OSError as error:  # The original message has no path, or only the temporary one.
        raise type(error)(f"Cannot write {path}: {error.strerror or error}") from error


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")


def remove_abandoned_directories(parent: Path) -> None:
    """Removes the temporary directories that killed writers left in `parent`.

    The operating system releases the lock of a killed process. A directory whose writer has not
    taken a lock may still be in use, so it is removed only after a day.
    """
    for directory in parent.glob(f"{TEMPORARY_PREFIX}*"):
        # filelock.Timeout is an OSError. Any other one also leaves the directory to its owner.
        with contextlib.suppress(OSError):
            was_locked = (directory / _OUTPUT_DIRECTORY).is_dir()
            is_expired = time.time() - directory.stat().st_mtime > _MAX_UNLOCKED_AGE_SECONDS
            if directory.is_symlink() or not (was_locked or is_expired):
                continue
            with filelock.FileLock(directory / _LOCK_FILE, blocking=False):
                _restore_backup(directory)
            shutil.rmtree(directory)


@contextlib.contextmanager
def _create_locked_directory(parent: Path) -> Iterator[Path]:
    directory = Path(tempfile.mkdtemp(prefix=TEMPORARY_PREFIX, dir=parent))
    try:
        with filelock.FileLock(directory / _LOCK_FILE):
            (directory / _OUTPUT_DIRECTORY).mkdir()
            yield directory
    finally:
        _restore_backup(directory)
        shutil.rmtree(directory, ignore_errors=True)


def _restore_backup(directory: Path) -> None:
    """Moves a target back if its writer stopped between moving it away and replacing it."""
    for backup in (directory / _BACKUP_DIRECTORY).glob("*"):
        target = directory.parent / backup.name
        if (directory / _OUTPUT_DIRECTORY / backup.name).exists() and not target.exists():
            backup.rename(target)


def _flush_to_disk(temporary_path: Path) -> None:
    # Without fsync, a power failure can persist the rename but not the contents.
    for path in (temporary_path, *temporary_path.rglob("*")):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())


@contextlib.contextmanager
def open_csv_writer(
    path: Path, header: Sequence[str]
) -> Iterator[Callable[[Iterable[object]], None]]:
    """Yields a function that writes one row. Overwrites `path` only if its header matches."""
    if path.exists():
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            if next(csv.reader(file), None) not in (None, list(map(escape_formula, header))):
                raise FileExistsError(
                    f"{path} holds something else: its CSV header differs. Choose another path."
                )
    with (
        replace_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(escape_formula, header))
        yield lambda row: writer.writerow(map(escape_formula, row))


def escape_formula(cell: object) -> object:
    """Prefixes a quote to text such as "=1+1", which a spreadsheet would evaluate.

    "'=1+1" gets a second quote, so that `unescape_formula` is an exact inverse.
    """
    return f"'{cell}" if isinstance(cell, str) and _FORMULA_PATTERN.match(cell) else cell


def unescape_formula(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA_PATTERN.match(cell) else cell
