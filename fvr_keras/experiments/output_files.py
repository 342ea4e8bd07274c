"""Recognizes the files that the commands write, so that no other file is overwritten."""

import mmap
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import ExifTags, Image, PngImagePlugin

from fvr_keras.internal import file_io

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FIGURE_MARKER = "fvr_keras figure"
OVERLAY_MARKER = "fvr_keras overlay"
RECIPE_FIGURE_MARKER = "Matplotlib version"  # A recipe also resumes directories of release 0.2.0.
REVIEW_MARKER = '<p class="kicker">Review of a run</p>'
EXPORT_MARKER = "class_names"  # The name of a zip entry, or the key of an ONNX property.

_METADATA_FORMATS = ("png", "pdf", "svg", "eps", "ps")
_EXIF_FORMATS = ("jpg", "jpeg", "webp", "avif", "tif", "tiff")


def check_replaceable(path: Path, marker: str) -> None:
    """Raises `FileExistsError` if `path` is a non-empty file that does not contain `marker`."""
    if not path.is_file() or not path.stat().st_size:
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if content.find(marker.encode()) < 0:
            raise FileExistsError(
                f"{path} exists and is not an earlier output of this command. "
                "Choose another path, or delete the file."
            )


def save_marked_overlay(image: Image.Image, path: Path) -> None:
    """Writes `image` atomically as a PNG file, with `OVERLAY_MARKER` in its metadata."""
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Software", OVERLAY_MARKER)
    with file_io.replace_atomically(path) as temporary_path:
        image.save(temporary_path, "png", pnginfo=metadata, compress_level=1)


def save_marked_figure(figure: Figure, path: Path) -> None:
    """Writes `figure` atomically, with `FIGURE_MARKER` in the file's metadata."""
    image_format = path.suffix[1:].lower() or "png"
    options: dict[str, Any] = {}
    if image_format in _METADATA_FORMATS:
        options["metadata"] = {"Creator": FIGURE_MARKER}
    elif image_format in _EXIF_FORMATS:
        exif = Image.Exif()
        exif[ExifTags.Base.Software] = FIGURE_MARKER
        options["pil_kwargs"] = {"exif": exif}
    with file_io.replace_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=150, format=image_format, **options)
