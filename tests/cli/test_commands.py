import csv
import functools
import json
import os
import re
import signal
import subprocess
import sys
import time
import types
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from matplotlib.figure import Figure
from PIL import Image
from scipy import stats
from scipy.special import softmax
from sklearn.metrics import confusion_matrix, log_loss

from fvr_keras.cli import main
from fvr_keras.experiments.gradcam_figures import draw_gradcam_maps
from fvr_keras.experiments.review import review
from fvr_keras.models import pretrained
from fvr_keras.training.methods import METHODS
from fvr_keras.training.run import Run

FAST_OPTIONS = ["--epochs", "3", "--batch-size", "12"]


@pytest.fixture
def fvr(capsys):
    def run_command(*arguments):
        main(list(map(str, arguments)))
        text = capsys.readouterr().out
        return json.loads(text) if "--json" in arguments else text

    return run_command


@pytest.fixture(scope="module")
def run(images_npz, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    main(["train", images_npz, "--model", "convnet:4", *FAST_OPTIONS, "--out", str(directory)])
    return directory


@pytest.fixture
def files(images_npz, tmp_path):
    """The test images in class directories, with rich markup and non-ASCII text in their names."""
    data = np.load(images_npz)
    for index, (image, label) in enumerate(zip(data["x_test"], data["y_test"], strict=True)):
        path = tmp_path / "files" / data["class_names"][label] / f"[bold] {index} 鳥.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    return tmp_path / "files"


def test_evaluate_reproduces_run_metrics(fvr, run, files):
    metrics = json.loads((run / "metrics.json").read_text())
    for data in ([], [files]):
        scores = fvr("evaluate", run, *data, "--json")
        assert (scores["accuracy"], scores["examples"]) == (metrics["accuracy"], 21)
        assert scores["nll"] == pytest.approx(metrics["nll"], rel=1e-4)


@pytest.mark.usefixtures("skip_saved_model")
def test_evaluate_excludes_training_images_of_moved_data(fvr, files, tmp_path):
    options = ["--epochs", "1", "--out", tmp_path / "run", "--json"]
    trained = fvr("train", files, *options)
    moved = files.rename(tmp_path / "moved")
    assert fvr("evaluate", tmp_path / "run", moved, "--json")["examples"] == 4
    assert fvr("train", moved, *options) == trained
    assert fvr("evaluate", tmp_path / "run", "--json")["accuracy"] == trained["accuracy"]
    with pytest.raises(SystemExit, match="in the test split too"):
        fvr("train", moved, "--test-data", moved, "--ddc", "1")


@pytest.mark.usefixtures("skip_saved_model")
def test_evaluate_excludes_training_images_of_extended_data(fvr, files, tmp_path):
    trained = fvr("train", files, "--epochs", "1", "--out", tmp_path / "run", "--json")
    Image.new("RGB", (8, 8), "red").save(files / "red/new.png")
    for path in list(files.glob("blue/*")):
        Image.open(path).save(path.with_stem(f"new {path.stem}"), "BMP")
        path.unlink()
    scores = fvr("evaluate", tmp_path / "run", files, "--json")
    assert (scores["examples"], scores["not_scored"]) == (4 + 1, 17)
    assert "Excluded 17 examples" in fvr("evaluate", tmp_path / "run", files)
    assert fvr("evaluate", tmp_path / "run", "--json")["nll"] == pytest.approx(trained["nll"], 1e-4)


def test_16_bit_pixel_range_applies_to_predict_and_export(fvr, tmp_path):
    values = np.random.default_rng(0).integers(7500, 7800, (40, 8, 8, 1), "uint16")
    values[1::2] += 210
    np.savez(tmp_path / "heat.npz", x=values, y=np.arange(40) % 2)
    fvr(
        "train", tmp_path / "heat.npz", *FAST_OPTIONS, "--model", "mlp:8", "--out", tmp_path / "run"
    )
    for i in range(2):
        Image.fromarray(values[i, ..., 0]).save(tmp_path / f"{i}.png")
    rows = fvr("predict", tmp_path / "run", *sorted(tmp_path.glob("*.png")), "--json")
    assert [row["label"] for row in rows] == ["0", "1"]
    exported = tf.saved_model.load(str(tmp_path / "run/saved_model"))
    served = exported.serve(np.float32(values[:2]))
    expected = [row["probabilities"] for row in rows]
    np.testing.assert_allclose(served["probabilities"], expected, atol=0.01)


def test_predict_matches_export(fvr, run, files, tmp_path):
    rows = fvr("predict", run, files, "--json")
    fvr("export", run, tmp_path / "served")
    pixels = np.stack([Image.open(row["path"]) for row in rows]).astype("float32")
    exported = tf.saved_model.load(str(tmp_path / "served"))
    served = exported.serve(pixels)
    probabilities = [row["probabilities"] for row in rows]
    np.testing.assert_allclose(probabilities, served["probabilities"], atol=1e-5)
    assert [row["label"].encode() for row in rows] == served["labels"].numpy().tolist()
    assert "[bold] 0 鳥.png" in fvr("predict", run, files / "red")


def test_predict_reports_unreadable_files_and_scores_the_rest(fvr, run, files, capsys):
    for name in ("a.png", "z.jpg"):
        (files / name).write_text("not an image")
    with pytest.raises(SystemExit, match=r"(?s)a\.png.*z\.jpg"):
        fvr("predict", run, files, "--json")
    assert len(json.loads(capsys.readouterr().out)) == 21


def test_predict_csv_escapes_formulas(fvr, run, files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    min(files.glob("red/*")).rename("=1+1.png")
    (expected,) = fvr("predict", run, "=1+1.png", "--json")
    for _ in range(2):
        fvr("predict", run, "=1+1.png", files, "--csv", "out.csv")
    first, *others = csv.DictReader(Path("out.csv").read_text("utf-8").splitlines())
    assert (first["path"], first["label"], len(others)) == ("'=1+1.png", expected["label"], 20)
    assert float(first["blue"]) == pytest.approx(expected["probabilities"][2], rel=1e-3)
    Path("labels.csv").write_text("path,label\nprecious.jpg,cat")
    with pytest.raises(SystemExit, match="holds something else"):
        fvr("predict", run, files, "--csv", "labels.csv")


def test_versioned_export_uses_next_number(fvr, run, tmp_path):
    (tmp_path / "9").mkdir()
    assert fvr("export", run, tmp_path, "--versioned").strip() == str(tmp_path / "10")
    assert (tmp_path / "10/assets.extra/preprocessing.json").is_file()


@pytest.mark.usefixtures("skip_saved_model")
def test_review_finds_memorized_wrong_label(fvr, images_npz, tmp_path):
    arrays = dict(np.load(images_npz)) | {"class_names": ["<b>red", "green", "blue"]}
    arrays["y_train"][6] = 1
    np.savez(tmp_path / "data.npz", **arrays)
    options = ["--model", "mlp:32", "--epochs", "20", "--out", tmp_path / "run"]
    fvr("train", tmp_path / "data.npz", *options)
    result = fvr("review", tmp_path / "run", "--json")
    assert (len(result["suspects"]), np.sum(result["confusion"])) == (45, 21)
    assert list(result["suspects"][0].values())[:3] == ["row 6", "green", "<b>red"]
    assert "<b>red" not in Path(result["page"]).read_text("utf-8")
    assert "row 6" in Path(result["csv"]).read_text("utf-8").splitlines()[1]


@pytest.mark.usefixtures("skip_saved_model")
def test_metric_controls_minority_class_recall(fvr, tmp_path):
    labels = np.arange(4000) % 20 == 0
    x = np.random.default_rng(0).normal(size=(4000, 2)) + 0.8 * labels[:, None]
    np.savez(tmp_path / "rare.npz", x=x, y=labels)
    command = ["train", tmp_path / "rare.npz", "--model", "mlp:4", "--epochs", "4"]
    command += ["--json", "--out"]
    by_accuracy, default, by_balanced = (
        fvr(*command, tmp_path / str(index), *options)
        for index, options in enumerate(
            [["--metric", "accuracy"], [], ["--metric", "balanced_accuracy"]]
        )
    )
    assert (by_accuracy["majority"], "top5" in by_accuracy) == (0.95, False)
    assert (
        by_accuracy["balanced_accuracy"]
        < 0.53
        < default["balanced_accuracy"]
        < by_balanced["balanced_accuracy"]
    )
    assert by_balanced["low"] < by_balanced["balanced_accuracy"] < by_balanced["high"] < 0.9
    for name in ("nll", "ece"):
        assert by_accuracy[name] == default[name] == by_balanced[name]
    assert "label_offsets" not in by_accuracy
    assert list(by_balanced["label_offsets"].values()) == pytest.approx([0, np.log(19)])


@pytest.fixture(scope="module")
def imbalanced(tmp_path_factory):
    """A run on overlapping classes of 90% and 10%, its test files, and its expected outputs."""
    directory = tmp_path_factory.mktemp("imbalanced")
    labels = (np.arange(1100) % 10 == 0).astype(int)
    rng = np.random.default_rng(0)
    brightness = rng.normal(110 + 20 * labels, 20)[:, None, None, None]
    images = np.clip(brightness + rng.normal(0, 2, (1100, 8, 8, 3)), 0, 255).astype("uint8")
    arrays = {"x_train": images[100:], "y_train": labels[100:]}
    arrays |= {"x_test": images[:100], "y_test": labels[:100]}
    np.savez(directory / "data.npz", **arrays, class_names=["common", "rare"])
    (directory / "images").mkdir()
    for index, image in enumerate(images[:100]):
        Image.fromarray(image).save(directory / f"images/{index:03}.png")
    options = ["--model", "convnet:4", "--epochs", "4", "--metric", "balanced_accuracy"]
    main(["train", str(directory / "data.npz"), *options, "--out", str(directory / "run")])
    logits = Run.open(directory / "run").model().predict_on_batch(np.float32(images[:100]))
    probabilities = softmax(logits.astype(float), axis=1)
    predicted = (probabilities[:, 1] > 0.1).astype(int)  # The Bayes rule for balanced accuracy.
    assert (predicted != probabilities.argmax(axis=1)).sum() > 10
    return types.SimpleNamespace(
        run=directory / "run",
        files=directory / "images",
        pixels=np.float32(images[:100]),
        labels=labels[:100],
        probabilities=probabilities,
        predicted=predicted,
        predicted_names=[["common", "rare"][index] for index in predicted],
    )


def test_rare_class_probability_matches_its_frequency(imbalanced):
    assert imbalanced.probabilities[:, 1].mean() == pytest.approx(0.1, abs=0.04)


def test_scores_apply_label_offsets_only_to_labels(fvr, imbalanced):
    labels, predicted = imbalanced.labels, imbalanced.predicted
    (analysis,) = fvr("analyze", imbalanced.run, "--json")["runs"].values()
    evaluated = fvr("evaluate", imbalanced.run, "--json")
    for scores in (Run.open(imbalanced.run).metrics, evaluated, analysis["test"]):
        assert scores["accuracy"] == np.mean(predicted == labels)
        assert scores["nll"] == pytest.approx(log_loss(labels, imbalanced.probabilities), 1e-4)
    assert "Offsets: rare +2.20." in fvr("evaluate", imbalanced.run)


def test_predictions_apply_label_offsets_only_to_labels(fvr, imbalanced, tmp_path):
    command = ["predict", imbalanced.run, imbalanced.files]
    rows = fvr(*command, "--json", "--csv", tmp_path / "out.csv")
    assert rows == Run.open(imbalanced.run).predict(imbalanced.files)
    assert [row["label"] for row in rows] == imbalanced.predicted_names
    probabilities = np.array([row["probabilities"] for row in rows])
    np.testing.assert_allclose(probabilities, imbalanced.probabilities, atol=1e-5)
    csv_rows = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert [row["label"] for row in csv_rows] == imbalanced.predicted_names
    printed = re.findall(r"(common|rare) +([\d.]+%)", fvr(*command))
    assert printed == [
        (name, f"{row[index]:.1%}")
        for name, row, index in zip(
            imbalanced.predicted_names, probabilities, imbalanced.predicted, strict=True
        )
    ]


def test_exports_apply_label_offsets_only_to_labels(fvr, imbalanced, tmp_path):
    fvr("export", imbalanced.run, tmp_path / "exported")
    for path in (imbalanced.run / "saved_model", tmp_path / "exported"):
        model = tf.saved_model.load(str(path))
        outputs = model.serve(imbalanced.pixels)
        assert outputs["labels"].numpy().astype(str).tolist() == imbalanced.predicted_names
        np.testing.assert_allclose(outputs["probabilities"], imbalanced.probabilities, atol=1e-5)


def test_review_and_explain_apply_label_offsets_only_to_labels(imbalanced):
    run, dataset = Run.open(imbalanced.run), Run.open(imbalanced.run).dataset()
    run.write_out_of_fold_logits(dataset.train.keys[dataset.train.rows[:2]], np.eye(2))
    result = review(run)
    assert (result.confusion == confusion_matrix(imbalanced.labels, imbalanced.predicted)).all()
    for mistake in result.mistakes:
        expected = imbalanced.probabilities[mistake.index, imbalanced.predicted[mistake.index]]
        assert mistake.score == pytest.approx(expected, abs=1e-5)
    index = np.argmax(imbalanced.predicted != imbalanced.probabilities.argmax(axis=1))
    figure = draw_gradcam_maps({"run": run}, [imbalanced.files / f"{index:03}.png"])
    title = f"{index:03}.png\nrare {imbalanced.probabilities[index, 1]:.0%}"
    assert title in [text.get_text() for text in figure.texts]


def test_run_predict_accepts_paths_and_rejects_unreadable_files(run, files):
    opened_run, paths = Run.open(run), sorted(files.glob("red/*"))
    assert [row["path"] for row in opened_run.predict(paths)] == list(map(str, paths))
    assert opened_run.predict(str(paths[0])) == opened_run.predict(paths[:1])
    assert opened_run.predict([]) == []
    paths[0].write_text("not an image")
    with pytest.raises(ValueError, match="readable image"):
        opened_run.predict(paths)


@pytest.mark.parametrize(
    ("command", "file_name"),
    [
        ("review", "review.html"),
        ("review", "review.csv"),
        ("explain", "photo.png"),
        ("export", "model.keras"),
        ("export", "model.onnx"),
        ("export", "model.tflite"),
    ],
)
def test_commands_keep_unrelated_files(fvr, run, files, tmp_path, command, file_name):
    path = tmp_path / "notes" / file_name
    path.parent.mkdir()
    path.write_text("unrelated")
    arguments = {
        "review": ["--out", path.parent],
        "explain": [min(files.glob("red/*")), "--out", path],
        "export": [path],
    }
    with pytest.raises(SystemExit, match=file_name):
        fvr(command, run, *arguments[command])
    assert [file.read_text() for file in path.parent.iterdir()] == ["unrelated"]


def test_commands_replace_their_earlier_outputs(fvr, run, tmp_path):
    for command in (["review", run, "--out", tmp_path], ["export", run, tmp_path / "m.keras"]):
        fvr(*command)
        inodes = {path.stat().st_ino for path in tmp_path.iterdir()}
        fvr(*command)
        assert inodes != {path.stat().st_ino for path in tmp_path.iterdir()}


def test_export_keeps_the_model_of_another_run(fvr, run, imbalanced):
    for name in ("model.keras", "saved_model"):
        with pytest.raises(SystemExit, match="another run"):
            fvr("export", run, imbalanced.run / name)


def test_warm_start_keeps_weights_of_shared_classes(fvr, run, images_npz, tmp_path):
    arrays = dict(np.load(images_npz)) | {"class_names": ["red", "new", "blue", "Green"]}
    arrays["y_train"][1::6] = 3
    np.savez(tmp_path / "data.npz", **arrays)
    options = ["--from", run, "--epochs", "1", "--learning-rate", "1e-9", "--out", tmp_path / "run"]
    fvr("train", tmp_path / "data.npz", *options)
    before, after = (
        Run.open(path).model().get_layer("logits").kernel for path in (run, tmp_path / "run")
    )
    np.testing.assert_allclose(after.numpy()[:, [0, 3, 2]], before, atol=1e-5)
    assert fvr("evaluate", tmp_path / "run", "--json")["examples"] == 21


@pytest.mark.parametrize("is_renamed", [True, False])
@pytest.mark.usefixtures("skip_saved_model")
def test_warm_start_requires_examples_of_every_class(fvr, run, images_npz, tmp_path, is_renamed):
    arrays = dict(np.load(images_npz))
    if is_renamed:
        arrays["class_names"] = ["red", "new", "blue"]
    else:
        arrays["y_train"][1::3] = 0
        arrays["y_test"][1::3] = 0
    np.savez(tmp_path / "data.npz", **arrays)
    command = ["train", tmp_path / "data.npz", "--from", run, "--out", tmp_path / "run"]
    with pytest.raises(SystemExit, match="Missing: 'green'"):
        fvr(*command)
    assert not (tmp_path / "run").exists()
    if is_renamed:
        fvr(*command, "--first-classes", "3", "--epochs", "1")
        assert Run.open(tmp_path / "run").class_names == ("red", "new", "blue")


def test_explain_draws_a_column_for_each_image(fvr, run, files, tmp_path):
    first, *others = sorted(files.glob("red/*"))
    fvr("explain", run, first, "--out", tmp_path / "one.png")
    fvr("explain", run, *others[:3], "--label", "blue", "--out", tmp_path / "three.png")
    widths = [Image.open(tmp_path / name).width for name in ("one.png", "three.png")]
    assert widths[1] > 2 * widths[0]
    with pytest.raises(SystemExit, match="one of the images"):
        fvr("explain", run, first, "--out", first)


@pytest.mark.usefixtures("skip_saved_model")
def test_explain_draws_a_baseline_in_a_row_above(fvr, run, images_npz, files, tmp_path):
    other = tmp_path / "other"
    options = ["--model", "convnet:4", *FAST_OPTIONS, "--seed", "1", "--no-calibrate"]
    fvr("train", images_npz, *options, "--out", other)

    def render_rows(*arguments):
        path = tmp_path / "why.png"
        fvr("explain", *arguments, min(files.glob("red/*")), "--label", "red", "--out", path)
        pixels = np.asarray(Image.open(path).convert("RGB"), float)[:, -120]
        # Each row is 1.6 inches and a gap, at 150 dots an inch.
        return [pixels[::-1][30 + 249 * row :][:200] for row in range(len(pixels) // 249)]

    main_row, baseline, _ = render_rows("--baseline", other, run)
    assert np.abs(main_row - render_rows(run)[0]).mean() < 2 < np.abs(main_row - baseline).mean()
    assert np.abs(baseline - render_rows(other)[0]).mean() < 2


def test_enet_learns_masks_and_predict_writes_them(fvr, tmp_path, monkeypatch):
    from fvr_keras.models import enet

    # Keeping only the resampling blocks speeds up tracing.
    monkeypatch.setattr(enet.build_enet, "__defaults__", ((), (0, 0, 0)))
    rng = np.random.default_rng(0)
    for index in range(20):
        mask = np.kron(rng.integers(2, size=(2, 3)), np.ones((8, 8))).astype("uint8")
        for kind, pixels in {
            "masks": 3 + 4 * mask,
            "images": np.dstack([200 * mask + index] * 3),
        }.items():
            (tmp_path / "data" / kind).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(tmp_path / "data" / kind / f"{index}.png")
    options = ["--epochs", "25", "--learning-rate", "0.02", "--augmentation", "flip", "--json"]
    assert fvr("train", tmp_path / "data", "--out", tmp_path / "run", *options)["miou"] > 0.8
    Image.open(tmp_path / "data/images/19.png").resize((48, 32), 0).save(tmp_path / "large.png")
    command = ["predict", tmp_path / "run", tmp_path / "large.png", "--masks", tmp_path / "found"]
    fvr(*command)
    result = np.asarray(Image.open(tmp_path / "found/large.png"))
    assert np.mean(result == 3 + 4 * mask.repeat(2, 0).repeat(2, 1)) > 0.9
    with pytest.raises(SystemExit, match="overwritten"):
        fvr(*command)


@pytest.fixture
def truncated_resnet18(imagenet_resnet18, monkeypatch):
    """Reduces `--weights imagenet` to the stem and first block of ResNet-18, with real weights."""
    hub = pytest.importorskip("keras_hub")
    backbone = hub.models.ResNetBackbone([64], [7], [64], [1], [1], "basic_block")
    for layer in filter(lambda layer: layer.weights, backbone.layers):
        layer.set_weights(imagenet_resnet18.get_layer("backbone").get_layer(layer.name).weights)
    preset, block_type, _ = pretrained._RESNETS["resnet18"]
    monkeypatch.setitem(pretrained._RESNETS, "resnet18", (preset, block_type, [1]))
    monkeypatch.setattr(hub.models.Backbone, "from_preset", lambda *_, **__: backbone)
    empty_cache = functools.cache(pretrained._load_network.__wrapped__)
    monkeypatch.setattr(pretrained, "_load_network", empty_cache)
    return backbone


@pytest.mark.parametrize("precision", ["float32", "mixed_bfloat16"])
def test_pretrained_model_is_fine_tuned(fvr, truncated_resnet18, tmp_path, precision):
    # On the noisier `images_npz`, rounding alone moves the accuracy of ResNet-18 by 15 points.
    labels = np.arange(180) % 3
    noise = np.random.default_rng(0).integers(0, 100, (180, 8, 8, 3))
    images = np.uint8(noise + 120 * np.eye(3)[labels, None, None])
    data_path, run_directory = tmp_path / "images.npz", tmp_path / "run"
    np.savez(
        data_path,
        x_train=images[:120],
        y_train=labels[:120],
        x_test=images[120:],
        y_test=labels[120:],
    )
    options = ["--weights", "imagenet", "--image-size", "32", "--learning-rate", "0.002"]
    options += ["--augmentation", "flip", "--epochs", "4", "--batch-size", "24"]
    options += ["--no-calibrate", "--precision", precision, "--out", run_directory, "--json"]
    assert fvr("train", data_path, *options)["accuracy"] > 0.9
    before, after = (
        max(backbone.get_weights(), key=np.size).ravel()
        for backbone in (truncated_resnet18, Run.open(run_directory).model().get_layer("backbone"))
    )
    assert 0.5 < np.corrcoef(before, after)[0, 1] < 0.99999


def test_analyze_writes_statistics_and_figures(fvr, run, tmp_path):
    (numbers,) = fvr("analyze", run, "--out", tmp_path, "--json")["runs"].values()
    assert numbers["test"]["accuracy"] == json.loads((run / "metrics.json").read_text())["accuracy"]
    assert {"pca.png", "tsne.png", "class_logits.png"} <= {path.name for path in tmp_path.iterdir()}
    Figure().savefig(tmp_path / "tsne.png")
    contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(SystemExit, match=r"tsne\.png exists"):
        fvr("analyze", run, "--out", tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == contents


@pytest.mark.usefixtures("skip_saved_model")
def test_compare_pairs_by_seed_and_resumes(fvr, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = ["compare", "moons", "--epochs", "2", "--seeds", "2"]
    command += ["--methods", "fvr:1", "baseline"]
    results = fvr(*command, "--json")
    baseline, method = results["methods"].values()
    interval = stats.ttest_rel(method["scores"], baseline["scores"]).confidence_interval()
    assert results["baseline"] == "baseline"
    assert method["difference"]["mean"] == pytest.approx(np.mean(interval))
    (directory,) = Path("saved_models").iterdir()
    mtime = (directory / method["runs"][1] / "checkpoint.npz").stat().st_mtime_ns
    assert f"{method['mean']:.2%}" in fvr(*command)
    assert (directory / method["runs"][1] / "checkpoint.npz").stat().st_mtime_ns == mtime
    assert f"{100 * method['mean']:.2f}" in (directory / "report.html").read_text()
    for stored in directory.rglob("left_out.json"):  # Runs of format 1 have none.
        stored.unlink()
    extended = fvr(*command[:-2], "fvr:2", "--json")["methods"]
    assert list(extended) == ["baseline", "fvr:1", "fvr:2"]
    assert (extended["baseline"]["low"], extended["fvr:1"]["scores"]) == (
        baseline["low"],
        method["scores"],
    )
    assert extended["fvr:1"]["difference"]["low"] < method["difference"]["low"]


@pytest.mark.usefixtures("skip_saved_model")
def test_compare_tests_every_example_of_unsplit_data_once(fvr, files, tmp_path):
    options = ["--epochs", "1", "--methods", "baseline", "--out", tmp_path / "out", "--json"]
    assert fvr("compare", files, *options)["examples"]["test"] == 21
    runs = [Run.open(path) for path in sorted(tmp_path.glob("out/baseline/*"))]
    splits = [run.dataset() for run in runs]
    assert sorted(row for data in splits for row in data.test.rows) == list(range(21))
    for data in splits:
        assert sorted([*data.train.rows, *data.validation.rows, *data.test.rows]) == list(range(21))
    moved = files.rename(tmp_path / "moved")
    assert fvr("evaluate", runs[3].path, moved, "--json")["nll"] == pytest.approx(
        runs[3].metrics["nll"], rel=1e-4
    )


USER_MODEL_SOURCE = """
import keras
def build(num_classes: ImportedOnlyByTypeCheckers):
    stack = [keras.layers.Rescaling(1 / 64, -2), keras.layers.Conv2D(4, 1, name="logits")]
    stack += [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(num_classes, "softmax")]
    model = keras.Sequential(stack)
    model.compile(keras.optimizers.RMSprop(0.0625), "sparse_categorical_crossentropy")
    return model
def build_too_wide():
    return build(4)
def build_with_lambda():
    return keras.Sequential([keras.layers.Lambda(lambda x: x), build(3)])
"""


def test_commands_load_user_model_from_file(fvr, images_npz, files, tmp_path):
    (file := tmp_path / "my_file.py").write_text(USER_MODEL_SOURCE)
    command = ["train", images_npz, *FAST_OPTIONS, "--out", tmp_path / "run", "--model"]
    for function, message in [
        ("build_too_wide", r"shape \(3,\)"),
        ("build_with_lambda", "no Lambda"),
    ]:
        with pytest.raises(SystemExit, match=message):
            fvr(*command, f"{file}:{function}")
    assert fvr(*command, f"{file}:build", "--json")["accuracy"] > 0.9
    history = Run.open(tmp_path / "run").history
    assert history["learning_rate"][0] == 0.0625
    assert history["fvr_logits_gamma"][-1] > 0
    file.write_text(USER_MODEL_SOURCE.replace("0.0625", "0.1"))
    with pytest.raises(SystemExit, match="model's fingerprint"):
        fvr(*command, f"{file}:build")
    file.unlink()
    assert {row["label"] for row in fvr("predict", tmp_path / "run", files / "red", "--json")} == {
        "red"
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "digits", "--gamma", "-1"], "not negative"),
        (["train", "missing/data.npz"], "missing/data.npz"),
        (["train", "digits", "--model", "enet"], "model for masks"),
        (["compare", "digits", "--methods", "fvt"], "'fvt'"),
        (["tune", "digits", "--validation-fraction", "0"], "validation split"),
        (["train", "moons", "--out", "moons"], "part of the data"),
        (["evaluate", "nowhere"], "nowhere is not a run"),
        (["train", "moons", "--out", f"{__file__}/run"], "Not a directory"),
    ],
)
def test_invalid_arguments_exit_with_message(
    fvr, capsys, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as exit_info:
        fvr(*arguments)
    assert exit_info.value.code
    assert message in f"{exit_info.value.code}{capsys.readouterr().err}"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("overrides", "expected"), [({}, "1"), ({"TF_ENABLE_ONEDNN_OPTS": "0"}, "0")]
)
def test_help_does_not_import_keras_or_override_onednn(overrides, expected):
    script = (
        "import os, sys; from fvr_keras.cli import main\n"
        "try: main(['--help'])\n"
        "finally: print(os.environ['TF_ENABLE_ONEDNN_OPTS'], 'keras' in sys.modules)"
    )
    environment = {name: value for name, value in os.environ.items() if "ONEDNN" not in name}
    text = subprocess.check_output(
        [sys.executable, "-c", script], env=environment | overrides, text=True
    )
    assert text.split()[-2:] == [expected, "False"]


def test_compare_help_lists_every_method(capsys):
    with pytest.raises(SystemExit):
        main(["compare", "--help"])
    assert set(METHODS) <= set(re.findall(r"\w+", capsys.readouterr().out))


@pytest.mark.usefixtures("skip_saved_model")
def test_interrupted_and_killed_runs_resume_to_identical_weights(fvr, images_npz, tmp_path):
    arguments = ["train", images_npz, "--model", "mlp:8", "--epochs", "60", "--batch-size", "12"]
    arguments += ["--dropout", "0.3", "--augmentation", "crop", "flip", "--no-calibrate", "--out"]
    checkpoint = tmp_path / "resumed/checkpoint.npz"
    for signal_number, status in [(signal.SIGINT, 130), (signal.SIGKILL, -9)]:
        previous_mtime = checkpoint.stat().st_mtime_ns if checkpoint.exists() else 0
        process = subprocess.Popen(
            [sys.executable, "-m", "fvr_keras", *arguments, checkpoint.parent],
            stderr=subprocess.PIPE,
            text=True,
        )
        while process.poll() is None and not (
            checkpoint.exists() and checkpoint.stat().st_mtime_ns > previous_mtime
        ):
            time.sleep(0.005)
        process.send_signal(signal_number)
        lines = process.communicate()[1].splitlines()
        data, model, devices, *other_lines = [line for line in lines if " epoch " not in line]
        assert data.startswith("Read ")
        assert model.endswith("Augmentation: crop, flip.")
        assert devices.startswith("Running on ")
        assert process.returncode == status
        assert other_lines == ["fvr: Interrupted. Repeat the command to resume."] * (status == 130)
    assert not (tmp_path / "resumed/metrics.json").exists()
    fvr(*arguments, tmp_path / "resumed")
    fvr(*arguments, tmp_path / "reference")
    resumed, reference = (
        np.load(tmp_path / name / "checkpoint.npz") for name in ("resumed", "reference")
    )
    for name in reference:
        np.testing.assert_array_equal(resumed[name], reference[name])
