"""Gives each run its own copies of the user's callbacks, and its own output files."""

import contextlib
import itertools
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras.callbacks import Callback

from fvr_keras.experiments.user_model.state_copy import copy_state, is_installed_class, is_variable

CALLBACK_DIRECTORY = "callbacks"

_KERAS_OUTPUT_ATTRIBUTES = {
    keras.callbacks.BackupAndRestore: "backup_dir",
    keras.callbacks.CSVLogger: "filename",
    keras.callbacks.ModelCheckpoint: "filepath",
    keras.callbacks.TensorBoard: "log_dir",
}
_PATH_ATTRIBUTE = re.compile(r"(path|file|file_?name|dir|directory|folder)$")
_OUTPUT_ATTRIBUTE = re.compile(r"(^|_)(out|output|log|logs|save|checkpoint|ckpt|backup)(_|dir)")
_MAX_COPIED_BYTES = 64 << 20


def copy_callbacks(
    callbacks: Iterable[Callback] | None, run_directory: str | os.PathLike[str]
) -> list[Callback]:
    """Returns copies of `callbacks` that share no state with them and write to `run_directory`.

    If a callback has an output path, this creates `run_directory/callbacks`.
    """
    memo: dict[int, Any] = {}
    copies = [copy_state(callback, memo) for callback in callbacks or ()]
    paths = _PathMap(Path(run_directory, CALLBACK_DIRECTORY))
    # Callbacks that are attributes of other callbacks are in the memo too.
    nested = [value for value in memo.values() if isinstance(value, Callback)]
    for callback in nested:
        _redirect_keras_paths(callback, paths)
    for callback in nested:
        if not is_installed_class(type(callback)):
            _redirect_user_paths(callback, paths)
    return copies


@contextlib.contextmanager
def restore_variables(callbacks: Iterable[Callback] | None) -> Iterator[None]:
    """Restores the variables of `callbacks` on exit. Their copies share them with the model."""
    memo: dict[int, Any] = {}
    for callback in callbacks or ():
        copy_state(callback, memo)
    variables = [value for value in memo.values() if is_variable(value)]
    variables += [v for m in memo.values() if isinstance(m, keras.Metric) for v in m.variables]
    initial_values = [np.array(variable.numpy()) for variable in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, initial_values, strict=True):
            variable.assign(value)


class HistoryRecorder(Callback):
    """Records a row for each epoch. Keras's `History` misaligns values that skip epochs."""

    def __init__(self) -> None:
        super().__init__()
        self.rows: list[dict[str, float]] = []

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.rows.append({"epoch": epoch + 1} | {k: np.mean(value) for k, value in logs.items()})


class _PathMap:
    """Maps each distinct path to a distinct path in `directory`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory.absolute()
        self.targets: dict[Path, Path] = {}

    def get_target(self, path: str | os.PathLike[str]) -> Path:
        source = Path(path).resolve()
        if source not in self.targets:
            # The components from the first "{epoch}" field on distinguish the files of one run.
            fields = (index for index, part in enumerate(Path(path).parts) if "{" in part)
            name = Path(*Path(path).parts[next(fields, -1) :]) if "{" in str(path) else source.name
            parents = (self.directory / str(index or "") for index in itertools.count())
            parent = next(p for p in parents if p / name not in self.targets.values())
            parent.mkdir(parents=True, exist_ok=True)
            self.targets[source] = parent / name
        return self.targets[source]


def _redirect_keras_paths(callback: Callback, paths: _PathMap) -> None:
    for cls, name in _KERAS_OUTPUT_ATTRIBUTES.items():
        if not isinstance(callback, cls):
            continue
        source = os.fspath(getattr(callback, name))
        target = str(paths.get_target(source))
        if cls is keras.callbacks.ModelCheckpoint:  # Keras calls `format` on the whole path.
            prefix = str(paths.directory)
            target = re.sub(r"[{}]", r"\g<0>\g<0>", prefix) + target.removeprefix(prefix)
        if cls is keras.callbacks.BackupAndRestore:  # Its constructor derives the file paths.
            for key, value in vars(callback).items():
                if key.endswith("_path") and isinstance(value, str):
                    vars(callback)[key] = str(Path(target, Path(value).name))
        setattr(callback, name, target)


def _redirect_user_paths(callback: Callback, paths: _PathMap) -> None:
    """Redirects the path attributes of a user's class, which may be inputs or outputs.

    An existing file is therefore copied to the new path. A large file, or a directory with
    contents and without a name such as `output_dir`, is an input and keeps its path.
    """
    for name, value in vars(callback).items():
        is_path_string = isinstance(value, str) and value and _PATH_ATTRIBUTE.search(name)
        if not (isinstance(value, Path) or is_path_string) or "://" in str(value):
            continue
        source = Path(value)
        if source.is_relative_to(paths.directory) or _is_input_path(name, source):
            continue
        is_keras_output = source.resolve() in paths.targets
        target = paths.get_target(source)
        if source.is_dir():
            target.mkdir(exist_ok=True)
        elif source.is_file() and not is_keras_output:
            shutil.copyfile(source, target)
        suffix = os.sep if str(value).endswith(os.sep) else ""
        vars(callback)[name] = target if isinstance(value, Path) else f"{target}{suffix}"


def _is_input_path(attribute_name: str, path: Path) -> bool:
    if not path.exists() or _OUTPUT_ATTRIBUTE.search(attribute_name):
        return False
    return any(path.iterdir()) if path.is_dir() else path.stat().st_size > _MAX_COPIED_BYTES
