"""A connection that puts small writes off, and sends them together as one statement.

Most of a one-row write's cost is its trip through the driver, and a step makes several.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from sqlalchemy import (
    ARRAY,
    BindParameter,
    CursorResult,
    Executable,
    Table,
    Text,
    bindparam,
    func,
    insert,
    select,
    update,
)
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncTransaction
from sqlalchemy.sql.dml import UpdateBase

from perdure.domain.base import Json

CHANNEL = "perdure_runs"

Parameters = dict[str, BindParameter[Any]]


@dataclass(frozen=True, eq=False)
class RowWrite:
    """A way to write one row. `build` is given a parameter for each value, by the name of its column."""

    table: Table
    build: Callable[[Parameters], UpdateBase]
    key: tuple[str, ...] = ()  # If it has one, writes with the same values there are merged.

    @classmethod
    def insert(cls, table: Table) -> "RowWrite":
        return cls(table, insert(table).values)

    @classmethod
    def update(cls, table: Table, *key: str) -> "RowWrite":
        def build(values: Parameters) -> UpdateBase:
            changes = {name: value for name, value in values.items() if name not in key}
            return update(table).where(*(table.c[name] == values[name] for name in key)).values(changes)

        return cls(table, build, key)


class Connection(AsyncConnection):
    """What has been put off is sent before the next `execute`, `scalar` or `scalars`, and before the commit."""

    def __init__(self, engine: AsyncEngine) -> None:
        super().__init__(engine)
        self._writes: dict[Table, tuple[RowWrite, Json]] = {}
        self._notifications: list[str] = []

    async def write_later(self, write: RowWrite, **values: Any) -> None:
        # One statement writes each table once at most, since Postgres does its parts in no set order.
        if write.table in self._writes:
            earlier, known = self._writes[write.table]
            if earlier is write and write.key and all(known[name] == values[name] for name in write.key):
                known.update(values)
                return
            await self.flush()
        self._writes[write.table] = write, values

    def notify_later(self, payload: str) -> None:
        self._notifications.append(payload)

    async def flush(self) -> None:
        if not self._writes and not self._notifications:
            return
        writes, notifications = [*self._writes.values()], self._notifications
        self._writes, self._notifications = {}, []
        shapes = tuple((write, tuple(values)) for write, values in writes)
        named = {f"{write.table.name}__{name}": value for write, values in writes for name, value in values.items()}
        await super().execute(_as_one_statement(shapes), {"notifications": notifications, **named})

    if not TYPE_CHECKING:  # So that mypy keeps the overloads. `scalar` and `scalars` come through here too.

        async def execute(self, *arguments: Any, **options: Any) -> Any:
            await self.flush()
            return await super().execute(*arguments, **options)

    async def read_ahead(self, query: Executable, parameters: Json) -> CursorResult[*tuple[Any, ...]]:
        """Runs a query before the writes that are put off. It must want none of their rows."""
        return await super().execute(query, parameters)

    @asynccontextmanager
    async def savepoint(self) -> AsyncIterator[AsyncTransaction]:
        """Undoes what is written within it, if an error leaves it."""
        await self.flush()
        async with self.begin_nested() as nested:
            try:
                yield nested
                if nested.is_active:
                    await self.flush()
            finally:
                self._writes, self._notifications = {}, []


@lru_cache(maxsize=500)
def _as_one_statement(shapes: tuple[tuple[RowWrite, tuple[str, ...]], ...]) -> Executable:
    payloads = func.unnest(bindparam("notifications", type_=ARRAY(Text)))
    statement = select(func.pg_notify(CHANNEL, payloads))
    for write, names in shapes:
        table = write.table
        parameters = {name: bindparam(f"{table.name}__{name}", type_=table.c[name].type) for name in names}
        statement = statement.add_cte(write.build(parameters).cte(f"{table.name}_written"))
    return statement
