"""One connection to Postgres: which server it goes to, its deadlines, and whether it can still be used."""

import os
import select
import time
from typing import Any, Self, TypeVar

import psycopg
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus

T = TypeVar("T")

# A frozen process must not hold its locks for ever.
_SESSION = "SET TimeZone = 'UTC'; SET idle_in_transaction_session_timeout = '20s'; SET jit = off"
_CONNECT_SECONDS = 10
_TRUSTED_SECONDS = 5  # Lent with no round trip if used this lately. A firewall drops only those that are idle longer.
_PING_SECONDS = 2
_READ_ONLY_SECONDS = 2  # How long a read-only server is put up with before a writable one is looked for again.


class Session(psycopg.AsyncConnection[Any]):
    """Closes itself when an answer is overdue. Postgres's own timeouts cannot help once the line has gone silent."""

    seconds: float = _CONNECT_SECONDS
    opened_at: float
    _used_at: float = 0

    @classmethod
    async def open(cls, url: str) -> Self:
        """Connects to the server that takes writes or, while none does, to one that can be read."""
        given = conninfo_to_dict(url)
        options: dict[str, Any] = {"connect_timeout": given.get("connect_timeout", _CONNECT_SECONDS)}
        if "target_session_attrs" in given or "PGTARGETSESSIONATTRS" in os.environ:
            session = await cls.connect(url, autocommit=True, **options)
        else:
            try:
                session = await cls.connect(url, autocommit=True, target_session_attrs="read-write", **options)
            except psycopg.OperationalError as error:
                if "read-only" not in str(error):  # Errors in connecting have no code.
                    raise
                session = await cls.connect(url, autocommit=True, **options)
        session.opened_at = time.monotonic()
        return session

    async def limit(self, seconds: float) -> None:
        """Sets the session up, so that each of its statements may take that long."""
        # In this order, so that the error tells a held lock from a slow statement, and that from a dead line.
        for_lock, for_statement, self.seconds = seconds * 0.8, seconds, seconds * 1.2
        await self.execute(
            f"{_SESSION}; SET lock_timeout = '{for_lock:f}s'; SET statement_timeout = '{for_statement:f}s'"
        )

    async def wait(self, gen: PQGen[T], interval: float = 0.1, timeout: float | None = None) -> T:  # noqa: ASYNC109
        if timeout is not None:
            return await super().wait(gen, interval, timeout)
        try:
            return await super().wait(gen, interval, self.seconds)
        except psycopg.OperationalError as error:
            if error.sqlstate or self.pgconn.transaction_status != TransactionStatus.ACTIVE:
                raise
            self.pgconn.finish()
            raise psycopg.OperationalError(f"Postgres gave no answer within {self.seconds:g} seconds.") from None
        finally:
            self._used_at = time.monotonic()

    async def is_alive(self) -> bool:
        """Asks the server only if the line has been idle, or has something to read, such as a notice of its end."""
        if self.closed:
            return False
        if time.monotonic() < self._used_at + _TRUSTED_SECONDS and not self._has_input():
            return True
        seconds, self.seconds = self.seconds, min(self.seconds, _PING_SECONDS)
        try:
            await self.set_autocommit(True)
            await self.execute("", prepare=False)
            await self.set_autocommit(False)
        except psycopg.Error:
            return False
        self.seconds = seconds
        return True

    @property
    def is_read_only(self) -> bool:
        # Postgres reports a change in these by itself, with its next answer.
        return "on" in map(self.info.parameter_status, ("default_transaction_read_only", "in_hot_standby"))

    def should_move(self, refused_at: float = 0) -> bool:
        """Whether its server is read-only, as a former primary is. `refused_at` is when a write was last refused so."""
        if time.monotonic() < self.opened_at + _READ_ONLY_SECONDS:
            return False
        return self.is_read_only or refused_at > self.opened_at

    def _has_input(self) -> bool:
        poll = select.poll()
        poll.register(self.pgconn.socket, select.POLLIN)
        return bool(poll.poll(0))
