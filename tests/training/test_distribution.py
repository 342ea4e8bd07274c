import json
import os
import socket
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

from fvr_keras.data.dataset import Split
from fvr_keras.training import defaults, distribution, input_pipeline, vat_ddc
from fvr_keras.training.distribution import Devices
from fvr_keras.training.engine import Engine
from fvr_keras.training.predictor import Predictor
from fvr_keras.training.run import Run
from fvr_keras.training.settings import Settings


@pytest.mark.usefixtures("small_networks")
@pytest.mark.parametrize("case", ["vat_ddc", "masks", "muon"])
def test_multi_device_run_matches_single_device(
    tiny_settings, segmentation_directory, read_checkpoint, tmp_path, monkeypatch, case
):
    monkeypatch.setattr(vat_ddc, "_PROBE_RADIUS", 1.0)  # VAT's small probe magnifies rounding.
    devices, settings = {
        "vat_ddc": (2, tiny_settings.replace(vat=8.0, ddc=0.25, test_data=tiny_settings.data)),
        "masks": (
            3,
            tiny_settings.replace(data=segmentation_directory, model="enet", batch_size=6),
        ),
        "muon": (2, tiny_settings.replace(optimizer="muon")),
    }[case]
    one = Engine(1, quiet=True).run_trial(settings, tmp_path / "one")
    several = Engine(devices, quiet=True).run_trial(settings, tmp_path / "several")
    tolerance = 1e-4 if case == "vat_ddc" else 1e-5
    np.testing.assert_allclose(
        read_checkpoint(tmp_path / "several"), read_checkpoint(tmp_path / "one"), atol=tolerance
    )
    assert several.pop("class_iou", {}) == pytest.approx(one.pop("class_iou", {}), rel=1e-2)
    assert several == pytest.approx(one, rel=1e-2)


@pytest.mark.usefixtures("small_networks")
@pytest.mark.parametrize(
    ("batch_size", "requested", "collectives"),
    [(32, None, 3), (30, None, 5), (32, "synchronized", 5)],
)
def test_batch_norm_collective_count(
    tiny_settings, monkeypatch, batch_size, requested, collectives
):
    engine = Engine(2)
    job = engine.prepare(tiny_settings.replace(batch_size=batch_size, batch_norm=requested))
    compiled, calls = engine.compile(job), []
    sources = input_pipeline.create_batch_sources(job, compiled.statistics)
    batch = next(iter(input_pipeline.build_input_pipeline(job, sources, 0)))
    for name in ("reduce", "batch_reduce"):
        builtin = getattr(tf.distribute.ReductionToOneDevice, name)

        def count_calls(*args, builtin=builtin, **kwargs):
            calls.append(builtin)
            return builtin(*args, **kwargs)

        monkeypatch.setattr(tf.distribute.ReductionToOneDevice, name, count_calls)
    tf.function(lambda: job.devices.strategy.run(compiled.objective.train_step, (batch,)))()
    assert len(calls) == collectives  # one for the gradients, and one for each site


@pytest.mark.usefixtures("small_networks")
def test_per_device_batch_norm_statistics_are_averaged(tiny_settings, tmp_path):
    engine = Engine(2, quiet=True)
    job = engine.prepare(tiny_settings.replace(batch_size=32, epochs=1, learning_rate=1e-9))
    engine.run_trial(job, tmp_path)
    with np.load(tmp_path / "checkpoint.npz") as stored:
        kernel = next(stored[name] for name in stored if name.endswith("conv2d/kernel/1"))
        actual = stored["network/feature_map/moving_variance/1"]
    expected, batches = 1, job.create_batches(job.dataset.train, engine.compile(job).statistics)
    for step in range(job.steps_per_epoch):
        maps = tf.nn.conv2d(batches.batch(step)[0] / 64 - 2, kernel, 1, "SAME").numpy()
        expected = (expected + maps.reshape(2, -1, 6).var(axis=1).mean(axis=0)) / 2
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


