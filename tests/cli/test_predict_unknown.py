import csv
import json
import logging
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from fvr_keras.cli import main
from fvr_keras.models import mlp_convnet, pretrained
from fvr_keras.models.network import Network
from fvr_keras.training import finalization
from fvr_keras.training.engine import Engine
from fvr_keras.training.run import Run
from fvr_keras.training.settings import Settings

EXPECTED = [False, False, True]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Holds a run on red and green noise, and a red, a green and a blue image."""
    directory = tmp_path_factory.mktemp("unknown")
    labels = np.arange(200) % 2
    colors = 150 * np.eye(3, dtype="uint8")[:, None, None]
    images = np.random.default_rng(0).integers(0, 100, (200, 4, 4, 3), "uint8") + colors[labels]
    np.savez(directory / "data.npz", x=images, y=labels)
    options = ["--model", "mlp:16", "--epochs", "2", "--out", str(directory / "run")]
    main(["train", str(directory / "data.npz"), *options])
    (directory / "images").mkdir()
    for index, color in enumerate(colors):
        Image.fromarray(np.tile(color + 50, (4, 4, 1))).save(directory / f"images/{index}.png")
    return directory


def test_predict_flags_unknown_image_in_every_output(directory, monkeypatch, capsys):
    monkeypatch.chdir(directory)
    assert [row["is_unknown"] for row in Run.open("run").predict("images")] == EXPECTED
    main(["predict", "run", "images", "--json", "--csv", "out.csv"])
    assert [row["is_unknown"] for row in json.loads(capsys.readouterr().out)] == EXPECTED
    header, *rows = csv.reader(Path("out.csv").read_text().splitlines())
    assert header == ["path", "label", "0", "1", "is_unknown"]
    assert [row[-1] for row in rows] == list(map(str, EXPECTED))
    main(["predict", "run", "images"])
    last_column = [line.split()[-1] for line in capsys.readouterr().out.splitlines()]
    assert (last_column[0], last_column[2:]) == ("unknown", ["no", "no", "yes"])


def test_saved_models_flag_unknown_image(directory):
    main(["export", str(directory / "run"), str(directory / "exported")])
    paths = sorted(directory.glob("images/*"))
    signatures = tf.saved_model.load(str(directory / "run/saved_model")).signatures
    encoded = signatures["serve_encoded"](images=tf.constant([x.read_bytes() for x in paths]))
    exported = tf.saved_model.load(str(directory / "exported"))
    served = exported.serve(np.float32([Image.open(path) for path in paths]))
    for outputs in (encoded, served):
        assert outputs["is_unknown"].numpy().tolist() == EXPECTED
        assert (outputs["unknown_score"].numpy() > 1).tolist() == EXPECTED
    assert Run.open(directory / "run").model().output_shape == (None, 2)


def test_run_of_earlier_release_predicts_without_is_unknown(tmp_path, monkeypatch):
    fixture = Path(__file__).parents[1] / "fixtures/small_jpegs"
    monkeypatch.chdir(shutil.copytree(fixture, tmp_path / "copy"))
    run = Run.open("run")
    assert {row["is_unknown"] for row in run.predict("photos/a")} == {None}
    main(["predict", "run", "photos/a", "--csv", "out.csv"])
    header = Path("out.csv").read_text().splitlines()[0]
    assert header.split(",") == ["path", "label", *run.class_names]


def test_rereading_the_data_logs_nothing(directory, caplog):
    with caplog.at_level(logging.INFO, "fvr_keras.data"):
        Run.open(directory / "run").dataset()
        assert not caplog.text
        assert logging.getLogger("fvr_keras.data").level == logging.INFO


def test_linear_probe_reuses_features_and_reports_failed_export(directory, tmp_path, monkeypatch):
    backbone = Network(mlp_convnet.build_mlp, min_side=4, pretraining_statistics=(127, 64**2))
    monkeypatch.setattr(pretrained, "load_pretrained", lambda *_: backbone)
    monkeypatch.setattr(finalization, "Predictor", None)
    monkeypatch.setattr(finalization, "export_run", Mock(side_effect=OSError("No space left")))
    settings = Settings(str(directory / "data.npz"), "resnet18", weights="imagenet", unfreeze=0)
    with pytest.raises(OSError, match="No space left"):
        Engine(1, quiet=True).train(settings, tmp_path)
    run = Run.read(tmp_path)
    assert not run.finished
    assert len(run.unknown_detector.references) == run.config["data"]["examples"]["train"]


def test_run_from_scratch_without_validation_has_no_detector(directory, tmp_path, monkeypatch):
    monkeypatch.setattr(finalization.RunFinalizer, "_export_network", Mock())
    settings = Settings(str(directory / "data.npz"), "mlp:16", epochs=1, validation_fraction=0)
    assert Engine(1, quiet=True).train(settings, tmp_path).unknown_detector is None
