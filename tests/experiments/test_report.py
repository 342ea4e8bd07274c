import base64
import html.parser
import io
import json
import types
from xml.etree import ElementTree

import keras
import numpy as np
import pytest
from PIL import Image

from fvr_keras.data.dataset import Dataset, Split
from fvr_keras.experiments.curves import plot_curve
from fvr_keras.experiments.report import write_report
from fvr_keras.experiments.results import format_verdict, summarize_scores
from fvr_keras.experiments.statistics import RunScore
from fvr_keras.training.run import Run

NAMES = ("<script>alert(1)</script>", r'$\oops$ "&"', "猫")
SCORES = {"baseline": [0.8, 0.82, 0.81], "fvr": [0.89, 0.92, 0.92]}
RNG = np.random.default_rng(0)


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.source, self.tags, self.images, self.text = path.read_text("utf-8"), set(), {}, ""
        self.feed(self.source)
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            attributes = dict(attributes)
            scheme, _, content = attributes["src"].partition(";base64,")
            assert scheme.startswith("data:image/")
            self.images.setdefault(attributes["alt"], []).append(base64.b64decode(content))

    def handle_data(self, data):
        self.text += f" {data}"


def build_network(shape, is_segmentation):
    x = inputs = keras.Input(shape)
    if len(shape) == 3:
        x = keras.layers.Conv2D(4, 1, name="feature_map")(x)
        x = x if is_segmentation else keras.layers.GlobalAveragePooling2D()(x)
    x = keras.layers.Dense(5, name="features")(x)
    return keras.Model(inputs, keras.layers.Dense(3, name="logits")(x))


def render_report(directory, inputs, targets, scores):
    """Writes the report of stub runs with untrained models and the given `scores`."""
    split = Split.whole(inputs, targets)
    dataset = Dataset("tiny", NAMES, split, split)
    metric = "miou" if dataset.task == "segmentation" else "accuracy"
    model = build_network(dataset.input_shape, metric == "miou")
    history = {"epoch": [1, 2], "cross_entropy": [2.0, 0.1], f"val_{metric}": [0.5, 0.8]}
    run = types.SimpleNamespace(
        history=history, model=lambda: model, dataset=lambda: dataset, label_offsets=None
    )
    methods = summarize_scores(
        {name: [RunScore(s, [s, s]) for s in scores[name]] for name in scores}
    )
    for name, values in scores.items():
        methods[name] |= {"nll": [0.25] * len(values), "ece": [0.031] * len(values)}
        methods[name] |= {"runs": [name] * len(values), "temperature": [1.0] * len(values)}
        if metric == "miou":
            methods[name]["class_iou"] = [dict.fromkeys(NAMES, score) for score in values]
    results = {
        "data": "/home/private/my <b>pets",
        "model": "convnet",
        "metric": metric,
        "baseline": "baseline",
        "seeds": list(range(len(scores["baseline"]))),
        "examples": {"train": len(split), "validation": 0, "test": len(split)},
        "settings": {
            "data": str(directory / "private directory" / "pets.npz"),
            "test_data": r"C:\Users\private\wild.npz",
            "weights": "hf://timm/resnet18.a1_in1k",
            "sites": ["features", "logits"],
        },
        "methods": methods,
    }
    (directory / "results.json").write_text(json.dumps(results))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Run, "read", lambda path: run)
        page = Page(write_report(directory))
    assert format_verdict(results).replace("\n", " ") in page.text
    return page


IMAGES = RNG.integers(256, size=(12, 6, 8, 3), dtype="uint8")


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    return render_report(tmp_path_factory.mktemp("report"), IMAGES, np.arange(12) % 3, SCORES)


def test_tables_contain_results(page):
    assert "fvr 91.00 ± 1.73 86.70 to 95.30 +10.00 +7.52 to +12.48 better" in page.text
    assert "0 80.00 89.00 1 82.00 92.00 2 81.00 92.00" in page.text
    assert "baseline 0.250 3.10" in page.text
    assert "3 seeds and 12 test examples" in page.text


def test_names_are_escaped_in_page_and_plots(page):
    assert "script" not in page.tags
    assert "my <b>pets" in page.text and NAMES[0] in page.text
    [plot] = page.images["PCA of the features of fvr"]
    assert set(NAMES[1:]) <= set(ElementTree.fromstring(plot).itertext())


def test_report_omits_local_directories(page):
    assert "private" not in page.source
    assert "data pets.npz test_data wild.npz weights hf://timm/resnet18.a1_in1k" in page.text


def test_gradcam_images_match_their_labels(page):
    assert len(page.images["Grad-CAM of baseline"]) == len(page.images["Grad-CAM of fvr"]) == 6
    for label, name in enumerate(NAMES):
        for file in page.images.get(f"Test image of {name}", []):
            shown = np.asarray(Image.open(io.BytesIO(file)))
            assert any(np.array_equal(shown, image) for image in IMAGES[label::3])


def test_vectors_and_one_seed(tmp_path):
    vectors = RNG.normal(size=(12, 2)).astype("float32")
    page = render_report(tmp_path, vectors, np.arange(12) % 3, {"baseline": [0.5], "fvr": [0.5]})
    assert "fvr 50.00 none +0.00 none no clear difference" in page.text
    assert "Grad-CAM" not in page.text


def test_segmentation_and_one_method(tmp_path):
    masks = np.full((12, 6, 8), 255, "uint8")
    masks[:, 0], masks[:, 1:3] = 0, 2
    page = render_report(tmp_path, IMAGES[..., :1], masks, {"baseline": [0.4, 0.5]})
    assert "Validation mIoU by epoch" in page.images
    assert f"IoU by class Class baseline {NAMES[0]} 45.00%" in page.text
    assert len(page.images[f"Test image of {NAMES[2]}"]) == 6


def test_curve_shows_mean_and_range_over_seeds():
    histories = {"fvr": [{"loss": [4, 1]}, {"loss": [6, 2]}], "baseline": [{}]}
    [axes] = plot_curve(histories, "loss", {"fvr": "red"}, score=False).axes
    [line], [band] = axes.lines, axes.collections
    assert line.get_xydata().tolist() == [[1, 5], [2, 1.5]]
    assert set(map(tuple, band.get_paths()[0].vertices)) == {(1, 4), (1, 6), (2, 1), (2, 2)}
    assert plot_curve(histories, "missing", {}, score=False) is None


def test_curve_continues_after_shortest_run_and_skips_unlogged_epochs():
    histories = {"fvr": [{"loss": [4, np.nan]}, {"loss": [6, np.nan, 3, 2]}]}
    [axes] = plot_curve(histories, "loss", {"fvr": "red"}, score=False).axes
    assert axes.lines[0].get_xydata().tolist() == [[1, 5], [3, 3], [4, 2]]
