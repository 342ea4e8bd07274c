"""Validates and serializes the metadata that an export stores beside its model."""

import dataclasses
import json
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from fvr_keras.data.pixel_range import PixelRange
from fvr_keras.data.resize import Preprocessing
from fvr_keras.internal import outputs
from fvr_keras.internal.constants import Tensor


@dataclasses.dataclass(frozen=True)
class Metadata:
    """The arguments of `export` that describe a model's inputs and classes."""

    class_names: list[str] | None = None
    label_offsets: list[float] | None = None
    preprocessing: Preprocessing | None = None
    detect_unknown: Callable[[Tensor], dict[str, Tensor]] | None = None

    def check_class_count(self, units: int | None) -> None:
        """Raises ValueError unless there is one name and one offset per class."""
        if self.class_names is not None:
            outputs.check_class_count(self.class_names, units)
        if self.label_offsets is not None and units and len(self.label_offsets) != max(units, 2):
            raise ValueError(
                f"`label_offsets` needs one number for each of the model's {max(units, 2)} "
                f"classes. Received: {len(self.label_offsets)} numbers"
            )

    def get_stored_range(self) -> PixelRange | None:
        """Returns the range of the model's input, or None if that is 0 to 255 or unknown."""
        levels = self.preprocessing.levels if self.preprocessing else None
        return levels if levels and not levels.is_standard else None

    def serialize_entries(self) -> dict[str, str]:
        """Returns the JSON text of each data field that is set, by field name."""
        preprocessing = self.preprocessing
        if preprocessing:
            preprocessing = dataclasses.replace(preprocessing, levels=self.get_stored_range())
        values = {
            "class_names": self.class_names,
            "label_offsets": self.label_offsets,
            "preprocessing": preprocessing and preprocessing.to_json(),
        }
        return {name: json.dumps(value) for name, value in values.items() if value}

    def append_to_archive(self, path: Path) -> None:
        """Adds a JSON file per entry to the zip archive at `path`, or to one appended to it."""
        for name, text in self.serialize_entries().items():
            with zipfile.ZipFile(path, "a") as archive:
                archive.writestr(f"{name}.json", text)


def parse_class_names(class_names: Sequence[str] | None) -> list[str] | None:
    if isinstance(class_names, str):
        raise ValueError(f"`class_names` must be a list of names. Received: {class_names!r}")
    return None if class_names is None else [str(name) for name in class_names]


def parse_label_offsets(label_offsets: ArrayLike | None) -> list[float] | None:
    if label_offsets is None:
        return None
    offsets = np.asarray(label_offsets)
    if offsets.ndim != 1 or offsets.dtype.kind not in "iuf" or not np.isfinite(offsets).all():
        raise ValueError(
            f"`label_offsets` must be a list of finite numbers. Received: {label_offsets!r}"
        )
    return [float(offset) for offset in offsets]