@pytest.mark.parametrize("size", [1, 5, 8])
def test_predictor_returns_every_example_once_in_order(size):
    devices = Devices(4)
    with devices.scope():
        model = keras.Sequential([keras.Input((2,)), keras.layers.Rescaling(2)])
    batch = np.arange(2.0 * size).reshape(size, 2)
    ((outputs, labels),) = Predictor(model, devices)(Split.whole(batch, np.arange(size)))
    np.testing.assert_equal((outputs, labels), (2 * batch, np.arange(size)))


@pytest.mark.parametrize(
    ("requested", "fraction", "expected"), [(10, 1, 12), (1, 1, 4), (64, 0.01, 4)]
)
def test_batch_size_is_multiple_of_replica_count(tiny_settings, requested, fraction, expected):
    job = Engine(4).prepare(tiny_settings.replace(batch_size=requested, fraction=fraction))
    assert (
        job.settings.batch_size
        == len(job.create_batches(job.dataset.train).batch(7)[0])
        == expected
    )


def test_replicas_use_different_dropout_masks():
    devices = Devices(2)
    with devices.scope():
        dropout = keras.layers.Dropout(0.5, seed=1)
    devices.set_replica_seeds(dropout)
    first, second = devices.strategy.run(lambda: dropout(np.ones((1, 64)), training=True)).values
    assert not np.array_equal(first, second)


def test_overflow_on_second_replica_skips_step(tiny_settings):
    engine = Engine(2)
    job = engine.prepare(tiny_settings.replace(precision="mixed_float16"))
    objective = engine.compile(job).objective
    inputs, targets = job.create_batches(job.dataset.train).batch(0)
    inputs[-1] = 1e9
    before = objective.network.get_weights()
    batches = tf.data.Dataset.from_tensors({"inputs": inputs, "targets": targets})
    objective.fit(batches, shuffle=False, verbose=0)
    np.testing.assert_equal(objective.network.get_weights(), before)


@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [([], None), ([6], None), ([7, 9], "mixed_float16"), ([8, 9], "mixed_bfloat16")],
)
def test_mixed_precision_matches_oldest_gpu(monkeypatch, capabilities, expected):
    gpus = [{"compute_capability": (major, 0)} for major in capabilities]
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: gpus)
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda gpu: gpu)
    assert distribution.select_mixed_precision(distribution.list_gpus()) == expected


def test_description_names_devices_and_unusable_driver_warns(tiny_settings, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.warns(UserWarning, match=r"NVIDIA driver.*runs on the CPU.*\[gpu\]"):
        job = Engine(2).prepare(tiny_settings)
    batch_norm_model = keras.Sequential([keras.layers.BatchNormalization()])
    assert "as 2 devices in float32, with BatchNorm synchronized" in job.describe(batch_norm_model)
    assert job.describe(keras.Sequential()).endswith("on the CPU as 2 devices in float32.")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert distribution.describe_unusable_driver() is None


@pytest.mark.parametrize(
    ("model", "devices", "has_instructions", "expected"),
    [
        ("convnet", 1, True, "mixed_bfloat16"),
        ("convnet", 1, False, "float32"),
        ("convnet", 2, True, "float32"),
        ("mobilenet_v2", 1, True, "float32"),
    ],
)
def test_default_precision_depends_on_cpu_and_model(
    monkeypatch, tiny_settings, model, devices, has_instructions, expected
):
    monkeypatch.setattr(defaults, "has_bfloat16_cpu", lambda: has_instructions)
    assert (
        Engine(devices).prepare(tiny_settings.replace(model=model)).settings.precision == expected
    )


def test_too_many_devices_raises():
    with pytest.raises(ValueError, match="There are 4 CPU devices"):
        Devices(5)


def find_free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def run_on_two_workers(arguments, run_meanwhile):
    """Runs Python with `arguments` as two local workers. Returns their standard output."""
    cluster = {"worker": [find_free_address(), find_free_address()]}
    configs = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(2)]
    workers = [
        subprocess.Popen(
            [sys.executable, *arguments],
            env=os.environ | {"TF_CONFIG": json.dumps(config)},
            stdout=subprocess.PIPE,
        )
        for config in configs
    ]
    try:
        run_meanwhile()
        outputs = [worker.communicate(timeout=400)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0]
    return outputs


