"""Downloads keras-hub presets and reads their input normalization."""

import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from fvr_keras.internal.optional_imports import import_optional
from fvr_keras.models.network import Statistics

PINNED_REVISIONS = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "timm/resnet50.tv_in1k": "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
}
_FILE_PATTERNS = ["*.json", "model*.safetensors", "*.weights.h5"]
_IMAGENET_STATISTICS = ((123.675, 116.28, 103.53), np.square((58.395, 57.12, 57.375)))
_DEFAULT_STATISTICS: dict[str, Statistics] = {"ViTBackbone": (127.5, 127.5**2)}


def download_preset(preset: str) -> str:
    """Returns the cache directory of `hf://OWNER/NAME[@REVISION]`, and other presets unchanged.

    Makes no network request if the revision is cached.

    Raises:
        ConnectionError: If the revision is not cached and the hub is unreachable.
        OSError: If the hub responds with an error status.
    """
    if not preset.startswith("hf://"):
        return preset
    hub = import_optional("huggingface_hub", "vision")
    errors = import_optional("huggingface_hub.errors", "vision")
    repo_id, _, revision = preset.removeprefix("hf://").partition("@")
    arguments = {"repo_id": repo_id, "revision": revision or PINNED_REVISIONS.get(repo_id)}
    try:
        # Without a cached file listing, snapshot_download would accept a partial snapshot.
        hub.get_cached_repo_tree(**arguments)
        return hub.snapshot_download(
            **arguments, allow_patterns=_FILE_PATTERNS, local_files_only=True
        )
    except errors.CachedRepoTreeNotFoundError, errors.LocalEntryNotFoundError:
        pass
    try:
        return hub.snapshot_download(**arguments, allow_patterns=_FILE_PATTERNS)
    except errors.LocalEntryNotFoundError as error:
        # huggingface_hub also reports HTTP error statuses as connection failures.
        cause = error.__cause__ or error
        error_class = OSError if isinstance(cause, errors.HfHubHTTPError) else ConnectionError
        raise error_class(
            f"Cannot download {preset}: {type(cause).__name__}: {cause}\n"
            "To train from scratch instead, pass --weights none."
        ) from error


def read_normalization(preset: str, converter: Any, backbone_class_name: str) -> Statistics:
    """Returns the RGB mean and variance that a preset expects, for pixels from 0 to 255.

    Args:
        preset: The result of `download_preset`.
        converter: The preset's `ImageConverter`. keras-hub has none for transformers checkpoints.
        backbone_class_name: Selects the default for a preset that specifies no normalization.
    """
    if (config_path := Path(preset, "preprocessor_config.json")).is_file():
        config = json.loads(config_path.read_text(encoding="utf-8"))
        scale = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
        if not config.get("do_normalize", True):
            return 0.0, scale**-2.0
        return np.divide(config["image_mean"], scale), np.divide(config["image_std"], scale) ** 2
    if converter is not None:
        scale = np.asarray(1.0 if converter.scale is None else converter.scale)
        offset = np.asarray(0.0 if converter.offset is None else converter.offset)
        return -offset / scale, scale**-2.0
    mean, variance = _DEFAULT_STATISTICS.get(backbone_class_name, _IMAGENET_STATISTICS)
    warnings.warn(
        f"The preset {preset} has no preprocessor_config.json or image converter. "
        f"Normalizing with mean={mean!s} and std={np.sqrt(variance)}.",
        stacklevel=2,
    )
    return mean, variance
