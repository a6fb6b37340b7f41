"""Finds the names of a table's columns, and writes tables as Markdown."""

import csv
import re
from collections.abc import Iterator, Sequence
from statistics import multimode

HEADER_WITHIN = 40  # A table's first rows, among which its header is looked for.
_HEADER_CHARS = 2_000
_DELIMITERS = "\t;|,"  # The comma loses a tie, since it is also in sentences and numbers.
_RULE = re.compile(r"\|(?: *:?-+:? *\|)+ *")


def _header_index(rows: Sequence[Sequence[str]]) -> int:
    """Which row names the columns: the first that reaches as far right as most do. A title stops short of that."""
    reaches = [max((end for end, cell in enumerate(row, 1) if cell.strip()), default=0) for row in rows]
    filled = [reach for reach in reaches if reach]
    wide = [reach for reach in filled if reach > 1]
    usual = max(multimode(wide or filled), default=0)
    # In a list with a stray note beside it, the one wide row is no header.
    least = usual if len(wide) > 1 else min(usual, 1)
    return next((index for index, reach in enumerate(reaches) if reach >= least), 0)


def csv_header(lines: Sequence[str]) -> tuple[str, int]:
    """The header among a CSV's first lines, and the number of the line that it ends on."""
    records = max((_records(lines, each) for each in _DELIMITERS), key=lambda found: sum(len(r) > 1 for r, _ in found))
    if not records:
        return "", 0
    rows = [row for row, _ in records]
    index = _header_index(rows)
    if _is_title(rows[index], next((row for row in rows[index + 1 :] if any(row)), [])):
        index += 1 + _header_index(rows[index + 1 :])
    start, end = records[index - 1][1] if index else 0, records[index][1]
    if end == len(lines):  # A quote that is never closed has taken in the rows.
        end = start + 1
    return "\n".join(lines[start:end])[:_HEADER_CHARS], end


def _is_title(row: Sequence[str], following: Sequence[str]) -> bool:
    """Whether a row is only a sentence with commas in it, above a row that could be the header."""
    is_prose = len(row) > 1 and all(cell.startswith(" ") for cell in row[1:])
    return is_prose and bool(following) and all(cell[:1].isalpha() for cell in following)


def _records(lines: Sequence[str], delimiter: str) -> list[tuple[list[str], int]]:
    """Each row's cells, and the line that it ends on."""
    reader = csv.reader((line[:_HEADER_CHARS].replace("\r", "") for line in lines), delimiter=delimiter)
    return [(row, reader.line_num) for row in reader]


def markdown_table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Writes rows as lines of Markdown, with the first as the header."""
    width = max(map(len, rows), default=0)
    for index, row in enumerate(rows):
        cells = [" ".join(cell.split()).replace("|", r"\|") for cell in row]
        yield f"| {' | '.join(cells)} |"
        if not index:
            yield "|" + " --- |" * width


def markdown_headers(lines: Sequence[str]) -> list[str]:
    """For each line, the header and rule of the Markdown table that it is a row of, or else nothing."""
    headers, header, previous = list[str](), "", ""
    for line in lines:
        if not line.startswith("|") and (previous.endswith("|") or not line):  # Or it is the rest of a broken row.
            header = ""
        headers.append(header)
        if not header and previous.startswith("|") and _RULE.fullmatch(line):
            header = f"{previous}\n{line}"
        previous = line
    return headers
