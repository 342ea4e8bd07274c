"""Readers for the official directory layouts of the benchmark data sets."""

import csv
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fvr_keras.data import cityscapes
from fvr_keras.data.cache import EncodedFiles
from fvr_keras.data.dataset import Split
from fvr_keras.data.files import list_directory
from fvr_keras.data.images import Images
from fvr_keras.data.readers.image_folder import list_examples_by_class, unwrap_nested_directory
from fvr_keras.data.readers.labels import Example, build_labeled_source
from fvr_keras.data.source import DIGIT_NAMES, Source, read_lines

BENCHMARK_LAYOUTS = {
    "cub": """CUB-200-2011 is at https://www.vision.caltech.edu/datasets/cub_200_2011/
  DIRECTORY/images.txt, classes.txt, image_class_labels.txt, train_test_split.txt
  DIRECTORY/images/001.Black_footed_Albatross/*.jpg""",
    "cars": """Stanford Cars is no longer on its authors' site; mirrors are linked from \
https://github.com/pytorch/vision/issues/7545
  DIRECTORY/devkit/cars_meta.mat, devkit/cars_train_annos.mat, cars_test_annos_withlabels.mat
  DIRECTORY/cars_train/*.jpg, cars_test/*.jpg
  or DIRECTORY/cars_annos.mat, car_ims/*.jpg""",
    "aircraft": """FGVC-Aircraft is at https://www.robots.ox.ac.uk/~vgg/data/fgvc-aircraft/
  DIRECTORY/data/variants.txt, images_variant_trainval.txt, images_variant_test.txt
  DIRECTORY/data/images/*.jpg""",
    "imagenet": """ImageNet (ILSVRC 2012) is at https://image-net.org/download-images
  DIRECTORY/train/n01440764/*.JPEG, val/n01440764/*.JPEG, with the tar of each class unpacked
  or a flat DIRECTORY/val/*.JPEG with DIRECTORY/ILSVRC2012_devkit_t12/
  or DIRECTORY/ILSVRC/Data/CLS-LOC/ with DIRECTORY/LOC_val_solution.csv""",
    "usps": """USPS is at https://hastie.su.domains/ElemStatLearn/datasets/
  DIRECTORY/zip.train.gz, zip.test.gz
  or DIRECTORY/usps.bz2, usps.t.bz2 from \
https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/multiclass/""",
    "cityscapes": """Cityscapes is at https://www.cityscapes-dataset.com/downloads/
  DIRECTORY/leftImg8bit/train|val/CITY/*_leftImg8bit.png
  DIRECTORY/gtFine/train|val/CITY/*_gtFine_labelIds.png""",
}
_AIRCRAFT_BANNER_HEIGHT = 20  # The copyright notice, which the publishers ask users to remove.


def read_benchmark(root: Path) -> Source | None:
    """Reads `root` if it contains a marker file of one of `BENCHMARK_LAYOUTS`."""
    readers: list[tuple[str, str, Callable[[Path], Source]]] = [
        ("image_class_labels.txt", "cub", _read_cub),
        ("devkit/cars_meta.mat", "cars", _read_cars_devkit),
        ("cars_annos.mat", "cars", _read_cars_annos),
        ("cars_train", "cars", _read_cars_devkit),
        ("data/variants.txt", "aircraft", lambda root: _read_aircraft(root / "data")),
        ("images_variant_test.txt", "aircraft", _read_aircraft),
        ("train/n01440764*", "imagenet", lambda root: _read_imagenet(root, root)),
        ("ILSVRC/Data/CLS-LOC", "imagenet", lambda r: _read_imagenet(r, r / "ILSVRC/Data/CLS-LOC")),
        ("zip.train*", "usps", _read_usps),
        ("usps.bz2", "usps", _read_usps_libsvm),
        ("leftImg8bit*", "cityscapes", cityscapes.read_cityscapes),
    ]
    for marker, name, read in readers:
        if any(root.glob(marker)):
            try:
                return dataclasses.replace(read(root), has_natural_images=name != "usps")
            except FileNotFoundError as error:
                raise FileNotFoundError(
                    f"{root} is incomplete ({error}). {BENCHMARK_LAYOUTS[name]}"
                ) from None
            except (KeyError, IndexError, EOFError, ValueError) as error:
                raise ValueError(
                    f"{root} does not match the official layout ({error!r}). "
                    f"{BENCHMARK_LAYOUTS[name]}"
                ) from error
    return None


def _build_split(examples: Iterable[tuple[Path, int]], banner_height: int = 0) -> Split:
    paths, ids = zip(*examples, strict=True)
    if not any(path.exists() for path in paths):
        raise FileNotFoundError(f"there is no {paths[0]}")
    images = Images(EncodedFiles.from_paths(paths, banner_height))
    return Split.whole(images, np.array(ids, np.int64))


