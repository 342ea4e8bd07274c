"""Selects, validates and locks the output directory of a run or an experiment."""

import contextlib
import dataclasses
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from fvr_keras.internal import file_io
from fvr_keras.training import migrations
from fvr_keras.training.settings import Settings

FORMAT_VERSION = migrations.FORMAT_VERSION

_PATH_SETTINGS = ("data", "test_data", "start")
_LOCK_FILE = ".fvr-lock"
_IGNORED_FILES = {_LOCK_FILE, ".DS_Store", "Thumbs.db"}


def get_default_directory(kind: str, config: Mapping[str, Any]) -> Path:
    """Returns a directory in `saved_models/` that is unique to the settings and the data."""
    digest = hashlib.sha256(ascii(_get_identity(config)).encode()).hexdigest()[:6]
    name = re.sub(r"[^\w-]+", "_", f"{config['data']['name']}-{kind}")
    # The digest changes when a release adds a setting, so existing configs are compared too.
    for path in sorted(Path("saved_models").glob(f"{name}-*/*.json")):
        with contextlib.suppress(ValueError, KeyError, TypeError):
            if is_same_job(read_json(path), config):
                return path.parent
    return Path("saved_models", f"{name}-{digest}")


def is_same_job(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    return _get_identity(first) == _get_identity(second)


def iter_stored_configs(
    output_directory: Path | None, name: str, data: str
) -> Iterator[tuple[Path, Any]]:
    """Yields the directory and config of each stored job: in `output_directory`, or on `data`."""
    default_paths = sorted(Path("saved_models").glob(f"*/{name}"))
    for path in [output_directory / name] if output_directory else default_paths:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            config = read_json(path)
            is_candidate = output_directory or config["settings"]["data"] == data
            if is_candidate and "fingerprint" in config["data"]:
                yield path.parent, config


def read_json(path: Path) -> dict[str, Any]:
    """Reads a JSON file of a run or an experiment, migrated to the current format."""
    try:
        document = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    if not isinstance(document, dict):
        raise ValueError(f"{path} is damaged: it is not a JSON object.")
    return migrations.migrate_json(path, document, read_json)


def write_json(path: Path, document: Mapping[str, Any]) -> None:
    file_io.write_text(path, json.dumps(document, indent=2, ensure_ascii=False) + "\n")


@contextlib.contextmanager
def lock_directory(directory: Path, name: str, config: Mapping[str, Any]) -> Iterator[None]:
    """Locks `directory`, which must be new, empty or of the same job, and stores `config` in it.

    `config` must have "format_version", "settings" and a "fingerprint" under "data".
    """
    check_directory(directory, name, config)
    directory.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(directory / _LOCK_FILE, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise BlockingIOError(f"Another command is using {directory}.") from None
    try:
        check_directory(directory, name, config)  # Another process may have written to it.
        file_io.remove_abandoned_directories(directory)
        if not (directory / name).exists():
            write_json(directory / name, config)
        yield
    finally:
        lock.release()


def check_directory(directory: Path, name: str, config: Mapping[str, Any]) -> None:
    """Raises if `directory` holds unrelated files, or a job with other settings."""
    stored = read_json(directory / name) if (directory / name).is_file() else {}
    if not {"format_version", "settings", "data"} <= stored.keys():
        entries = [entry.name for entry in directory.iterdir()] if directory.exists() else []
        foreign_files = [
            entry
            for entry in entries
            if entry not in _IGNORED_FILES and not entry.startswith(file_io.TEMPORARY_PREFIX)
        ]
        if foreign_files:
            raise FileExistsError(
                f"{directory} already holds other files, such as {min(foreign_files)}. "
                "Choose another --out."
            )
        return
    old, new = _get_identity(stored), _get_identity(config)
    changed = [
        f"{key} was {old.get(key)}, now {new.get(key)}"
        for key in new | old
        if old.get(key) != new.get(key)
    ]
    if changed:
        raise ValueError(
            f"{directory} was made with other settings: {'; '.join(changed)}. Choose another --out."
        )


def update_data_paths(path: Path, config: Mapping[str, Any]) -> None:
    """Copies the data paths of `config` to the stored config of the same job at `path`."""
    if not path.is_file():
        return
    stored = read_json(path)
    names = stored["settings"].keys() & _PATH_SETTINGS
    settings = stored["settings"] | {name: config["settings"][name] for name in names}
    if settings != stored["settings"]:
        write_json(path, stored | {"settings": settings})


def _get_identity(config: Mapping[str, Any]) -> dict[str, Any]:
    # Missing settings take their defaults. Data is identified by content, so its path may change.
    values = config["settings"]
    if not config.get("own_model"):
        values = dataclasses.asdict(Settings.from_json(values))
    settings = {name: value for name, value in values.items() if name not in _PATH_SETTINGS}
    settings["the data's fingerprint"] = config["data"]["fingerprint"]
    return settings | {"the model's fingerprint": config.get("model_fingerprint")}
