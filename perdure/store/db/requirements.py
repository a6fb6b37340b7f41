"""What Perdure needs of a Postgres that is not its own. A start names whatever is missing."""

from sqlalchemy import Connection, exc, text

from perdure.domain.errors import SetupError
from perdure.store.db.database import Database, sqlstate

LEAST_PGVECTOR = (0, 8)  # For `halfvec`, and for scans of an index that go on until they have enough.
_NO_RIGHT = "42501"
_POOLER_TRIALS = 4


async def require_own_sessions(database: Database) -> None:
    """Refuses a pooler that passes its server connections from one client to another between transactions."""
    async with await database.bare_connection() as first, await database.bare_connection() as second:
        backends: list[set[object]] = [set(), set()]
        for session, seen in zip((first, second), backends, strict=True):
            for _ in range(_POOLER_TRIALS):
                seen.add(await (await session.execute("SELECT pg_backend_pid()", prepare=False)).fetchone())
    if backends[0] == backends[1] or any(len(seen) > 1 for seen in backends):
        raise SetupError(
            "PERDURE_DATABASE_URL leads to a pooler in transaction mode, such as PgBouncer. Perdure needs LISTEN and "
            "its sessions' own settings, which that mode loses. Connect straight to Postgres, or set "
            "pool_mode = session for this database."
        )


def require_utf8(connection: Connection) -> None:
    if (encoding := connection.exec_driver_sql("SHOW server_encoding").scalar_one()) != "UTF8":
        raise SetupError(f"The database's encoding is {encoding}. Create one with ENCODING 'UTF8'.")


def create_extensions(connection: Connection) -> None:
    available = set(connection.exec_driver_sql("SELECT name FROM pg_available_extensions").scalars())
    for name, package in (("vector", "pgvector"), ("btree_gist", "Postgres's contrib package")):
        if name not in available:
            raise SetupError(f"This Postgres does not have the extension {name}. Install {package} on its server.")
        try:
            connection.exec_driver_sql(f"CREATE EXTENSION IF NOT EXISTS {name}")
        except exc.DBAPIError as error:
            if sqlstate(error) != _NO_RIGHT:
                raise
            raise SetupError(
                f"Perdure's role may not create the extension {name}. Have an administrator run "
                f"`CREATE EXTENSION {name}` in this database, and try again."
            ) from None


def require_pgvector(connection: Connection) -> None:
    installed = "SELECT extversion, extnamespace::regnamespace::text, to_regtype('vector') FROM pg_extension"
    version, schema, visible_type = connection.exec_driver_sql(f"{installed} WHERE extname = 'vector'").one()
    if tuple(map(int, version.split(".")[:2])) < LEAST_PGVECTOR:
        raise SetupError(
            f"The database has pgvector {version}, and Perdure needs 0.8 or newer. Install a newer one on its "
            "server, and have an administrator run `ALTER EXTENSION vector UPDATE` in this database."
        )
    if not visible_type:
        raise SetupError(f"pgvector is in the schema {schema}. Put that on the search_path of Perdure's role.")


def require_no_old_processes(connection: Connection) -> None:
    """Each process keeps a connection that listens, and whose last statement is one of these."""
    listening = "datname = current_database() AND state = 'idle' AND query IN ('LISTEN perdure_runs', 'SELECT')"
    if count := connection.scalar(text(f"SELECT count(*) FROM pg_stat_activity WHERE {listening}")):
        raise SetupError(
            f"Processes of an earlier release are using this database ({count}), and could not work on its new tables. "
            "Stop them, and migrate again. Whatever they had accepted goes on when the new ones start."
        )
