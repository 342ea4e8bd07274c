import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from fvr_keras.between_class import Partners, mix, mix_dataset, mix_plus

FIRST, SECOND = np.random.default_rng(0).integers(0, [256, 99, 180], (2, 4, 5, 6, 3), "uint8")
RATIOS = np.array([0, 0.2, 0.7, 1], "float32")
R = RATIOS[:, None, None, None]
IMAGE_AXES = {"axis": (1, 2, 3), "keepdims": True}


def test_bc_is_a_weighted_sum_that_does_not_overflow():
    np.testing.assert_allclose(mix(FIRST, SECOND, RATIOS), R * FIRST + (1 - R) * SECOND, atol=1e-4)


def test_normalized_bc_plus_matches_published_formula():
    mean, variance = np.array([20, -15, -5]), np.array([4000, 900, 2500])

    def normalize_images(images):
        return (images - images.mean(**IMAGE_AXES) - mean) / np.sqrt(variance)

    x1, x2 = normalize_images(FIRST), normalize_images(SECOND // 3)
    g1, g2 = x1.std(**IMAGE_AXES), x2.std(**IMAGE_AXES)
    p = R * g2 / (R * g2 + (1 - R) * g1)
    expected = (p * x1 + (1 - p) * x2) / np.sqrt(p**2 + (1 - p) ** 2)
    mixed = np.asarray(mix_plus(FIRST, SECOND // 3, RATIOS, mean, variance))
    np.testing.assert_allclose(normalize_images(mixed), expected, atol=1e-5)


def test_constant_image_mixes_by_ratio_without_nan():
    constant = np.full_like(FIRST, 255)
    np.testing.assert_allclose(mix_plus(constant, constant, RATIOS), constant, atol=1e-3)
    contrast = np.std(mix_plus(FIRST, constant, RATIOS), **IMAGE_AXES) / FIRST.std(**IMAGE_AXES)
    np.testing.assert_allclose(contrast, R / np.hypot(R, 1 - R), atol=1e-5)


@given(st.lists(st.integers(0, 4), max_size=8).filter(lambda labels: len(set(labels)) > 1))
def test_partners_are_exactly_the_examples_of_other_classes(labels):
    labels = np.array(labels)
    indices = np.repeat(np.arange(len(labels)), 200)
    partners = Partners(labels).draw(indices, np.random.default_rng(0))
    expected = np.argwhere(labels[:, None] != labels)
    np.testing.assert_array_equal(np.unique(np.c_[indices, partners], axis=0), expected)


def make_dataset(labels, batch_size=4):
    """Returns batches whose inputs are the one-hot labels, so a mix must equal its target."""
    return tf.data.Dataset.from_tensor_slices((tf.one_hot(labels, 3), labels)).batch(batch_size)


def read_epoch(dataset):
    return [np.concatenate(arrays) for arrays in zip(*dataset.as_numpy_iterator(), strict=True)]


def test_mix_dataset_pairs_across_classes_in_single_class_batches():
    labels = [0, 0, 0, 0, 0, 1, 2, 2, 1, 1, 1, 1, 2]
    dataset = mix_dataset(make_dataset(labels), 3)
    inputs, targets = read_epoch(dataset)
    assert len(dataset) == 4
    np.testing.assert_allclose(inputs, targets, atol=1e-6)
    assert ((targets > 0).sum(axis=1) == 2).all()
    assert (targets[np.arange(13), labels] > 0).all()
    assert not np.allclose(read_epoch(dataset)[1], targets)
    np.testing.assert_array_equal(read_epoch(mix_dataset(make_dataset(labels), 3))[1], targets)


def test_bc_plus_model_trains_and_saves_its_mean_subtraction(tmp_path):
    dataset = tf.data.Dataset.from_tensor_slices((FIRST, [[0], [1], [0], [1]])).batch(2)
    mixed = mix_dataset(dataset, 2, plus=True)
    assert not np.allclose(read_epoch(mixed)[0], read_epoch(mix_dataset(dataset, 2))[0], atol=1)
    pixels = keras.Input(FIRST.shape[1:])
    centered = (pixels - keras.ops.mean(pixels, **IMAGE_AXES)) / 64
    model = keras.Model(pixels, keras.layers.Dense(2)(keras.layers.Flatten()(centered)))
    model.compile("sgd", keras.losses.CategoricalCrossentropy(from_logits=True))
    assert np.isfinite(model.fit(mixed, shuffle=False, verbose=0).history["loss"]).all()
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded(FIRST + 30.0), model(FIRST + 0.0), atol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Partners(np.array([3, 3])), "two classes"),
        (lambda: mix_dataset(make_dataset([1] * 8).repeat(), 3), "two classes"),
        (lambda: mix_dataset(make_dataset([0, 1]).unbatch(), 3), "batched"),
        (lambda: mix_dataset(make_dataset([0, 1]).map(lambda x, y: (x, x)), 3), "class ids"),
        (lambda: mix_dataset(make_dataset([0, 1]).map(lambda x, y: x), 3), "inputs, labels"),
        (lambda: mix_dataset(make_dataset([0, 1]), 3, plus=True), "images"),
    ],
)
def test_invalid_data_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_out_of_range_label_raises():
    with pytest.raises(tf.errors.InvalidArgumentError, match="from 0 to 1"):
        read_epoch(mix_dataset(make_dataset([0, 2]), 2))
