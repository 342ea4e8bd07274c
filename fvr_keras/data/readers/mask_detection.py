"""Keeps segmentation masks from being read as classification examples."""

import collections
import contextlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fvr_keras.data.decoding import DECODING_ERRORS, open_image, to_pixel_array
from fvr_keras.data.readers.context import DISABLED, ReaderContext
from fvr_keras.data.readers.labels import Example
from fvr_keras.data.readers.name_patterns import contains_mask_word, strip_mask_words

_SAMPLE_SIZE = 5
_MAX_MASK_VALUES, _MIN_COVERAGE = 32, 0.9


def has_few_values(paths: Sequence[Path]) -> bool:
    """Returns whether 32 values cover 90% of the pixels of each of the first files, as in masks."""
    for path in paths[:_SAMPLE_SIZE]:
        with contextlib.suppress(*DECODING_ERRORS):  # The scan reports these.
            pixels = to_pixel_array(open_image(path.read_bytes()))
            pixels = pixels[:: max(len(pixels) // 64, 1)]
            _, counts = np.unique(pixels @ 257.0 ** np.arange(pixels.shape[-1]), return_counts=True)
            if np.sort(counts)[-_MAX_MASK_VALUES:].sum() < _MIN_COVERAGE * counts.sum():
                return False
    return True


def exclude_masks(examples: Sequence[Example], context: ReaderContext) -> Sequence[Example]:
    """Removes masks such as 1_mask.png beside 1.png, and raises if a whole class is masks."""
    if context.masks_directory == DISABLED:
        return examples
    groups, paths_by_stem = collections.defaultdict(list), collections.defaultdict(list)
    for path, label, _ in examples:
        has_mask_name = contains_mask_word(f"{path.parent.name} {path.stem}")
        groups[label, has_mask_name, path.suffix.lower()].append(path)
        paths_by_stem[strip_mask_words(path.stem)].append(path)
    labels_with_images = {label for label, has_mask_name, _ in groups if not has_mask_name}
    masks: set[Path] = set()
    for (label, has_mask_name, suffix), paths in groups.items():
        if suffix in (".jpg", ".jpeg") and not has_mask_name:
            continue
        namesakes = [
            paths_by_stem[strip_mask_words(path.stem)][:_SAMPLE_SIZE]
            for path in paths[:_SAMPLE_SIZE]
        ]
        images = sorted(set().union(*namesakes).difference(paths))
        if not images or not has_few_values(paths) or has_few_values(images):
            continue
        if has_mask_name and label in labels_with_images:
            masks.update(paths)
        elif context.is_strict:
            raise ValueError(
                f"The files in {paths[0].parent} look like the masks of other images, not like "
                f"examples of {label!r}. To segment, pass that directory as --masks-directory. If "
                "they are examples, pass --masks-directory none."
            )
    return [example for example in examples if example.path not in masks]
