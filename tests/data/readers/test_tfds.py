"""Runs the real tensorflow-datasets builders on tiny files instead of their downloads."""

import socket
import tarfile
import zipfile

import numpy as np
import pytest
import tensorflow_datasets as tfds
from scipy.io import savemat

from fvr_keras.data import load, load_held_out

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 32, 32, 3), np.uint8)


@pytest.fixture(autouse=True)
def block_network(tmp_path, monkeypatch):
    def raise_network_error(*args, **kwargs):
        pytest.fail("Unexpected network access.")

    monkeypatch.chdir(tmp_path)
    # TFDS_DATA_DIR is read on import. Keep test data out of the developer's data directory.
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path / "prepared"))
    assert tfds.builder("mnist").data_dir.startswith(str(tmp_path))
    monkeypatch.setattr(socket, "getaddrinfo", raise_network_error)
    monkeypatch.setattr(socket.socket, "connect", raise_network_error)
    for method in ("download", "download_and_extract"):
        monkeypatch.setattr(tfds.download.DownloadManager, method, raise_network_error)


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for member in members:
            archive.add(member, member.name)
    return path


def map_pixels_to_labels(data, split):
    inputs, labels = split.read(slice(None))
    return {x.tobytes(): data.class_names[y] for x, y in zip(inputs, labels, strict=True)}


@pytest.mark.parametrize("prepared_as", [None, "array_record"])
def test_cifar100(tmp_path, monkeypatch, prepared_as):
    directory = tmp_path / "cifar-100-binary"
    directory.mkdir()
    for kind, count in (("coarse", 20), ("fine", 100)):
        names = "\n".join(f"{kind} {i}" for i in range(count))
        (directory / f"{kind}_label_names.txt").write_text(names)
    records = [bytes([0, 90 + i]) + x.transpose(2, 0, 1).tobytes() for i, x in enumerate(PIXELS)]
    (directory / "train.bin").write_bytes(b"".join(records[:4]))
    (directory / "test.bin").write_bytes(b"".join(records[4:]))
    monkeypatch.setattr(tfds.download.DownloadManager, "download_and_extract", lambda *_: tmp_path)
    if prepared_as:
        pytest.importorskip(prepared_as)
        tfds.builder("cifar100", file_format=prepared_as).download_and_prepare()

    data = load("CIFAR-100")
    assert map_pixels_to_labels(data, data.train) == {
        PIXELS[i].tobytes(): f"fine {90 + i}" for i in range(4)
    }
    assert (data.num_classes, data.augmentation) == (100, ("crop", "flip"))
    assert isinstance(data.train.inputs, np.ndarray)
    by_path = load_held_out(tfds.builder("cifar100").data_dir)
    assert map_pixels_to_labels(data, by_path) == {
        PIXELS[i].tobytes(): f"fine {90 + i}" for i in (4, 5)
    }


def test_cifar10(tmp_path, monkeypatch):
    directory = tmp_path / "cifar-10-batches-bin"
    directory.mkdir()
    (directory / "batches.meta.txt").write_text("\n".join("abcdefghij") + "\n\n")
    for i, name in enumerate([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]):
        (directory / f"{name}.bin").write_bytes(bytes([i]) + PIXELS[i].transpose(2, 0, 1).tobytes())
    monkeypatch.setattr(tfds.download.DownloadManager, "download_and_extract", lambda *_: tmp_path)
    data = load("cifar10")
    assert map_pixels_to_labels(data, data.train) == {
        PIXELS[i].tobytes(): "abcde"[i] for i in range(5)
    }
    assert map_pixels_to_labels(data, data.test) == {PIXELS[5].tobytes(): "f"}


def test_mnist(tmp_path, monkeypatch):
    digits, files = PIXELS[:, :28, :28, 0], {}
    for split_name, rows in (("train", [0, 1, 2]), ("test", [4, 5])):
        contents = {"data": bytes(16) + digits[rows].tobytes(), "labels": bytes([0] * 8 + rows)}
        for kind, content in contents.items():
            files[f"{split_name}_{kind}"] = path = tmp_path / f"{split_name}_{kind}"
            path.write_bytes(content)
        # The builder takes the counts from constants, not from the files.
        monkeypatch.setattr(
            tfds.image_classification.mnist, f"_{split_name.upper()}_EXAMPLES", len(rows)
        )
    monkeypatch.setattr(tfds.download.DownloadManager, "download_and_extract", lambda *_: files)
    data = load("mnist")
    assert map_pixels_to_labels(data, data.test) == {digits[i].tobytes(): str(i) for i in (4, 5)}
    assert (len(data.train), data.input_shape, data.augmentation) == (3, (28, 28, 1), ("crop",))


