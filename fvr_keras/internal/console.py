"""Plain-text tables for terminal output."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    table = Table(*map(sanitize_text, header), box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*map(sanitize_text, row))
    console = Console(markup=False, highlight=False, emoji=False, force_jupyter=False)
    if not console.is_terminal:
        console.width = 1000  # Disables line wrapping in redirected output.
    with console.capture() as captured:
        console.print(table)
    return captured.get().rstrip("\n")


def sanitize_text(text: str) -> str:
    """Escapes non-printable characters, which a terminal would interpret as control sequences."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
