"""Reads and writes JSON whose longest arrays are never in memory as a whole."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import count
from typing import Any, TextIO
from uuid import uuid4

from pydantic_core import to_json

from perdure.domain.base import Json
from perdure.domain.text import clean_json, clean_text, has_more_values
from perdure.memory.bundles.spool import Spool

Path = tuple[str, ...]  # Keys from the top. Each array on the way adds "*".
Collect = Callable[[Iterator[Any]], Any]

MAX_VALUES = 20_000_000  # In any one value that is read whole.
_CHUNK = 2**20
_NUMBER_CHARS = 5_000  # A value that ends this near the end of what has been read may be a number that goes on.
_SPACE = re.compile(r"[ \t\r\n]*")
_DECODER = json.JSONDecoder(strict=False)


def read(source: TextIO, long_arrays: Mapping[Path, Collect]) -> Any:
    """Parses and cleans JSON as `parse_json` does, but hands each long array's items to its collector one by one."""
    reader = _Reader(source, long_arrays)
    try:
        value = reader.value(())
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if reader.peek():
        raise reader.error("Extra data")
    return value


class _Reader:
    """Walks only the containers that lead to a long array. The standard decoder reads all else."""

    def __init__(self, source: TextIO, long_arrays: Mapping[Path, Collect]) -> None:
        self._source, self._long_arrays = source, long_arrays
        self._ways = {path[:length] for path in long_arrays for length in range(len(path))}
        self._text, self._at, self._passed_lines = "", 0, 0

    def value(self, path: Path) -> Any:
        opening = self.peek()
        if opening == "[" and (path in self._ways or path in self._long_arrays):
            return self._long_arrays.get(path, list)(self.value((*path, "*")) for _ in self._members("]"))
        if opening == "{" and path in self._ways:
            return {(key := self._key()): self.value((*path, key)) for _ in self._members("}")}
        return clean_json(self._whole(), len(path))

    def peek(self) -> str:
        while (space := _SPACE.match(self._text, self._at)) and space.end() == len(self._text):
            self._at = space.end()
            if not self._read_on():
                return ""
        self._at = space.end() if space else self._at
        return self._text[self._at]

    def error(self, cause: str, at: int | None = None) -> ValueError:
        line = self._passed_lines + self._text.count("\n", 0, self._at if at is None else at) + 1
        return ValueError(f"{cause}: line {line}")

    def _members(self, closing: str) -> Iterator[int]:
        self._at += 1
        for number in count():
            if self.peek() == closing:
                self._at += 1
                return
            if number:
                self._expect(",")
            yield number

    def _key(self) -> str:
        if self.peek() != '"':
            raise self.error("Expecting property name enclosed in double quotes")
        key = clean_text(self._whole())
        self._expect(":")
        return key

    def _expect(self, mark: str) -> None:
        if self.peek() != mark:
            raise self.error(f"Expecting {mark!r} delimiter")
        self._at += 1

    def _whole(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                failure = self.error(error.msg, error.pos)
                if not self._read_on():
                    raise failure from None
            else:
                if end + _NUMBER_CHARS < len(self._text) or not self._read_on():
                    self._at = end
                    return value

    def _read_on(self) -> bool:
        """At least doubles what is left to parse, so that trying a long value again stays linear."""
        if not (more := self._source.read(max(_CHUNK, len(self._text) - self._at))):
            return False
        self._passed_lines += self._text.count("\n", 0, self._at)
        self._text, self._at = self._text[self._at :] + more, 0
        if has_more_values(self._text, MAX_VALUES):
            raise ValueError(f"it holds more than {MAX_VALUES:,} values")
        return True


def write(document: Json) -> Iterator[bytes]:
    """The document as JSON, in pieces. Each record of a spool in it gets a line."""
    mark, spools = uuid4().hex, list[Spool[Any]]()

    def placeholder(spool: Spool[Any]) -> str:
        spools.append(spool)
        return mark

    first, *rest = to_json(document, indent=1, fallback=placeholder).split(to_json(mark))
    piece = bytearray(first)
    for spool, following in zip(spools, rest, strict=True):
        piece += b"["
        for index in range(len(spool)):
            piece += (b",\n" if index else b"\n") + spool.json(index)
            if len(piece) > _CHUNK:
                yield bytes(piece)
                piece.clear()
        piece += b"]" + following
    yield bytes(piece)
