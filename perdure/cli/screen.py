"""Printing. Text from users and models is shown as text: never as markup, never as terminal commands."""

import json
import re
from typing import Any

from rich.console import Console
from rich.table import Table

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
