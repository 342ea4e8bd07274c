"""Files written by a release, which every later one must open. Never regenerate them."""

import dataclasses
import json
import shutil
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy.special import softmax
from scipy.stats import binomtest
from sklearn.datasets import load_digits

import fvr_keras as fvr
from fvr_keras.experiments.compare import compare
from fvr_keras.experiments.inference import evaluate_run
from fvr_keras.experiments.review import review
from fvr_keras.penalty.config import RULE
from fvr_keras.training import checkpoint, run_directory
from fvr_keras.training.engine import Engine
from fvr_keras.training.run import Run
from fvr_keras.training.settings import Settings

TESTS = Path(__file__).parent
DIGITS_RUN = TESTS.parent / "saved_models/digits_mlp"
FORMAT_3_RULE = "bounded"


def test_format_1_run_reproduces_stored_scores():
    run = Run.open(DIGITS_RUN)
    scores = evaluate_run(run)
    assert scores["accuracy"] == run.metrics["accuracy"]
    assert scores["nll"] == pytest.approx(run.metrics["nll"], rel=1e-4)
    assert len(run.history["loss"]) == run.settings.epochs


def test_format_1_saved_model_classifies_digits():
    model = tf.saved_model.load(str(DIGITS_RUN / "saved_model"))
    pixels = np.float32(load_digits().images[:3, ..., None] * 255 / 16)
    assert model.serve(pixels)["labels"].numpy().tolist() == [b"0", b"1", b"2"]


def test_format_1_checkpoint_resumes(tmp_path):
    run = Run.open(DIGITS_RUN)
    shutil.copytree(DIGITS_RUN, tmp_path / "run", ignore=shutil.ignore_patterns("metrics.json"))
    resumed = Engine(1, quiet=True).train(run.settings, tmp_path / "run")
    assert {name: resumed.metrics[name] for name in run.metrics} == pytest.approx(run.metrics, 1e-3)
    assert resumed.rule == "confidence"  # No step was left to take.


def test_format_1_resumed_run_matches_uninterrupted_run(tmp_path):
    # One epoch of two, with BatchNorm, dropout, VAT, AdamW and a numeric gamma.
    directory = shutil.copytree(TESTS / "fixtures/interrupted_vat", tmp_path / "resumed")
    settings, engine = Run.read(directory).settings, Engine(1, quiet=True)
    first_loss = Run(directory, {}).history["loss"]
    shutil.copytree(
        directory, tmp_path / "uninterrupted", ignore=shutil.ignore_patterns("*.npz", "*.csv")
    )
    for out in (directory, tmp_path / "uninterrupted"):
        engine.run_trial(settings, out)
    assert Run(directory, {}).history["loss"][:1] == first_loss
    resumed, uninterrupted = (
        np.load(out / "checkpoint.npz") for out in (directory, tmp_path / "uninterrupted")
    )
    for name in set(uninterrupted) - {"history"}:
        np.testing.assert_allclose(resumed[name], uninterrupted[name], rtol=1e-2, atol=1e-3)


def test_format_1_resumed_run_stores_every_rule(tmp_path):
    directory = shutil.copytree(TESTS / "fixtures/interrupted_auto", tmp_path / "run")
    assert Run.read(directory).rule == Run.open(DIGITS_RUN).rule == "confidence"
    resumed = Engine(1, quiet=True).train(Run.read(directory).settings, directory)
    assert resumed.rule == f"confidence+{RULE}"
    before, after = resumed.history["fvr_features_gamma"]
    assert np.isnan(before)
    assert after > 0
    with pytest.warns(UserWarning, match="earlier rule"):
        Engine(1, quiet=True).train(resumed.settings, directory)


@pytest.mark.usefixtures("skip_saved_model")
def test_format_1_comparison_keeps_and_excludes_run_of_earlier_rule(tmp_path):
    settings = Run.read(TESTS / "fixtures/interrupted_auto").settings
    shutil.copy(TESTS / "fixtures/interrupted_auto/config.json", tmp_path / "comparison.json")
    earlier = shutil.copytree(TESTS / "fixtures/interrupted_auto", tmp_path / "fvr/seed_0")
    comparison = compare(settings, tmp_path, seeds=2, report=False)
    assert [run.rule for run in comparison.runs("fvr")] == [RULE] * 2
    assert comparison.results["methods"]["fvr"]["rule"] == RULE
    assert Run.read(earlier).history["epoch"] == [1]


