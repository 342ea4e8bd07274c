import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from fvr_keras.training.run import Run

RECIPE = Path(__file__).parents[1] / "recipes/domain_adaptation.py"


def test_recipe_with_ddc_and_vat_runs_on_jax(images_npz, tmp_path):
    pytest.importorskip("jax")
    (tmp_path / "tensorflow.py").write_text("raise ImportError")
    environment = os.environ | {"KERAS_BACKEND": "jax", "PYTHONPATH": str(tmp_path)}
    command = [sys.executable, RECIPE, "--quick", "--only", "usps_to_mnist", "--json"]
    command += ["--sources", "usps", images_npz, "mnist", images_npz, "--out", tmp_path]
    command += ["--methods", "ddc+vat+fvr", "--model", "mlp:8", "--image-size", "8"]
    command += ["--channels", "3", "--fraction", "1", "--batch-size", "12", "--epochs", "8"]
    process = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
    results = json.loads(process.stdout)["experiments"]["usps_to_mnist"]["methods"]["ddc+vat+fvr"]
    run = Run.open(tmp_path / "usps_to_mnist" / results["runs"][0])
    images, labels = run.dataset().test.read(slice(None))
    predicted = run.model().predict_on_batch(images / 1).argmax(axis=1)
    assert results["mean"] == pytest.approx((predicted == labels).mean())
    assert results["mean"] > 0.8
    assert min(run.history["penalty"]) > 0
