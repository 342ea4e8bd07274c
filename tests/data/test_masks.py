import imagecodecs
import numpy as np
import pytest
from PIL import Image

from fvr_keras.data import load, load_held_out


def make_stripes(*values):
    return np.tile(np.repeat(values, 12 // len(values)), (12, 1)).astype(np.uint8)


@pytest.fixture
def write_scenes(tmp_path, write_image):
    def write(mask, classes=None, layout="{kind}", split_names=("train",), mode="L"):
        for split_name in split_names:
            for i in range(5):
                write_image(
                    tmp_path / layout.format(split_name=split_name, kind="images") / f"{i}.jpg"
                )
                directory = tmp_path / layout.format(split_name=split_name, kind="masks")
                directory.mkdir(parents=True, exist_ok=True)
                image = Image.fromarray(mask).convert(mode)
                if mode == "P":
                    image.putpalette(np.random.default_rng(0).bytes(768))
                image.save(directory / f"{i}.png")
        if classes:
            (tmp_path / "classes.txt").write_text(classes, encoding="utf-8")
        return tmp_path

    return write


@pytest.mark.parametrize("layout", ["{split_name}/{kind}", "{kind}/{split_name}"])
@pytest.mark.parametrize("mode", ["L", "P", "RGB", "I;16"])
def test_masks_are_indices_and_not_interpolated(write_scenes, layout, mode):
    root = write_scenes(make_stripes(0, 2, 255), "sky\nroad\ncar\n", layout, ("train", "val"), mode)
    data = load(root, image_size=(6, 24))
    assert (data.task, data.class_names) == ("segmentation", ("sky", "road", "car"))
    assert (len(data.train), len(data.test)) == (5, 5)
    np.testing.assert_array_equal(
        data.test.read([0])[1][0], make_stripes(0, 2, 255)[:6].repeat(2, 1)
    )


@pytest.mark.parametrize(
    ("stored", "classes", "names", "ids"),
    [
        ((0, 255), None, ("0", "1"), (0, 1)),
        ((0, 255), "\ufeffground\r\nroad\r\n\r\n", ("ground", "road"), (0, 1)),
        ((0, 1, 255), "ground\nroad", ("ground", "road"), (0, 1, 255)),
        ((0, 255), "a\nb\nc", ("a", "b", "c"), (0, 255)),
        ((1, 3, 255), None, ("1", "3"), (0, 1, 255)),
        ((0, 128, 255), "0 a\n128 b c\n255 d", ("a", "b c", "d"), (0, 1, 2)),
        ((1, 2, 255), "1,a\n2,b\n255,void", ("a", "b"), (0, 1, 255)),
    ],
)
def test_mask_values_map_to_class_ids(write_scenes, stored, classes, names, ids):
    data = load(write_scenes(make_stripes(*stored), classes))
    assert (data.class_names, len(data.train), len(data.test)) == (names, 4, 1)
    np.testing.assert_array_equal(data.test.read([0])[1][0], make_stripes(*ids))


def test_one_bit_masks_match_binary_uint8_masks(write_scenes, write_image):
    root = write_scenes(make_stripes(0, 255), mode="1")
    write_image(root / "masks/0.png", make_stripes(0, 255))
    assert (load_held_out(root).read(slice(None))[1] == make_stripes(0, 1)).all()


def test_single_split_is_mapped_to_model_classes(write_scenes):
    root = write_scenes(make_stripes(0, 2, 255), "sky\nroad\ncar", "{split_name}/{kind}", ("val",))
    split = load_held_out(root / "val", class_names=["car", "bus", "road", "sky"])
    np.testing.assert_array_equal(split.read([0])[1][0], make_stripes(3, 0, 255))


def test_all_invalid_masks_are_reported_together(write_scenes, write_image):
    root = write_scenes(make_stripes(0, 1), "a\nb\nc")
    invalid_mask = make_stripes(0, 1)
    invalid_mask[0, 0] = 7  # Downscaling drops this pixel, so validation must use the full size.
    write_image(root / "masks/0.png", invalid_mask)
    write_image(root / "masks/1.png", size=(24, 24))
    write_image(root / "masks/2.png", make_stripes(0, 1), format="JPEG")
    write_image(root / "masks/3.png", make_stripes(0, 1)[:6])
    pattern = r"(?s)Found 4.*1\.png.*colors.*2\.png.*JPEG.*3\.png.*aspect ratio.*0\.png.*'7'"
    with pytest.raises(ValueError, match=pattern):
        load(root, image_size=3)


def test_unpaired_files_are_reported(write_scenes):
    root = write_scenes(make_stripes(0, 1))
    (root / "masks/0.png").rename(root / "masks/9.png")
    (root / "masks/1.png").rename(root / "masks/1_mask.png")
    with pytest.raises(ValueError, match=r"(?s)Found 2.*0\.jpg: no mask.*9\.png: no image"):
        load(root)


@pytest.mark.parametrize(
    ("classes", "message"),
    [(None, "gray levels"), ("\n".join(f"c{i}" for i in range(256)), "at most 255 classes")],
    ids=["unnamed", "too many"],
)
def test_ambiguous_classes_raise(write_scenes, classes, message):
    with pytest.raises(ValueError, match=message):
        load(write_scenes(make_stripes(0, 128, 255), classes))


RED, GREEN, BLACK = (128, 0, 0), (0, 128, 0), (0, 0, 0)


def make_color_stripes(*colors):
    return np.uint8(colors)[make_stripes(*range(len(colors)))]


@pytest.fixture
def write_pairs(tmp_path, write_image):
    def write(image="images/{}.jpg", mask="masks/{}.png", masks=None, classes=None):
        for i, mask_image in enumerate(masks or [Image.fromarray(make_stripes(0, 1))] * 5):
            write_image(tmp_path / image.format(i))
            (tmp_path / mask).parent.mkdir(parents=True, exist_ok=True)
            mask_image.save(tmp_path / mask.format(i))
        if classes:
            (tmp_path / "classes.txt").write_text(classes)
        return tmp_path

    return write


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png"),
        ("train_images/{}.jpg", "train_masks/{}_mask.png"),
        ("train/{}.jpg", "trainannot/{}.png"),
        ("Original/img_{}.jpg", "Ground Truth/gt_{}.png"),
    ],
)
def test_alternative_directory_names_are_paired(write_pairs, image, mask):
    data = load(write_pairs(image, mask))
    assert (data.task, len(data.train), len(data.test)) == ("segmentation", 4, 1)


