"""Brings the database's schema up to date, or checks that it is."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import psycopg
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, exc, func, select
from sqlalchemy.dialects.postgresql.base import PGDialect
from sqlalchemy.schema import CreateIndex

from perdure.domain.errors import SetupError
from perdure.logs import log
from perdure.settings import Settings
from perdure.store.db import requirements
from perdure.store.db.database import Database, sqlstate
from perdure.store.db.schema import metadata

VERSION_TABLE = "perdure_version"
_LAST_BREAKING = 13  # No process from before this migration can work after it.
_LOCK_SECONDS = 0.5
_INDEX_SECONDS = 24 * 3600
_LOCK_REFUSED = ("55P03", "40P01")


@asynccontextmanager
async def open_database(settings: Settings, *, upgrade: bool) -> AsyncIterator[Database]:
    assert settings.database_url, "the embedded stack fills this in"
    url = settings.database_url.get_secret_value()
    database = Database(url, settings.database_connections, settings.query_seconds)
    try:
        await _prepare_schema(database, upgrade=upgrade)
        if upgrade:
            await _build_indexes(database)
        yield database
    finally:
        await database.close()


async def _prepare_schema(database: Database, *, upgrade: bool) -> None:
    """Brings the schema up to date or, without `upgrade`, checks that it is.

    Each migration commits alone, so that no table stays locked while a later one reads.
    """
    while True:
        try:
            await requirements.require_own_sessions(database)
            is_current = False
            while not is_current:
                async with database.large_transaction() as connection:
                    is_current = await connection.run_sync(_take_a_step, upgrade)
            return
        except psycopg.Error as error:
            raise SetupError(f"Cannot prepare the database: {error}") from None
        except exc.DBAPIError as error:
            if sqlstate(error) not in _LOCK_REFUSED:
                raise SetupError(f"Cannot prepare the database: {error.orig}") from None
        log.warning("the migration waits for a table that another transaction holds")
        await asyncio.sleep(_LOCK_SECONDS * 3)


async def _build_indexes(database: Database) -> None:
    """Builds the indexes that the schema has and the database lacks, without keeping writers out of their tables."""
    whole = (
        "SELECT relname FROM pg_index JOIN pg_class ON oid = indexrelid WHERE indisvalid AND pg_table_is_visible(oid)"
    )
    async with await database.dedicated_connection(_INDEX_SECONDS) as session:
        # A process that waited for the lock would be one of the transactions that the build waits for.
        if await (await session.execute("SELECT pg_try_advisory_lock(hashtext('indexes'))")).fetchone() != (True,):
            return
        built = {name for (name,) in await (await session.execute(whole)).fetchall()}
        for index in (each for table in metadata.tables.values() for each in table.indexes if each.name not in built):
            log.info("building an index", index=index.name)
            await session.execute(f"DROP INDEX CONCURRENTLY IF EXISTS {index.name}")  # Half built, by a crash.
            statement = str(CreateIndex(index).compile(dialect=PGDialect()))  # type: ignore[no-untyped-call]
            await session.execute(statement.replace("INDEX", "INDEX CONCURRENTLY", 1))


def _take_a_step(connection: Connection, upgrade: bool) -> bool:
    """Runs the next migration. Returns True if there is none."""
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    known = [script.revision for script in ScriptDirectory.from_config(config).walk_revisions()]
    connection.execute(select(func.pg_advisory_xact_lock(func.hashtext(VERSION_TABLE))))
    current = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE}).get_current_revision()
    if current == known[0]:
        requirements.require_pgvector(connection)
        return True
    if current is not None and current not in known:
        raise SetupError(f"The database has schema {current}, from a newer Perdure than this one. Upgrade Perdure.")
    if not upgrade:
        raise SetupError("The database's schema is not up to date. Run `perdure migrate`.")
    if current and int(current) < _LAST_BREAKING:
        requirements.require_no_old_processes(connection)
    requirements.require_utf8(connection)
    requirements.create_extensions(connection)
    requirements.require_pgvector(connection)
    # While it waits for a table, every query on that table waits behind it. So it soon gives way, and tries again.
    connection.execute(select(func.set_config("lock_timeout", f"{_LOCK_SECONDS}s", True)))
    command.upgrade(config, "+1")
    return False
