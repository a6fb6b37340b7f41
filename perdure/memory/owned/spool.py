"""A list of records that is kept in a temporary file, so that copying a large agent takes little memory."""

import weakref
from array import array
from collections.abc import Iterable, Iterator
from tempfile import SpooledTemporaryFile
from typing import Any, TypeVar

from pydantic_core import to_json

from perdure.domain.base import Record
from perdure.domain.memory.bundles import LongList
from perdure.store.db.database import Connection, load
from perdure.store.db.paging import AnySelect

R = TypeVar("R", bound=Record)
_IN_MEMORY_BYTES = 64 * 1024
_ROWS_AT_ONCE = 50
_BATCH_RECORDS, _BATCH_BYTES = 500, 2**21


class Spool(LongList[R]):
    """Each pass over it parses its records again, so make a long pass in a thread."""

    def __init__(self, model: type[R], records: Iterable[R] = ()) -> None:
        self._model = model
        self._file = SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends = array("Q", [0])
        for record in records:
            self.append(record)

    @classmethod
    async def of_rows(cls, conn: Connection, model: type[R], query: AnySelect) -> "Spool[R]":
        spool = cls(model)
        async with conn.stream(query) as rows:
            async for some in rows.partitions(_ROWS_AT_ONCE):
                for row in some:
                    spool.append(load(model, row))
        return spool

    def append(self, record: R) -> None:
        self._file.seek(self._ends[-1])
        self._ends.append(self._ends[-1] + self._file.write(to_json(record)))

    def json(self, index: int) -> bytes:
        self._file.seek(self._ends[index])
        return self._file.read(self._ends[index + 1] - self._ends[index])

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: Any) -> Any:
        if isinstance(places := range(len(self))[index], range):
            return [self[place] for place in places]
        return self._model.model_validate_json(self.json(places))


def batches(records: Iterable[R]) -> Iterator[list[R]]:
    """Groups records, so that no group is many or large."""
    batch, size = list[R](), 0
    for record in records:
        batch.append(record)
        if (size := size + len(to_json(record))) > _BATCH_BYTES or len(batch) == _BATCH_RECORDS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
