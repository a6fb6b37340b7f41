"""The pools of connections to Postgres, and what its errors mean."""

import asyncio
import re
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, Protocol, TypeVar
from weakref import WeakValueDictionary

import psycopg
from psycopg.types.json import set_json_dumps, set_json_loads
from pydantic import BaseModel
from pydantic_core import from_json, to_json
from sqlalchemy import Column, Row, Table, event, exc
from sqlalchemy.engine import AdaptedConnection, ExceptionContext
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from perdure.store.db.connections import Session
from perdure.store.db.writes import Connection as Connection

AnyRow = Row[*tuple[Any, ...]]
M = TypeVar("M", bound=BaseModel)

# Connection, rollback, resources, locks, shutdown, system, read-only standby, idle for too long.
_PASSING_STATES = ("08", "40", "53", "55", "57", "58", "25006", "25P03")
_READ_ONLY = "25006"
_UNWRITABLE = {"53100": "its disk is full", _READ_ONLY: "it is read-only"}
_UNWRITABLE_SECONDS = 10  # How long one refused write counts. A full disk still takes a write that fits in a page.
LARGE_CONNECTIONS = 4
LARGE_SECONDS = 3600
_LARGE_IDLE_SECONDS = 120


class Witness(Protocol):
    """Must be written down in the same transaction as the next change."""

    is_waiting: bool

    async def write_if_changed(self, conn: Connection) -> bool: ...


witness: ContextVar[Witness | None] = ContextVar("witness", default=None)


