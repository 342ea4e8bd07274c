"""The `Source` that readers return, and the text and error helpers that they share."""

import dataclasses
import io
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import charset_normalizer

from fvr_keras.data.dataset import Split

MAX_CLASSES = 100_000
DIGIT_NAMES = tuple("0123456789")
# Bytes of a file name that are not UTF-8 reach Python as surrogates.
_ONE_LINE = re.compile(r"[^\r\n\ud800-\udfff]+")
_MAX_LISTED_PROBLEMS = 30
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """Unconverted data. `splits` is keyed by train, validation or test; unsplit data is train."""

    name: str
    class_names: tuple[str, ...]
    splits: Mapping[str, Split]
    is_published: bool = False
    """Whether the splits are a benchmark's, which are kept unchanged for comparable scores."""
    has_natural_images: bool = False

    def __post_init__(self) -> None:
        if len(self.class_names) > MAX_CLASSES:
            raise ValueError(
                f"Data may have at most {MAX_CLASSES:,} classes. {self.name} has "
                f"{len(self.class_names):,}."
            )
        if repeated := [name for name, count in Counter(self.class_names).items() if count > 1]:
            raise ValueError(
                f"Class names must differ. {self.name} repeats {format_items(repeated)}."
            )
        if invalid := [name for name in self.class_names if not _ONE_LINE.fullmatch(name)]:
            raise ValueError(
                f"A class name must be one line of UTF-8 text. {self.name} has "
                f"{format_items(invalid)}."
            )


def read_lines(path: Path) -> list[str]:
    """Returns the lines of a text file, including line endings."""
    matches = charset_normalizer.from_path(path, cp_isolation=_ENCODINGS, threshold=10)
    # The library can rank Windows-1252 above valid UTF-8 that mixes scripts.
    text = min(matches, key=lambda match: "utf_8" not in match.could_be_from_charset, default=None)
    if text is None:
        raise ValueError(f"{path} must be text in UTF-8, UTF-16 or Windows-1252.")
    return list(io.StringIO(str(text), newline=""))


def raise_if_invalid(problems: Sequence[str], rule: str) -> None:
    """Raises one `ValueError` that states `rule` and lists `problems`, if there are any."""
    if not problems:
        return
    lines = [f"{rule} Found {len(problems):,} to fix:", *problems[:_MAX_LISTED_PROBLEMS]]
    if len(problems) > _MAX_LISTED_PROBLEMS:
        lines.append(f"and {len(problems) - _MAX_LISTED_PROBLEMS:,} more")
    raise ValueError("\n  ".join(lines))


def format_items(items: Sequence[object], limit: int = 10) -> str:
    """Formats the first `limit` items for an error message."""
    more = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(repr(str(item)) for item in items[:limit]) + more


def normalize_class_name(name: str) -> str:
    """Normalizes the case, spacing and leading zeros of a class name."""
    name = re.sub(r"^0+(?=\d+$)", "", " ".join(name.replace("_", " ").split()))
    return name.casefold() if len(name) > 1 else name  # "a" and "A" can be different classes.
