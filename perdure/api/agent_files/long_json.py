"""Reads and writes JSON whose longest arrays are never in memory as a whole."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO
from uuid import uuid4

import ijson
from pydantic_core import to_json

from perdure.domain.base import Json
from perdure.domain.text import clean_json, clean_text
from perdure.memory.owned.spool import Spool

Path = tuple[str, ...]  # Keys from the top. Each array on the way adds "*".
Collect = Callable[[Iterator[Any]], Any]

MAX_VALUES = 20_000_000  # Held in memory at once.
_CHUNK = 2**20
# The one in C misreads half an emoji, which a text that JavaScript has clipped can end in.
_PARSER = ijson.get_backend("python")


def read(source: BinaryIO, long_arrays: Mapping[Path, Collect]) -> Any:
    """Parses and cleans JSON as `parse_json` does, but hands each long array's items to its collector one by one."""
    events = _PARSER.basic_parse(source, buf_size=_CHUNK, use_float=True)
    try:
        (document,) = _Builder(events, long_arrays).items(())
    except ijson.JSONError as error:
        raise ValueError(str(error)[:200]) from None
    except json.JSONDecodeError as error:  # Its line and column are within one string, and not the file's.
        raise ValueError(f"{error.msg.removesuffix(' at')} in a string") from None
    return document


class _Builder:
    """Makes values of the parser's events."""

    def __init__(self, events: Iterator[tuple[str, Any]], long_arrays: Mapping[Path, Collect]) -> None:
        self._events, self._long_arrays = events, long_arrays
        self._held = 0

    def items(self, path: Path) -> Iterator[Any]:
        """The values up to the end of the array, the object or the document. An object's come with their keys."""
        key = None
        for event, value in self._events:
            if event in ("end_array", "end_map"):
                return
            if event == "map_key":
                key = clean_text(value)
            elif key is None:
                yield self._value(event, value, path)
            else:
                yield key, self._value(event, value, (*path, key))

    def _value(self, event: str, scalar: Any, path: Path) -> Any:
        self._held += 1
        if self._held > MAX_VALUES:
            raise ValueError(f"it holds more than {MAX_VALUES:,} values")
        scalar = clean_json(scalar, depth=len(path))
        if event == "start_map":
            return dict(self.items(path))
        if event != "start_array":
            return scalar
        if collect := self._long_arrays.get(path):
            return collect(self._one_by_one((*path, "*")))
        return list(self.items((*path, "*")))

    def _one_by_one(self, path: Path) -> Iterator[Any]:
        held = self._held
        for item in self.items(path):
            yield item
            self._held = held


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
