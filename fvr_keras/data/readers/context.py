"""The options of one read, and a record of the files and columns that it used."""

import dataclasses
from collections.abc import Collection
from pathlib import Path

from fvr_keras.data.source import format_items

READER_OPTIONS = ("split_file", "masks_directory", "label_column", "split_column", "group_column")
DISABLED = "none"
"""The option value which states that the data has no such file, directory or column."""


@dataclasses.dataclass(eq=False)
class ReaderContext:
    """Holds the reader options of `load`. Readers fill in the attributes after `is_strict`."""

    split_file: str | None = None
    masks_directory: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    group_column: str | None = None
    is_strict: bool = False
    """Whether to raise if something unread may hold splits or labels."""
    root: Path = Path()
    """The directory that `split_file` and `masks_directory` are relative to."""
    is_directory: bool = False
    read_files: list[Path] = dataclasses.field(default_factory=list)
    read_columns: list[str] = dataclasses.field(default_factory=list)
    unread_columns: list[str] = dataclasses.field(default_factory=list)
    applied_options: set[str] = dataclasses.field(default_factory=set)

    def get_path(self, option: str) -> Path | None:
        """Returns the path that `option` names, relative to `root` or the working directory."""
        if (value := getattr(self, option)) in (None, DISABLED):
            return None
        self.applied_options.add(option)
        path = Path(value).expanduser()
        return (
            path.absolute()
            if path.exists() and not (self.root / path).exists()
            else self.root / path
        )

    def get_column(self, option: str, columns: Collection[str], source: Path) -> str | None:
        """Returns the one of `columns` that `option` names, ignoring case if none is equal."""
        if (value := getattr(self, option)) in (None, DISABLED):
            return None
        self.applied_options.add(option)
        matches = [column for column in columns if column.casefold() == value.casefold()]
        if not matches:
            raise ValueError(
                f"{format_flag(option)} must be an unused column of {source}: one of "
                f"{format_items([*columns]) or 'none'}. Received: {value!r}."
            )
        return value if value in matches else matches[0]

    def raise_if_option_unused(self, spec: object) -> None:
        for option in READER_OPTIONS:
            value = getattr(self, option)
            if value not in (None, DISABLED) and option not in self.applied_options:
                raise ValueError(f"{format_flag(option)} {value} does not apply to {spec}.")


def format_flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"
