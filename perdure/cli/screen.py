"""Printing. Text from users and models is shown as text: never as markup, never as terminal commands."""

import json
import re
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table

if TYPE_CHECKING:
    from rich.progress import Progress

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
_err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(text: object) -> str:
    return _CONTROL.sub("", str(text))


def say(text: object = "", style: str | None = None, end: str = "\n") -> None:
    out.print(plain(text), style=style, end=end)


def aside(text: object, style: str = "dim") -> None:
    _err.print(plain(text), style=style)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(headers: list[str], rows: list[list[object]]) -> None:
    table = Table(*headers, box=None, pad_edge=False, show_header=any(headers))
    for row in rows:
        table.add_row(*(plain("" if cell is None else cell) for cell in row))
    # As wide as its content, so that an id is never cut.
    Console(markup=False, highlight=False, emoji=False, width=1000).print(table)


def print_unified(diff: str) -> None:
    for line in diff.splitlines():
        say(line, {"+": "green", "-": "red", "@": "dim"}.get(line[:1]))


def progress_bars() -> "Progress":
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    return Progress(*columns, console=_err)


def when(timestamp: str | None, otherwise: str = "never") -> str:
    return f"{datetime.fromisoformat(timestamp).astimezone(UTC):%Y-%m-%d %H:%M} UTC" if timestamp else otherwise


def dollars(cost: float | None) -> str:
    return "unknown" if cost is None else f"${cost:,.{2 if cost >= 1 else 4}f}"
