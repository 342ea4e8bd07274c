"""Selects the output directory of `fvr.compare`, and archives the results that it holds."""

import contextlib
import itertools
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fvr_keras.experiments.comparison import COMPARISON_FILE, REPORT_FILE
from fvr_keras.experiments.results import RESULTS_FILE
from fvr_keras.training import run_directory
from fvr_keras.training.run import CONFIG_FILE

ARCHIVE_DIRECTORY = "previous"
TRIALS_DIRECTORY = "trials"


def resolve_output_directory(out: str | os.PathLike[str] | None, kind: str, resume: bool) -> Path:
    if resume and not out:
        raise ValueError("resume=True needs the directory of the earlier call. Received: out=None")
    return Path(out) if out else _find_unused_path(Path("saved_models"), f"{kind}-")


@contextlib.contextmanager
def lock_output_directory(
    directory: Path, config: Mapping[str, Any], resume: bool
) -> Iterator[None]:
    """Locks `directory`. Unless `resume` is set, earlier results first move to `previous/N`."""
    config_path = directory / COMPARISON_FILE
    stored_config = run_directory.read_json(config_path) if config_path.is_file() else {}
    restarts = not resume and stored_config.get("own_model", False)
    locked_config = stored_config if restarts else config
    with run_directory.lock_directory(directory, COMPARISON_FILE, locked_config):
        if restarts:
            _move_to_archive(directory)
            run_directory.write_json(config_path, config)
        yield


def _move_to_archive(directory: Path) -> None:
    """Moves only what a comparison or a search writes; other files stay where they are."""
    archive = _find_unused_path(directory / ARCHIVE_DIRECTORY, "")
    archive.mkdir(parents=True)
    # The original marks the directory as a comparison until the caller replaces it.
    shutil.copy2(directory / COMPARISON_FILE, archive)
    runs = [path.parent for path in directory.glob(f"*/seed_*/{CONFIG_FILE}")]
    for path in (
        directory / RESULTS_FILE,
        directory / REPORT_FILE,
        directory / TRIALS_DIRECTORY,
        *runs,
    ):
        if path.exists():
            os.renames(path, archive / path.relative_to(directory))


def _find_unused_path(parent: Path, prefix: str) -> Path:
    paths = (parent / f"{prefix}{number}" for number in itertools.count(1))
    return next(path for path in paths if not path.exists())
