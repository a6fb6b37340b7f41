"""The pool of connections to Postgres, and what its errors mean."""

import re
from contextlib import AbstractAsyncContextManager
from functools import cache
from typing import Any, TypeVar

import psycopg
from psycopg.types.json import set_json_dumps, set_json_loads
from pydantic import BaseModel
from pydantic_core import from_json, to_json
from sqlalchemy import Column, Row, Table, exc
from sqlalchemy.ext.asyncio import AsyncConnection, create_async_engine

Connection = AsyncConnection
AnyRow = Row[*tuple[Any, ...]]
M = TypeVar("M", bound=BaseModel)

# Connection, rollback, resources, locks, shutdown, system, read-only standby, idle for too long.
_PASSING_STATES = ("08", "40", "53", "55", "57", "58", "25006", "25P03")
# A frozen process must not hold its locks for ever.
_SESSION = "SET TimeZone = 'UTC'; SET idle_in_transaction_session_timeout = '20s'; SET jit = off"


class Database:
    """Lends connections and transactions from a pool."""

    def __init__(self, url: str, connections: int) -> None:
        # libpq reads the URL, so all of its options work. It does not know SQLAlchemy's `+driver`.
        self._url = re.sub(r"^postgres(ql)?\+\w+:", "postgresql:", url)
        self._engine = create_async_engine(
            "postgresql+psycopg://",
            async_creator=self._connect_for_pool,
            pool_size=connections,
            max_overflow=0,
            pool_use_lifo=True,
            hide_parameters=True,
        )
        self._autocommit = self._engine.execution_options(isolation_level="AUTOCOMMIT")
        self._repeatable = self._engine.execution_options(isolation_level="REPEATABLE READ")

    def transaction(self) -> AbstractAsyncContextManager[Connection]:
        return self._engine.begin()

    def connection(self) -> AbstractAsyncContextManager[Connection]:
        """Lends a connection with no transaction, for reads and for writes of one statement."""
        return self._autocommit.connect()

    def snapshot(self) -> AbstractAsyncContextManager[Connection]:
        """Begins a transaction whose reads all see the same moment."""
        return self._repeatable.begin()

    async def dedicated_connection(self) -> psycopg.AsyncConnection[Any]:
        return await psycopg.AsyncConnection.connect(self._url, autocommit=True, connect_timeout=10)

    async def close(self) -> None:
        await self._engine.dispose()

    async def _connect_for_pool(self) -> psycopg.AsyncConnection[Any]:
        connection = await self.dedicated_connection()
        set_json_dumps(to_json, connection)
        set_json_loads(from_json, connection)
        await connection.execute(_SESSION)
        await connection.set_autocommit(False)
        return connection


def is_transient(error: BaseException) -> bool:
    """Whether the same work may succeed if it is simply tried again."""
    if isinstance(error, exc.DBAPIError):
        return error.connection_invalidated or (error.orig is not None and is_transient(error.orig))
    if isinstance(error, psycopg.Error) and error.sqlstate:
        return error.sqlstate.startswith(_PASSING_STATES)
    return isinstance(error, psycopg.OperationalError | exc.TimeoutError)


def violated_constraint(error: exc.IntegrityError) -> str | None:
    return error.orig.diag.constraint_name if isinstance(error.orig, psycopg.Error) else None


@cache
def columns(table: Table, model: type[BaseModel]) -> tuple[Column[Any], ...]:
    """The columns that hold a model's fields."""
    return tuple(table.c[name] for name in model.model_fields)


def load(model: type[M], row: AnyRow | tuple[Any, ...]) -> M:
    """Reads a row that starts with `columns(table, model)`."""
    return model.model_validate(dict(zip(model.model_fields, row, strict=False)))
