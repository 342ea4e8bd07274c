import json
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import ExifTags, Image

from fvr_keras.cli import main
from fvr_keras.overlays import get_class_colors
from fvr_keras.training.run_directory import FORMAT_VERSION, write_json


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A segmentation run that predicts each pixel's brightest channel."""
    monkeypatch.chdir(tmp_path)
    data = {"task": "segmentation", "input_shape": [8, 8, 3], "mask_values": [3, 7, 9]}
    data |= {"class_names": ["red", "green", "blue\n$"]}
    data |= {"decoding": {"levels": None, "legacy": False}}
    config = {"format_version": FORMAT_VERSION, "settings": {"data": "masks"}, "data": data}
    write_json(Path("run/config.json"), config)
    write_json(Path("run/metrics.json"), {})
    inputs = keras.Input((8, 8, 3))
    keras.Model(inputs, keras.layers.Identity()(inputs)).save("run/model.keras")
    return "run"


def write_image(path, **options):
    """Writes a 400x200 image whose left half is red and whose right half is blue."""
    pixels = np.zeros((200, 400, 3), np.uint8)
    pixels[:, :200, 0] = pixels[:, 200:, 2] = 200
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return pixels


def test_overlay_has_image_size_and_legend_of_predicted_classes(run, capsys):
    pixels, colors = write_image("a.png"), get_class_colors(3)
    for _ in range(2):  # The second call replaces the first one's overlay.
        main(["predict", run, "a.png"])
    assert "run/overlays" in capsys.readouterr().out
    overlay = np.asarray(Image.open("run/overlays/a_overlay.png"))
    expected = 0.45 * pixels + 0.55 * colors[pixels.argmax(axis=-1)]
    np.testing.assert_allclose(overlay[:200], expected, atol=0.51)
    is_in_legend = [(overlay[200:] == color).all(axis=-1).any() for color in colors]
    assert is_in_legend == [True, False, True]


def test_overlay_and_mask_are_upright(run, capsys):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    write_image("a.jpg", exif=exif)
    main(["predict", run, "a.jpg", "--masks", "out", "--overlays", "out", "--json"])
    (row,) = json.loads(capsys.readouterr().out)
    mask, overlay = (np.asarray(Image.open(row[key])) for key in ("mask", "overlay"))
    assert np.array_equal(mask, np.repeat([3, 9], 200 * 200).reshape(400, 200))
    assert (overlay.shape[1], overlay[399, 0, 0] > 120, overlay[0, 0, 2] > 120) == (200, True, True)


def test_images_with_one_name_get_separate_overlays(run):
    for name in ("x/a.png", "x/a.jpg", "y/a.png"):
        write_image(f"images/{name}")
    main(["predict", run, "images", "--overlays", "out"])
    actual = sorted(path.as_posix() for path in Path("out").rglob("*.png"))
    assert actual == ["out/x/a.jpg_overlay.png", "out/x/a.png_overlay.png", "out/y/a_overlay.png"]


def test_overlays_replace_no_other_file(run):
    write_image("a.png")
    pixels = write_image("out/a_overlay.png")
    with pytest.raises(SystemExit, match="not an earlier output"):
        main(["predict", run, "a.png", "--overlays", "out"])
    assert np.array_equal(Image.open("out/a_overlay.png"), pixels)
    write_image("a_overlay.png")
    with pytest.raises(SystemExit, match="both a mask and an overlay"):
        main(["predict", run, "a.png", "a_overlay.png", "--masks", "new", "--overlays", "new"])


@pytest.mark.parametrize("options", [["--json"], ["--csv", "out.csv"], ["--masks", "out"]])
def test_other_outputs_disable_default_overlays(run, options):
    write_image("a.png")
    main(["predict", run, "a.png", *options])
    assert not Path("run/overlays").exists()
