import numpy as np
import pytest
from PIL import Image

from fvr_keras.data.batches import TrainingBatches
from fvr_keras.data.cache import EncodedFiles
from fvr_keras.data.dataset import Dataset, Split
from fvr_keras.data.images import Images
from fvr_keras.data.tasks import IGNORED_LABEL

IMAGE = np.random.default_rng(0).integers(50, 200, (8, 16, 3), "uint8")
FILL = (1, 2, 3)
# Each pixel holds its own row and column, so each output pixel identifies its source.
COORDINATES = np.stack([*np.indices((12, 20)), np.zeros((12, 20))], axis=-1).astype("float32")


def augment_image(image, steps, mask=0, count=200, fill=FILL):
    inputs = image[None] if isinstance(image, np.ndarray) else image
    split = Split.whole(inputs, np.array([mask]))
    settings = {"num_classes": 1, "batch_size": count, "seed": 0}
    return TrainingBatches(split, augmentation=steps, fill=fill, **settings).batch(0)


@pytest.mark.parametrize("dtype", ["uint8", "float64"])
def test_crop_and_flip_produce_exactly_the_padded_crops(dtype):
    padded = np.full((10, 20, 3), FILL, "float32")
    padded[1:-1, 2:-2] = IMAGE
    crops = [padded[i : i + 8, j : j + 16] for i in range(3) for j in range(5)]
    expected = {crop[:, ::step].tobytes() for crop in crops for step in (1, -1)}
    images, _ = augment_image(IMAGE.astype(dtype), ["crop", "flip"], count=400)
    assert {image.tobytes() for image in images} == expected


@pytest.mark.parametrize("steps", [["crop", "flip"], ["resized_crop"], ["resized_crop", "crop"]])
def test_masks_align_with_images_and_padding_is_ignored(steps):
    mask = np.arange(240, dtype="uint8").reshape(12, 20)
    images, masks = augment_image(COORDINATES, steps, mask, fill=-1)
    padding = masks == IGNORED_LABEL
    assert padding.any()
    np.testing.assert_array_equal(padding, (images == -1).all(axis=-1))
    source_coordinates = np.stack(np.divmod(masks[~padding], 20), axis=-1)
    np.testing.assert_allclose(images[~padding][:, :2], source_coordinates, atol=0.5001)


def test_segmentation_zoom_preserves_aspect_ratio():
    images, masks = augment_image(COORDINATES, ["resized_crop:0.25"], np.zeros((12, 20), "uint8"))
    images = images[(masks[:, 4:8, 8:12] != IGNORED_LABEL).all(axis=(1, 2))]
    y_step, x_step = (images[:, 6, 10, :2] - images[:, 5, 9, :2]).T
    assert np.median(np.abs(y_step - x_step)) < 1e-4
    np.testing.assert_allclose(np.quantile(x_step, [0, 0.5, 1]), [0.5, 1, 2], rtol=0.15)


@pytest.mark.parametrize(
    ("step", "min_area"), [("resized_crop", 0.35), ("resized_crop:0.08", 0.08)]
)
def test_resized_crops_are_bilinear_and_cover_area_range(step, min_area):
    images, _ = augment_image(COORDINATES, [step], fill=-1)
    assert images.min() >= 0
    y_step, x_step = np.diff(images[:, 1:-1, 0, 0]), np.diff(images[:, 0, 1:-1, 1])
    assert np.median(y_step.std(axis=1)) < 1e-4
    y_step, x_step = np.median(y_step, axis=1), np.median(x_step, axis=1)
    assert min_area - 1e-3 < (y_step * x_step).min() < min_area + 0.05
    assert 0.9 < (y_step * x_step).max() < 1.001
    assert np.abs(np.log(y_step / x_step)).max() < np.log(4 / 3) + 1e-3