def test_format_1_compiled_model_continues_training():
    # An identity Dense layer, then gamma=0.5 and "auto"; our SGD with warm-up, after one step.
    model = keras.saving.load_model(TESTS / "fixtures/regularized_0_1_0.keras")
    x = np.float32([[0, 0], [2, 4]])
    assert int(model.optimizer.iterations) == 1
    logs = model.train_on_batch(x, x, return_dict=True)
    assert [logs[name] for name in logs if name.endswith("variance")] == [2 + 8] * 2
    assert logs["loss"] == pytest.approx(0.5 * (2 + 8))  # "auto" leaves a regression's output alone


def test_format_1_attached_model_trains_and_detaches():
    # Two identity Dense layers, the second with a softmax and a loss under its name.
    model = keras.saving.load_model(TESTS / "fixtures/attached_0_1_0.keras")
    x = np.float32([[1, 0], [0, 1]])
    plain = fvr.detach(model)
    np.testing.assert_allclose(plain(x), softmax(x, axis=1), rtol=1e-6)
    assert [layer.name for layer in plain.layers[1:]] == ["hidden", "head"]
    np.testing.assert_array_equal(plain.get_layer("head").kernel, np.eye(2))
    assert model.train_on_batch(x, np.arange(2), return_dict=True)["fvr_head_gamma"] > 0.01
    assert fvr.attach(model, "head", 0.5).get_layer("fvr_head").gamma == 0.5


def test_format_1_jpeg_run_keeps_pixels_and_splits(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(TESTS / "fixtures/small_jpegs", tmp_path / "copy"))
    run = Run.open("run")
    assert evaluate_run(run)["nll"] == pytest.approx(run.metrics["nll"], rel=1e-4)
    next(shutil.copytree("photos", Path("fewer")).glob("a/*")).unlink()
    assert evaluate_run(run, "fewer")["examples"] <= 3
    recorded = run.metrics["uncalibrated_nll"]
    Path("run/metrics.json").unlink()
    resumed = Engine(1, quiet=True).train(run.settings.replace(augmentation=None), "run")
    assert resumed.metrics["uncalibrated_nll"] == pytest.approx(recorded, rel=1e-4)


@pytest.fixture
def format_3_directory(tmp_path, monkeypatch):
    """Changes into a copy of the format 3 fixtures, whose configs have relative data paths."""
    monkeypatch.chdir(shutil.copytree(TESTS / "fixtures/format_3", tmp_path / "format_3"))


def read_json(path):
    return json.loads(Path(path).read_text())


def read_arrays(path):
    with np.load(path) as archive:
        return dict(archive)


def test_format_3_checkpoint_restores_every_variable(format_3_directory):
    engine = Engine(1, quiet=True)
    variables = engine.compile(engine.prepare(Run.read(Path("interrupted")).settings)).variables
    expected = read_arrays("interrupted/checkpoint.npz")
    history = checkpoint.restore_checkpoint(Path("interrupted/checkpoint.npz"), variables)
    assert history == json.loads(expected.pop("history").item())
    assert {key.partition("/")[0] for key in expected} == {"network", "optimizer"}
    for key, value in expected.items():
        np.testing.assert_array_equal(variables[key].numpy(), value, err_msg=key)


def test_format_3_interrupted_run_resumes(format_3_directory):
    (first_epoch,) = json.loads(read_arrays("interrupted/checkpoint.npz")["history"].item())
    expected_splits = read_arrays("interrupted/splits.npz")
    resumed = Engine(1, quiet=True).train(Run.read(Path("interrupted")).settings, "interrupted")
    assert resumed.finished
    assert resumed.rule == "+".join(dict.fromkeys([FORMAT_3_RULE, RULE]))
    assert resumed.history["epoch"] == [1, 2]
    assert {name: resumed.history[name][0] for name in first_epoch} == first_epoch
    np.testing.assert_equal(resumed.read_split_hashes(), expected_splits)


