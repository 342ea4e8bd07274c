"""Transfer learning with default settings, on a tiny transformer instead of the real preset."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from scipy.special import softmax
from sklearn.metrics import log_loss

from fvr_keras.cli import run_commands
from fvr_keras.data.dataset import Split
from fvr_keras.experiments.compare import compare
from fvr_keras.experiments.inference import evaluate_run, predict
from fvr_keras.experiments.review import review
from fvr_keras.models import pretrained, vit
from fvr_keras.models.blocks import pool_features
from fvr_keras.models.network import Network
from fvr_keras.training import defaults
from fvr_keras.training.compilation import build_network
from fvr_keras.training.engine import Engine
from fvr_keras.training.evaluation import TrainingResult
from fvr_keras.training.predictor import Predictor
from fvr_keras.training.run import Run
from fvr_keras.training.run_directory import write_json
from fvr_keras.training.settings import Settings
from fvr_keras.training.transfer import fine_tuning, screening
from fvr_keras.training.transfer.feature_cache import FeatureCache
from fvr_keras.training.transfer.fine_tuning import TransferLearner


@pytest.fixture(autouse=True)
def tiny_backbone(install_backbone, request):
    depth = getattr(request, "param", 4)

    def apply_backbone(images):
        keras.utils.set_random_seed(0)
        return vit.Transformer(patch=56, width=8, depth=depth, heads=2, hidden=8)(images)

    install_backbone(apply_backbone)


def write_images(root, counts):
    for label, (name, count) in enumerate(counts.items()):
        (root / name).mkdir(parents=True, exist_ok=True)
        for i in range(count):
            pixels = np.random.default_rng([label, i]).integers(0, 100, (3, 4, 3), np.uint8)
            pixels[..., label] += 150
            Image.fromarray(pixels).resize((96, 72)).save(root / name / f"{i}.jpg")
    return str(root)


@pytest.fixture
def image_directory(tmp_path):
    return write_images(tmp_path / "photos", {"red": 20, "green": 20})


def test_default_run_exports_and_reviews_labels(image_directory, tmp_path):
    (tmp_path / "photos/red/0.jpg").rename(mislabeled := tmp_path / "photos/green/stray.jpg")
    run = Engine(1, quiet=True).train(Settings(image_directory), tmp_path / "run")
    assert (run.settings.model, run.choices["blocks"]) == ("dinov2_small", 0)
    assert run.config["data"]["examples"] == {"train": 32, "validation": 0, "test": 8}
    assert evaluate_run(run)["nll"] == pytest.approx(run.metrics["nll"], rel=1e-3)
    actual = review(run)
    assert [x.path for x in actual.likely_mislabeled + actual.mistakes] == [str(mislabeled)]
    (row,) = predict(run, [mislabeled], [])
    exported = tf.saved_model.load(str(run.path / "saved_model"))
    served = exported.signatures["serve_encoded"](images=tf.constant([mislabeled.read_bytes()]))
    np.testing.assert_allclose(served["probabilities"][0], row["probabilities"], atol=1e-3)


@pytest.mark.parametrize(
    ("options", "model"),
    [
        ({"weights": "none"}, "convnet"),
        ({"learning_rate": 0.1}, "convnet"),
        ({"image_size": (64,)}, "convnet"),
    ],
)
def test_options_that_train_from_scratch(image_directory, options, model):
    settings = Engine(1).prepare(Settings(image_directory, **options)).settings
    assert (settings.model, settings.weights, settings.unfreeze) == (model, None, None)


def test_learning_rate_with_unfreeze_keeps_backbone(image_directory):
    job = Engine(1).prepare(Settings(image_directory, learning_rate=0.1, unfreeze=3))
    assert job.settings.model == "dinov2_small"


@pytest.mark.parametrize(
    ("options", "expected"), [({"unfreeze": 1}, 2e-5), ({}, 5e-4), ({"epochs": 1}, 5e-4)]
)
def test_convolutional_probe_is_fine_tuned_at_low_rate_without_search(
    image_directory, options, expected
):
    job = Engine(1).prepare(Settings(image_directory, weights="imagenet", **options))
    assert job.config.optimizer.learning_rate == pytest.approx(expected)


def test_released_run_resumes_at_its_learning_rate(image_directory, tmp_path):
    engine, settings = Engine(1), Settings(image_directory, weights="imagenet", unfreeze=1)
    run = Run.from_job(tmp_path / "run", engine.prepare(settings.replace(learning_rate=5e-4)), "")
    run.path.mkdir()
    write_json(run.path / "config.json", run.config | {"format_version": 3})
    assert engine.prepare(settings, run.path).config.optimizer.learning_rate == 5e-4


def test_missing_vision_extra_logs_hint(image_directory, monkeypatch, caplog):
    monkeypatch.setattr(defaults, "is_installed", lambda module: False)
    assert Engine(1).prepare(Settings(image_directory)).settings.model == "convnet"
    assert "vision extra" in caplog.text


@pytest.mark.parametrize(
    ("unfreeze", "suffix"), [(0, "in float32."), ("auto", "any fine-tuning in mixed_bfloat16.")]
)
def test_description_names_precision_of_each_stage(image_directory, monkeypatch, unfreeze, suffix):
    monkeypatch.setattr(defaults, "has_bfloat16_cpu", lambda: True)
    job = Engine(1).prepare(Settings(image_directory, "dinov2_small", unfreeze=unfreeze))
    assert job.describe(keras.Sequential()).endswith(suffix)


def test_calibration_folds_refit_the_probe_and_share_the_traced_step(image_directory):
    job = Engine(1).prepare(Settings(image_directory, unfreeze=2))
    jobs = []

    def simulate_fine_tuning(job, run, title):
        jobs.append(job)
        return TrainingResult(None, None)

    result = TransferLearner(simulate_fine_tuning, quiet=True).train(job, "run", "")
    result.retrain(job.dataset.train.sample(12), "")
    full_job, fold_job = jobs
    assert (len(fold_job.dataset.train), fold_job.step_key) == (12, full_job.step_key)
    assert not np.allclose(fold_job.build.head_weights[0], full_job.build.head_weights[0])


@pytest.mark.usefixtures("skip_saved_model")
def test_only_last_blocks_are_fine_tuned(image_directory, tmp_path):
    engine = Engine(1, quiet=True)
    before, after = (
        engine.train(
            Settings(image_directory, unfreeze=blocks, epochs=2), tmp_path / str(blocks)
        ).model()
        for blocks in (0, 2)
    )
    updated_layers = {
        layer.name.partition("_")[0]
        for layer in before.layers
        if layer.weights
        and (layer.get_weights()[0] != after.get_layer(layer.name).get_weights()[0]).any()
    }
    assert updated_layers == {"block3", "block4", "last", "logits"}


@pytest.fixture(scope="module")
def noise_settings(tmp_path_factory):
    """Random images and labels, on which the probe makes enough errors for a trial."""
    path, random = tmp_path_factory.mktemp("noise") / "noise.npz", np.random.default_rng(0)
    labels = random.integers(2, size=500)
    np.savez(path, x=random.integers(0, 256, (500, 56, 56, 1), np.uint8), y=labels)
    return Settings(str(path), "dinov2_small", image_size=(56,))


def search_with_accuracies(job, accuracies, monkeypatch):
    """Returns the result and the jobs of a search whose successive trials have `accuracies`."""
    monkeypatch.setattr(fine_tuning, "_save_probe_model", lambda *_: None)
    jobs = []

    def simulate_fine_tuning(job, run, title):
        jobs.append(job)

        def create_logits(split):
            is_correct = np.arange(len(split)) < accuracies[len(jobs) - 1] * len(split)
            return split.whole(np.eye(2)[1 * (split.labels == is_correct)], split.labels)

        return TrainingResult(Predictor(lambda logits: logits), keras.Sequential, create_logits)

    return TransferLearner(simulate_fine_tuning, quiet=True).train(
        job, Run(Path("run"), {}), ""
    ), jobs


@pytest.mark.parametrize(
    ("screening_accuracies", "accuracies", "blocks"),
    [
        ([1, 0.5, 0.5, 0.5], {}, 0),
        ([0.5, 0.7], {3: 0.5}, 0),
        ([0.5, 0.5, 0.7], {3: 0.7}, 3),
        ([0.5, 0.7], {3: 0.8, 4: 0.8}, 3),
        ([0.5, 0.7], {3: 0.8, 4: 1}, 4),
    ],
)
def test_depth_search_stops_without_gain(
    noise_settings, monkeypatch, screening_accuracies, accuracies, blocks
):
    job = Engine(1).prepare(noise_settings)
    all_accuracies = [*screening_accuracies, *accuracies.values()]
    result, jobs = search_with_accuracies(job, all_accuracies, monkeypatch)
    assert result.choices["blocks"] == blocks
    # The rare class offsets use the selected depth's logits, which here take two values.
    assert (len(np.unique(result.held_out_logits)) == 2) == bool(blocks)
    trial_depths = [3] * len(screening_accuracies) + list(accuracies)
    expected = [(depth, 300) for depth in trial_depths] + [(blocks, 400)] * bool(blocks)
    assert [(job.settings.unfreeze, len(job.dataset.train)) for job in jobs] == expected


def test_trial_that_is_behind_the_probe_stops_after_two_rounds(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    labels = random.integers(2, size=500)
    colors = random.normal(128 + 25 * labels[:, None] * [1, 0, -1], 20).clip(0, 255)
    images = np.broadcast_to(colors[:, None, None], (500, 56, 56, 3)).astype("uint8")
    np.savez(tmp_path / "colors.npz", x=images, y=labels)
    job = Engine(1).prepare(
        Settings(str(tmp_path / "colors.npz"), "dinov2_small", image_size=(56,))
    )
    result, jobs = search_with_accuracies(job, [0.5, 0.5], monkeypatch)
    assert (result.choices["blocks"], len(jobs)) == (0, 2)


def test_trial_network_on_cached_tokens_matches_network_on_images(noise_settings, monkeypatch):
    monkeypatch.setattr(screening, "_MAX_CACHED_VALUES", 200 * 2 * 8)
    image_counts, read = [], Split.read

    def read_and_count(split, positions):
        image_counts.append(len(np.unique(positions)) * (len(split.inputs.shape) == 4))
        return read(split, positions)

    job = Engine(1).prepare(noise_settings)
    monkeypatch.setattr(Split, "read", read_and_count)
    _, (first_round, second_round, *_) = search_with_accuracies(job, [0.5] * 5, monkeypatch)
    assert sum(image_counts) == len(job.dataset.train)
    assert first_round.step_key == second_round.step_key
    train, validation = first_round.dataset.train, first_round.dataset.validation
    assert sorted([*train.rows, *validation.rows]) == list(range(200))
    images, labels = job.dataset.train.sample(200).read(validation.rows)
    blocks, network = build_network(first_round, None), build_network(job, None)
    network.get_layer("logits").set_weights(blocks.get_layer("logits").get_weights())
    tokens, token_labels = validation.read(np.arange(len(validation)))
    np.testing.assert_array_equal(token_labels, labels)
    np.testing.assert_allclose(blocks(tokens), network(images), atol=0.02)  # float16 tokens.


def test_patch_dropout_keeps_class_token_and_distinct_patches():
    tokens = np.tile(np.arange(11, dtype="float32")[:, None], (16, 1, 2))
    layer = screening.PatchDropout(0.4)
    np.testing.assert_array_equal(layer(tokens), tokens)
    kept = np.asarray(layer(tokens, training=True))[..., 0]
    assert kept.shape == (16, 5)
    assert not kept[:, 0].any()
    assert all(len(set(row)) == 5 for row in kept)
    assert len(np.unique(kept, axis=0)) > 8


@pytest.mark.usefixtures("skip_saved_model")
@pytest.mark.parametrize("tiny_backbone", [2], indirect=True)  # Compiles faster.
def test_interrupted_search_leaves_a_model_and_resumes(
    noise_settings, tmp_path, tmp_path_factory, monkeypatch, capsys
):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    settings = noise_settings.replace(metric="balanced_accuracy")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Engine, "_train_network", raise_interrupt)
        Engine(1, quiet=True).train(settings, tmp_path)
    with pytest.raises(ValueError, match="has not finished"):
        Run.open(tmp_path)
    outputs = tmp_path_factory.mktemp("outputs")
    Image.new("RGB", (96, 72), "red").save(outputs / "image.png")
    with pytest.warns(UserWarning, match="provisional model"):
        run_commands.export(tmp_path, outputs / "probe.keras")
        label_offsets = Run.open(tmp_path, allow_provisional=True).label_offsets
        capsys.readouterr()
        run_commands.predict(tmp_path, (outputs / "image.png",), json=True)
    (provisional,) = json.loads(capsys.readouterr().out)
    saved_model = keras.saving.load_model(outputs / "probe.keras")
    run = Engine(1, quiet=True).train(settings, tmp_path)
    assert not (tmp_path / "provisional.json").exists()
    assert label_offsets.tolist() == run.label_offsets.tolist() != [0, 0]
    (final,) = run.predict(outputs / "image.png")
    assert provisional["probabilities"] == pytest.approx(final["probabilities"], rel=1e-5)
    assert (provisional["label"], provisional["is_unknown"]) == (final["label"], None)
    assert run.choices["reason"] == "a short trial did no better on validation data"
    images, labels = run.dataset().test.read(slice(None))
    probabilities = softmax(saved_model.predict_on_batch(images), axis=1)
    assert log_loss(labels, probabilities) == pytest.approx(run.metrics["nll"], rel=1e-5)


@pytest.mark.usefixtures("skip_saved_model")
def test_fine_tuning_keeps_pretrained_batch_norm_statistics(image_directory, tmp_path, monkeypatch):
    def apply_backbone(images):
        # The statistics are far from those of any batch, as after pretraining on other data.
        initializer = keras.initializers.Constant([-3, 3, 0])
        norm = keras.layers.BatchNormalization(moving_mean_initializer=initializer, name="norm")
        return pool_features(norm(images))

    backbone = Network(apply_backbone, pretraining_statistics=(127, 64**2))
    monkeypatch.setattr(pretrained, "load_pretrained", lambda *_: backbone)
    settings = Settings(image_directory, weights="imagenet", unfreeze=1, epochs=1, calibrate=False)
    run = Engine(1, quiet=True).train(settings, tmp_path / "run")
    assert run.metrics["accuracy"] == 1
    gamma, _, mean, variance = run.model().get_layer("norm").get_weights()
    assert (mean.tolist(), variance.tolist()) == ([-3, 3, 0], [1, 1, 1])
    assert (gamma != 1).all()


def test_comparison_shares_one_feature_cache(image_directory, tmp_path, monkeypatch):
    actual, original = [], FeatureCache.get_features
    monkeypatch.setattr(
        FeatureCache,
        "get_features",
        lambda self, split: actual.append(self) or original(self, split),
    )
    comparison = compare(
        Settings(image_directory), tmp_path / "out", seeds=2, engine=Engine(1, quiet=True)
    )
    assert len(set(actual)) == 1
    assert "every method gives the same model" in str(comparison)
    assert comparison.runs("fvr")[1].model().output_shape == (None, 2)


@pytest.mark.usefixtures("skip_saved_model")
def test_warm_start_adds_images_and_class(image_directory, tmp_path):
    engine = Engine(1, quiet=True)
    first = engine.train(Settings(image_directory), tmp_path / "first")
    write_images(tmp_path / "photos", {"red": 40, "green": 20, "blue": 20})
    later = Engine(1, quiet=True).train(
        Settings(image_directory, start=str(first.path)), tmp_path / "later"
    )
    assert (later.class_names, later.metrics["accuracy"]) == (("blue", "green", "red"), 1)
    assert not set(later.read_split_hashes()["test"]) & set(first.read_split_hashes()["train"])
    assert set(first.read_split_hashes()["train"]) <= set(later.read_split_hashes()["met"])
