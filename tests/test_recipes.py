import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fvr_keras.training.methods import apply_method
from fvr_keras.training.run import Run

RECIPES = Path(__file__).parents[1] / "recipes"


@pytest.fixture(autouse=True)
def importable_recipes(monkeypatch):
    monkeypatch.syspath_prepend(RECIPES)


@pytest.fixture
def run_recipe(monkeypatch, capsys, tmp_path):
    def run_script(name, *arguments):
        script = str(RECIPES / f"{name}.py")
        quick_options = ["--quick", "--epochs", "1", "--seeds", "1", "--out", tmp_path / "out"]
        monkeypatch.setattr(sys, "argv", [script, *map(str, [*quick_options, *arguments])])
        runpy.run_path(script, run_name="__main__")
        text = capsys.readouterr().out
        return json.loads(text) if "--json" in arguments else text

    return run_script


@pytest.mark.parametrize(
    ("name", "run_count"),
    [
        ("moons", 60),
        ("cifar100", 108),
        ("label_noise", 27),
        ("imagenet", 18),
        ("fine_grained", 54),
        ("cityscapes", 6),
        ("domain_adaptation", 30),
        ("transfer", 6),
        ("between_class", 90),
    ],
)
def test_full_recipe_run_count_matches_docstring(name, run_count):
    recipe = runpy.run_path(str(RECIPES / f"{name}.py"))
    planned_runs = [
        (apply_method(experiment.settings, method), seed)
        for experiment in recipe["FULL"]
        for method in experiment.paper
        for seed in range(experiment.seeds)
    ]
    assert len(planned_runs) == run_count
    # The papers use SGD, but pretrained networks and ENet default to AdamW.
    assert all(
        settings.optimizer == "sgd"
        for settings, _ in planned_runs
        if settings.weights or settings.model == "enet"
    )
    assert f"{run_count} runs" in recipe["__doc__"]
    min_batch_per_gpu = 6 if name == "cityscapes" else 16
    assert all(
        experiment.settings.batch_size >= min_batch_per_gpu * experiment.gpus
        for experiment in recipe["FULL"]
    )


@pytest.mark.usefixtures("small_networks", "skip_saved_model")
@pytest.mark.parametrize(
    ("name", "options", "expected_text", "figure_name"),
    [
        ("cifar100", "--methods l2 l2+fvr_features:0.1", "74.76%", "figure4b.png"),
        ("label_noise", "--only noise_40 --methods baseline", "62.96%", None),
        ("imagenet", "--only data_30 --methods fvr_features", "87.75%", None),
        ("fine_grained", "--model small --image-size 8", "B-CNN", "figure3.png"),
        ("domain_adaptation", "--only usps_to_mnist --methods ddc --sources mnist", "82.5%", None),
        (
            "transfer",
            "--first-classes 2 --image-size 8 --methods baseline",
            "7 images",
            "figure2.png",
        ),
        ("between_class", "--methods bc", "1.97", "figure8.png"),
    ],
)
def test_image_recipe_trains_and_prints_measured_and_published_scores(
    run_recipe, images_npz, tmp_path, name, options, expected_text, figure_name
):
    sources = [images_npz] if options.endswith("mnist") else []
    training_options = ["--epochs", 8, "--batch-size", 12, "--learning-rate", 0.05, "--fraction", 1]
    text = run_recipe(name, "--data", images_npz, *training_options, *options.split(), *sources)
    assert expected_text in text
    assert "epochs 8 for " in text
    assert figure_name is None or (tmp_path / "out" / figure_name).is_file()
    runs = [Run.open(path.parent) for path in tmp_path.glob("out/*/*/seed_0/metrics.json")]
    assert runs
    for run in runs:
        images, labels = run.dataset().test.read(slice(None))
        accuracy = np.mean(run.model().predict_on_batch(images / 1).argmax(axis=1) == labels)
        assert accuracy > 0.8
        best_accuracy = f"{max(run.history['test_accuracy']):.2%}"
        assert bool(re.search(rf"{best_accuracy} +62.96%", text)) == (name == "label_noise")
        assert re.search(
            rf"(?m)^{re.escape(run.path.parent.name.replace('=', ':'))} +{accuracy:.2%}", text
        )


