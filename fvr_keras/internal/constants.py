"""Constants and types shared between packages. Imports neither Keras nor NumPy."""

from typing import Any, Literal, NamedTuple

Tensor = Any  # A tensor of any Keras backend.

MAX_SMALL_IMAGE_SIDE = 64
"""Images up to this size are not cropped, and use the CIFAR variant of a network."""

FOLD_COUNT = 5
"""The number of folds for data without a test split. Each seed tests on the next fold."""

MIN_SELECTION_EXAMPLES = 20
"""The minimum number of held-out examples for selecting gamma or fitting a temperature."""

DINOV2, DINOV2_PRESET = "dinov2_small", "hf://facebook/dinov2-small"
"""The name and the preset of the default pretrained model for natural images."""

MIN_INFERENCE_BATCH_SIZE = 2
"""With oneDNN, TensorFlow convolves a batch of one about 200 times slower than a batch of two."""

KERAS_DEFAULT_BATCH_SIZE = 32
"""The batch size that `fit` uses when `batch_size` is None."""

Mixing = Literal["bc", "bc_plus", "mixup", "cutmix"]


class MixingMethod(NamedTuple):
    """The properties of a method that trains on blends of two examples.

    Attributes:
        pairs_across_classes: Whether the second example comes from another class of the whole
            split, rather than from a shuffle of the batch.
        removes_image_mean: Whether each image's scalar mean is subtracted, also at inference.
        pastes_patch: Whether a rectangle is pasted, rather than all pixels interpolated.
    """

    pairs_across_classes: bool = False
    removes_image_mean: bool = False
    pastes_patch: bool = False


MIXINGS: dict[Mixing, MixingMethod] = {
    "bc": MixingMethod(pairs_across_classes=True),
    "bc_plus": MixingMethod(pairs_across_classes=True, removes_image_mean=True),
    "mixup": MixingMethod(),
    "cutmix": MixingMethod(pastes_patch=True),
}
