import json
import math
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from fvr_keras.cli import main
from fvr_keras.experiments.tune import tune
from fvr_keras.training import run_directory
from fvr_keras.training.engine import Engine
from fvr_keras.training.run import JACKKNIFE_FILE, VALIDATION_FILE, Run
from fvr_keras.training.settings import SEARCHED_SETTINGS, Settings

SETTINGS = Settings("moons", "mlp:8", validation_fraction=0.2)
FORMAT_3_DIRECTORY = Path(__file__).parents[1] / "fixtures/format_3"


class StubEngine(Engine):
    """Scores each trial with a function of its settings, and trains nothing."""

    def __init__(self, compute_accuracy=lambda settings: 0.5):
        super().__init__(1, quiet=True)
        self.compute_accuracy, self.trial_settings = compute_accuracy, []

    def validate_network(self, job):
        pass

    def run_trial(self, job, out, title=""):
        self.trial_settings.append(job.settings)
        accuracy = self.compute_accuracy(job.settings)
        out.mkdir(parents=True, exist_ok=True)
        run_directory.write_json(out / JACKKNIFE_FILE, {VALIDATION_FILE: [accuracy] * 10})
        return {"accuracy": accuracy, "nll": -math.log(accuracy)}

    def train(self, job, out=None, title=None):
        run = Run.from_job(out, job, kind="")
        out.mkdir(exist_ok=True)
        run_directory.write_json(out / "config.json", run.config)
        return SimpleNamespace(metrics={"accuracy": 0.5}, metric="accuracy", path=out)

    def get_varied_settings(self):
        return {
            name
            for name in SEARCHED_SETTINGS
            if len({getattr(settings, name) for settings in self.trial_settings}) > 1
        }


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_command_tests_only_winner_resumes_and_prints_reproducing_command(tmp_path, capsys):
    command = ["tune", "moons", "--model", "mlp:8", "--epochs", "2", "--devices", "1", "--json"]
    command += ["--dropout", "0", "--no-nesterov", "--max-trials", "1", "--out", str(tmp_path)]
    main(command)
    results = json.loads(capsys.readouterr().out)
    assert results["space"]["dropout"] == [0]
    assert len(results["space"]["label_smoothing"]) > 1
    assert [path.parent.name for path in tmp_path.rglob("metrics.json")] == ["best"]
    assert [path.parent.name for path in tmp_path.rglob("checkpoint.npz")] == ["best"]
    assert results["cost_in_full_runs"] == len(list(tmp_path.rglob("history.csv")))
    assert (tmp_path / "report.html").is_file()
    released = json.loads((FORMAT_3_DIRECTORY / "cli_tune/results.json").read_text())
    assert released.keys() <= results.keys()
    assert released["trials"][0].keys() <= results["trials"][0].keys()

    files = read_files(tmp_path)
    main(command)
    assert json.loads(capsys.readouterr().out) == results
    assert read_files(tmp_path / "trials").items() <= files.items()

    # A directory raises if the settings differ from its own.
    main([*shlex.split(results["code"])[1:], "--out", str(tmp_path / "best"), "--json"])
    assert json.loads(capsys.readouterr().out)["nll"] == results["test"]["nll"]


def test_search_finds_optimum_and_keeps_previous_winner(tmp_path):
    engine = StubEngine(lambda settings: 0.4 + settings.dropout)
    assert not tune(SETTINGS, tmp_path, max_trials=1, engine=engine)[1]["clear"]
    _, results = tune(SETTINGS, tmp_path, engine=engine)
    assert results["clear"]
    assert Run.read(tmp_path / "best").settings.dropout == 0.5
    assert Run.read(tmp_path / "previous/1").settings.dropout == 0
    assert engine.get_varied_settings() == set(SEARCHED_SETTINGS) - {"augmentation", "mixing"}
    assert {settings.seed for settings in engine.trial_settings} == {0, 1, 2}
    assert 16 <= len(results["trials"]) <= 17


def test_images_search_flip_and_mixing_except_where_fixed(images_npz, tmp_path):
    settings = Settings(images_npz, validation_fraction=0.4, learning_rate=0.02, epochs=3)
    engine = StubEngine()
    tune(settings, tmp_path / "free", fixed=["ema"], engine=engine)
    assert set(SEARCHED_SETTINGS) - engine.get_varied_settings() == {
        "learning_rate",
        "epochs",
        "ema",
    }
    engine = StubEngine()
    settings = settings.replace(augmentation=("flip", "crop"), mixing="bc_plus")
    tune(settings, tmp_path / "fixed", engine=engine)
    assert not engine.get_varied_settings() & {"augmentation", "mixing"}


def test_diverged_trial_is_skipped(tmp_path):
    def compute_accuracy(settings):
        if settings.dropout == 0.5:
            raise FloatingPointError
        return 0.4 + settings.dropout

    _, results = tune(SETTINGS, tmp_path, max_trials=4, engine=StubEngine(compute_accuracy))
    assert "diverged" in {trial["state"] for trial in results["trials"]}
    assert results["hyperparameters"]["dropout"] == 0.3


def test_small_validation_split_keeps_defaults(tmp_path):
    engine = StubEngine(lambda settings: 0.5 if settings.gamma else 0.9)
    _, results = tune(SETTINGS.replace(validation_fraction=0.02), tmp_path, engine=engine)
    assert (results["gamma"], results["clear"]) == ("auto", False)
    assert engine.get_varied_settings() == {"gamma"}


def test_format_3_directory_is_not_modified(tmp_path, monkeypatch):
    shutil.copytree(FORMAT_3_DIRECTORY / "cli_tune", tmp_path / "cli_tune")
    shutil.copy(FORMAT_3_DIRECTORY / "vectors.npz", tmp_path)
    monkeypatch.chdir(tmp_path)
    files = read_files(Path("cli_tune"))
    settings = Settings("vectors.npz", "mlp:4", epochs=4)
    directory, _ = tune(settings, "cli_tune", max_trials=1, engine=StubEngine())
    assert directory == Path("cli_tune/joint_search")
    assert files.items() <= read_files(Path("cli_tune")).items()
    run = Run.open("cli_tune/best")
    inputs, labels = run.dataset().test.read(slice(None))
    assert np.mean(run.model().predict_on_batch(inputs).argmax(1) == labels) == pytest.approx(
        run.metrics["accuracy"]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"fixed": ["flip"]}, "fixed must"), ({"max_trials": 0}, "max_trials")],
)
def test_invalid_arguments_raise(tmp_path, arguments, message):
    with pytest.raises(ValueError, match=message):
        tune(SETTINGS, tmp_path, **arguments)
