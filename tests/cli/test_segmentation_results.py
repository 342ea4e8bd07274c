import base64
import io
import json
import re
import types

import keras
import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import confusion_matrix, jaccard_score

from fvr_keras import models
from fvr_keras.cli import main
from fvr_keras.experiments.compare import compare
from fvr_keras.experiments.results import build_class_iou_table
from fvr_keras.training.settings import Settings

CLASS_NAMES = ["road", "<b>car", "猫", "lake"]


def write_dataset(directory):
    """Writes noisy 16x16 images whose brightest channel is the class. No pixel is a lake."""
    rng = np.random.default_rng(0)
    for split_name, count in (("train", 10), ("test", 6)):
        for index in range(count):
            mask = rng.integers(3, size=(4, 4)).repeat(4, axis=0).repeat(4, axis=1)
            image = rng.integers(0, 150, (16, 16, 3)) + 100 * np.eye(3, dtype=int)[mask]
            mask[0] = 255
            for name, pixels in (("images", image), ("masks", mask)):
                path = directory / split_name / name / f"{index}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels.astype("uint8")).save(path)
    (directory / "classes.txt").write_text("\n".join(CLASS_NAMES), "utf-8")


def create_channel_classifier(name, num_classes, input_shape, weights, **options):
    inputs = keras.Input(input_shape)
    features = keras.layers.Rescaling(1 / 32, name="features")(inputs)
    head = keras.layers.Dense(num_classes, name="logits")
    model = keras.Model(inputs, head(features))
    head.set_weights([np.eye(3, 4), np.array([0, 0, 0, -100])])
    return model


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A comparison of one run, with that run's test masks and predictions."""
    directory = tmp_path_factory.mktemp("segmentation")
    write_dataset(directory / "streets")
    settings = Settings(str(directory / "streets"), "enet", epochs=1, augmentation=())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(models, "create", create_channel_classifier)
        comparison = compare(settings, directory / "out", ["baseline"], seeds=1, report=False)
    [run] = comparison.runs("baseline")
    images, masks = run.dataset().test.read(slice(None))
    predicted = np.argmax(run.model()(images.astype("float32")), axis=-1)
    return types.SimpleNamespace(comparison=comparison, run=run, masks=masks, predicted=predicted)


def test_class_iou_is_stored_and_printed(trained, capsys):
    is_labeled = trained.masks != 255
    iou = jaccard_score(trained.masks[is_labeled], trained.predicted[is_labeled], average=None)
    expected = dict(zip(CLASS_NAMES, [*iou, None], strict=True))
    assert trained.run.metrics["class_iou"] == pytest.approx(expected)
    assert '"lake": null' in (trained.run.path / "metrics.json").read_text("utf-8")
    main(["evaluate", str(trained.run.path)])
    for output in (capsys.readouterr().out, str(trained.comparison)):
        assert re.search(rf"<b>car +{iou[1]:.2%}.*\nlake +absent", output, re.DOTALL)


def test_review_ranks_images_and_counts_pixels(trained, capsys):
    main(["review", str(trained.run.path), "--json"])
    result = json.loads(capsys.readouterr().out)
    is_labeled = trained.masks != 255
    expected = confusion_matrix(
        trained.masks[is_labeled], trained.predicted[is_labeled], labels=range(4)
    )
    assert result["confusion"] == expected.tolist()
    class_iou = {row["label"]: row["iou"] for row in result["classes"]}
    assert class_iou == pytest.approx(trained.run.metrics["class_iou"])
    image_ious = [
        jaccard_score(mask[1:].ravel(), predicted[1:].ravel(), average="macro")
        for mask, predicted in zip(trained.masks, trained.predicted, strict=True)
    ]
    assert [row["miou"] for row in result["images"]] == pytest.approx(sorted(image_ious))
    worst_index = np.argmin(image_ious)
    assert result["images"][0]["path"].endswith(f"{worst_index}.png")

    page = (trained.run.path / "review.html").read_text("utf-8")
    assert "<b>car" not in page and "&lt;b&gt;car" in page
    tile = base64.b64decode(re.search(r'base64,([^"]+)" alt="Errors"', page)[1])
    is_marked = np.asarray(Image.open(io.BytesIO(tile)))[..., 0] == 255
    assert (is_marked == (is_labeled & (trained.masks != trained.predicted))[worst_index]).all()

    main(["review", str(trained.run.path)])
    recall = expected[1, 1] / expected[1].sum()
    row_pattern = rf"<b>car +{expected[1].sum()} +{class_iou['<b>car']:.1%} +{recall:.1%}"
    assert re.search(row_pattern, capsys.readouterr().out)


def test_class_iou_table_averages_seeds_and_skips_methods_without_it():
    runs = [{"a": 0.2, "b": None, "c": None}, {"a": 0.5, "b": 0.1, "c": None}]
    results = {"methods": {"baseline": {}, "fvr": {"class_iou": runs}}}
    header, rows = build_class_iou_table(results)
    assert header[1:] == ["fvr"]
    assert rows == [["a", "35.00%"], ["b", "10.00%"], ["c", "absent"]]
    assert build_class_iou_table({"methods": {"baseline": {}}}) is None
