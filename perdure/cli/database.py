"""For commands that use the database without a server."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from perdure.cli.screen import aside
from perdure.domain.errors import Refusal, SetupError
from perdure.embedded.stack import lacks_database, local_services
from perdure.settings import load_settings
from perdure.store.db.database import Connection, Database
from perdure.store.db.migrate import open_database

T = TypeVar("T")


def in_transaction(data_dir: Path | None, action: Callable[[Connection], Awaitable[T]], *, upgrade: bool = False) -> T:
    async def act(database: Database) -> T:
        async with database.transaction() as conn:
            return await action(conn)

    return with_database(data_dir, act, upgrade=upgrade)


def with_database(data_dir: Path | None, action: Callable[[Database], Awaitable[T]], *, upgrade: bool = False) -> T:
    """The local database is always brought up to date first, and someone else's only with `upgrade`."""
    given = load_settings(data_dir=data_dir)
    if lacks_database(given):
        aside(f"Making a new database in {given.data_dir}.")

    async def act() -> T:
        async with open_database(settings, upgrade=upgrade or not given.database_url) as database:
            return await action(database)

    with local_services(given, temporal=False) as settings:
        try:
            return asyncio.run(act())
        except Refusal as refusal:
            raise SetupError(str(refusal)) from None
