import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import fvr_keras as fvr
from fvr_keras.experiments.report import write_report
from fvr_keras.penalty.config import RULE

FIXTURES = Path(__file__).parents[2] / "fixtures/format_3"
X = np.random.default_rng(0).normal(size=(60, 4)).astype("float32")
Y = X[:, :3].argmax(axis=1)


def build_model(learning_rate=0.1, loss="sparse_categorical_crossentropy", activation="relu"):
    hidden, head = keras.layers.Dense(5, activation), keras.layers.Dense(3, "softmax")
    model = keras.Sequential([keras.Input((4,)), hidden, head])
    model.compile(keras.optimizers.SGD(learning_rate), loss, metrics=["accuracy"])
    return model


def run_comparison(build=build_model, x=X, y=Y, **options):
    return fvr.compare(build, x, y, **{"methods": ["baseline"], "seeds": 1, "out": "out"} | options)


def read_files(directory):
    paths = (path for path in Path(directory).rglob("*") if path.is_file())
    return {p.relative_to(directory): p.read_bytes() for p in paths if p.name != ".fvr-lock"}


def test_default_call_retrains_and_archives_earlier_results():
    signs = [1.0]

    def compute_loss(labels, probabilities):
        return signs[0] * keras.losses.sparse_categorical_crossentropy(labels, probabilities)

    def compare_with_current_sign():
        return run_comparison(lambda: build_model(0.3, compute_loss), test=(X, Y), epochs=20)

    first = compare_with_current_sign()
    first_files, first_weights = read_files("out"), first.model("baseline").get_weights()
    Path("out/notes.txt").write_text("user data")
    Path("out/baseline/notes.txt").write_text("user data")
    signs[0] = -0.1
    second = compare_with_current_sign()
    first_score, second_score = (c.results["methods"]["baseline"]["mean"] for c in (first, second))
    assert first_score > 0.8 and second_score < 0.6
    np.testing.assert_array_equal(first.model("baseline").get_weights()[0], first_weights[0])

    run_comparison(epochs=2)
    assert read_files("out/previous/1") == first_files
    assert json.loads(Path("out/previous/2/results.json").read_text()) == second.results
    assert Path("out/notes.txt").is_file() and Path("out/baseline/notes.txt").is_file()
    assert write_report("out/previous/1").is_file()


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("source", ["cli_compare", "images"])
def test_foreign_directory_is_not_modified(source, resume):
    shutil.copytree(FIXTURES / source, "out")
    with pytest.raises((ValueError, FileExistsError), match="out"):
        run_comparison(resume=resume)
    assert read_files("out") == read_files(FIXTURES / source)


def test_resume_reuses_runs_and_rejects_changed_inputs():
    def build_with_other_weights():
        model = build_model()
        model.layers[0].bias.assign(np.ones(5))
        return model

    def resume_comparison(patience=1, **changes):
        callbacks = [keras.callbacks.EarlyStopping("loss", patience=patience)]
        return run_comparison(resume=True, callbacks=callbacks, **changes)

    resume_comparison()
    weights_path = Path("out/baseline/seed_0/model.weights.h5")
    modified_time = weights_path.stat().st_mtime_ns
    assert len(resume_comparison(seeds=2).runs("baseline")) == 2
    assert weights_path.stat().st_mtime_ns == modified_time

    files = read_files("out")
    for changes, message in [
        ({"build": lambda: build_model(0.2)}, "model"),
        ({"build": lambda: build_model(activation="tanh")}, "model"),
        ({"build": build_with_other_weights}, "model"),
        ({"y": np.where(np.arange(60) == 7, (Y + 1) % 3, Y)}, "data"),
        ({"epochs": 2}, "epochs"),
        ({"patience": 2}, "callbacks"),
    ]:
        with pytest.raises(ValueError, match=f"Cannot resume.*{message}.* was "):
            resume_comparison(**changes)
    assert read_files("out") == files


def test_resume_retrains_only_auto_runs_of_another_rule():
    run_comparison(methods=["baseline", "fvr"])
    config_path = Path("out/fvr/seed_0/config.json")
    config = json.loads(config_path.read_text())
    assert config["rule"] == RULE
    config_path.write_text(json.dumps(config | {"rule": "bounded"}))
    earlier_files = read_files("out/fvr/seed_0")
    methods = run_comparison(resume=True).results["methods"]
    assert methods["baseline"]["runs"] == ["baseline/seed_0"]
    assert methods["fvr"]["runs"] == [f"fvr/seed_0_{RULE}"]
    assert read_files("out/fvr/seed_0") == earlier_files


def test_resume_accepts_recreated_random_pipeline():
    def resume_comparison():
        dataset = tf.data.Dataset.from_tensor_slices((X, Y)).batch(10)
        dataset = dataset.map(lambda x, y: (x + tf.random.normal([10, 4]), y))
        return run_comparison(x=dataset, y=None, test=(X, Y), resume=True).results

    assert resume_comparison() == resume_comparison()


@pytest.mark.parametrize("name", ["api_compare", "api_compare_regularized"])
def test_format_3_directory_is_preserved(name):
    shutil.copytree(FIXTURES / name, "out")
    released_files = read_files("out")
    with np.load(FIXTURES / "vectors.npz") as data:
        options = {"x": data["x"], "y": data["y"], "epochs": 2}
    with pytest.raises(ValueError, match=r"Cannot resume.*resume=False"):
        run_comparison(resume=True, **options)
    assert read_files("out") == released_files

    run_comparison(**options)
    assert read_files("out/previous/1") == released_files
    results = json.loads(released_files[Path("results.json")])
    report = write_report("out/previous/1").read_text("utf-8")
    assert f"{100 * results['methods']['fvr']['mean']:.2f}" in report
    assert "Training accuracy" in report
    model = build_model()
    initial_kernel = model.get_weights()[0]
    model.load_weights("out/previous/1/fvr/seed_0/model.weights.h5")
    assert not np.array_equal(model.get_weights()[0], initial_kernel)
