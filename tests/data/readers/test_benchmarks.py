import bz2

import numpy as np
import pytest
from scipy.io import savemat

from fvr_keras.data import cityscapes, load


def write_texts(root, texts):
    for name, text in texts.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def build_structs(fields, rows):
    return np.array(rows, [(field, object) for field in fields])


@pytest.fixture
def assert_loads(tmp_path, get_label_names):
    def assert_loads(train, test, test_pixels, augmentation=("crop", "flip")):
        data = load(tmp_path)
        assert data.augmentation == augmentation
        assert (get_label_names(data, data.train), get_label_names(data, data.test)) == (
            train,
            test,
        )
        np.testing.assert_array_equal(data.test.read([-1])[0][0], test_pixels)

    return assert_loads


def test_cub_is_read_inside_wrapper_directory(tmp_path, write_image, assert_loads):
    root = tmp_path / "CUB_200_2011"
    texts = {
        "classes.txt": "1 001.Auk\n2 002.Tern\n",
        "images.txt": "1 001.Auk/a.jpg\n2 002.Tern/b.jpg\n3 002.Tern/c.jpg\n",
        "image_class_labels.txt": "1 1\n2 2\n3 2\n",
        "train_test_split.txt": "1 1\n2 0\n3 1\n",
    }
    write_texts(root, texts)
    pixels = [write_image(root / "images" / name) for name in texts["images.txt"].split()[1::2]]
    assert_loads(["001.Auk", "002.Tern"], ["002.Tern"], pixels[1])
    (root / "train_test_split.txt").unlink()
    with pytest.raises(FileNotFoundError, match=r"(?s)train_test_split\.txt.*caltech\.edu"):
        load(root)


CARS = np.array(["Audi TT 2012", "Fiat 500 2012"], object)


@pytest.mark.parametrize("directory", ["cars_{0}", "cars_{0}/cars_{0}"])
def test_cars_devkit_layout_is_read(tmp_path, write_image, assert_loads, directory):
    (tmp_path / "devkit").mkdir()
    savemat(tmp_path / "devkit/cars_meta.mat", {"class_names": CARS})
    for split_name, name, classes in [
        ("train", "devkit/cars_train_annos.mat", (1, 2)),
        ("test", "cars_test_annos_withlabels.mat", (2, 1)),
    ]:
        rows = [(0, np.uint8(label), f"{i}.jpg") for i, label in enumerate(classes)]
        savemat(
            tmp_path / name, {"annotations": build_structs(["bbox_x1", "class", "fname"], rows)}
        )
        pixels = [write_image(tmp_path / directory.format(split_name) / row[2]) for row in rows]
    assert_loads(list(CARS), list(CARS[::-1]), pixels[-1])


def test_cars_annos_layout_is_read(tmp_path, write_image, assert_loads):
    rows = [("car_ims/1.jpg", 1, 0), ("car_ims/2.jpg", 2, 0), ("car_ims/3.jpg", 2, 1)]
    annotations = build_structs(["relative_im_path", "class", "test"], rows)
    savemat(tmp_path / "cars_annos.mat", {"annotations": annotations, "class_names": CARS})
    pixels = [write_image(tmp_path / row[0]) for row in rows]
    assert_loads(list(CARS), [CARS[1]], pixels[-1])


@pytest.mark.parametrize("size", [(1003, 1200), (90, 120)])
def test_aircraft_banner_is_removed(tmp_path, write_image, get_label_names, size):
    texts = {
        "variants.txt": "Cessna 172\nF/A-18\n",
        "images_variant_trainval.txt": "01 F/A-18\n02 Cessna 172\n",
        "images_variant_test.txt": "03 Cessna 172\n",
    }
    write_texts(tmp_path / "data", texts)
    pixels = np.full(size, 255)
    pixels[-30:] = 200
    pixels[-20:] = 0
    for i in (1, 2, 3):
        write_image(tmp_path / f"data/images/0{i}.jpg", pixels, format="JPEG", quality=100)
    data = load(tmp_path, image_size=100)
    assert get_label_names(data, data.train) == ["F/A-18", "Cessna 172"]
    assert get_label_names(data, data.test) == ["Cessna 172"]
    assert 190 < data.test.inputs.cache.get(0).min() < 240