class Database:
    """Lends connections and transactions. Every statement has a deadline."""

    def __init__(self, url: str, connections: int, query_seconds: float) -> None:
        # libpq reads the URL, so all of its options work. It does not know SQLAlchemy's `+driver`.
        self._url = re.sub(r"^postgres(ql)?\+\w+:", "postgresql:", url)
        self._query_seconds = query_seconds
        self._refused_write: tuple[str, float] | None = None
        self._read_only_at = 0.0
        self._engine = self._pool(connections, query_seconds)
        self._large = self._pool(LARGE_CONNECTIONS, LARGE_SECONDS, pool_recycle=10)
        self._large_shares = WeakValueDictionary[str, asyncio.Semaphore]()

    def transaction(self) -> AbstractAsyncContextManager[Connection]:
        return _transaction(self._engine)

    @asynccontextmanager
    async def gentle_transaction(self) -> AsyncIterator[Connection]:
        """A transaction, and then a rest of twice its length."""
        started = time.monotonic()
        async with self.transaction() as conn:
            yield conn
        await asyncio.sleep((time.monotonic() - started) * 2)

    def connection(self) -> AbstractAsyncContextManager[Connection]:
        """Lends a connection with no transaction, for reads and for writes of one statement."""
        if _waiting_witness():
            return _transaction(self._engine)
        return _without_a_transaction(self._engine)

    def unwitnessed_connection(self) -> AbstractAsyncContextManager[Connection]:
        """As `connection`, for a write whose own statement carries what the witness would add."""
        return _without_a_transaction(self._engine)

    def snapshot(self) -> AbstractAsyncContextManager[Connection]:
        """Begins a transaction whose reads all see the same moment."""
        return _transaction(self._engine, snapshot=True)

    @asynccontextmanager
    async def large_transaction(self, tenant_id: str = "", *, snapshot: bool = False) -> AsyncIterator[Connection]:
        """Begins a transaction for work that grows with what is stored.

        It has a long deadline, and a pool of its own, of which one tenant can take half.
        """
        share = self._large_shares.setdefault(tenant_id, asyncio.Semaphore(LARGE_CONNECTIONS // 2))
        async with share, _transaction(self._large, snapshot=snapshot) as conn:
            await conn.exec_driver_sql(f"SET LOCAL idle_in_transaction_session_timeout = '{_LARGE_IDLE_SECONDS}s'")
            yield conn

    async def dedicated_connection(self, seconds: float | None = None) -> Session:
        """Opens a connection outside the pools, whose statements may each take that long."""
        session = await self.bare_connection()
        try:
            await session.limit(seconds or self._query_seconds)
        except BaseException:
            await session.close()
            raise
        if self.why_unwritable == _UNWRITABLE[_READ_ONLY] and not session.is_read_only:
            self._refused_write = None  # That was the former primary.
        return session

    async def bare_connection(self) -> Session:
        """Opens a connection, and sets nothing on it."""
        return await Session.open(self._url)

    @property
    def why_unwritable(self) -> str | None:
        """Why Postgres has just refused one of this process's writes, if it has."""
        cause, moment = self._refused_write or (None, 0)
        return cause if time.monotonic() < moment + _UNWRITABLE_SECONDS else None

    async def close(self) -> None:
        await self._engine.dispose()
        await self._large.dispose()

    def _pool(self, size: int, seconds: float, **options: Any) -> AsyncEngine:
        engine = create_async_engine(
            "postgresql+psycopg://",
            async_creator=partial(self._connect_for_pool, seconds),
            pool_size=size,
            max_overflow=0,
            pool_timeout=seconds,
            pool_use_lifo=True,
            hide_parameters=True,
            **options,
        )
        event.listen(engine.sync_engine, "handle_error", self._note_refused_write)
        event.listen(engine.sync_engine, "checkout", self._check_before_lending)
        return engine

    def _check_before_lending(self, adapted: AdaptedConnection, *_: object) -> None:
        """What has ended one connection has most likely ended all, so the pool then replaces them all."""
        session: Session = adapted.driver_connection
        if not adapted.run_async(Session.is_alive) or session.should_move(self._read_only_at):
            raise exc.InvalidatePoolError

    def _note_refused_write(self, context: ExceptionContext) -> None:
        if cause := _UNWRITABLE.get(code := sqlstate(context.original_exception)):
            self._refused_write = cause, time.monotonic()
        if code == _READ_ONLY:
            self._read_only_at = time.monotonic()

    async def _connect_for_pool(self, seconds: float) -> Session:
        connection = await self.dedicated_connection(seconds)
        set_json_dumps(to_json, connection)
        set_json_loads(from_json, connection)
        await connection.set_autocommit(False)
        return connection


@asynccontextmanager
async def _without_a_transaction(engine: AsyncEngine) -> AsyncIterator[Connection]:
    # An engine with the level as its option would set it before `async with` holds the connection, and a task that
    # is cancelled just then would never give the connection back.
    async with (conn := Connection(engine)):
        await conn.execution_options(isolation_level="AUTOCOMMIT")
        yield conn
        await conn.flush()


@asynccontextmanager
async def _transaction(engine: AsyncEngine, *, snapshot: bool = False) -> AsyncIterator[Connection]:
    async with (conn := Connection(engine)):
        if snapshot:
            await conn.execution_options(isolation_level="REPEATABLE READ")
        async with conn.begin():
            yield conn
            await conn.flush()
            waiting = _waiting_witness()
            is_written = waiting and await waiting.write_if_changed(conn)
        if waiting and is_written:
            waiting.is_waiting = False


def _waiting_witness() -> Witness | None:
    current = witness.get()
    return current if current and current.is_waiting else None


def sqlstate(error: BaseException) -> str:
    """Postgres's code for an error, or else nothing."""
    return getattr(error.orig if isinstance(error, exc.DBAPIError) else error, "sqlstate", None) or ""


def is_transient(error: BaseException) -> bool:
    """Whether the same work may succeed if it is simply tried again."""
    if isinstance(error, exc.DBAPIError):
        return error.connection_invalidated or (error.orig is not None and is_transient(error.orig))
    if isinstance(error, psycopg.Error) and error.sqlstate:
        return error.sqlstate.startswith(_PASSING_STATES)
    return isinstance(error, psycopg.OperationalError | exc.TimeoutError)


def took_too_long(error: BaseException) -> bool:
    """Whether Postgres ended a statement, or a transaction that sat idle. If that repeats, the cause is ours."""
    return sqlstate(error) in ("57014", "25P03")


def violated_constraint(error: exc.IntegrityError) -> str | None:
    return error.orig.diag.constraint_name if isinstance(error.orig, psycopg.Error) else None


@cache
def columns(table: Table, model: type[BaseModel]) -> tuple[Column[Any], ...]:
    """The columns that hold a model's fields."""
    return tuple(table.c[name] for name in model.model_fields)


def load(model: type[M], row: AnyRow | tuple[Any, ...]) -> M:
    """Reads a row that starts with `columns(table, model)`."""
    return model.model_validate(dict(zip(model.model_fields, row, strict=False)))
