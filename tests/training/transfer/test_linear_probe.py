import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import roc_auc_score

from fvr_keras.training.transfer.linear_probe import compute_posteriors, fit_linear_probe

RANDOM = np.random.default_rng(0)
Y = np.arange(600) % 4
X = (RANDOM.normal(size=(600, 20)) + 3.5 * np.eye(4, 20)[Y]) @ RANDOM.normal(size=(20, 20))


def assert_matches_lda_up_to_scale(kernel, bias, shrinkage):
    lda = LinearDiscriminantAnalysis("lsqr", shrinkage).fit(X, Y)
    actual, expected = (
        z - z.mean(1, keepdims=True) for z in (X @ kernel + bias, lda.decision_function(X))
    )
    np.testing.assert_allclose(actual / actual.std(), expected / expected.std(), atol=1e-3)


def test_probe_and_fine_tuning_weights_match_scikit_learn_lda():
    probe = fit_linear_probe(X, Y, 4)
    assert probe.shrinkage < 0.7
    assert_matches_lda_up_to_scale(probe.kernel, probe.bias, probe.shrinkage)
    assert_matches_lda_up_to_scale(*probe.fine_tuning_weights, 0.7)


def test_label_noise_is_estimated_detected_and_tolerated():
    wrong = np.random.default_rng(1).random(600) < 0.3
    labels = (Y + wrong * np.random.default_rng(2).integers(1, 4, 600)) % 4
    probe = fit_linear_probe(X, labels, 4)
    assert probe.noise == pytest.approx(wrong.mean(), abs=0.04)
    assert roc_auc_score(wrong, 1 - probe.posteriors[np.arange(600), labels]) > 0.98
    assert np.mean((X @ probe.kernel + probe.bias).argmax(axis=1) == Y) > 0.93


@pytest.mark.parametrize("seed", range(4))
def test_small_hard_dataset_is_not_treated_as_noise(seed):
    x = np.random.default_rng(seed).normal(size=(20, 50))
    probe = fit_linear_probe(x, Y[:20], 4)
    assert np.mean((x @ probe.kernel + probe.bias).argmax(axis=1) == Y[:20]) > 0.9


@pytest.mark.parametrize("class_size", [1, 2, 3, 8])
def test_labels_of_an_unlearned_class_are_not_contradicted(class_size):
    labels = np.repeat([0, 1, 2], [30, 30, class_size])
    logits = 20 * np.eye(3)[labels % 2]
    labels[0] = 1
    posteriors = compute_posteriors(logits, np.eye(3)[labels], 0.02)
    assert posteriors[0, 0] > 0.99
    np.testing.assert_allclose(posteriors[np.arange(len(labels)), labels][1:], 1, atol=1e-6)


@pytest.mark.parametrize(("class_size", "is_flagged"), [(2, False), (3, False), (4, True)])
def test_outlier_is_flagged_only_in_a_class_of_four_or_more(class_size, is_flagged):
    labels = np.repeat([0, 1], [30, class_size])
    logits = 20 * np.eye(2)[labels]
    logits[-1] = logits[0]
    assert (compute_posteriors(logits, np.eye(2)[labels], 0.02)[-1, 0] > 0.5) == is_flagged


def test_denoising_keeps_a_class_with_one_example():
    labels = np.where(np.arange(600) % 7 == 0, (Y + 1) % 4, Y)
    x, labels = np.vstack([X, 3 * X[0]]), np.append(labels, 4)
    probe = fit_linear_probe(x, labels, 5)
    assert probe.noise > 0.02  # Enough to start denoising.
    assert probe.posteriors[-1, 4] == 1
    assert np.argmax(x[-1] @ probe.kernel + probe.bias) == 4


def test_out_of_fold_logits_exclude_own_group():
    groups = np.arange(300) // 3
    labels = np.random.default_rng(1).integers(2, size=100)[groups]
    probe = fit_linear_probe(
        np.random.default_rng(2).normal(size=(100, 200))[groups], labels, 2, groups
    )
    assert np.mean(probe.out_of_fold_logits.argmax(axis=1) == labels) < 0.65


@settings(max_examples=10)
@given(st.lists(st.integers(1, 4), min_size=2, max_size=4))
def test_tiny_dataset_gives_finite_probe(sizes):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    probe = fit_linear_probe(np.eye(5)[labels] + X[: len(labels), :5] / 100, labels, len(sizes) + 1)
    logits = np.eye(5)[labels] @ probe.kernel + probe.bias
    assert np.isfinite(logits).all()
    assert (logits.argmax(axis=1) == labels).all()