def test_mask_directory_is_not_read_as_class(write_pairs):
    with pytest.raises(ValueError, match="look like the masks of other images"):
        load(write_pairs("a/{}.jpg", "b/{}.png"))


@pytest.mark.parametrize("mask", ["{}_mask.png", "masks/{}.png"])
def test_masks_inside_class_directories_are_skipped(write_pairs, mask):
    for label in ("benign", "malignant"):
        root = write_pairs(f"{label}/{{}}.png", f"{label}/{mask}")
    assert len(load_held_out(root)) == 10


def test_natural_images_in_mask_directory_are_a_class(tmp_path, write_image):
    for i in range(10):
        write_image(tmp_path / ("mask", "bare")[i % 2] / f"{i // 2}.png")
    assert load(tmp_path).class_names == ("bare", "mask")


def test_pascal_voc_layout_is_read(write_pairs, write_image):
    mask = Image.fromarray(make_stripes(0, 15, 255)).convert("P")
    mask.putpalette(np.random.default_rng(0).bytes(768))
    voc = "VOCdevkit/VOC2012/"
    root = write_pairs(voc + "JPEGImages/{}.jpg", voc + "SegmentationClass/{}.png", [mask] * 5)
    write_image(root / voc / "JPEGImages/only_for_detection.jpg")
    write_image(root / voc / "SegmentationObject/0.png")
    (lists := root / voc / "ImageSets/Segmentation").mkdir(parents=True)
    for name, text in {
        "train": "0\n1\n2\n",
        "val": "3\n4\n",
        "trainval": "0\n1\n2\n3\n4\n",
    }.items():
        (lists / f"{name}.txt").write_text(text)
    data = load(root)
    assert (len(data.train), len(data.test), data.class_names[15]) == (3, 2, "person")
    np.testing.assert_array_equal(data.test.read([0])[1][0], make_stripes(0, 15, 255))


@pytest.mark.parametrize(
    "classes",
    [
        "128 0 0 roof\n0 128 0 tall tree\n0 0 0 void",
        "roof #800000\ntall tree #008000\nVoid #000000",
        "# label:color_rgb:parts:actions\nroof:128,0,0::\ntall tree:0,128,0::\nvoid:0,0,0::",
    ],
)
@pytest.mark.parametrize("convert", [Image.Image.copy, Image.Image.quantize])
def test_colors_are_mapped_by_classes_txt(write_pairs, classes, convert):
    colors = [(RED, GREEN, BLACK), (GREEN, BLACK), (RED, BLACK)]
    root = write_pairs(
        masks=[convert(Image.fromarray(make_color_stripes(*mask_colors))) for mask_colors in colors]
    )
    with pytest.raises(ValueError, match=r"RED GREEN BLUE NAME.*classes\.txt"):
        load(root)
    (root / "classes.txt").write_text(classes)
    actual = load_held_out(root, class_names=["roof", "tall tree"]).read(slice(None))[1]
    np.testing.assert_array_equal(
        actual, [make_stripes(0, 1, 255), make_stripes(1, 255), make_stripes(0, 255)]
    )


@pytest.mark.parametrize(
    "save",
    [
        lambda ids: Image.fromarray(np.dstack([0 * ids] * 3 + [255 * ids])),
        lambda ids: Image.fromarray(np.dstack([0 * ids + 255, ids])),
        lambda ids: Image.fromarray(np.dstack([0 * ids + 200, 0 * ids, 0 * ids, 255 * ids])),
        lambda ids: Image.fromarray(255 * ids).convert("RGB").quantize(),
    ],
    ids=[
        "black on transparent",
        "numbers in alpha",
        "red on transparent",
        "a palette for each file",
    ],
)
def test_labels_are_read_from_alpha_or_palette(write_pairs, save):
    ids = [make_stripes(0, 1), make_stripes(0), make_stripes(1)]
    actual = load_held_out(write_pairs(masks=list(map(save, ids)))).read(slice(None))[1]
    np.testing.assert_array_equal(actual, ids)


def test_16_bit_color_masks_keep_low_byte(write_pairs):
    for path in (write_pairs() / "masks").iterdir():
        path.write_bytes(
            imagecodecs.png_encode(np.dstack([make_stripes(0, 1, 2)] * 3).astype("u2"))
        )
    assert load(path.parents[1]).class_names == ("0", "1", "2")


def test_background_only_masks_raise(write_pairs):
    with pytest.raises(ValueError, match="Every mask holds only '0'"):
        load(write_pairs(masks=[Image.fromarray(make_stripes(0))] * 5))
