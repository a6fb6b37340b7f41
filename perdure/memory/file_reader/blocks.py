"""Writes anydoc's model of a document as Markdown.

Its own Markdown has bold, italics and backslashes, which break up the phrases that people search for.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from anydoc import Block, Document, Inline, List, Table

from perdure.memory.file_reader.tables import markdown_table

_FIGURE = re.compile(r"(?!(?:19|20)\d\d$)\W{0,3}\d[\d\W]*")
_ROMAN = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40}
_ROMAN |= {"x": 10, "ix": 9, "v": 5, "iv": 4, "i": 1}


def markdown_of(document: Document) -> str:
    notes = [f"[^{note.id}]: {text}" for note in document.notes if (text := _blocks(note.blocks))]
    return "\n\n".join([_blocks(document.blocks), *notes])


def _blocks(blocks: Iterable[Block], between: str = "\n\n") -> str:
    return between.join(filter(None, map(_block, blocks)))


def _block(block: Block) -> str:
    if block.table:
        return "\n\n".join(_tables(block.table))
    if block.list:
        return "\n".join(_items(block.list))
    match block.kind:
        case "heading":
            return f"{'#' * (block.level or 1)} {_inlines(block.content)}"
        case "block_quote":
            return "> " + _blocks(block.blocks or ()).replace("\n", "\n> ")
        case "code_block":
            return f"```\n{block.text}\n```"
        case "math":
            return f"$${block.text}$$"
        case "rule":
            return "---"
    return _inlines(block.content)


def _inlines(inlines: Iterable[Inline] | None) -> str:
    return "".join(map(_inline, inlines or ()))


def _inline(inline: Inline) -> str:
    match inline.kind:
        case "link":
            text, target = _inlines(inline.content), inline.target
            return (
                f"[{text}]({target.value})" if target and target.kind == "external" and target.value != text else text
            )
        case "image":
            return f"[Image: {inline.alt}]" if inline.alt else "[Image]"
        case "note_ref":
            return f"[^{inline.note_id}]"
        case "line_break":
            return "\n"
        case "math":
            return f"${inline.text}$"
        case "checkbox":
            return "[x]" if inline.checked else "[ ]"
    return f"~~{inline.text}~~" if inline.style and inline.style.strike else inline.text or ""


def _items(items: List) -> Iterator[str]:
    for number, item in enumerate(items.items, items.start):
        label = item.marker_label or _label(items.marker, number)
        yield f"{label} " + _blocks(item.blocks, "\n").replace("\n", "\n  ")


def _label(marker: str, number: int) -> str:
    if marker == "bullet":
        return "-"
    label = str(number)
    if marker.endswith("alpha") and 0 < number < 1000:
        label = chr(ord("a") + (number - 1) % 26) * ((number - 1) // 26 + 1)
    elif marker.endswith("roman") and 0 < number < 4000:
        label = ""
        for letters, value in _ROMAN.items():
            times, number = divmod(number, value)
            label += letters * times
    return f"{label.upper() if marker.startswith('upper') else label}."


def _tables(table: Table) -> Iterator[str]:
    """An empty row may end a table, and no row must stand under another table's header."""
    if table.kind == "layout":
        yield from filter(None, (_blocks(slot.cell.blocks) for row in table.grid for slot in row if slot.cell))
        return
    every = _rows(table)
    left = min((column for row in every for column, cell in enumerate(row) if cell), default=0)
    parts: list[tuple[list[str], list[list[str]]]] = []  # Each one's titles, and its rows.
    for is_filled, group in groupby((row[left:] for row in every), any):
        if not is_filled:
            continue
        rows = list(group)
        titles = next((at for at, row in enumerate(rows) if any(row[1:])), 0 if rows[1:] else 1)
        if parts and not titles and _goes_on(parts[-1][1], rows[0]):
            parts[-1][1].extend(rows)
        else:
            parts.append(([row[0] for row in rows[:titles]], rows[titles:]))
    for above, rows in parts:
        width = max((column for row in rows for column, cell in enumerate(row, 1) if cell), default=0)
        yield "\n".join([*above, *markdown_table([row[:width] for row in rows])])


def _goes_on(table: list[list[str]], row: list[str]) -> bool:
    """Whether a row after a gap is more of a table. A header has no figures but years, or is like the last header."""
    if not table or any(cell and cell == name for cell, name in zip(row, table[0], strict=True)):
        return False
    return any(_FIGURE.fullmatch(cell) for cell in row)


def _rows(table: Table) -> Sequence[list[str]]:
    """Repeats a cell in each row that it spans, since Markdown cannot merge them."""
    grid = table.grid
    rows, width = list[list[str]](), max(map(len, grid), default=0)
    for slots in grid:
        row = [""] * width
        for column, slot in enumerate(slots):
            if slot.cell:
                row[column] = _blocks(slot.cell.blocks, " ").strip()
            elif slot.origin_col == column and slot.origin_row is not None:
                row[column] = rows[slot.origin_row][column]
        rows.append(row)
    return rows
