import io

import numpy as np
import pytest
from PIL import Image, ImageCms
from scipy.spatial.distance import pdist

from fvr_keras.overlays import color_mask, draw_grid, get_class_colors, overlay, overlay_mask


def test_overlay_brightness_increases_with_heatmap_and_image():
    images = np.zeros((2, 1, 5, 1), np.uint8)
    images[1] = 255
    overlays = overlay(images, np.linspace(0, 1, 5)[None, None])
    assert overlays.shape == (2, 1, 5, 3)
    assert overlays.dtype == np.uint8
    brightness = overlays.mean(-1)[:, 0]
    assert (np.diff(brightness) > 0).all()
    assert (brightness[1] > brightness[0] + 80).all()


@pytest.mark.parametrize(("class_count", "min_distance"), [(2, 90), (11, 40), (150, 10)])
def test_class_colors_are_stable_and_distinguishable(class_count, min_distance):
    colors = get_class_colors(class_count)
    assert (colors == get_class_colors(255)[:class_count]).all()
    with_black = Image.fromarray(np.vstack([colors, np.zeros((1, 3), np.uint8)])[None])
    profiles = ImageCms.createProfile("sRGB"), ImageCms.createProfile("LAB")
    lab = np.asarray(ImageCms.profileToProfile(with_black, *profiles, outputMode="LAB"))[0]
    lab = np.column_stack([lab[:, 0] / 2.55, lab[:, 1:].astype(np.int8)])
    assert pdist(lab).min() > min_distance


def test_masks_use_class_colors_except_for_ignored_pixels():
    mask, colors = np.array([[0, 2, 255]]), get_class_colors(3)
    assert color_mask(mask).tolist() == [[colors[0].tolist(), colors[2].tolist(), [0, 0, 0]]]
    (blend,) = overlay_mask(np.full((1, 3, 1), 100), mask)
    np.testing.assert_allclose(blend[:2], 0.55 * colors[[0, 2]] + 45, atol=0.51)
    assert blend[2].tolist() == [100, 100, 100]
    for invalid in ([[-1]], [[256]], [[0.5]]):
        with pytest.raises(ValueError, match="integers from 0 to 255"):
            color_mask(invalid)


def test_grid_draws_images_in_row_major_order():
    images = np.arange(6, dtype=np.uint8).reshape(2, 3, 1, 1, 1) * np.ones((4, 8, 3), np.uint8)
    figure = draw_grid({"baseline": images[0], "FVR": images[1]}, ["a", "b", "c"])
    row_major_axes = sorted(figure.axes, key=lambda a: (-a.get_position().y0, a.get_position().x0))
    assert [axes.images[0].get_array().max() for axes in row_major_axes] == list(range(6))
    assert [text.get_text() for text in figure.texts] == ["baseline", "FVR", "a", "b", "c"]


def test_titles_are_literal_and_inside_the_figure():
    titles = [r"$\broken{$", "a very long name of a class " * 5]
    figure = draw_grid({titles[0]: np.zeros((2, 4, 4, 1)), titles[1]: []}, titles)
    figure.savefig(io.BytesIO(), format="png")
    assert figure.texts[0].get_text() == titles[0]
    for text in figure.texts:
        assert all(figure.bbox.contains(*point) for point in text.get_window_extent().corners())


def test_mismatched_shapes_raise():
    with pytest.raises(ValueError, match="same height and width"):
        overlay(np.zeros((1, 4, 4, 3)), np.zeros((1, 2, 2)))
    with pytest.raises(ValueError, match="1 or 3 channels"):
        overlay(np.zeros((1, 4, 4, 2)), np.zeros((1, 4, 4)))
    with pytest.raises(ValueError, match="2 columns, 1 titles"):
        draw_grid({"row": np.zeros((2, 4, 4, 3))}, ["only"])
