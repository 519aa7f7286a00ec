"""Output for terminals and spreadsheets, in which users' text stays text."""

import io
import re

from rich import box
from rich.console import Console
from rich.table import Table


def plain_console(stderr: bool = False, file: io.StringIO | None = None) -> Console:
    """Markup is off, so that users' text stays text."""
    console = Console(
        markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=stderr, file=file
    )
    if not console.is_terminal:
        console.width = 200
    return console


def print_table(console: Console, rows: list[list[str]], numbers: bool = True) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=console.width < 100)
    for position, title in enumerate(rows[0]):
        table.add_column(
            title, justify="right" if numbers and position else "left", overflow="fold"
        )
    for row in rows[1:]:
        table.add_row(*row)
    console.print(table, soft_wrap=False)


def spreadsheet_text(text: str) -> str:
    """A leading quote keeps a spreadsheet from running a CSV cell as a formula."""
    is_formula = text.startswith(tuple("=+-@\t\r")) and not re.fullmatch(r"[+-][0-9.]+", text)
    return f"'{text}" if is_formula else text