@pytest.mark.parametrize("layout", ["sorted", "devkit", "kaggle"])
def test_imagenet_layouts_are_read(tmp_path, write_image, assert_loads, layout):
    tench, goldfish = "n01440764", "n01443537"
    images = tmp_path / ("ILSVRC/Data/CLS-LOC" if layout == "kaggle" else "")
    for name in (f"train/{tench}/a.JPEG", f"train/{goldfish}/b.JPEG", "test/unlabelled.JPEG"):
        write_image(images / name)
    val = images / "val" / (goldfish if layout == "sorted" else "")
    pixels = write_image(val / "ILSVRC2012_val_00000002.JPEG")
    if layout == "kaggle":
        rows = f"ImageId,PredictionString\nILSVRC2012_val_00000002,{goldfish} 1 2 3 4 \n"
        write_texts(tmp_path, {"LOC_val_solution.csv": rows})
    if layout == "devkit":
        devkit = tmp_path / "ILSVRC2012_devkit_t12/data"
        write_texts(devkit, {"ILSVRC2012_validation_ground_truth.txt": "2\n1\n"})
        synsets = build_structs(["ILSVRC2012_ID", "WNID"], [(1, goldfish), (2, tench)])
        savemat(devkit / "meta.mat", {"synsets": synsets[:, None]})
    assert_loads([tench, goldfish], [goldfish], pixels)


@pytest.mark.parametrize("layout", ["zip", "libsvm"])
def test_usps_layouts_are_read(tmp_path, assert_loads, layout):
    pixels = np.arange(256)
    values = pixels / 127.5 - 1
    if layout == "zip":
        np.savetxt(tmp_path / "zip.train.gz", [[0, *values], [9, *values]], "%.4f")
        np.savetxt(tmp_path / "zip.test", [[6, *values]], "%.4f")
    else:
        row = " ".join(f"{i}:{value:.6f}" for i, value in enumerate(values, 1))
        (tmp_path / "usps.bz2").write_bytes(bz2.compress(f"1 {row}\n10 {row}\n".encode()))
        (tmp_path / "usps.t.bz2").write_bytes(bz2.compress(f"7 {row}\n".encode()))
    assert_loads(["0", "9"], ["6"], pixels.reshape(16, 16, 1), augmentation=("crop",))


def test_cityscapes_label_ids_map_to_training_ids(tmp_path, write_image):
    for split_name in ("train", "val", "test"):
        write_image(
            tmp_path / f"leftImg8bit/{split_name}/ulm/ulm_0_1_leftImg8bit.png", size=(1, 34)
        )
        write_image(tmp_path / f"gtFine/{split_name}/ulm/ulm_0_1_gtFine_color.png")
        write_image(tmp_path / f"gtFine/{split_name}/ulm/ulm_0_1_gtFine_labelIds.png", [range(34)])
    data = load(tmp_path, image_size=(1, 34))
    ids = data.test.read([0])[1].ravel()
    evaluated = [7, 8, 11, 12, 13, 17, *range(19, 29), 31, 32, 33]
    assert np.flatnonzero(ids != 255).tolist() == evaluated == list(cityscapes.LABEL_IDS)
    assert ids[evaluated].tolist() == list(range(19))
    assert (data.class_names[ids[26]], data.validation) == ("car", None)


@pytest.mark.parametrize("name", ["usps", "cars", "Aircraft"])
def test_manual_download_error_shows_layout(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"(?s)https://.*DIRECTORY/"):
        load(name)


@pytest.mark.parametrize(
    "files",
    [
        ["leftImg8bit_trainvaltest/leftImg8bit/train/ulm/a.png", "gtFine_trainvaltest/a.png"],
        ["cars_train/1.jpg", "cars_test/1.jpg"],
        ["train/n01440764.tar", "val/ILSVRC2012_val_00000001.JPEG"],
    ],
)
def test_partially_extracted_benchmark_raises(tmp_path, write_image, files):
    for name in files:
        write_image(tmp_path / name)
    with pytest.raises(FileNotFoundError, match=r"(?s)incomplete.*https://"):
        load(tmp_path)


def test_missing_images_or_corrupt_annotations_raise(tmp_path):
    rows = [("car_ims/1.jpg", 1, 0), ("car_ims/2.jpg", 2, 1)]
    annotations = build_structs(["relative_im_path", "class", "test"], rows)
    savemat(tmp_path / "cars_annos.mat", {"annotations": annotations, "class_names": CARS})
    with pytest.raises(FileNotFoundError, match=r"incomplete .*car_ims"):
        load(tmp_path)
    (tmp_path / "cars_annos.mat").write_bytes(b"")
    with pytest.raises(ValueError, match=r"does not match the official layout.*cars_annos\.mat"):
        load(tmp_path)
