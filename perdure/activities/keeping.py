"""Holds on to what cannot be had again for free, a model's reply or a tool's result, until Postgres takes it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta
from typing import TypeVar

from sqlalchemy.exc import SQLAlchemyError

from perdure.activities.interceptor import OWN_FAILURES, KeptOverrunning
from perdure.domain.base import now
from perdure.domain.errors import RunOver
from perdure.domain.runs.runs import Waiting
from perdure.domain.runs.waits import Blocks, WaitKind
from perdure.logs import log
from perdure.store.db.database import Database, is_transient, took_too_long
from perdure.store.runs.run_lifecycle import lock_run

T = TypeVar("T")
_PAUSE_SECONDS = 0.5


async def until_stored(database: Database, run_id: str, store: Callable[[], Awaitable[T]]) -> T:
    """Repeats `store` through an outage. Temporal's retry would start the whole activity again."""
    overruns, told = 0, None
    while True:
        try:
            return await store()
        except Exception as error:
            if not is_transient(error):
                raise
            if (overruns := overruns + took_too_long(error)) >= OWN_FAILURES:
                raise KeptOverrunning from error
        if (cause := database.why_unwritable) and cause != told:
            log.warning("a result is kept until Postgres can be written", cause=cause)
            message = f"A result is kept until it can be stored. Postgres cannot be written: {cause}."
            waiting = Waiting(faults=0, since=now(), retry_at=now() + timedelta(seconds=1), message=message)
            with suppress(SQLAlchemyError, RunOver):  # A full disk may still have room for this.
                async with lock_run(database, run_id) as locked:
                    await locked.delay(WaitKind.DATABASE, waiting, Blocks.NOTHING)
                told = cause
        await asyncio.sleep(_PAUSE_SECONDS)
