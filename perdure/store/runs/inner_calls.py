"""The calls that a script makes. Their stored results are the truth from which it is run again."""

from collections.abc import AsyncIterator, Collection, Sequence
from datetime import datetime

from pydantic import Field
from sqlalchemy import case, cast, func, null, select, update
from sqlalchemy.dialects.postgresql import JSONB, array

from perdure.domain.base import Json, Record, now
from perdure.domain.runs.calls import WAS_MADE, Call, Consent, Outcome
from perdure.domain.runs.messages import ERASED
from perdure.store.db.database import Connection, Database, columns, load
from perdure.store.db.schema import inner_calls, steps
from perdure.store.db.writes import RowWrite
from perdure.store.runs.steps import StoredCall

EXCERPT_CHARS = 1_000
_PAGE = 100
_ROW = inner_calls.c
_INSERT = RowWrite.insert(inner_calls)


class InnerCallRow(Record):
    """One call of a script."""

    step_id: str
    index: int
    part: int
    key: str
    tool: str
    arguments: str
    digest: str  # Of what the script asked, so that one which goes another way when it is run again is found out.
    consent: Consent | None = None
    started_by: str | None = None
    outcome: Outcome | None = None
    matched: list[str] = Field(default_factory=list)
    result: Json | None = None  # Until the script ends.
    excerpt: str | None = None  # Of that, to be shown. It has none if it quotes what may be erased.
    created_at: datetime = Field(default_factory=now)
    completed_at: datetime | None = None

    @property
    def is_erased(self) -> bool:
        return self.digest == ERASED

    @property
    def call(self) -> Call:
        return Call(tool=self.tool, consent=self.consent, outcome=self.outcome, matched=self.matched)


_CALLS = select(*columns(inner_calls, InnerCallRow))


def _of(script: StoredCall) -> dict[str, object]:
    return {"step_id": script.step_id, "index": script.index}


async def add(conn: Connection, new: InnerCallRow) -> None:
    await conn.write_later(_INSERT, **dict(new))


async def get(conn: Connection, script: StoredCall, part: int) -> InnerCallRow:
    return load(InnerCallRow, (await conn.execute(_CALLS.filter_by(**_of(script), part=part))).one())


async def last(conn: Connection, script: StoredCall) -> InnerCallRow | None:
    row = (await conn.execute(_CALLS.filter_by(**_of(script)).order_by(_ROW.part.desc()).limit(1))).first()
    return load(InnerCallRow, row) if row else None


async def between(database: Database, script: StoredCall, after: int, until: int) -> AsyncIterator[InnerCallRow]:
    for start in range(after, until, _PAGE):
        page = _CALLS.filter_by(**_of(script)).where(_ROW.part > start, _ROW.part <= min(start + _PAGE, until))
        async with database.connection() as conn:
            rows = (await conn.execute(page.order_by(_ROW.part))).all()
        for row in rows:
            yield load(InnerCallRow, row)


async def quoting(conn: Connection, script: StoredCall) -> list[Json]:
    """The results that cite something, or that have files."""
    has_any = func.json_array_length(_ROW.result["cites"]) + func.json_array_length(_ROW.result["files"]) > 0
    return list(await conn.scalars(select(_ROW.result).filter_by(**_of(script)).where(has_any).order_by(_ROW.part)))


async def close(conn: Connection, script: StoredCall) -> list[str]:
    """Drops the results of a script that has ended, and returns what they cited. Does nothing for any other call."""
    if not script.call.script:
        return []
    cites = {cited for result in await quoting(conn, script) for cited in result["cites"]}
    outcome = func.coalesce(_ROW.outcome, case((_ROW.started_by.is_(None), Outcome.REFUSED), else_=Outcome.ERROR))
    await conn.execute(update(inner_calls).filter_by(**_of(script)).values(result=None, outcome=outcome))
    if (latest := await last(conn, script)) and latest.is_erased:
        await erase(conn, [script.step_id])
    return sorted(cites)


async def tools_run(conn: Connection, run_ids: Sequence[str], step_id: str | None = None) -> list[str]:
    """One for each call that has run, or has begun to, in order."""
    has_run = _ROW.outcome.in_(WAS_MADE) | _ROW.started_by.is_not(None)
    found = select(_ROW.tool).join(steps).where(steps.c.run_id.in_(run_ids), has_run)
    found = found.order_by(steps.c.ordinal, _ROW.index, _ROW.part)
    return list(await conn.scalars(found.where(_ROW.step_id == step_id) if step_id else found))


async def of_step(conn: Connection, step_id: str) -> list[InnerCallRow]:
    """Without their results, and with only the start of their arguments."""
    shortened = {"result": null(), "arguments": func.left(_ROW.arguments, EXCERPT_CHARS)}
    shown = select(*(shortened.get(name, _ROW[name]) for name in InnerCallRow.model_fields))
    rows = await conn.execute(shown.where(_ROW.step_id == step_id).order_by(_ROW.index, _ROW.part))
    return [load(InnerCallRow, row) for row in rows]


async def erase(conn: Connection, step_ids: Collection[str]) -> list[str]:
    """Blanks those that have ended, and marks all, so that their script goes no further. Returns their keys."""
    theirs = update(inner_calls).where(_ROW.step_id.in_(step_ids))
    await conn.execute(theirs.where(_ROW.outcome.is_not(None)).values(arguments="{}", excerpt=ERASED, result=None))
    return list(await conn.scalars(theirs.values(digest=ERASED).returning(_ROW.key)))


async def citing(conn: Connection, ids: Collection[str]) -> list[tuple[str, int]]:
    """The step and the index of each script that has yet to end, and that has read or written one of these."""
    cites = cast(_ROW.result["cites"], JSONB).has_any(array(list(ids)))
    found = select(_ROW.step_id, _ROW.index).where(_ROW.result.is_not(None), cites).distinct()
    return [(step_id, index) for step_id, index in await conn.execute(found)]
