"""Mixes pairs of examples: BC, BC+, mixup and CutMix."""

from typing import Any

import numpy as np
from keras import ops

from fvr_keras import between_class
from fvr_keras.data.dataset import Split
from fvr_keras.data.transforms.augmentation import Augmentation
from fvr_keras.internal.constants import MIXINGS, MixingMethod, Tensor


def get_mixing_method(name: str, split: Split) -> MixingMethod:
    """Returns the traits of the method `name`, after checking that it supports `split`."""
    if name not in MIXINGS:
        raise ValueError(f"Mixing must be one of {', '.join(MIXINGS)}. Received: {name!r}")
    method, shape = MIXINGS[name], tuple(split.inputs.shape[1:])
    split.task.require_labels(name)
    if (method.removes_image_mean or method.pastes_patch) and len(shape) != 3:
        raise ValueError(f"{name} needs images. Received inputs of shape {shape}")
    return method


class Mixer:
    """Draws partners and ratios for a batch, and mixes it.

    Partners from other classes come from the whole split and are augmented separately. Otherwise
    the batch is paired with a permutation of itself. Ratios are uniform: Beta(1, 1).
    """

    def __init__(
        self,
        method: MixingMethod,
        split: Split,
        num_classes: int,
        augmentation: Augmentation,
        statistics: tuple[np.ndarray, np.ndarray],
    ) -> None:
        self._shape = tuple(split.inputs.shape[1:])
        self._method = method
        self._num_classes = num_classes
        self._augmentation = augmentation
        self._statistics = statistics
        self._partners = (
            between_class.Partners(split.labels) if method.pairs_across_classes else None
        )

    def draw_parameters(self, indices: np.ndarray, rng: np.random.Generator) -> dict[str, Any]:
        """Returns the random mixing parameters of the examples at `indices`."""
        parameters: dict[str, Any] = {"ratios": rng.random(len(indices), "float32")}
        if self._partners:
            partners = self._partners.draw(indices, rng)
            parameters["partners"] = self._augmentation.draw_parameters(partners, rng)
        else:
            parameters["shuffle"] = rng.permutation(len(indices)).astype("int32")
        if self._method.pastes_patch:
            fractions = np.sqrt(1 - parameters["ratios"])
            rows, columns = (_draw_spans(side, fractions, rng) for side in self._shape[:2])
            # A patch can be clipped at the edge, so the targets use the clipped area.
            ratios = (1 - rows.mean(axis=1) * columns.mean(axis=1)).astype("float32")
            parameters |= {"rows": rows, "columns": columns, "ratios": ratios}
        return parameters

    def mix_batch(
        self, inputs: Tensor, labels: Tensor, parameters: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        """Returns mixed inputs and (n, num_classes) targets. Deterministic and traceable."""
        if "partners" in parameters:
            others, other_labels = self._augmentation.apply_transforms(parameters["partners"])
        else:
            others, other_labels = (
                ops.take(x, parameters["shuffle"], axis=0) for x in (inputs, labels)
            )
        inputs, others = ops.cast(inputs, "float32"), ops.cast(others, "float32")
        ratios = parameters["ratios"]
        if self._method.pastes_patch:
            patches = parameters["rows"][:, :, None, None] & parameters["columns"][:, None, :, None]
            inputs = ops.where(patches, others, inputs)
        elif self._method.removes_image_mean:
            inputs = between_class.mix_plus(inputs, others, ratios, *self._statistics)
        else:
            inputs = between_class.mix(inputs, others, ratios)
        targets, other_targets = (
            ops.one_hot(ids, self._num_classes) for ids in (labels, other_labels)
        )
        return inputs, between_class.mix(targets, other_targets, ratios)


def _draw_spans(side: int, fractions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns a mask of a randomly centered interval along `side`, for each length fraction."""
    centers = rng.uniform(0, side, (len(fractions), 1))
    return np.abs(np.arange(side) + 0.5 - centers) < fractions[:, None] * side / 2
