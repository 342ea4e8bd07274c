import json
import types

import keras
import numpy as np
import pytest

from fvr_keras.analysis import fisher_criterion
from fvr_keras.data.dataset import Dataset, Split
from fvr_keras.experiments.inspection import (
    Inspection,
    analyze_runs,
    format_bound_rows,
    format_summary_rows,
)

RNG = np.random.default_rng(0)
LABELS = np.arange(660) % 3
VECTORS = (2 * np.eye(4)[LABELS] + RNG.normal(size=(660, 4))).astype("float32")


def build_model(shape, features, *head):
    inputs = keras.Input(shape)
    x = features(inputs)
    for layer in head:
        x = layer(x)
    return keras.Model(inputs, keras.layers.Dense(3, name="logits")(x))


def make_scaled_run(scale, class_names=("a", "b", "c")):
    """Returns a fake run whose features are its inputs times `scale`."""
    split = Split.whole(VECTORS, LABELS)
    dataset = Dataset(
        "blobs", class_names, split.subset(slice(600)), split.subset(slice(600, None))
    )
    model = build_model((4,), keras.layers.Rescaling(scale, name="features"))
    return types.SimpleNamespace(
        class_names=class_names, model=lambda: model, dataset=lambda: dataset, label_offsets=None
    )


def test_statistics_match_numpy_and_figures_have_a_panel_per_run():
    runs = {"wide": make_scaled_run(1.0), "narrow": make_scaled_run(0.1)}
    analysis = analyze_runs(runs)
    wide, narrow = json.loads(json.dumps(analysis.numbers, allow_nan=False)).values()
    train, test = VECTORS[:600], VECTORS[600:]
    assert wide["train"]["feature_variance"] == pytest.approx(np.trace(np.cov(train.T)))
    assert wide["feature_deviation"] == pytest.approx(
        np.linalg.norm(train.mean(0) - test.mean(0)), rel=1e-4
    )
    assert wide["test"]["fisher_criterion"] == pytest.approx(
        fisher_criterion(test, LABELS[600:], shrinkage=0.1)
    )
    predicted = keras.ops.convert_to_numpy(runs["wide"].model()(test)).argmax(axis=1)
    assert wide["test"]["accuracy"] == pytest.approx(np.mean(predicted == LABELS[600:]))
    assert narrow["feature_deviation"] == pytest.approx(wide["feature_deviation"] / 10)
    assert narrow["relative_deviation"] == pytest.approx(wide["relative_deviation"])
    assert format_bound_rows(wide)["Bound on the loss gap (Eq. 11)"].endswith("(vacuous)")

    assert set(analysis.figures) == {"pca", "pca_3d", "tsne", "class_logits", "calibration"}
    for figure in analysis.figures.values():
        assert [axes.get_title() for axes in figure.axes] == ["wide", "narrow"]


def test_constant_features_and_one_example_serialize_to_json():
    analysis = analyze_runs({"constant": make_scaled_run(0.0)}, max_examples=1)
    numbers = json.loads(json.dumps(analysis.numbers, allow_nan=False))["constant"]
    assert numbers["train"]["examples"] == 1
    assert format_summary_rows(numbers)["Fisher's criterion, test"] == "undefined"


def test_runs_with_different_classes_raise():
    with pytest.raises(ValueError, match="same classes"):
        analyze_runs({"one": make_scaled_run(1.0), "two": make_scaled_run(1.0, ("x", "y", "z"))})


def test_sampled_pixels_map_to_their_feature_cells():
    masks = RNG.integers(3, size=(3, 10, 15)).repeat(2, axis=1).repeat(2, axis=2).astype("uint8")
    images = masks[..., None].astype("float32")
    masks[:, :3] = 255
    split = Split.whole(images, masks)
    pool = keras.layers.AveragePooling2D(2, name="features")
    model = build_model((20, 30, 1), pool, keras.layers.UpSampling2D(2))

    test = Inspection(model, Dataset("blocks", ("a", "b", "c"), split, split), None).test
    np.testing.assert_array_equal(test.sample.features[:, 0], test.sample.labels)
    assert test.features.count == 3 * 256
    assert test.calibration.counts.sum() == 3 * 17 * 30
