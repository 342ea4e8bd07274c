"""Finds image files in directories."""

import os
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from PIL import Image

from fvr_keras.data import decoding

IMAGE_SUFFIXES = frozenset(
    f".{suffix}"
    for suffixes in (
        "jpg jpeg jpe jfif png webp avif heic heif tif tiff bmp gif pbm pgm ppm",
        "jxl jp2 j2k tga exr dcm",  # Unsupported: reported as errors, not skipped.
    )
    for suffix in suffixes.split()
)
_IGNORED_NAMES = frozenset({"__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini"})


def find_images(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Returns the given files, and the images at any depth of the given directories, in order."""
    image_paths: list[Path] = []
    for path in map(Path, paths):
        if not path.exists():
            raise FileNotFoundError(f"There is no image or directory at {path}.")
        images = list(iter_image_paths(path)) if path.is_dir() else [path]
        if not images:
            raise FileNotFoundError(f"There are no images in {path}.")
        image_paths += images
    return image_paths


def iter_image_paths(directory: Path, _ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yields the images at any depth. Follows symbolic links and skips cycles."""
    if (resolved := directory.resolve()) in _ancestors:
        return
    images, directories = list_directory(directory)
    yield from images
    for child in directories:
        yield from iter_image_paths(child, (*_ancestors, resolved))


def list_directory(directory: Path) -> tuple[list[Path], list[Path]]:
    """Returns a directory's sorted images and subdirectories, without hidden and system files."""
    images, directories = [], []
    with os.scandir(directory) as entries:
        for entry in sorted(entries, key=lambda entry: normalize_unicode(entry.name)):
            if is_ignored_file(entry.name):
                continue
            path = directory / entry.name
            if entry.is_dir():
                directories.append(path)
            elif path.suffix.lower() in IMAGE_SUFFIXES or _is_image_candidate(path):
                images.append(path)
    return images, directories


def is_ignored_file(name: str) -> bool:
    return name.startswith(".") or name.lower() in _IGNORED_NAMES


def normalize_unicode(name: str) -> str:
    """Returns the NFC form of `name`. macOS stores file names in NFD."""
    return unicodedata.normalize("NFC", name)


def _is_image_candidate(path: Path) -> bool:
    """Checks the content. A broken link or unreadable file counts, so that it is reported."""
    if not path.is_file():
        return not path.exists()
    try:
        with Image.open(path, formats=decoding.IMAGE_FORMATS):
            return True
    except Image.UnidentifiedImageError:
        return False
    except (*decoding.DECODING_ERRORS, Image.DecompressionBombError):
        return True
