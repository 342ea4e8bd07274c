import numpy as np
import pytest

from fvr_keras.data.dataset import Split
from fvr_keras.training.unknown_detector import (
    UnknownDetector,
    fit_unknown_detector,
    select_references,
)


def sample_features(count, seed, std=1.0):
    return 2 + std * np.random.default_rng(seed).normal(size=(count, 16))


def compute_flagged_fraction(detector, features):
    return np.mean(detector(features)["is_unknown"])


def test_score_is_nearest_distance_over_threshold():
    references, features = sample_features(5, 0).astype("float32"), sample_features(3, 1)
    expected = [
        min(np.sum((f - r) ** 2) / (f @ f + r @ r) for r in references) / 0.25 for f in features
    ]
    actual = UnknownDetector(references, 0.25)(features)["unknown_score"]
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_threshold_flags_at_most_five_percent_with_confidence():
    known = sample_features(2000, 100)
    detectors = [fit_unknown_detector(sample_features(300, seed)) for seed in range(20)]
    fractions = np.array([compute_flagged_fraction(detector, known) for detector in detectors])
    assert np.mean(fractions <= 0.05) >= 0.9
    assert fractions.mean() > 0.015
    for unknown in (-known, 100 * known, 0 * known, np.nan * known):
        assert compute_flagged_fraction(detectors[0], unknown) == 1


@pytest.mark.parametrize(("noise", "groups"), [(0, None), (0.01, np.tile(np.arange(200), 2))])
def test_copies_do_not_lower_the_threshold(noise, groups):
    originals = sample_features(200, 0)
    detector = fit_unknown_detector(np.vstack([originals, originals + noise]), groups)
    assert compute_flagged_fraction(detector, sample_features(1000, 1)) < 0.08


def test_validation_features_correct_for_memorized_references():
    references, known = sample_features(300, 0, std=0.5), sample_features(1000, 1)
    assert compute_flagged_fraction(fit_unknown_detector(references), known) > 0.5
    detector = fit_unknown_detector(references, None, sample_features(100, 2), is_trained_on=True)
    assert compute_flagged_fraction(detector, known) < 0.05
    stricter = fit_unknown_detector(references, is_trained_on=True)
    assert stricter.threshold > fit_unknown_detector(references).threshold


def test_single_group_gives_no_detector():
    assert fit_unknown_detector(sample_features(9, 0), np.zeros(9)) is None


def test_references_include_rare_classes_and_have_bounded_size():
    labels = np.repeat([0, 1, 2], [5000, 3, 20])
    train = Split.whole(np.zeros((len(labels), 1)), labels)
    assert np.bincount(select_references(train, 100, 8).labels).tolist() == [77, 3, 20]
    assert len(select_references(train, 2000, 2**14)) == 256


def test_damaged_file_raises(tmp_path):
    (path := tmp_path / "detector.npz").write_text("truncated")
    with pytest.raises(ValueError, match="damaged"):
        UnknownDetector.load(path)
