import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import stats

from fvr_keras.analysis.intervals import assign_jackknife_blocks, compute_jackknife_scores
from fvr_keras.experiments.results import format_verdict, summarize_scores
from fvr_keras.experiments.statistics import RunScore, estimate_mean, estimate_paired_difference


def make_exact_scores(scores):
    """Returns runs with zero variance over test examples."""
    return [RunScore(score, [score] * 40) for score in scores]


@given(st.lists(st.tuples(st.integers(0, 360), st.integers(1, 360)), min_size=2))
def test_interval_matches_paired_t_without_example_variance(correct):
    assume(len({a - b for a, b in correct}) > 1)
    scores, baseline = np.transpose(correct) / 360
    actual = estimate_paired_difference(make_exact_scores(scores), make_exact_scores(baseline))
    expected = stats.ttest_rel(scores, baseline).confidence_interval()
    assert (actual.low, actual.high) == pytest.approx(expected)


def make_run_score(values, fold=0):
    blocks = assign_jackknife_blocks(np.arange(len(values)))
    counts = np.stack([np.bincount(blocks, values), np.bincount(blocks)], axis=1)
    return RunScore(values.mean(), compute_jackknife_scores(counts, lambda t: t[0] / t[1]), fold)


def test_interval_matches_t_over_examples_without_seed_variance():
    values = np.random.default_rng(0).normal(size=30)
    actual = estimate_mean([make_run_score(values)] * 3)
    assert (actual.low, actual.high) == pytest.approx(
        stats.ttest_1samp(values, 0).confidence_interval()
    )


def simulate_verdicts(examples, gains, seeds=5, rotates=False, draws=300):
    """Simulates scores with rng effects of the example, the method and the seed."""
    rng = np.random.default_rng(examples)
    folds = np.arange(examples) % 5 if rotates else np.zeros(examples, int)
    for _ in range(draws):
        margin, runs = rng.normal(1, 1, examples), {}
        for method, gain in enumerate([0, *gains]):
            method_margin = margin + gain + rng.normal(0, 0.4, examples)
            seed_noise = rng.normal(0, 0.4, (seeds, examples)) + rng.normal(0, 0.02, (seeds, 1))
            runs[method] = [
                make_run_score(
                    (method_margin + seed_noise[seed] > 0)[folds == seed % 5 * rotates],
                    seed % 5 * rotates,
                )
                for seed in range(seeds)
            ]
        yield [method["verdict"] for method in list(summarize_scores(runs).values())[1:]]


@pytest.mark.parametrize(
    ("examples", "comparison_count", "options"),
    [
        (30, 1, {}),
        (1000, 1, {"seeds": 3}),
        (200, 5, {}),
        (200, 1, {"rotates": True}),
        (200, 1, {"rotates": True, "seeds": 10}),
    ],
)
def test_false_positive_rate_is_at_most_five_percent(examples, comparison_count, options):
    actual = simulate_verdicts(examples, [0] * comparison_count, **options)
    rate = np.mean([set(draw) != {"no clear difference"} for draw in actual])
    assert 0.005 < rate < 0.075  # Two standard errors above 5%.


def test_real_difference_is_detected():
    actual = np.array(
        list(simulate_verdicts(1000, [0.2, -0.2], draws=100))
    )  # about four points each
    assert (actual == ["better", "worse"]).mean(axis=0).min() > 0.9


def format_comparison(baseline, candidate, **results):
    methods = summarize_scores(
        {"baseline": baseline, "fvr": candidate}, results.get("lower_is_better", False)
    )
    defaults = {"metric": "accuracy", "seeds": baseline, "examples": {"test": 1200}}
    return format_verdict(defaults | {"methods": methods} | results)


def test_unclear_verdict_recommends_seeds_or_data():
    assert "More seeds could resolve it" in format_comparison(
        make_exact_scores([0.8] * 3), make_exact_scores([0.79, 0.85, 0.82])
    )
    is_correct = np.arange(50) < 40
    assert "needs more test data" in format_comparison(
        [make_run_score(is_correct)] * 3,
        [make_run_score(np.roll(is_correct, 5) | (np.arange(50) == 0))] * 3,
    )
    one_seed = format_comparison(make_exact_scores([0.5]), make_exact_scores([0.9]))
    assert one_seed.startswith("No clear") and "More seeds could" in one_seed


def test_verdict_follows_metric_direction():
    low, high = make_exact_scores([0.8] * 3), make_exact_scores([0.89, 0.9, 0.91])
    assert format_comparison(low, high) == (
        "fvr is better than baseline: +10.00 points of accuracy.\n3 seeds and 1,200 test examples."
    )
    errors = format_comparison(low, high, metric="mae", lower_is_better=True, percent=False)
    assert errors.startswith("fvr is worse than baseline: +0.1 in mae.")


@pytest.mark.parametrize("scores", [[], [float("nan")]])
def test_empty_or_nan_scores_raise(scores):
    with pytest.raises(ValueError, match="Received"):
        estimate_mean(make_exact_scores(scores))