def test_cub(tmp_path, monkeypatch, write_image):
    root, birds = tmp_path / "CUB_200_2011", ["001.Auk/a", "200.Wren/b", "200.Wren/c"]
    for bird, pixels in zip(birds, PIXELS, strict=False):
        write_image(root / f"images/{bird}.jpg", pixels)
        write_image(tmp_path / f"segmentations/{bird}.png", pixels[..., 0])
    for name, lines in {
        "images": [f"{bird}.jpg" for bird in birds],
        "train_test_split": "101",
        "bounding_boxes": ["1 1 8 8"] * 3,
    }.items():
        (root / f"{name}.txt").write_text("".join(f"{i} {x}\n" for i, x in enumerate(lines, 1)))
    archive, extracted = (
        write_tar(tmp_path / "cub.tar", [root]),
        [tmp_path, tmp_path / "segmentations"],
    )
    monkeypatch.setattr(tfds.download.DownloadManager, "download", lambda *_: [archive])
    monkeypatch.setattr(tfds.download.DownloadManager, "download_and_extract", lambda *_: extracted)
    data = load("cub")
    assert map_pixels_to_labels(data, data.train) == {
        PIXELS[0].tobytes(): "0",
        PIXELS[2].tobytes(): "199",
    }
    assert map_pixels_to_labels(data, data.test) == {PIXELS[1].tobytes(): "199"}


def test_imagenet(tmp_path, write_image):
    def write_jpeg(name, value):
        write_image(tmp_path / name, np.full((4, 4, 3), value), format="JPEG")
        return tmp_path / name

    def map_values_to_labels(split):
        return {pixels[0]: name for pixels, name in map_pixels_to_labels(data, split).items()}

    manual = tmp_path / "prepared/downloads/manual"
    manual.mkdir(parents=True)
    train = {10: "n01440764", 20: "n15075141"}
    classes = [
        write_tar(tmp_path / f"{n}.tar", [write_jpeg(f"{n}_1.JPEG", x)]) for x, n in train.items()
    ]
    write_tar(manual / "ILSVRC2012_img_train.tar", classes)
    val = [write_jpeg(f"ILSVRC2012_val_0000000{i}.JPEG", 100 + i) for i in (2, 1)]
    write_tar(manual / "ILSVRC2012_img_val.tar", val)
    write_tar(manual / "ILSVRC2012_img_test.tar", [write_jpeg("ILSVRC2012_test_00000001.JPEG", 0)])
    data = load("imagenet")
    assert (map_values_to_labels(data.train), data.num_classes, data.validation) == (
        train,
        1000,
        None,
    )
    assert map_values_to_labels(data.test) == {
        101: "n01751748",
        102: "n09193705",
    }  # The published first two.


def test_svhn_prints_nothing_to_stdout(tmp_path, monkeypatch, capsys):
    path = tmp_path / "svhn.mat"
    savemat(path, {"X": np.moveaxis(PIXELS[:2], 0, -1), "y": [[10], [3]]})
    downloads = dict.fromkeys(("train", "test", "extra"), path)
    monkeypatch.setattr(tfds.download.DownloadManager, "download", lambda *_: downloads)
    data = load("svhn")
    assert data.augmentation == ("crop",)
    assert map_pixels_to_labels(data, data.test) == {
        PIXELS[0].tobytes(): "0",
        PIXELS[1].tobytes(): "3",
    }
    assert (len(data.train), capsys.readouterr().out) == (2, "")


def test_cityscapes(tmp_path, write_image):
    manual = tmp_path / "prepared/downloads/manual"
    manual.mkdir(parents=True)
    write_image(tmp_path / "leftImg8bit.png", size=(1, 3))
    write_image(tmp_path / "gtFine_labelIds.png", [[0, 7, 33]])
    for kind, file in (("leftImg8bit", "leftImg8bit.png"), ("gtFine", "gtFine_labelIds.png")):
        with zipfile.ZipFile(manual / f"{kind}_trainvaltest.zip", "w") as archive:
            for split_name, count in (("train", 1), ("val", 2), ("test", 3)):
                for i in range(count):
                    archive.write(tmp_path / file, f"{kind}/{split_name}/ulm/ulm_0_{i}_{file}")
    _, masks = load_held_out("cityscapes", image_size=(1, 3)).read(slice(None))
    assert masks.tolist() == [[[255, 0, 18]]] * 2


def test_withheld_labels_make_validation_the_test_split(tmp_path):
    features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(names=["a", "b"])}
    builder = tfds.dataset_builders.store_as_tfds_dataset(
        "own",
        "1.0.0",
        tfds.features.FeaturesDict(features),
        {
            split: [(i, {"image": PIXELS[i], "label": y}) for i, y in enumerate(labels)]
            for split, labels in {"train": [0, 1], "validation": [1], "test": [-1, -1]}.items()
        },
    )
    data = load(builder.data_dir, image_size=80)
    assert (data.test.labels.tolist(), data.validation) == ([1], None)
    assert data.train.inputs.cache.get(0).shape[:2] == (80, 80)


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("cifar1000", FileNotFoundError, "Did you mean 'cifar100'"),
        ("digit", FileNotFoundError, "Did you mean 'digits'"),
        ("imagenet", FileNotFoundError, r"(?s)manual.*DIRECTORY/train/n01440764"),
        ("imdb_reviews", ValueError, "pair an image with a class label"),
        ("mnist:9.9.9", ValueError, r"9\.9\.9"),
    ],
)
def test_invalid_name_raises_without_network_access(name, error, message):
    with pytest.raises(error, match=message):
        load(name)