def assert_exports_match(directory, expected_directory):
    run = Run.open(expected_directory)
    images = run.dataset().test.read(slice(None))[0].astype("float32")
    exported = tf.saved_model.load(str(directory / "saved_model"))
    np.testing.assert_allclose(exported.serve(images)["logits"], run.model()(images), atol=2e-3)


def test_two_workers_match_single_device(tiny_settings, read_checkpoint, tmp_path):
    one, two = tmp_path / "one", tmp_path / "two"
    arguments = ["-m", "fvr_keras", "train", tiny_settings.data, "--json", "--model", "mlp:8"]
    arguments += ["--epochs", "2", "--batch-size", "12", "--augmentation", "crop", "flip"]
    chief, other = run_on_two_workers(
        [*arguments, "--out", two], lambda: Engine(1, quiet=True).train(tiny_settings, one)
    )
    np.testing.assert_allclose(read_checkpoint(two), read_checkpoint(one), atol=1e-5)
    assert json.loads(chief)["nll"] == pytest.approx(Run.open(one).metrics["nll"], rel=1e-3)
    assert Run.open(two).history["val_nll"] == pytest.approx(Run.open(one).history["val_nll"], 1e-3)
    assert other == b""
    assert_exports_match(two, one)


MASK_MODEL = """
import keras

def build(input_shape, num_classes):
    inputs = keras.Input(input_shape)
    x = keras.layers.Rescaling(1 / 64, -2)(inputs)
    x = keras.layers.Conv2D(6, 3, padding="same", activation="relu")(x)
    return keras.Model(inputs, keras.layers.Conv2D(num_classes, 1)(x))
"""

# Reports a GPU, so that the real strategy requests NCCL. On a CPU it falls back to a ring.
RECORD_COLLECTIVES = """
import atexit, json, sys
import tensorflow as tf
from tensorflow.python.ops import collective_ops
from fvr_keras import cli
from fvr_keras.training import distribution

distribution.list_gpus = lambda: [distribution.Gpu("P100", 6)]
all_reduce, calls = collective_ops.all_reduce_v2, set()

def record_all_reduce(tensor, *args, **kwargs):
    calls.add((tensor.dtype.name, kwargs["communication_hint"]))
    return all_reduce(tensor, *args, **kwargs)

collective_ops.all_reduce_v2 = record_all_reduce
path = sys.argv.pop(1)
atexit.register(lambda: open(path, "a").write(json.dumps(sorted(calls)) + "\\n"))
cli.main()
"""


def test_two_workers_segment_and_request_nccl(segmentation_directory, tmp_path):
    one, two, calls_path = tmp_path / "one", tmp_path / "two", tmp_path / "calls.jsonl"
    (tmp_path / "model.py").write_text(MASK_MODEL)
    settings = Settings(
        segmentation_directory, f"{tmp_path}/model.py:build", epochs=2, batch_size=4
    )
    arguments = ["-c", RECORD_COLLECTIVES, calls_path, "train", settings.data, "--out", two]
    arguments += ["--model", settings.model, "--epochs", "2", "--batch-size", "4"]
    run_on_two_workers(arguments, lambda: Engine(1, quiet=True).train(settings, one))
    for name in ("miou", "nll"):
        assert Run.open(two).metrics[name] == pytest.approx(Run.open(one).metrics[name], rel=1e-2)
    assert_exports_match(two, one)
    chief_calls, other_calls = map(json.loads, calls_path.read_text().splitlines())
    assert chief_calls == other_calls
    dtypes, hints = map(set, zip(*chief_calls, strict=True))
    assert hints == {"NCCL"}
    assert dtypes <= {"float32", "float64", "int64"}  # A GPU cannot all-reduce int32.
