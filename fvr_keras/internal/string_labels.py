"""Encodes string labels as the targets that a model's loss expects."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from fvr_keras.internal import outputs

_ONE_HOT_LOSSES = ("categorical", "cce", "kl")


@dataclasses.dataclass(frozen=True)
class LabelEncoder:
    """Maps `class_names` to class IDs, or to one-hot rows.

    Attributes:
        class_count: The number of classes that the model predicts. Some may have no name.
    """

    class_names: list[str]
    class_count: int
    is_one_hot: bool

    @classmethod
    def from_loss(cls, class_names: list[str], loss_name: str, units: int | None) -> LabelEncoder:
        """Returns the encoder for an output with `units` units. None means unknown."""
        if outputs.is_regression(loss_name) and units == 1 and len(class_names) > 2:
            raise ValueError(
                f"The loss {loss_name} needs numeric targets. Received strings: {class_names[:5]}"
            )
        if units is not None and len(class_names) > max(units, 2):
            raise ValueError(
                f"The model has outputs for {max(units, 2)} classes. Received "
                f"{len(class_names)} distinct labels: {class_names[:20]}"
            )
        is_elementwise = loss_name.startswith(("binary", "bce")) or outputs.is_regression(loss_name)
        is_one_hot = loss_name.startswith(_ONE_HOT_LOSSES) or (is_elementwise and (units or 1) > 1)
        return cls(class_names, max(units or len(class_names), 2), is_one_hot)

    def get_class_id(self, label: Any) -> Any:
        """Returns the ID of a class name. Any other value is returned unchanged."""
        return self.class_names.index(label) if label in self.class_names else label

    def encode_labels(self, labels: np.ndarray, name: str) -> np.ndarray:
        """Encodes an object array. `name` names the split."""
        distinct, indices = np.unique(_decode_labels(labels, name), return_inverse=True)
        class_ids = {class_name: index for index, class_name in enumerate(self.class_names)}
        if unknown := [label for label in distinct if label not in class_ids]:
            raise ValueError(
                f"The {name} labels must be among the classes {self.class_names[:20]}. "
                f"Received: {unknown[:20]}"
            )
        encoded = np.array([class_ids[label] for label in distinct])[indices].reshape(labels.shape)
        if not self.is_one_hot:
            return encoded
        encoded = encoded[..., 0] if labels.ndim > 1 and labels.shape[-1] == 1 else encoded
        return (encoded[..., None] == np.arange(self.class_count)).astype(keras.config.floatx())


def get_unit_count(output_shape: Sequence[int]) -> int:
    return output_shape[-1] if len(output_shape) > 1 else 1


def list_class_names(labels: np.ndarray, source: Any, units: int | None, name: str) -> list[str]:
    """Returns the distinct `labels` in sorted order, or in the category order of their `source`.

    A category without examples is a class only if the model has an output for every category.
    """
    observed = set(_decode_labels(labels, name))
    categories = list(getattr(getattr(source, "dtype", None), "categories", ()))
    if units is not None and len(categories) == max(units, 2):
        return categories
    return [category for category in categories if category in observed] or sorted(observed)


def _decode_labels(labels: np.ndarray, name: str) -> np.ndarray:
    if missing := [index for index, label in enumerate(labels.flat) if label is None]:
        row = missing[0] * len(labels) // labels.size
        raise ValueError(
            f"The {name} data must have no missing labels. "
            f"Received: {len(missing)}, the first in row {row}"
        )
    decoded = [label.decode() if isinstance(label, bytes) else str(label) for label in labels.flat]
    return np.array(decoded, object)
