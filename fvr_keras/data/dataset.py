"""The `Split` and `Dataset` containers that every reader produces."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol, Self

import numpy as np

from fvr_keras.data.decoding import Decoding
from fvr_keras.data.tasks import CLASSIFICATION, SEGMENTATION, Task
from fvr_keras.internal.constants import MAX_SMALL_IMAGE_SIDE

_MAX_UNAUGMENTED_SIDE = 8


class RowArray(Protocol):
    """A NumPy array, or an object that is indexed like one and loads rows on demand."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: Any, /) -> np.ndarray: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """The examples at `rows` of `inputs` and `targets`.

    Inputs are raw pixels (n, height, width, channels) from 0 to 255, or float32 vectors. Targets
    are class ids (n,) or masks (n, height, width). The optional attributes are indexed by row too.

    Attributes:
        names: The file path of each example.
        keys: The content hash of each example.
        groups: A group id. Examples of one group are never divided between splits.
        thumbnails: The `near_duplicates.create_thumbnail` of each example.
    """

    inputs: RowArray
    targets: RowArray
    rows: np.ndarray
    names: Sequence[str] | None = None
    keys: np.ndarray | None = None
    groups: np.ndarray | None = None
    thumbnails: np.ndarray | None = None

    @classmethod
    def whole(cls, inputs: RowArray, targets: RowArray, **row_attributes: Any) -> Self:
        return cls(inputs, targets, np.arange(inputs.shape[0]), **row_attributes)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def task(self) -> Task:
        return SEGMENTATION if len(self.targets.shape) == 3 else CLASSIFICATION

    @property
    def labels(self) -> np.ndarray:
        """The class id of each example of a classification split."""
        return self.targets[self.rows]

    def get_example_name(self, position: int) -> str:
        row = self.rows[position]
        return self.names[row] if self.names else f"row {row}"

    def read(self, positions: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
        """Returns inputs and targets as they are evaluated. Thread-safe."""
        rows = self.rows[positions]
        return self.inputs[rows], self.targets[rows]

    def subset(self, positions: np.ndarray | slice) -> Self:
        return dataclasses.replace(self, rows=self.rows[positions])

    def sample(self, count: int | None) -> Self:
        """Returns at most `count` random examples, the same ones on every call."""
        return self.subset(np.sort(np.random.default_rng(0).permutation(len(self))[:count]))


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """The splits, class names and pixel decoding of a data set."""

    name: str
    class_names: tuple[str, ...]
    train: Split
    test: Split
    validation: Split | None = None
    has_random_test_split: bool = False
    """Whether the source had no test split, so that `test` is a held-out fifth."""
    decoding: Decoding = dataclasses.field(default_factory=Decoding)
    has_natural_images: bool = False
    """Whether this is a known data set of natural images, whose labels survive a flip."""

    @property
    def augmentation(self) -> tuple[str, ...]:
        """The default augmentation steps."""
        size = self.input_shape[:2]
        if len(size) == 1 or min(size) <= _MAX_UNAUGMENTED_SIDE:
            return ()
        is_resized = self.task.has_masks or max(size) > MAX_SMALL_IMAGE_SIDE
        crop = "resized_crop" if is_resized else "crop"
        return (crop, "flip") if self.has_natural_images else (crop,)

    @property
    def splits(self) -> dict[str, Split]:
        splits = {"train": self.train, "validation": self.validation, "test": self.test}
        return {name: split for name, split in splits.items() if split is not None}

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(self.train.inputs.shape[1:])

    @property
    def num_classes(self) -> int:
        return len(self.class_names)

    @property
    def task(self) -> Task:
        return self.train.task
