import numpy as np
import pytest

from fvr_keras.experiments.class_imbalance import count_target_classes, is_imbalanced
from fvr_keras.experiments.compare import compare
from fvr_keras.training.settings import Settings

BALANCED, IMBALANCED = np.arange(120) % 3, np.minimum(np.arange(120) % 20, 2)


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        (BALANCED, False),
        (np.eye(3)[BALANCED], False),
        (np.where(np.arange(120) < 3, 255, BALANCED).reshape(2, 6, 10), False),
        (np.stack([np.arange(120) % 2, np.arange(120) // 60], axis=1), False),
        (np.linspace(0, 1, 120), False),
        (IMBALANCED[:, None], True),
        (np.eye(3)[IMBALANCED], True),
        (IMBALANCED.reshape(2, 6, 10), True),
        (np.stack([np.arange(120) % 2 == 0, IMBALANCED == 0], axis=1), True),
    ],
)
def test_imbalance_is_detected_in_each_target_format(targets, expected):
    assert is_imbalanced(count_target_classes(targets)) == expected


def test_command_verdict_names_imbalance(tmp_path):
    np.savez(tmp_path / "data.npz", x=np.random.default_rng(0).normal(size=(120, 4)), y=IMBALANCED)
    settings = Settings(data=str(tmp_path / "data.npz"), epochs=1)
    comparison = compare(settings, tmp_path / "out", seeds=1, report=False)
    assert "imbalanced classes" in str(comparison)
