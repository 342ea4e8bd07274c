import dataclasses

import keras
import numpy as np
import pytest

from fvr_keras.data import batches
from fvr_keras.training import compilation, distribution
from fvr_keras.training.engine import Engine


def train_epochs(compiled, job, *epoch_ranges):
    """Returns the final weights and the logs of each epoch."""
    compiled.reset(compilation.build_network(job, compiled.statistics), job.settings)
    history = []
    recorder = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: history.append(logs))
    for epochs in epoch_ranges:
        compiled.fit(job, epochs, [recorder])
    weights = [np.ravel(values) for values in compiled.objective.network.get_weights()]
    return np.concatenate(weights), history


@pytest.mark.usefixtures("small_networks")
@pytest.mark.parametrize("case", ["bc_plus", "ddc", "masks"])
def test_resumed_loop_matches_streamed_batches(
    tiny_settings, segmentation_directory, monkeypatch, case
):
    monkeypatch.setattr(compilation, "_should_use_device_loop", lambda *_: True)
    settings = {
        "bc_plus": tiny_settings.replace(mixing="bc_plus"),
        "ddc": tiny_settings.replace(ddc=0.25, test_data=tiny_settings.data),
        "masks": tiny_settings.replace(data=segmentation_directory, model="enet", batch_size=6),
    }[case]
    engine = Engine(quiet=True)
    job = engine.prepare(settings.replace(precision="float32", optimizer="sgd"))
    compiled = engine.compile(job)
    assert job.create_batches(job.dataset.train).fits_on_device
    weights, history = train_epochs(compiled, job, range(1), range(1, 2))
    streamed = dataclasses.replace(compiled, device_loop=None)
    expected_weights, expected_history = train_epochs(streamed, job, range(2))
    np.testing.assert_allclose(weights, expected_weights, atol=1e-4)
    assert history == [pytest.approx(logs, rel=1e-3) for logs in expected_history]


def test_examples_above_size_limit_are_streamed(tiny_settings, monkeypatch):
    job = Engine(quiet=True).prepare(tiny_settings)
    source = job.create_batches(job.dataset.train)
    byte_count = np.prod(job.dataset.train.inputs.shape)
    monkeypatch.setattr(batches, "_MAX_DEVICE_BYTES", byte_count)
    assert source.fits_on_device
    monkeypatch.setattr(batches, "_MAX_DEVICE_BYTES", byte_count - 1)
    assert not source.fits_on_device


@pytest.mark.parametrize(("model", "expected"), [("mlp:8", True), ("convnet:4", False)])
def test_cpu_uses_loop_only_without_convolutions(tiny_settings, model, expected):
    engine = Engine(quiet=True)
    job = engine.prepare(tiny_settings.replace(model=model))
    assert (engine.compile(job).device_loop is not None) == expected


@pytest.mark.usefixtures("small_networks")
def test_gpu_settings_compile_with_xla(tiny_settings, monkeypatch):
    monkeypatch.setattr(distribution, "list_gpus", lambda: [distribution.Gpu("V100", 7)])
    monkeypatch.setattr(distribution, "_create_strategy", lambda count: None)
    monkeypatch.setattr(keras.Model, "_resolve_auto_jit_compile", lambda model: True)
    engine = Engine(quiet=True)
    job = engine.prepare(tiny_settings.replace(optimizer="sgd", ema=0.9))
    compiled = engine.compile(job)
    assert compiled.objective.jit_compile
    assert isinstance(compiled.objective.optimizer, keras.optimizers.LossScaleOptimizer)
    weights, _ = train_epochs(compiled, job, range(2))
    expected, _ = train_epochs(dataclasses.replace(compiled, device_loop=None), job, range(2))
    np.testing.assert_allclose(weights, expected, atol=1e-2)
