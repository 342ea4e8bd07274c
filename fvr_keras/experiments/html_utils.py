"""Template loading and inline images for the HTML reports."""

import base64
import io
import warnings
from pathlib import PurePath

import jinja2
import matplotlib
import numpy as np
from matplotlib.figure import Figure

from fvr_keras.data.resize import to_pil_image

THUMBNAIL_SIZE = 224
_MAX_PNG_SIZE = 64


def load_template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fvr_keras.experiments"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(name)


def encode_thumbnail(pixels: np.ndarray, max_size: int = THUMBNAIL_SIZE) -> str:
    image = to_pil_image(np.clip(pixels, 0, 255).astype(np.uint8))
    image.thumbnail((max_size, max_size))
    image_format = "png" if max(image.size) <= _MAX_PNG_SIZE else "jpeg"
    image.save(file := io.BytesIO(), image_format, quality=88)
    return to_data_uri(f"image/{image_format}", file)


def shorten_path(path: str) -> str:
    """Returns the last two components of `path`, with "?" for bytes that are not UTF-8."""
    return "/".join(PurePath(path).parts[-2:]).encode(errors="replace").decode()


def encode_svg(figure: Figure) -> str:
    file = io.BytesIO()
    # The browser selects a font for text in any script. The salt makes element IDs deterministic.
    with (
        matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fvr"}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure.savefig(file, format="svg", dpi=170, metadata={"Date": None})
    return to_data_uri("image/svg+xml", file)


def to_data_uri(media_type: str, file: io.BytesIO) -> str:
    return f"data:{media_type};base64,{base64.b64encode(file.getvalue()).decode()}"
