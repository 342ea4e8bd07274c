import pytest

from fvr_keras.analysis.intervals import compute_wilson_interval


# The expected values are the roots p of (successes / count - p)^2 = 1.96^2 p (1 - p) / count.
@pytest.mark.parametrize(
    ("successes", "count", "expected"),
    [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611)), (1, 29, (0.0061, 0.1718))],
)
def test_wilson_interval_matches_closed_form(successes, count, expected):
    assert compute_wilson_interval(successes / count, count) == pytest.approx(expected, abs=1e-4)