def test_user_model_recipe_tunes_baseline_without_test_data(tmp_path):
    recipe = runpy.run_path(str(RECIPES / "own_models.py"))
    recipe["GRID"][:] = [(1e-5, 0.0), (0.1, 0.0)]

    def create_shorter_task(rng, sources):
        x, y, _, build_parts = recipe["create_regression_task"](rng, sources)
        return x, y, 5, build_parts

    results = recipe["compare_tuned_model"](create_shorter_task, tmp_path, {}, 1).results
    grid = json.loads((tmp_path / "grid/results.json").read_text())
    assert (grid["examples"], results["examples"]["test"]) == ({"train": 4800, "test": 1200}, 2000)
    assert all(method["mean"] > 0.9 for method in results["methods"].values())


def test_unknown_source_name_exits_before_download(run_recipe):
    with pytest.raises(SystemExit, match=r"takes cifar100\. Received: cifar"):
        run_recipe("cifar100", "--sources", "cifar", "directory")


@pytest.mark.usefixtures("skip_saved_model")
def test_default_gamma_writes_every_run(run_recipe, tmp_path):
    output = run_recipe("default_gamma", "--methods", "baseline", "fvr", "--json")
    baseline, fvr = np.loadtxt(tmp_path / "out/runs.csv", delimiter=",", skiprows=1, usecols=3)
    assert float(output["tables"][0]["rows"][-1][-1]) == pytest.approx(
        100 * (fvr - baseline), abs=0.01
    )


@pytest.mark.usefixtures("skip_saved_model")
def test_moons_draws_figure_1(run_recipe, tmp_path):
    results = run_recipe("moons", "--only", "hidden_100", "--json")["experiments"]["hidden_100"]
    assert results["examples"] == {"train": 150, "validation": 0, "test": 150}
    assert (tmp_path / "out/figure1.png").is_file()


@pytest.mark.usefixtures("small_networks")
def test_cityscapes_scores_match_the_official_scripts(run_recipe, tmp_path, monkeypatch):
    root, rng = tmp_path / "cityscapes", np.random.default_rng(0)
    for split_name in ("train", "val", "test"):
        for index in range(4):
            ids = rng.choice([0, 4, 7, 8, 11, 13, 21, 23, 24, 26, 27], (8, 16)).astype("uint8")
            ids = ids.repeat(2, axis=0).repeat(2, axis=1)  # Twice the training size.
            files = {"leftImg8bit": ("", np.dstack([ids * 9] * 3)), "gtFine": ("_labelIds", ids)}
            for kind, (suffix, pixels) in files.items():
                path = (
                    root / kind / split_name / "ulm" / f"ulm_{index:06}_000019_{kind}{suffix}.png"
                )
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(path)
    options = ["--image-size", 8, 16, "--methods", "fvr_features", "--epochs", 20, "--json"]
    output = run_recipe("cityscapes", "--data", root, *options)

    from cityscapesscripts.evaluation import evalPixelLevelSemanticLabeling as official

    settings = {"evalInstLevelScore": False, "quiet": True, "JSONOutput": False}
    for name, value in (settings | {"exportFile": str(tmp_path / "scores.json")}).items():
        monkeypatch.setattr(official.args, name, value)
    monkeypatch.setattr(np, "in1d", np.isin, raising=False)  # The scripts predate NumPy 2.4.
    submission = tmp_path / "out/enet/fvr_features/seed_0/submission"
    predicted = sorted(map(str, submission.glob("val/*.png")))
    ground_truth = sorted(map(str, root.glob("gtFine/val/*/*.png")))
    expected = official.evaluateImgLists(predicted, ground_truth, official.args)
    miou = output["experiments"]["enet"]["methods"]["fvr_features"]["mean"]
    assert 0 < miou == pytest.approx(expected["averageScoreClasses"])
    categories = dict(output["tables"][0]["rows"])["mean of categories"]
    assert categories == f"{expected['averageScoreCategories']:.2%}"
    assert [Image.open(path).size for path in submission.glob("test/ulm_*")] == [(32, 16)] * 4
