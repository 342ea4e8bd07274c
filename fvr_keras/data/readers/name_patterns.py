"""Recognizes splits, groups and masks in the names of directories, files and columns."""

import re

_SPLIT_NAMES = {
    "train": ("train", "training", "trainval", "trn"),
    "validation": ("val", "valid", "validation", "validate", "dev", "publictest"),
    "test": ("test", "testing", "tst", "privatetest", "holdout", "heldout", "eval", "evaluation"),
}
SPLIT_ALIASES = {name: split_name for split_name, names in _SPLIT_NAMES.items() for name in names}
"""Maps each common split name to train, validation or test."""

_SPLIT_NAME_PATTERN = re.compile(r"(?P<name>[a-z]+?)(set|data|split)?")
_SPLIT_COLUMN_PATTERN = re.compile(r"(data|cv)?(split|partition|k?fold|subset|set)s?(name|id|\d*)")
_GROUP_COLUMN_PATTERN = re.compile(
    r"(group|subject|patient|participant|person|individual|speaker|writer|user|lesion|case|study"
    r"|session|video|specimen|slide)s?(id|ids|name|no|number)?"
)
_MASK_WORDS = frozenset(
    word
    for words in (
        "mask masks label labels annotation annotations annot ann gt truth groundtruth",
        "seg segs segmentation segmentations segmented trimap trimaps",
    )
    for word in words.split()
)


def normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def split_words(name: str) -> list[str]:
    """Divides "TrainSet_2" into train, set and 2, and "trainannot" into train and annot."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).lower()
    spaced = re.sub(r"(?<=[a-z])(annot|masks?|labels|images)\b", r" \1", spaced)
    return re.findall(r"[^\W\d_]+|\d+", spaced)


def parse_split_name(name: str) -> str | None:
    """Returns the split that a whole name such as "Train", "test_set" or "hold-out" denotes."""
    match = _SPLIT_NAME_PATTERN.fullmatch(normalize_name(name))
    return SPLIT_ALIASES.get(match["name"]) if match else None


def search_split_name(name: str) -> str | None:
    """Returns the split in a name such as "seg_train" or "is_valid", if there is exactly one."""
    if split_name := parse_split_name(name):
        return split_name
    split_names = set(map(parse_split_name, split_words(name))) - {None}
    return split_names.pop() if len(split_names) == 1 else None


def strip_split_words(name: str) -> str:
    """Returns the words of `name` that do not denote a split, joined by underscores."""
    return "_".join(word for word in split_words(name) if not parse_split_name(word))


def is_split_column(name: str) -> bool:
    return bool(_SPLIT_COLUMN_PATTERN.fullmatch(normalize_name(name)))


def is_group_column(name: str) -> bool:
    return bool(_GROUP_COLUMN_PATTERN.fullmatch(normalize_name(name)))


def contains_mask_word(name: str) -> bool:
    return not _MASK_WORDS.isdisjoint(split_words(name))


def strip_mask_words(stem: str) -> str:
    """Returns what the names of an image and its mask have in common."""
    kept = [word for word in split_words(stem) if word not in (*_MASK_WORDS, "img", "image")]
    return " ".join(kept)
