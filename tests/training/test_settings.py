import dataclasses
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fvr_keras.training.methods import METHODS, apply_method, resolve_shared_settings
from fvr_keras.training.settings import Settings

BASE = Settings("digits", weight_decay=1e-3, test_data="other")


@pytest.mark.parametrize(
    "change",
    [
        {"gamma": -1},
        {"epochs": 0},
        {"learning_rate": float("nan")},
        {"validation_fraction": 1},
        {"fraction": 0},
        {"seed": -1},
        {"sites": ()},
        {"sites": ("middle",)},
        {"image_size": (1, 2, 3)},
        {"schedule": "linear"},
        {"mixing": "blend"},
        {"ddc": 0.25},
        {"vat": 8, "precision": "mixed_float16"},
    ],
)
def test_invalid_setting_raises_with_name(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        Settings("digits", **change)


@given(st.sampled_from(METHODS))
def test_method_round_trips_through_json_and_only_fvr_sets_gamma(method):
    settings = apply_method(BASE, method)
    assert Settings.from_json(json.loads(json.dumps(dataclasses.asdict(settings)))) == settings
    assert (settings.gamma == "auto") == method.startswith("fvr")
    assert (settings == BASE.replace(gamma=0)) == (method == "baseline")


def test_shared_settings_satisfy_every_method():
    assert resolve_shared_settings(BASE, ["baseline", "fvr"]) == BASE
    shared = resolve_shared_settings(BASE, ["baseline", "l2", "vat"])
    assert (shared.optimizer, shared.precision) == ("sgd", "float32")


def test_methods_combine_and_accept_strengths():
    assert apply_method(BASE, "bc_plus+fvr_logits:0.02+l2:0.001") == BASE.replace(
        mixing="bc_plus", gamma=0.02, sites=("logits",), weight_decay=2e-3
    )


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("fvt", "one of baseline"),
        ("bc+mixup", "same thing"),
        ("bc:1", "no strength"),
        ("dropout:high", "number"),
        ("dropout:2", "below 1"),
    ],
)
def test_invalid_method_raises(method, message):
    with pytest.raises(ValueError, match=message):
        apply_method(BASE, method)
