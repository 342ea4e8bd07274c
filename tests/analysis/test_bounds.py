import numpy as np
import pytest

from fvr_keras.analysis.bounds import deviation_bound, risk_bound, total_deviation_bound

N, M = 400, 6
FEATURES = np.random.default_rng(0).beta(1, 6, size=(N, M))
VARIANCES = FEATURES.var(axis=0, ddof=1)
SETTINGS = {"delta": 0.1, "hypotheses": 20, "value_range": (0, 1)}


def test_bounds_match_paper_equations():
    log = np.log(3 * 20 / 0.1)
    eq5 = np.sqrt(4 * (N - 1) * VARIANCES * log / N**2) + (5 * log + N) / (2 * N)
    eq11 = (7 * log + 3 * N) / (2 * N) + np.sqrt(8 * (N - 1) * VARIANCES * log / N**2)
    log = np.log(3 * 20 / (0.1 / M))
    alpha, beta, t = np.sqrt(4 * (N - 1) * log) / N, (5 * log + N) / (2 * N), VARIANCES.sum()
    eq6 = np.sqrt(alpha**2 * t + M * beta**2 + 2 * alpha * beta * np.sqrt(M * t))
    assert deviation_bound(FEATURES, **SETTINGS).value == pytest.approx(eq5.max())
    assert total_deviation_bound(FEATURES, **SETTINGS).value == pytest.approx(eq6)
    assert risk_bound(FEATURES, **SETTINGS).value == pytest.approx(eq11.max())


@pytest.mark.parametrize("bound", [deviation_bound, total_deviation_bound])
def test_deviation_bounds_scale_with_features(bound):
    unscaled, scaled = bound(FEATURES), bound(7 * FEATURES - 3)
    assert (scaled.value, scaled.trivial) == pytest.approx(
        (7 * unscaled.value, 7 * unscaled.trivial)
    )


@pytest.mark.parametrize("bound", [deviation_bound, total_deviation_bound])
def test_few_samples_or_many_hypotheses_make_a_bound_vacuous(bound):
    assert not bound(FEATURES).vacuous
    assert bound(FEATURES[:10]).vacuous
    assert bound(FEATURES, hypotheses=2**3200).vacuous
    assert "400 samples" in bound(FEATURES).assumptions


def test_risk_bound_is_vacuous_with_zero_variance():
    assert risk_bound(np.ones((100_000, 1))).vacuous


@pytest.mark.parametrize("arguments", [{"delta": 1}, {"hypotheses": 0}, {"value_range": (0, 0.1)}])
def test_invalid_arguments_raise(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        deviation_bound(FEATURES, **arguments)
