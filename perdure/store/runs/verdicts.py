"""What checks have said."""

from collections.abc import Collection

from sqlalchemy import func, insert, select, update

from perdure.domain.models.prompts import Section, Snapshot
from perdure.domain.rules.checks import Check, CheckVerdict, Ruling
from perdure.domain.runs.messages import ERASED
from perdure.domain.runs.steps import StepKind
from perdure.store.db.database import Connection, columns, load
from perdure.store.db.schema import runs, snapshots, steps, verdicts
from perdure.store.runs.turns import in_turns_of

_VERDICTS = select(*columns(verdicts, CheckVerdict)).order_by(verdicts.c.ordinal)


async def add(conn: Connection, verdict: CheckVerdict) -> None:
    await conn.execute(insert(verdicts), dict(verdict))


async def find(conn: Connection, **equal: str | None) -> list[CheckVerdict]:
    return [load(CheckVerdict, row) for row in await conn.execute(_VERDICTS.filter_by(**equal))]


async def latest(conn: Connection, run_id: str, limit: int) -> list[CheckVerdict]:
    """Oldest first."""
    newest = _VERDICTS.filter_by(run_id=run_id).order_by(None).order_by(verdicts.c.ordinal.desc())
    return [load(CheckVerdict, row) for row in await conn.execute(newest.limit(limit))][::-1]


async def retries(conn: Connection, run_ids: Collection[str], check: Check) -> int:
    """How often a check has sent these runs back."""
    sent_back = (
        select(func.count()).select_from(verdicts).filter_by(check=check.label, on=check.on, verdict=Ruling.RETRY)
    )
    return (await conn.execute(sent_back.where(verdicts.c.run_id.in_(run_ids)))).scalar_one()


async def erase(conn: Connection, run_ids: Collection[str]) -> None:
    """Blanks the reasons in the turns of these runs, and what their rubrics were shown."""
    in_turns = select(runs.c.id).where(in_turns_of(run_ids))
    await conn.execute(
        update(verdicts).where(verdicts.c.run_id.in_(in_turns), verdicts.c.reason != "").values(reason=ERASED)
    )
    await erase_prompts(conn, list(await conn.scalars(in_turns)))


async def erase_prompts(conn: Connection, run_ids: Collection[str]) -> None:
    of_rubrics = select(steps.c.snapshot_id).where(steps.c.run_id.in_(run_ids), steps.c.kind == StepKind.CHECK)
    for content in await conn.scalars(select(snapshots.c.content).where(snapshots.c.id.in_(of_rubrics))):
        blank = Snapshot.model_validate(content).but(summary=Section(text=ERASED))
        await conn.execute(update(snapshots).filter_by(id=blank.id).values(content=blank))
