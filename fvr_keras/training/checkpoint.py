"""Saves and restores a run's variables, by name, and its history in one file."""

import collections
import json
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import keras
import numpy as np

from fvr_keras.internal import file_io
from fvr_keras.training import migrations

History = list[dict[str, float]]
Variables = Mapping[str, keras.Variable]


def get_named_variables(**groups: Sequence[keras.Variable]) -> Variables:
    """Keys variables by "group/layer/variable/count", which is stable across processes."""
    counts: collections.Counter[str] = collections.Counter()
    variables = {}
    for group, group_variables in groups.items():
        for variable in group_variables:
            # The suffix of an automatic layer name depends on what the process built before.
            name = re.sub(r"_\d+", "", "/".join([group, *variable.path.split("/")[-2:]]))
            counts[name] += 1
            variables[f"{name}/{counts[name]}"] = variable
    return variables


def save_checkpoint(path: Path, variables: Variables, history: History) -> None:
    values = {name: variable.numpy() for name, variable in variables.items()}
    if not all(np.isfinite(value).all() for value in values.values()):
        raise FloatingPointError("A weight is not finite")
    with file_io.replace_atomically(path) as temporary_path:
        np.savez(temporary_path, **values, history=json.dumps(history))


def restore_checkpoint(path: Path, variables: Variables) -> History:
    """Assigns the stored values to `variables` and returns one row for each finished epoch.

    A non-trainable variable that the checkpoint lacks keeps its initial value.
    """
    try:
        with np.load(path) as stored:
            values = dict(stored)
        history = json.loads(values.pop("history").item())
        values = migrations.migrate_checkpoint(values, variables)
        for name in {*values, *(name for name in variables if variables[name].trainable)}:
            variables[name].assign(values[name])
    except (zipfile.BadZipFile, EOFError, KeyError, ValueError, NotImplementedError) as error:
        raise ValueError(
            f"The checkpoint {path} is damaged. Restore it from a backup, or move it away to "
            "restart the run."
        ) from error
    return history
