import os
import subprocess
import sys
from pathlib import Path

import keras
import pytest

from fvr_keras.exporting import export
from fvr_keras.internal import file_io

WRITE_UNTIL_INPUT_ENDS = """
import sys
from fvr_keras.internal import file_io
with file_io.replace_atomically("other") as path:
    path.write_text("complete")
    print(flush=True)
    sys.stdin.read()
"""
EXIT_BETWEEN_RENAMES = """
import os, pathlib
from fvr_keras.internal import file_io
pathlib.Path.replace = lambda *_: os._exit(0)
with file_io.replace_atomically("saved") as path:
    path.mkdir()
"""


def export_and_list_entries(directory):
    export(keras.Sequential([keras.Input((2,)), keras.layers.ReLU()]), directory / "model.keras")
    return sorted(path.name for path in directory.iterdir())


@pytest.fixture
def writer(tmp_path):
    """A process that is in the middle of writing `tmp_path / "other"`."""
    command = [sys.executable, "-c", WRITE_UNTIL_INPUT_ENDS]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as process:
        process.stdout.readline()
        assert len(list(tmp_path.iterdir())) == 1
        yield process


def test_directory_of_killed_writer_is_removed(writer, tmp_path):
    writer.kill()
    writer.wait()
    assert export_and_list_entries(tmp_path) == ["model.keras"]


def test_directory_of_running_writer_is_kept_at_any_age(writer, tmp_path):
    os.utime(next(tmp_path.iterdir()), (0, 0))
    export_and_list_entries(tmp_path)
    writer.communicate()
    assert (tmp_path / "other").read_text() == "complete"
    assert export_and_list_entries(tmp_path) == ["model.keras", "other"]


def test_directory_of_writer_in_this_process_is_kept(tmp_path):
    with file_io.replace_atomically(tmp_path / "other") as path:
        path.write_text("complete")
        export_and_list_entries(tmp_path)
    assert (tmp_path / "other").read_text() == "complete"


def test_directory_without_lock_is_removed_only_when_old(tmp_path):
    (directory := tmp_path / f"{file_io.TEMPORARY_PREFIX}a").mkdir()
    assert export_and_list_entries(tmp_path) == [directory.name, "model.keras"]
    os.utime(directory, (0, 0))
    assert export_and_list_entries(tmp_path) == ["model.keras"]


def test_target_is_restored_after_kill_between_renames(tmp_path):
    (tmp_path / "saved/earlier").mkdir(parents=True)
    subprocess.run([sys.executable, "-c", EXIT_BETWEEN_RENAMES], cwd=tmp_path, check=True)
    assert not (tmp_path / "saved").exists()
    assert export_and_list_entries(tmp_path) == ["model.keras", "saved"]
    assert (tmp_path / "saved/earlier").is_dir()


def test_target_is_restored_after_failed_rename(tmp_path, monkeypatch):
    def raise_error(*_):
        raise OSError("Input/output error")

    (tmp_path / "saved/earlier").mkdir(parents=True)
    monkeypatch.setattr(Path, "replace", raise_error)
    with pytest.raises(OSError), file_io.replace_atomically(tmp_path / "saved") as path:
        path.mkdir()
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "saved", tmp_path / "saved/earlier"]
