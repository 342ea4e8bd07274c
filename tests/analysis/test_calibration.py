import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import log_loss

from fvr_keras.analysis.calibration import Calibration, calibration_error, fit_temperature


def make_calibrated_logits(count, classes=5):
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(count, classes))
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def test_batched_metrics_match_definitions():
    logits, labels = make_calibrated_logits(60_000)
    logits *= 2
    probabilities = softmax(logits, axis=1)
    confidence, correct = probabilities.max(axis=1), logits.argmax(axis=1) == labels
    bins = [(confidence > i / 15) & (confidence <= (i + 1) / 15) for i in range(15)]
    bins = [rows for rows in bins if rows.any()]
    expected = sum(b.mean() * abs(confidence[b].mean() - correct[b].mean()) for b in bins)

    calibration = Calibration()
    calibration.update(logits[:7], labels[:7])
    calibration.update(logits[7:], labels[7:])
    assert calibration.error == pytest.approx(expected)
    assert calibration.nll == pytest.approx(log_loss(labels, probabilities))
    assert calibration.accuracy == pytest.approx(correct.mean())
    np.testing.assert_allclose(calibration.reliability()[1], [correct[b].mean() for b in bins])


def test_ignored_pixels_are_skipped_but_class_255_is_not():
    logits, labels = make_calibrated_logits(48)
    masks = np.where(np.arange(48) < 20, labels, 255).astype("uint8").reshape(2, 4, 6)
    expected = calibration_error(logits[:20], labels[:20])
    assert calibration_error(logits.reshape(2, 4, 6, 5), masks) == pytest.approx(expected)
    assert calibration_error(1e4 * np.eye(300)[:1], [255]) == 1


@pytest.mark.parametrize(
    "logits, labels, message",
    [
        ([[0.0, 1.0]], [2], "from 0 to 1"),
        ([[0.0, 1.0]], [-1], "from 0 to 1"),
        ([[0.0, 1.0]], [[0, 1, 0]], "shape"),
        ([[0.0, 1.0]], [0.5], "integer"),
        ([[0.0, np.nan]], [0], "finite"),
    ],
)
@pytest.mark.parametrize("function", [calibration_error, fit_temperature])
def test_invalid_input_raises(function, logits, labels, message):
    with pytest.raises(ValueError, match=message):
        function(logits, labels)


@pytest.mark.parametrize("temperature", [0.05, 1, 4])
def test_fit_recovers_known_temperature(temperature):
    logits, labels = make_calibrated_logits(10_000)
    assert fit_temperature(logits * temperature, labels) == pytest.approx(temperature, rel=0.03)


@pytest.mark.parametrize("count", [1, 10, 200])
def test_confidence_is_below_platt_target_at_full_accuracy(count):
    labels = np.arange(count) % 3
    logits = 0.5 * np.eye(3)[labels]
    confidence = softmax(logits / fit_temperature(logits, labels), axis=1).max()
    assert softmax(logits, axis=1).max() < confidence < (count + 1) / (count + 2)


def test_uninformative_data_gives_unit_temperature():
    assert fit_temperature(np.zeros((0, 3)), []) == 1
    assert fit_temperature(np.zeros((9, 3)), [0] * 9) == pytest.approx(1, abs=1e-3)
    assert fit_temperature([[0.01, 0.0]], [0]) == pytest.approx(1, abs=0.01)