def test_format_3_transfer_run_metadata_supports_review(format_3_directory, monkeypatch):
    run = Run.open("transfer")
    assert (run.settings.model, run.class_names) == ("dinov2_small", ("green", "red"))
    assert (run.choices["blocks"], run.history, run.metrics["accuracy"]) == (0, {}, 1)
    assert dataclasses.asdict(run.settings).keys() >= run.config["settings"].keys()
    assert dataclasses.asdict(run.decoding).keys() >= run.config["data"]["decoding"].keys()
    split_keys, out_of_fold = run.read_split_hashes(), read_arrays("transfer/unseen.npz")
    assert set(out_of_fold["keys"]) == set(split_keys["train"]) <= set(split_keys["met"])

    # The fixture omits the 87 MB model. This one returns the mean green and red intensities.
    channel_selector = keras.layers.Dense(2, use_bias=False, name="logits")
    model = keras.Sequential(
        [keras.Input(run.input_shape), keras.layers.GlobalAveragePooling2D(), channel_selector]
    )
    channel_selector.set_weights([np.eye(3)[:, [1, 0]]])
    model.save("transfer/model.keras")
    monkeypatch.delattr(
        Engine, "compute_validation_logits"
    )  # Out-of-fold logits must come from unseen.npz.
    result = review(run)
    assert (len(result.train), result.confusion.tolist()) == (16, [[2, 0], [0, 2]])
    assert result.likely_mislabeled == []


def test_format_3_cli_comparison_reuses_finished_runs(format_3_directory):
    expected = read_json("cli_compare/results.json")["methods"]["baseline"]
    settings = Settings("vectors.npz", "mlp:4", epochs=2)
    comparison = compare(settings, "cli_compare", seeds=2, engine=Engine(1, quiet=True))
    assert comparison.results["methods"]["baseline"]["scores"] == expected["scores"]
    assert not list(Path("cli_compare/baseline").rglob("checkpoint.npz"))
    assert [run.rule for run in comparison.runs("fvr")] == [RULE] * 2
    assert Path("cli_compare/report.html").is_file()
    released = Run.open("cli_compare/fvr/seed_0")
    assert released.rule == FORMAT_3_RULE
    assert evaluate_run(released)["nll"] == pytest.approx(released.metrics["nll"], rel=1e-4)


def test_format_3_attached_model_predicts_and_trains(format_3_directory):
    model = keras.saving.load_model("attached.keras")
    expected = read_arrays("attached_outputs.npz")
    for candidate in (model, fvr.detach(model)):
        np.testing.assert_allclose(candidate(expected["inputs"]), expected["outputs"], atol=1e-6)
    assert int(model.optimizer.iterations) == 10
    # "auto" is zero until every class has been predicted, which needs more than the stored inputs.
    inputs = np.random.default_rng(0).normal(0, 3, (256, 4)).astype("float32")
    logs = model.train_on_batch(inputs, np.argmax(model(inputs), axis=1), return_dict=True)
    assert logs["fvr_head_gamma"] > 0


def test_attached_model_saves_format_3_class_name(format_3_directory):
    def read_class_names(path):
        with zipfile.ZipFile(path) as archive:
            config = json.loads(archive.read("config.json"))
        return config["class_name"], config["registered_name"]

    keras.saving.load_model("attached.keras").save("resaved.keras")
    assert read_class_names("resaved.keras") == read_class_names("attached.keras")
    assert read_class_names("resaved.keras")[1] == "fvr_keras>Attached"


def test_format_1_scores_gain_interval_without_file_changes(tmp_path):
    directory = shutil.copytree(DIGITS_RUN, tmp_path / "run")
    before = {path: path.read_bytes() for path in directory.glob("*.json")}
    run = Run.open(directory)
    expected = binomtest(round(898 * run.metrics["accuracy"]), 898).proportion_ci(method="wilson")
    assert (run.metrics["low"], run.metrics["high"]) == pytest.approx(expected)
    assert run_directory.read_json(directory / "validation.json")["examples"] == 90
    assert np.mean(run.jackknife_scores) == pytest.approx(run.metrics["accuracy"], abs=1e-4)
    assert {path: path.read_bytes() for path in directory.glob("*.json")} == before


def test_format_1_comparison_does_not_rotate_test_folds(tmp_path):
    shutil.copy(DIGITS_RUN / "config.json", tmp_path / "comparison.json")
    assert run_directory.read_json(tmp_path / "comparison.json")["rotates"] is False