def _read_key_value_file(path: Path) -> dict[str, str]:
    """Parses "KEY VALUE" lines, in which VALUE can contain spaces."""
    return dict(line.strip().split(maxsplit=1) for line in read_lines(path) if line.strip())


def _read_mat(path: Path) -> dict[str, Any]:
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    with path.open("rb") as file:
        try:
            return loadmat(file, simplify_cells=True)
        except (MatReadError, OSError) as error:
            raise ValueError(f"{path.name}: {error}") from error


def _read_cub(root: Path) -> Source:
    classes, files, labels, in_train = (
        _read_key_value_file(root / f"{name}.txt")
        for name in ("classes", "images", "image_class_labels", "train_test_split")
    )
    class_ids = {key: i for i, key in enumerate(classes)}
    splits = {
        name: _build_split(
            (root / "images" / file, class_ids[labels[key]])
            for key, file in files.items()
            if in_train[key] == flag
        )
        for name, flag in (("train", "1"), ("test", "0"))
    }
    return Source(root.name, tuple(classes.values()), splits)


def _read_cars_devkit(root: Path) -> Source:
    test_labels = "cars_test_annos_withlabels.mat"
    devkit = root / "devkit"
    annotations = {
        "train": devkit / "cars_train_annos.mat",
        "test": next(devkit.glob(test_labels), root / test_labels),
    }
    splits = {}
    for split_name, path in annotations.items():
        images = unwrap_nested_directory(root / f"cars_{split_name}")
        cars = _read_mat(path)["annotations"]
        splits[split_name] = _build_split((images / car["fname"], car["class"] - 1) for car in cars)
    names = _read_mat(devkit / "cars_meta.mat")["class_names"]
    return Source("cars", tuple(map(str, names)), splits)


def _read_cars_annos(root: Path) -> Source:
    content = _read_mat(root / "cars_annos.mat")
    images = unwrap_nested_directory(root / "car_ims")
    splits = {
        name: _build_split(
            (images / Path(car["relative_im_path"]).name, car["class"] - 1)
            for car in content["annotations"]
            if car["test"] == flag
        )
        for name, flag in (("train", 0), ("test", 1))
    }
    return Source("cars", tuple(map(str, content["class_names"])), splits)


def _read_aircraft(data: Path) -> Source:
    names = tuple(line.strip() for line in read_lines(data / "variants.txt") if line.strip())
    splits = {}
    for split_name, official_name in (("train", "trainval"), ("test", "test")):
        variants = _read_key_value_file(data / f"images_variant_{official_name}.txt")
        examples = [(data / f"images/{key}.jpg", names.index(variants[key])) for key in variants]
        splits[split_name] = _build_split(examples, _AIRCRAFT_BANNER_HEIGHT)
    return Source("aircraft", names, splits)


def _read_imagenet(root: Path, images: Path) -> Source:
    """Reads ImageNet. The official test images have no labels, so val is the test split."""
    flat = list_directory(images / "val")[0]
    test = _read_imagenet_val_labels(root, flat) if flat else list_examples_by_class(images / "val")
    return build_labeled_source(
        "imagenet", {"train": list_examples_by_class(images / "train"), "test": test}
    )


def _read_imagenet_val_labels(root: Path, paths: Sequence[Path]) -> list[Example]:
    if (solution := root / "LOC_val_solution.csv").exists():
        synsets_by_stem = {row[0]: row[1].split()[0] for row in csv.reader(read_lines(solution))}
        return [Example(path, synsets_by_stem[path.stem]) for path in paths]
    devkit = root / "ILSVRC2012_devkit_t12/data"
    synsets = {
        row["ILSVRC2012_ID"]: row["WNID"] for row in _read_mat(devkit / "meta.mat")["synsets"]
    }
    truth = read_lines(devkit / "ILSVRC2012_validation_ground_truth.txt")
    return [Example(p, synsets[int(truth[int(p.stem.split("_")[-1]) - 1])]) for p in paths]


def _read_usps(root: Path) -> Source:
    # loadtxt also finds NAME.gz when it is asked for NAME.
    tables = {name: np.loadtxt(root / f"zip.{name}", ndmin=2) for name in ("train", "test")}
    splits = {name: _build_usps_split(rows[:, 1:], rows[:, 0]) for name, rows in tables.items()}
    return Source("usps", DIGIT_NAMES, splits)


def _read_usps_libsvm(root: Path) -> Source:
    from sklearn.datasets import load_svmlight_file

    splits = {}
    for split_name, name in (("train", "usps.bz2"), ("test", "usps.t.bz2")):
        values, labels = load_svmlight_file(root / name, n_features=256, zero_based=False)
        splits[split_name] = _build_usps_split(values.toarray(), labels - 1)
    return Source("usps", DIGIT_NAMES, splits)


def _build_usps_split(values: np.ndarray, digits: np.ndarray) -> Split:
    pixels = np.rint((values + 1) * 127.5).astype(np.uint8).reshape(-1, 16, 16, 1)
    return Split.whole(pixels, digits.astype(np.int64))
