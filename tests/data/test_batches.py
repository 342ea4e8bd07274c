import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fvr_keras.data.batches import MIXINGS, TrainingBatches, input_statistics
from fvr_keras.data.dataset import Split

IMAGES = np.random.default_rng(0).integers([0, 50, 90], [256, 150, 220], (12, 8, 16, 3), "uint8")
IMAGE_SPLIT = Split.whole(IMAGES, np.arange(12))
VECTOR_SPLIT = Split.whole(np.eye(12, dtype="float32"), np.arange(12) % 3)
MASK_SPLIT = Split.whole(IMAGES, IMAGES[..., 0] % 3)


def build_batches(split=IMAGE_SPLIT, **settings):
    return TrainingBatches(split, **{"num_classes": 12, "batch_size": 6, "seed": 0} | settings)


@given(size=st.integers(1, 12), batch_size=st.integers(1, 30), seed=st.integers(0, 99))
def test_each_epoch_contains_each_example_once(size, batch_size, seed):
    source = build_batches(IMAGE_SPLIT.subset(slice(-size, None)), batch_size=batch_size, seed=seed)
    assert source.steps_per_epoch == -(-size // batch_size)
    inputs, labels = map(np.concatenate, zip(*map(source.batch, range(size)), strict=True))
    np.testing.assert_array_equal(inputs, IMAGES[labels])
    assert (np.sort(labels.reshape(batch_size, size)) == np.arange(12 - size, 12)).all()


def test_order_depends_on_epoch_and_seed():
    orders = [
        build_batches(batch_size=12, seed=s).batch(step)[1] for s in (0, 1) for step in (0, 1)
    ]
    assert len({tuple(order) for order in orders}) == 4


@pytest.mark.parametrize(
    ("split", "steps", "mixing"),
    [
        (VECTOR_SPLIT, [], None),
        (MASK_SPLIT, ["resized_crop", "flip"], None),
        (IMAGE_SPLIT, ["crop", "flip"], "bc_plus"),
        (IMAGE_SPLIT, ["crop"], "cutmix"),
        (IMAGE_SPLIT, ["rand_augment", "cutout"], "bc"),
    ],
)
def test_resumed_stream_matches_uninterrupted_stream(split, steps, mixing):
    if "cutout" in steps:
        pytest.importorskip("keras_cv")
    source = build_batches(split, augmentation=steps, mixing=mixing)
    uninterrupted = list(source.stream(0).take(6).as_numpy_iterator())
    resumed = build_batches(split, augmentation=steps, mixing=mixing).stream(3)
    np.testing.assert_equal(list(resumed.take(3).as_numpy_iterator()), uninterrupted[3:])
    for spec, streamed, computed in zip(
        resumed.element_spec, uninterrupted[4], source.batch(4), strict=True
    ):
        assert (tuple(spec.shape), spec.dtype) == (computed.shape, computed.dtype)
        np.testing.assert_allclose(streamed, computed, atol=1e-3)
    assert [array.dtype for array in uninterrupted[0]] == [
        "float32",
        "float32" if mixing else "int32",
    ]


@pytest.mark.parametrize("mixing", [None, *MIXINGS])
def test_worker_reads_only_its_shard(mixing):
    class CountingArray:
        shape, rows_read = IMAGES.shape, 0

        def __getitem__(self, rows):
            self.rows_read += len(rows)
            return IMAGES[rows]

    split = Split.whole(CountingArray(), np.arange(12))
    source = build_batches(split, augmentation=["resized_crop", "crop", "flip"], mixing=mixing)
    source._read_batch(5, slice(2, 4))
    assert split.inputs.rows_read == (4 if mixing else 2)
    for array, whole in zip(
        next(iter(source.stream(5, slice(2, 4)))), source.batch(5), strict=True
    ):
        np.testing.assert_allclose(array, whole[2:4], atol=1e-3)


JAX_SCRIPT = """
import sys, numpy as np
from fvr_keras.data.batches import TrainingBatches
from fvr_keras.data.dataset import Split
split = Split.whole(np.load(sys.argv[1]), np.arange(12))
source = TrainingBatches(
    split, num_classes=12, batch_size=6, seed=0, augmentation=["crop", "flip"], mixing="bc"
)
np.save(sys.argv[1], next(source.stream(3))[0])
"""


def test_jax_batches_match_without_tensorflow(tmp_path):
    pytest.importorskip("jax")
    np.save(path := tmp_path / "images.npy", IMAGES)
    script = "import sys; sys.modules['tensorflow'] = None" + JAX_SCRIPT
    environment = os.environ | {"KERAS_BACKEND": "jax"}
    subprocess.run([sys.executable, "-c", script, path], env=environment, check=True)
    expected, _ = build_batches(augmentation=["crop", "flip"], mixing="bc").batch(3)
    np.testing.assert_allclose(np.load(path), expected, atol=1e-3)


@pytest.mark.parametrize("mixing", ["bc", "mixup"])
def test_mixed_targets_match_input_ratios(mixing):
    inputs, targets = build_batches(
        VECTOR_SPLIT, num_classes=3, batch_size=200, mixing=mixing
    ).batch(0)
    np.testing.assert_allclose(targets, inputs.reshape(200, 4, 3).sum(axis=1), atol=1e-6)
    assert ((targets > 0).sum(axis=1) == 2).all() == (mixing == "bc")
    assert targets.max(axis=1).min() < 0.55


def test_cutmix_targets_match_patch_areas():
    flat = np.broadcast_to(np.arange(12, dtype="uint8")[:, None, None, None], IMAGES.shape)
    inputs, targets = build_batches(Split.whole(flat, np.arange(12)), mixing="cutmix").batch(0)
    areas = (inputs[..., None] == np.arange(12)).mean(axis=(1, 2, 3))
    np.testing.assert_allclose(targets, areas, atol=1e-6)
    assert targets.max(axis=1).min() < 0.9


@pytest.mark.parametrize("mixing", MIXINGS)
def test_mixing_preserves_order_and_augmentation(mixing):
    split = Split.whole(np.repeat(IMAGES, 50, axis=0), np.arange(600))
    settings = {"augmentation": ["flip"], "batch_size": 400, "num_classes": 600}
    plain, labels = build_batches(split, **settings).batch(1)
    mixed, targets = build_batches(split, mixing=mixing, **settings).batch(1)
    nearly_pure = targets[np.arange(400), labels] > 0.95
    assert nearly_pure.sum() > 5
    assert np.abs(mixed - plain)[nearly_pure].mean(axis=(1, 2, 3)).max() < 8


def test_bc_plus_matches_normalize_pad_mix_reference():
    split = IMAGE_SPLIT.subset(slice(2))
    mean, variance = input_statistics(split, centred=True)

    def normalize_image(image):
        return (image - image.mean() - mean) / np.sqrt(variance)

    def list_crops(image):
        padded = np.pad(normalize_image(image), [(1, 1), (2, 2), (0, 0)])
        return np.array([padded[i : i + 8, j : j + 16] for i in range(3) for j in range(5)])

    x1, x2 = list_crops(IMAGES[0])[:, None], list_crops(IMAGES[1])[None]
    g1, g2 = (x.std(axis=(2, 3, 4), keepdims=True) for x in (x1, x2))
    source = build_batches(
        split, augmentation=["crop"], mixing="bc_plus", fill=mean, variance=variance
    )
    for image, (r, *_) in zip(*source.batch(0), strict=True):
        p = r * g2 / (r * g2 + (1 - r) * g1)
        published = (p * x1 + (1 - p) * x2) / np.sqrt(p**2 + (1 - p) ** 2)
        # The model also removes the residual mean of the crops.
        residual_mean = (published * np.sqrt(variance)).mean(axis=(2, 3, 4), keepdims=True)
        errors = np.abs(published - residual_mean / np.sqrt(variance) - normalize_image(image))
        assert errors.max(axis=(2, 3, 4)).min() < 0.03


@pytest.mark.parametrize(
    ("split", "settings", "message"),
    [
        (IMAGE_SPLIT, {"mixing": "blend"}, "'blend'"),
        (MASK_SPLIT, {"mixing": "mixup"}, "masks"),
        (VECTOR_SPLIT, {"mixing": "cutmix"}, "needs images"),
        (VECTOR_SPLIT, {"mixing": "bc_plus"}, "needs images"),
        (VECTOR_SPLIT, {"augmentation": ["flip"]}, "needs images"),
        (VECTOR_SPLIT.subset(slice(0, None, 3)), {"mixing": "bc"}, "two classes"),
        (IMAGE_SPLIT, {"augmentation": ["blur"]}, "'blur'"),
        (IMAGE_SPLIT, {"augmentation": "crop"}, "list"),
        (IMAGE_SPLIT, {"augmentation": ["resized_crop:8"]}, "at most 1"),
        (IMAGE_SPLIT, {"augmentation": ["resized_crop:big"]}, "'big'"),
        (IMAGE_SPLIT, {"fill": [1, 2]}, "per channel"),
        (IMAGE_SPLIT, {"batch_size": 0}, "batch size"),
        (IMAGE_SPLIT, {"seed": -1}, "seed"),
        (IMAGE_SPLIT.subset(slice(0)), {}, "empty"),
    ],
)
def test_invalid_settings_raise_on_construction(split, settings, message):
    with pytest.raises(ValueError, match=message):
        build_batches(split, **settings)


@pytest.mark.parametrize("centred", [False, True])
def test_statistics_match_numpy_on_split_rows(centred):
    images = IMAGES[:7] - centred * IMAGES[:7].mean(axis=(1, 2, 3), keepdims=True)
    expected = images.mean(axis=(0, 1, 2)), images.var(axis=(0, 1, 2))
    np.testing.assert_allclose(
        input_statistics(IMAGE_SPLIT.subset(slice(7)), centred), expected, 1e-5
    )


def test_constant_feature_gets_unit_variance():
    vectors = np.array([[0.1, 0], [0.1, 3], [0.1, 6]], "float32")
    statistics = input_statistics(Split.whole(vectors, np.zeros(3)))
    np.testing.assert_allclose(statistics, [[0.1, 3], [1, 6]], 1e-6)


def test_large_split_is_sampled():
    class HugeArray:
        shape = (1_000_000, 32, 32, 3)
        rows_read = 0

        def __getitem__(self, rows):
            self.rows_read += len(rows)
            return np.ones((len(rows), *self.shape[1:]), "uint8") * (rows % 2)[:, None, None, None]

    split = Split.whole(HugeArray(), np.zeros(1_000_000, "int32"))
    np.testing.assert_allclose(input_statistics(split), [[0.5] * 3, [0.25] * 3], atol=0.03)
    assert build_batches(split).batch(10**9)[0].shape == (6, 32, 32, 3)
    assert split.inputs.rows_read < 3000
