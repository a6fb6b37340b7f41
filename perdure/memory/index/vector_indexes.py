"""An HNSW index for each large space. It holds no other's vectors, so a small agent loses nothing to a large one."""

from typing import Any

from psycopg import AsyncConnection

from perdure import watchdog
from perdure.logs import log
from perdure.settings import Settings
from perdure.store.db.database import Database

SOUND_FROM = (0, 8, 4)  # Earlier versions of pgvector have faults in building and vacuuming these indexes.
WIDEST = 4_000
BUILD_SECONDS = 24 * 3600
_PREFIX = "vectors_of_space_"


async def maintain(database: Database, settings: Settings) -> None:
    async with database.connection() as conn:
        due = "SELECT EXISTS (SELECT FROM spaces WHERE embedded_until >= %s AND NOT indexed AND width <= %s)"
        version = "SELECT string_to_array(extversion, '.')::int[] FROM pg_extension WHERE extname = 'vector'"
        sound = tuple((await conn.exec_driver_sql(version)).scalar_one()) >= SOUND_FROM
        allowed = sound if settings.vector_index is None else settings.vector_index
        if not allowed or not (await conn.exec_driver_sql(due, (settings.vector_index_rows, WIDEST))).scalar_one():
            return
    watchdog.allow(BUILD_SECONDS)
    async with await database.dedicated_connection(BUILD_SECONDS) as session:
        locked = await (await session.execute("SELECT pg_try_advisory_lock(hashtext(%s))", [_PREFIX])).fetchone()
        if locked and locked[0]:
            await _drop_unused(session)
            await _build(session, settings.vector_index_rows)


async def _drop_unused(session: AsyncConnection[Any]) -> None:
    """Those of spaces that are gone, and any that a crash left half built."""
    unused = (
        "SELECT relname FROM pg_class WHERE starts_with(relname, %(prefix)s) "
        "AND relname NOT IN (SELECT %(prefix)s || id FROM spaces WHERE indexed)"
    )
    for (name,) in await (await session.execute(unused, {"prefix": _PREFIX})).fetchall():
        await session.execute(f"DROP INDEX CONCURRENTLY {_PREFIX}{int(name.removeprefix(_PREFIX))}")


async def _build(session: AsyncConnection[Any], least_rows: int) -> None:
    await session.execute("SET maintenance_work_mem = '512MB'; SET max_parallel_maintenance_workers = 0")
    large = "SELECT id, width FROM spaces WHERE embedded_until >= %s AND NOT indexed AND width <= %s"
    for space_id, width in await (await session.execute(large, [least_rows, WIDEST])).fetchall():
        log.info("building a vector index", space=space_id)
        await session.execute(
            f"CREATE INDEX CONCURRENTLY {_PREFIX}{space_id:d} ON vectors "
            f"USING hnsw ((embedding::halfvec({width:d})) halfvec_ip_ops) "
            f"WITH (ef_construction = 100) WHERE space_id = {space_id:d}"
        )
        await session.execute("UPDATE spaces SET indexed = true WHERE id = %s", [space_id])
