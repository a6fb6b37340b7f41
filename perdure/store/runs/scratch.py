"""The files that `run_code` keeps under scratch/, from one of a turn's calls to the next."""

from sqlalchemy import delete, select
from sqlalchemy.dialects.postgresql import insert

from perdure.domain.base import Record
from perdure.domain.runs.runs import Run
from perdure.domain.tools.tools import RUN_CODE
from perdure.store.db.database import Connection
from perdure.store.db.schema import runs, scratch_files
from perdure.store.db.writes import RowWrite

FOLDER = "scratch"
_ROW = scratch_files.c
_DROP = RowWrite(scratch_files, lambda values: delete(scratch_files).where(_ROW.turn_id == values["turn_id"]))


class Changes(Record):
    """What one call has done to them."""

    written: dict[str, bytes]  # By path.
    removed: list[str]


async def of_run(conn: Connection, run_id: str | None) -> dict[str, bytes]:
    turn_id = select(runs.c.turn_id).filter_by(id=run_id).scalar_subquery()
    return {row.path: row.data for row in await conn.execute(select(scratch_files).where(_ROW.turn_id == turn_id))}


async def save(conn: Connection, run: Run, changes: Changes) -> None:
    old = _ROW.path.in_([*changes.written, *changes.removed])
    await conn.execute(delete(scratch_files).where(_ROW.turn_id == run.turn_id, old))
    rows = [{"turn_id": run.turn_id, "path": path, "data": data} for path, data in changes.written.items()]
    if rows:
        await conn.execute(insert(scratch_files), rows)


async def drop(conn: Connection, run: Run) -> None:
    if run.plan and any(tool.name == RUN_CODE for tool in run.plan.tools):
        await conn.write_later(_DROP, turn_id=run.turn_id)
