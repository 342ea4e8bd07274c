import functools
import json
import time

import numpy as np
import pytest

from fvr_keras.experiments.tuning.report import format_summary, write_tuning_report
from fvr_keras.experiments.tuning.search import run_search
from fvr_keras.experiments.tuning.trials import CurvePoint, JackknifeScores, SearchTask

SPACE = {"dropout": [0.0, 0.1, 0.2, 0.3, 0.4, 0.5], "gamma": [0.0, "auto", 0.01, 0.1]}


def evaluate_quadratic(configuration, fold):
    """The optimum has dropout 0.3, gamma 0.01 and 12 epochs."""
    score = 0.9 - (configuration["dropout"] - 0.3) ** 2 + 0.02 * (configuration["gamma"] == 0.01)
    for epoch in range(1, 21):
        yield CurvePoint(score - 0.01 * fold - 1e-3 * (epoch - 12) ** 2)


def evaluate_jackknife(configuration, fold, epochs, default_errors=0):
    """Of 100 examples, all fail on the same 20, and the default on `default_errors` more."""
    is_correct = np.arange(100) >= 20 + default_errors * (configuration["dropout"] == 0)
    return JackknifeScores((is_correct.sum() - is_correct) / 99, 100)


def create_task(evaluate=evaluate_quadratic, **changes):
    arguments = {
        "space": SPACE,
        "default": {"dropout": 0.0, "gamma": 0.0},
        "initial": [{"dropout": 0.5}],
        "evaluate_jackknife": evaluate_jackknife,
        "metric": "accuracy",
        "lower_is_better": False,
        "example_count": 400,
        "fold_count": 3,
        "curve_length": 20,
        "epoch_counts": range(1, 21),
    }
    return SearchTask(evaluate=evaluate, **arguments | changes)


def test_search_finds_known_optimum_and_measures_fvr(tmp_path):
    results = run_search(create_task(), tmp_path, max_trials=18)
    assert results["hyperparameters"] == {"dropout": 0.3, "gamma": 0.01, "epochs": 12}
    without_fvr, with_fvr = results["fvr"]
    assert with_fvr["score"] - without_fvr["score"] == pytest.approx(0.02)
    assert "pruned" in [trial["state"] for trial in results["trials"]]
    assert results["importances"]["dropout"] > results["importances"]["gamma"]
    assert results == json.loads((tmp_path / "results.json").read_text())
    assert "optimistic" in format_summary(results)
    assert "With and without FVR" in write_tuning_report(tmp_path).read_text()


@pytest.mark.parametrize(("gain", "is_clear"), [(0.029, False), (0.031, True)])
def test_winner_needs_two_paired_standard_errors(tmp_path, gain, is_clear):
    # On 400 examples, of which 10% differ, the standard error is sqrt(0.1 * 0.9 / 400) = 0.015.
    def evaluate(configuration, fold):
        return [CurvePoint(0.7 + gain * (configuration["dropout"] > 0))] * 20

    jackknife = functools.partial(evaluate_jackknife, default_errors=10)
    results = run_search(create_task(evaluate, evaluate_jackknife=jackknife), tmp_path, 3)
    assert results["clear"] == is_clear
    assert results["hyperparameters"] == {"dropout": 0.5 * is_clear, "gamma": 0.0, "epochs": 20}


def test_large_gain_needs_no_paired_comparison(tmp_path):
    task = create_task(evaluate_jackknife=None)
    assert run_search(task, tmp_path, max_trials=2)["hyperparameters"]["dropout"] == 0.5


def test_default_stays_if_only_the_noisier_score_improves(tmp_path):
    def evaluate(configuration, fold):
        return [CurvePoint(0.5 + configuration["dropout"], configuration["dropout"])] * 20

    assert not run_search(create_task(evaluate), tmp_path, max_trials=3)["clear"]


def test_noisy_curve_does_not_win_by_its_best_epoch(tmp_path):
    def evaluate(configuration, fold):
        noise = 0.1 * (-1) ** np.arange(20) * (configuration["dropout"] == 0.5)
        mean = {0.0: 0.5, 0.1: 0.75, 0.5: 0.7}[configuration["dropout"]]
        return map(CurvePoint, mean + noise * (-1) ** fold)

    task = create_task(evaluate, space={"dropout": [0.1, 0.5]})
    assert run_search(task, tmp_path)["hyperparameters"]["dropout"] == 0.1


def test_diverged_default_loses(tmp_path):
    def evaluate(configuration, fold):
        return [CurvePoint(configuration["dropout"] or float("nan"))]

    task = create_task(evaluate, curve_length=1, epoch_counts=(), lower_is_better=True)
    results = run_search(task, tmp_path)
    assert (results["default_score"], results["hyperparameters"]["dropout"]) == (None, 0.1)
    assert "diverged" in write_tuning_report(tmp_path).read_text()


def test_resumed_search_equals_uninterrupted_search(tmp_path):
    calls = []

    def evaluate(configuration, fold):
        calls.append(configuration)
        if len(calls) == 16:
            raise KeyboardInterrupt
        return evaluate_quadratic(configuration, fold)

    with pytest.raises(KeyboardInterrupt):
        run_search(create_task(evaluate), tmp_path / "resumed", max_trials=12)
    resumed = run_search(create_task(evaluate), tmp_path / "resumed", max_trials=12)
    assert resumed == run_search(create_task(), tmp_path / "whole", max_trials=12)
    assert calls.count({"dropout": 0.0, "gamma": 0.0}) == 3
    calls.clear()
    assert run_search(create_task(evaluate), tmp_path / "resumed", max_trials=12) == resumed
    assert not calls


def test_resuming_with_a_smaller_budget_keeps_all_curves(tmp_path):
    expected = run_search(create_task(), tmp_path, max_trials=10)
    assert len(run_search(create_task(), tmp_path, max_trials=2)["trials"]) <= 3
    actual = run_search(create_task(evaluate=None), tmp_path, max_trials=10)
    assert actual["trials"] == expected["trials"]


def test_timeout_stops_trials(tmp_path):
    def evaluate(configuration, fold):
        time.sleep(0.02)
        return evaluate_quadratic(configuration, fold)

    results = run_search(create_task(evaluate), tmp_path, timeout=0.01)
    assert [trial["configuration"]["gamma"] for trial in results["trials"]] == [0.0, "auto"]


@pytest.mark.parametrize("budget", [{"max_trials": 0}, {"max_trials": 1.5}, {"timeout": -1}])
def test_invalid_budget_is_rejected(tmp_path, budget):
    with pytest.raises(ValueError, match=next(iter(budget))):
        run_search(create_task(), tmp_path, **budget)
