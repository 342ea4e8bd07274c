import numpy as np
import pytest

from fvr_keras.experiments.review import MISLABELED_THRESHOLD, compute_error_probabilities


@pytest.mark.parametrize(("class_count", "example_count"), [(3, 200), (10, 3000)])
def test_chance_level_logits_flag_almost_no_labels(class_count, example_count):
    labels = np.arange(example_count) % class_count
    logits = np.random.default_rng(0).normal(size=(5, example_count, class_count))
    probabilities = np.array([compute_error_probabilities(sample, labels) for sample in logits])
    assert (probabilities > MISLABELED_THRESHOLD).mean() < 0.02


def test_accurate_logits_flag_the_changed_labels():
    true_labels, is_changed = np.arange(300) % 5, np.arange(300) < 30
    logits = np.random.default_rng(0).normal(size=(300, 5)) + 8 * np.eye(5)[true_labels]
    probabilities = compute_error_probabilities(logits, (true_labels + is_changed) % 5)
    np.testing.assert_array_equal(probabilities > MISLABELED_THRESHOLD, is_changed)
