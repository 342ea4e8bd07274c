import numpy as np
import pytest

from fvr_keras.data.readers.labels import validate_labels

CARDS = [f"{rank} of {suit}" for rank in "23456" for suit in ("clubs", "hearts", "spades")]


@pytest.mark.parametrize("marker", ["NA", "#N/A", "n/a", "nan", "NULL", "None", "?", "-1", "#REF!"])
def test_missing_label_marker_raises(marker):
    with pytest.raises(ValueError, match="missing label"):
        validate_labels(["0", "1", marker], 100)


@pytest.mark.parametrize(
    "names",
    [
        ["bird", "airplane", "bird airplane"],
        ["cat", "dog", "cat|emu"],
        ["['cat']", "['dog']", "['cat', 'dog']"],
        ["clear wood", "clear road wood", "haze wood", "haze road wood", "clear road"],
    ],
)
def test_multi_label_values_raise(names):
    with pytest.raises(ValueError, match="several labels"):
        validate_labels(names, 100)


@pytest.mark.parametrize("values", [np.linspace(0.01, 0.99, 30), np.arange(70)])
def test_regression_targets_raise(values):
    with pytest.raises(ValueError, match="measurements"):
        validate_labels(list(map(str, values)), 100)


@pytest.mark.parametrize(
    "names",
    [
        ["-1", "1"],
        ["-2", "-1", "0", "1"],
        ["0", "0.33", "0.67", "1"],
        ["ka", "na", "none"],
        ["dog", "hot dog", "sea lion", "lion"],
        ["tench, Tinca tinca", "goldfish"],
        CARDS,
    ],
)
def test_valid_class_names_pass(names):
    assert validate_labels(names, 100) is None