@pytest.mark.parametrize(("mode", "channels"), [("RGB", 3), ("L", 1)])
@pytest.mark.parametrize(
    ("name", "step"),
    [("a.png", "resized_crop"), ("a.png", "resized_crop:0.3"), ("a.jpg", "resized_crop:0.3")],
)
def test_resized_crops_of_files_cover_whole_image(tmp_path, mode, channels, name, step):
    ramp = Image.fromarray(np.tile(np.arange(200, dtype="uint8"), (50, 1))).convert(mode)
    ramp.save(path := tmp_path / name, quality=100)
    files = Images(EncodedFiles.from_paths([path]), (8, 8, channels))
    images, _ = augment_image(files, [step], fill=0)
    assert images.shape == (200, 8, 8, channels)
    assert images.min() < 10 and images.max() > 190
    widths = (images[:, 0, 6, 0] - images[:, 0, 1, 0]) * 8 / 5
    assert widths.min() > 50 * 3 / 4 - 2 and widths.max() < 50 * 4 / 3 + 2


@pytest.mark.parametrize("orientation", [1, 6])
def test_small_crop_keeps_full_resolution(tmp_path, orientation):
    stripes = np.tile(np.repeat(np.uint8([0, 255]), 4), (160, 20))
    (exif := Image.Exif())[274] = orientation
    Image.fromarray(stripes).save(path := tmp_path / "a.jpg", quality=100, exif=exif)
    images, _ = augment_image(
        Images(EncodedFiles.from_paths([path]), (32, 32, 1)), ["resized_crop:0.08"], fill=0
    )
    x_range, y_range = (np.ptp(images, axis=axis).max() for axis in (2, 1))
    assert (x_range > 240, y_range > 240) == (orientation == 1, orientation == 6)


@pytest.mark.parametrize("side", [16, 64, 400])
def test_reduced_jpeg_decoding_preserves_colors(tmp_path, side):
    Image.new("RGB", (side, side), (200, 100, 30)).save(path := tmp_path / "a.jpg", quality=100)
    images, _ = augment_image(
        Images(EncodedFiles.from_paths([path]), (16, 16, 3)), ["resized_crop:0.08", "flip"]
    )
    assert np.abs(images - [200, 100, 30]).max() < 3


@pytest.mark.parametrize(
    ("input_shape", "target_shape", "expected"),
    [
        ((5,), (), ()),
        ((8, 32, 1), (), ()),
        ((64, 64, 3), (), ("crop",)),
        ((65, 32, 3), (), ("resized_crop",)),
        ((32, 32, 3), (32, 32), ("resized_crop",)),
    ],
)
def test_default_augmentation_of_unknown_data_has_no_flip(input_shape, target_shape, expected):
    split = Split.whole(np.zeros((2, *input_shape)), np.zeros((2, *target_shape), int))
    assert Dataset("cifar10", ("a", "b"), split, split).augmentation == expected


def test_cutout_fills_one_rectangle_per_image():
    pytest.importorskip("keras_cv")
    images, _ = augment_image(IMAGE, ["cutout"])
    holes = (images == FILL).all(axis=-1)
    np.testing.assert_array_equal(images, np.where(holes[..., None], FILL, IMAGE))
    heights, widths = holes.any(axis=2).sum(axis=1), holes.any(axis=1).sum(axis=1)
    np.testing.assert_array_equal(holes.sum(axis=(1, 2)), heights * widths)
    assert (heights.min(), heights.max(), widths.min(), widths.max()) == (2, 4, 4, 8)
    assert holes.any(axis=0).all()


def test_rand_augment_differs_by_image_and_stays_in_range():
    pytest.importorskip("keras_cv")
    images, _ = augment_image(IMAGE, ["rand_augment"])
    assert len({image.tobytes() for image in images}) > 150
    assert images.min() >= 0 and images.max() <= 255.001
    flat, _ = augment_image(np.full_like(IMAGE, 9), ["rand_augment"])
    assert np.isfinite(flat).all()


def test_rand_augment_is_not_geometric_with_masks():
    pytest.importorskip("keras_cv")
    mask = np.random.default_rng(0).integers(2, size=(8, 8))
    gray = (50 + 100 * mask[..., None]).astype("uint8")
    images, masks = augment_image(gray, ["rand_augment"], mask, fill=0)
    assert (masks == mask).all()
    assert np.ptp(images[:, mask == 1], axis=1).max() < 1e-3
    assert np.ptp(images[:, mask == 1], axis=0).min() > 50
