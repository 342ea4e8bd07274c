import os

import pytest

from fvr_keras.cli import environment


@pytest.fixture(autouse=True)
def isolate_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {"FVR_DEBUG": "1"})


@pytest.mark.parametrize(
    ("variables", "gpu_count", "expected"),
    [
        ({}, 1, "0"),
        ({}, 3, "0,1,2"),
        ({}, None, None),
        ({"CUDA_VISIBLE_DEVICES": "5,GPU-8f6b,2"}, 2, "5,GPU-8f6b"),
        ({"CUDA_VISIBLE_DEVICES": "5"}, 4, "5"),
        ({"CUDA_VISIBLE_DEVICES": ""}, 1, ""),
        ({"TF_CONFIG": "{}"}, 1, None),
    ],
)
def test_only_requested_gpus_are_visible(variables, gpu_count, expected):
    os.environ.update(variables)
    environment.load_keras(gpu_count)
    assert os.environ.get("CUDA_VISIBLE_DEVICES") == expected


def test_gpu_memory_grows_unless_user_disables_it():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"
    with environment.configure_process():
        assert os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"
        assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "true"
