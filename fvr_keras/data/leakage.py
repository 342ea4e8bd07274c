"""Prevents leakage of held-out examples into training."""

import itertools
import logging
from collections.abc import Mapping

import numpy as np

from fvr_keras.data.dataset import Split
from fvr_keras.data.near_duplicates import cluster_near_duplicates
from fvr_keras.data.source import format_items

_SPLIT_PRIORITY = ("test", "validation", "train")


def remove_cross_split_duplicates(splits: Mapping[str, Split], name: str) -> dict[str, Split]:
    """Removes test examples from the other splits, and validation examples from training."""
    kept = {key: splits[key] for key in _SPLIT_PRIORITY if key in splits}
    for held_out, other in itertools.combinations(list(kept), 2):
        split = kept[other]
        is_duplicate = np.isin(get_content_hashes(split), get_content_hashes(kept[held_out]))
        if split.thumbnails is not None:
            # A copy of a removed image can have that image's hash as its group id.
            is_duplicate |= np.isin(get_group_ids(split), get_content_hashes(kept[held_out]))
            is_duplicate |= _find_near_duplicates(split, get_thumbnails(kept[held_out]))
        if other == "train" and is_duplicate.mean() > 0.5:
            raise ValueError(
                f"{is_duplicate.sum():,} of the {len(split):,} training examples of {name} are in "
                f"the {held_out} split too, such as {_format_first_example(split, is_duplicate)}. "
                "Remove the copies, or remove that split to have one drawn."
            )
        if is_duplicate.any():
            count, example = is_duplicate.sum(), _format_first_example(split, is_duplicate)
            message = "Removed from the %s split as copies of %s examples: %d, such as %s"
            logging.getLogger(__name__).warning(message, other, held_out, count, example)
        kept[other] = split = split.subset(~is_duplicate)
        if (is_shared := np.isin(get_group_ids(split), get_group_ids(kept[held_out]))).any():
            raise ValueError(
                f"A group must be in one split, but {_format_first_example(split, is_shared)} of "
                f"the {other} split has its group in the {held_out} split too. Move it, or remove "
                "the splits to have them drawn by group. If it is no group, pass --group-column "
                "none."
            )
    return {name: split for name, split in kept.items() if len(split)}


def exclude_seen_examples(
    split: Split, seen_hashes: np.ndarray, seen_thumbnails: np.ndarray | None = None
) -> Split:
    """Removes examples whose hash or group id is in `seen_hashes`, and copies of seen photos."""
    is_seen = np.isin(get_content_hashes(split), seen_hashes)
    if seen_thumbnails is not None:
        is_seen |= _find_near_duplicates(split, seen_thumbnails)
    return split.subset(~is_seen & ~np.isin(get_group_ids(split), seen_hashes))


def _find_near_duplicates(split: Split, thumbnails: np.ndarray) -> np.ndarray:
    """Returns a mask of the examples that are copies of a photo in `thumbnails`."""
    cluster_ids = cluster_near_duplicates(np.concatenate([get_thumbnails(split), thumbnails]))
    return np.isin(cluster_ids[: len(split)], cluster_ids[len(split) :])


def get_thumbnails(split: Split) -> np.ndarray:
    return np.zeros(len(split), "S1") if split.thumbnails is None else split.thumbnails[split.rows]


def get_content_hashes(split: Split) -> np.ndarray:
    return np.zeros(0, np.uint64) if split.keys is None else split.keys[split.rows]


def get_group_ids(split: Split) -> np.ndarray:
    return get_content_hashes(split) if split.groups is None else split.groups[split.rows]


def _format_first_example(split: Split, mask: np.ndarray) -> str:
    return format_items([split.get_example_name(int(mask.argmax()))])
