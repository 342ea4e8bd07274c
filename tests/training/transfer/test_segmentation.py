"""Segmentation from a pretrained backbone, with a tiny transformer instead of the real preset."""

import json

import keras
import numpy as np
import pytest
from PIL import Image

from fvr_keras.data.dataset import Split
from fvr_keras.experiments.inference import evaluate_run
from fvr_keras.models import pretrained, segmenter, vit
from fvr_keras.models.network import Network
from fvr_keras.training import defaults
from fvr_keras.training.callbacks import CheckpointCallback
from fvr_keras.training.engine import Engine
from fvr_keras.training.evaluation import TrainingResult
from fvr_keras.training.predictor import Predictor
from fvr_keras.training.run import Run
from fvr_keras.training.settings import Settings
from fvr_keras.training.transfer import segmentation
from fvr_keras.training.transfer.token_cache import TokenCache, build_packed_network

MODEL = "dinov2_segmenter:6"


@pytest.fixture(autouse=True)
def tiny_backbone(install_backbone):
    def apply_backbone(images, returns_patches):
        keras.utils.set_random_seed(0)
        return vit.Transformer(14, width=8, depth=2, heads=1, hidden=8)(images, returns_patches)

    install_backbone(apply_backbone)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Gray 13x66 images with a bright square on 4% of the pixels, and a column of ignored pixels.

    A dim square on the right is labeled in every fifth image, so its true probability is 0.2.
    """
    root, rng = tmp_path_factory.mktemp("masks"), np.random.default_rng(0)
    for index in range(50):
        image, mask = rng.integers(0, 30, (13, 66), np.uint8), np.zeros((13, 66), np.uint8)
        top, left = rng.integers(7), rng.integers(2, 40)
        bright, dim = np.s_[top : top + 6, left : left + 6], np.s_[2:10, 54:62]
        image[bright], mask[bright] = 250, 1
        image[dim], mask[dim] = 100, index % 5 == 0
        mask[:, 0] = 255
        split = "train" if index < 30 else "val" if index < 40 else "test"
        for kind, pixels in {"images": image, "masks": mask}.items():
            (root / split / kind).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(root / split / kind / f"{index}.png")
    (root / "classes.txt").write_text("background\nobject\n")
    return str(root)


@pytest.mark.parametrize(
    ("options", "model", "unfreeze", "optimizer"),
    [
        ({}, "dinov2_segmenter", "auto", "muon"),
        ({"weights": "imagenet", "unfreeze": 2}, "dinov2_segmenter", 2, "adamw"),
        ({"weights": "none"}, "enet", None, "adamw"),
        ({"model": "enet"}, "enet", None, "adamw"),
        ({"optimizer": "sgd"}, "enet", None, "sgd"),
        ({"image_size": (13, 64)}, "enet", None, "adamw"),
    ],
)
def test_default_model(data, options, model, unfreeze, optimizer):
    job = Engine(1).prepare(Settings(data, **options))
    assert (job.config.model, job.settings.unfreeze) == (model, unfreeze)
    assert job.config.optimizer.name == optimizer
    assert len(job.dataset.validation) == 10


@pytest.mark.parametrize("options", [{"augmentation": ("flip",)}, {"vat": 1.0}])
def test_fine_tuning_option_without_fine_tuning_raises(data, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} acts only in fine-tuning"):
        Engine(1).prepare(Settings(data, unfreeze=0, **options))


@pytest.mark.parametrize("names_directory", [False, True])
@pytest.mark.parametrize("config_name", ["config.json", "comparison.json"])
def test_released_job_keeps_enet(data, tmp_path, monkeypatch, names_directory, config_name):
    monkeypatch.chdir(tmp_path)
    engine, directory = Engine(1), tmp_path / "saved_models" / "stored"
    config = Run.from_job(directory, engine.prepare(Settings(data, "enet")), "").config
    directory.mkdir(parents=True)
    (directory / config_name).write_text(json.dumps(config | {"format_version": 3}))
    out = directory if names_directory else None
    assert engine.prepare(Settings(data), out, config_name).config.model == "enet"
    assert engine.prepare(Settings(data, seed=1), None, config_name).config.model == segmenter.NAME


def test_backbone_without_patch_tokens_raises(monkeypatch):
    monkeypatch.setattr(pretrained, "load_pretrained", lambda *_: Network(lambda images: images))
    with pytest.raises(ValueError, match="must be a DINOv2"):
        segmenter.load_backbone(segmenter.NETWORK, "resnet")


def test_packed_network_matches_full_network(tmp_path):
    network = segmenter.load_backbone(segmenter.NETWORK, "imagenet").build("tiny", 3, (9, 14, 3))
    images = np.random.default_rng(0).integers(0, 256, (7, 9, 14, 3), np.uint8)
    split = Split.whole(images, np.zeros((7, 9, 14), np.uint8))
    cache = TokenCache(network, (0, 1), tmp_path, quiet=True)
    # A training loop on a GPU copies all rows.
    assert len(cache.pack_split(split.subset(np.array([5, 2])), 0).inputs[:]) == 2
    expected = network(images).numpy()
    for depth in (0, 1):
        rows, _ = cache.pack_split(split, depth).read(slice(None))
        actual = build_packed_network(network, depth)(rows)
        np.testing.assert_allclose(actual, expected, atol=0.005 * np.abs(expected).max())
    assert not list(tmp_path.iterdir())


def test_decoder_is_calibrated_finds_small_objects_and_resumes(
    data, tmp_path, skip_saved_model, monkeypatch
):
    engine, settings = Engine(1, quiet=True), Settings(data, MODEL, epochs=15, unfreeze=0)
    settings = settings.replace(batch_size=10, learning_rate=0.1, calibrate=False)
    run = engine.train(settings, tmp_path)
    images, _ = run.dataset().test.read(slice(None))
    probabilities = keras.ops.softmax(run.model()(images)).numpy()[..., 1]
    assert probabilities[images[..., 0] == 250].mean() > 0.7
    # The class weights alone would raise this probability to 0.65.
    assert probabilities[images[..., 0] == 100].mean() == pytest.approx(0.2, abs=0.15)
    assert len(run.history["val_miou"]) == 15

    expected = run.metrics
    (tmp_path / "metrics.json").unlink()
    monkeypatch.setattr(CheckpointCallback, "on_epoch_end", None)  # No epoch may run again.
    assert engine.train(settings, tmp_path).metrics == expected


def test_accepted_fine_tuning_is_saved(data, tmp_path, skip_saved_model, monkeypatch):
    monkeypatch.setattr(segmentation, "_compare_on_validation", lambda *_: (True, "accepted"))
    monkeypatch.setattr(defaults, "INITIAL_UNFROZEN_BLOCKS", 1)
    monkeypatch.setattr(defaults, "_TRIAL_EXAMPLES", 1)
    engine = Engine(1, quiet=True)
    job = engine.prepare(Settings(data, MODEL, epochs=1))
    run = engine.train(job, tmp_path)
    assert run.choices["fine_tuned_blocks"] == 1
    assert evaluate_run(run)["nll"] == pytest.approx(run.metrics["nll"], rel=1e-3)
    networks = engine.validate_network(job), run.inference_model
    for name, is_frozen in {"block1_dense1": True, "block2_dense1": False}.items():
        assert (
            np.array_equal(*(network.get_layer(name).kernel for network in networks)) == is_frozen
        )


@pytest.mark.parametrize(("fixed_image_count", "is_accepted"), [(0, False), (1, False), (6, True)])
def test_fine_tuning_needs_a_gain_on_several_images(data, fixed_image_count, is_accepted):
    job = Engine(1).prepare(Settings(data, MODEL))
    masks = job.dataset.validation.targets[:]
    predict = Predictor(lambda logits: logits)

    def create_result(correct_image_count):
        labels = np.where(np.arange(10)[:, None, None] < correct_image_count, masks % 255, 0)
        return TrainingResult(predict, None, lambda _: Split.whole(np.eye(2)[labels], masks))

    results = create_result(3), create_result(3 + fixed_image_count)
    assert segmentation._compare_on_validation(job, *results, "accuracy")[0] == is_accepted
