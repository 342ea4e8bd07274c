"""Selects the reader for a data set name or path."""

import dataclasses
import difflib
import os
import re
from pathlib import Path

from fvr_keras.data.files import iter_image_paths, list_directory
from fvr_keras.data.readers import benchmarks, builtin, image_folder, name_patterns
from fvr_keras.data.readers.context import ReaderContext
from fvr_keras.data.readers.csv_manifest import read_csv
from fvr_keras.data.readers.npz import read_npz
from fvr_keras.data.source import Source, format_items

_BUILTIN_READERS = {"digits": builtin.load_digits, "moons": builtin.generate_moons}
_FILE_READERS = {".npz": read_npz, ".csv": read_csv, ".tsv": read_csv, ".txt": read_csv}
_TFDS_ALIASES = {
    "cityscapes": "cityscapes",
    "cub": "caltech_birds2011",
    "imagenet": "imagenet2012",
    "svhn": "svhn_cropped",
}
# Horizontal flips are a default only for these: they harm digits, text and some medical images.
_TFDS_NATURAL_IMAGES = re.compile(
    r"cifar10.*|imagenet.*|imagewang|caltech101|caltech_birds.*|cars196|cityscapes|cats_vs_dogs"
    r"|food101|i_naturalist.*|oxford_flowers102|oxford_iiit_pet|places365_small|stanford_dogs"
    r"|stl10|sun397|tf_flowers"
)
_TFDS_NAME = re.compile(r"(?P<name>[a-z][a-z0-9_]*)(/[\w=-]+)?(:[\d.*]+)?")
_USAGE = (
    "Data is digits, moons, a tensorflow-datasets name, an .npz file, a CSV of paths and labels, "
    f"or a directory:\n{image_folder.DIRECTORY_LAYOUTS}"
)


def find_source(spec: str | os.PathLike[str], context: ReaderContext | None = None) -> Source:
    """Reads the data that `spec` names. An existing path takes precedence over a data set name."""
    text = os.fspath(spec)
    if not text:
        raise ValueError(f"No data was named. {_USAGE}")
    path = Path(text).expanduser()
    context = context or ReaderContext()
    if path.is_dir():
        context.root = Path(os.path.abspath(path))  # noqa: PTH100  Keeps link names.
        context.is_directory = True
        return _read_directory(context.root, context)
    if path.exists():
        if path.suffix.lower() not in _FILE_READERS:
            raise ValueError(f"Cannot read {path} as data. {_USAGE}")
        context.root = path.parent
        return _FILE_READERS[path.suffix.lower()](path, context)
    name = re.sub(r"^cifar-", "cifar", text.lower())
    if name in _BUILTIN_READERS:
        return _set_published(_BUILTIN_READERS[name]())
    layout = ""
    if name in benchmarks.BENCHMARK_LAYOUTS:
        layout = f"Pass its directory. {benchmarks.BENCHMARK_LAYOUTS[name]}"
    if layout and name not in _TFDS_ALIASES:
        raise FileNotFoundError(f"{text} cannot be downloaded automatically. {layout}")
    name = _TFDS_ALIASES.get(name, name)
    match = _TFDS_NAME.fullmatch(name)
    tfds_names = _list_tfds_names() if match and not Path(path.parts[0]).exists() else []
    if not match or match["name"] not in tfds_names:
        raise FileNotFoundError(
            f"There is no data at {text}.{_format_suggestions(path, tfds_names)} {_USAGE}"
        )

    from fvr_keras.data.readers.tfds import read_tfds_by_name

    try:
        return _mark_tfds_source(read_tfds_by_name(name))
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{error}\n{layout}".strip()) from error


def _read_directory(root: Path, context: ReaderContext) -> Source:
    if (root / "dataset_info.json").exists() and (root / "features.json").exists():
        from fvr_keras.data.readers.tfds import read_tfds_directory

        return _mark_tfds_source(read_tfds_directory(root))
    if source := benchmarks.read_benchmark(root):
        return _set_published(source)
    images, children = list_directory(root)
    if len(children) > 1:
        children = [child for child in children if any(iter_image_paths(child))]
    has_images = len(images) > image_folder.MAX_PREVIEW_IMAGES
    if not has_images and len(children) == 1 and _is_wrapper(children[0]):
        return _read_directory(children[0], context)
    return image_folder.read_image_folder(root, context)


def _set_published(source: Source) -> Source:
    return dataclasses.replace(source, is_published=True)


def _mark_tfds_source(source: Source) -> Source:
    is_natural = bool(_TFDS_NATURAL_IMAGES.fullmatch(source.name))
    return dataclasses.replace(source, is_published=True, has_natural_images=is_natural)


def _is_wrapper(directory: Path) -> bool:
    """Returns whether `directory` only wraps the data, as after extracting an archive."""
    images, children = list_directory(directory)
    has_only_directories = len(children) > 0 and len(images) <= image_folder.MAX_PREVIEW_IMAGES
    return has_only_directories and not (
        name_patterns.parse_split_name(directory.name) or directory.is_symlink()
    )


def _list_tfds_names() -> list[str]:
    import tensorflow_datasets as tfds

    # Listing community data sets would access the network.
    return tfds.list_builders(with_community_datasets=False)


def _format_suggestions(path: Path, tfds_names: list[str]) -> str:
    while not path.parent.exists():
        path = path.parent
    options = {child.name: str(child) for child in path.parent.glob("*")}
    if len(path.parts) == 1:
        names = (*_BUILTIN_READERS, *_TFDS_ALIASES, *benchmarks.BENCHMARK_LAYOUTS, *tfds_names)
        options |= {name: name for name in names}
    matches = difflib.get_close_matches(path.name, options)
    return f" Did you mean {format_items([options[name] for name in matches])}?" if matches else ""
