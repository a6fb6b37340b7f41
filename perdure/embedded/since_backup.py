"""What a data folder knows that its backup does not: its keys, what was erased, and what has been done since."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import psycopg
from psycopg import sql
from psycopg.rows import dict_row
from sqlalchemy import delete, func, select, update
from sqlalchemy.dialects.postgresql import insert

from perdure.domain.base import Json
from perdure.domain.ids import DEFAULT_TENANT, DELETED_TENANT
from perdure.domain.runs.runs import Run
from perdure.memory.erasure import again
from perdure.settings import Settings
from perdure.store.agents import erasure_log, keys
from perdure.store.agents.erasure_log import Entry
from perdure.store.agents.keys import KeyAccess
from perdure.store.db import schema
from perdure.store.db.database import Connection, load
from perdure.store.runs import approvals, runs, waits
from perdure.store.runs.schedules import IS_SCHEDULE
from perdure.tools.builtin import registry

_IS_DUE_SCHEDULE = IS_SCHEDULE & (schema.waits.c.due_at < func.now())
_STARTED_CALLS = """
    SELECT run_id, step_id, index, started_by FROM calls JOIN steps ON id = step_id WHERE started_by IS NOT NULL
"""


@dataclass(frozen=True)
class Knowledge:
    """What was read from one data folder's database."""

    founded_at: datetime  # The same in a database and all its backups, and in no other.
    api_keys: list[Json]
    erasures: list[Entry]
    agent_ids: set[str]
    started_calls: dict[str, list[Json]]  # Those with outside effects, by their run's id.
    settled_approval_ids: set[str]
    schedules_due_at: dict[str, datetime]


@dataclass
class Outcome:
    """What a restore brought back, and what it did not let come back."""

    agents: int = 0
    unfinished_runs: int = 0
    due_schedules: int = 0
    working_keys: int = 0
    revoked_keys: int = 0
    added_keys: int = 0
    erasures: int = 0
    stopped_turns: int = 0
    undeleted_agents: int = 0
    has_keys: bool = False
    new_key: str | None = None


def read(running: Settings) -> Knowledge:
    """Reads a database of any schema, and changes nothing in it."""
    assert running.database_url
    with psycopg.connect(running.database_url.get_secret_value(), row_factory=dict_row) as connection:

        def rows(table: str) -> list[dict[str, Any]]:
            if not connection.execute("SELECT 1 WHERE to_regclass(%s) IS NOT NULL", [table]).fetchone():
                return []
            return connection.execute(sql.SQL("SELECT * FROM {}").format(sql.Identifier(table))).fetchall()

        (first,) = connection.execute("SELECT created_at FROM tenants WHERE id = %s", [DEFAULT_TENANT])
        live = connection.execute("SELECT id FROM agents WHERE tenant_id <> %s", [DELETED_TENANT]).fetchall()
        started_calls = defaultdict[str, list[Json]](list)
        for call in connection.execute(_STARTED_CALLS):
            started_calls[call["run_id"]].append(call)
        # Up to format 2, approvals and schedules had tables of their own.
        waiting = rows("waits")
        settled = [row for row in rows("approvals") if row["decision"]] + [row for row in waiting if row["result"]]
        timed = rows("schedules") + waiting
        return Knowledge(
            founded_at=first["created_at"],
            api_keys=rows("api_keys"),
            erasures=[Entry.model_validate(row) for row in rows("erasure_log")],
            agent_ids={row["id"] for row in live},
            started_calls=dict(started_calls),
            settled_approval_ids={row["id"] for row in settled},
            schedules_due_at={row["id"]: row["due_at"] for row in timed},
        )


async def catch_up(conn: Connection, known: Knowledge | None, *, lock: bool) -> Outcome:
    """Applies what is known to a restored database. With `lock`, one that may have had keys since is given one."""
    outcome = Outcome()
    if known:
        await _copy_keys(conn, known, outcome)
        outcome.stopped_turns = await _stop_turns_that_went_on(conn, known)
        await _skip_past_firings(conn, known)
        for entry in await erasure_log.missing(conn, known.erasures):
            await again.repeat(conn, entry)
            outcome.erasures += 1
    elif lock and not await keys.ever_made(conn):
        _, outcome.new_key = await keys.create(conn, DEFAULT_TENANT, "made by a restore", KeyAccess.FULL)
    await _count(conn, known, outcome)
    return outcome


async def _copy_keys(conn: Connection, known: Knowledge, outcome: Outcome) -> None:
    restored = {key.id: key for key in await keys.every(conn)}
    for row in known.api_keys:
        if not (key := restored.get(row["id"])):
            outcome.added_keys += 1
            await conn.execute(insert(schema.tenants).values(id=row["tenant_id"]).on_conflict_do_nothing())
            await conn.execute(insert(schema.api_keys), row)
        elif row["revoked_at"] and not key.revoked_at:
            outcome.revoked_keys += 1
            await keys.revoke(conn, key.id)
    for tenant_id in {row["tenant_id"] for row in known.api_keys if row["id"] not in restored}:
        await registry.install_for(conn, tenant_id)


async def _stop_turns_that_went_on(conn: Connection, known: Knowledge) -> int:
    """Cancels each turn that has since called a tool or had an approval answered. Run again, it would act twice."""
    stopped = set[tuple[str, str]]()
    for row in await conn.execute(runs.RUNS.where(schema.UNFINISHED)):
        run = load(Run, row)
        if await _note_started_calls(conn, known, run.chain):
            stopped.add((run.conversation_id, run.id))
    asked = schema.waits.c
    pending = select(asked.id, asked.conversation_id, asked.run_id).where(waits.IS_APPROVAL, waits.PENDING)
    for approval_id, conversation_id, run_id in await conn.execute(pending):
        if approval_id in known.settled_approval_ids:
            await _note_started_calls(conn, known, [run_id])
            stopped.add((conversation_id, run_id))
    for conversation_id, run_id in sorted(stopped):
        await approvals.withdraw(conn, conversation_id, run_id)
    return len(stopped)


async def _note_started_calls(conn: Connection, known: Knowledge, run_ids: list[str]) -> bool:
    """Marks the calls that these runs have started since, so that none is said not to have run. True if any was."""
    has_acted = False
    for call in (call for run_id in run_ids for call in known.started_calls.get(run_id, [])):
        place = {"step_id": call["step_id"], "index": call["index"]}
        if not await conn.scalar(select(schema.calls.c.started_by).filter_by(**place)):
            await conn.execute(update(schema.calls).filter_by(**place).values(started_by=call["started_by"]))
            has_acted = True
    return has_acted


async def _skip_past_firings(conn: Connection, known: Knowledge) -> None:
    """A schedule that has fired since does not fire for that time again."""
    schedules = schema.waits
    due = select(schedules.c.id, schedules.c.agent_id).where(_IS_DUE_SCHEDULE)
    for schedule_id, agent_id in await conn.execute(due):
        if due_at := known.schedules_due_at.get(schedule_id):
            await conn.execute(update(schedules).filter_by(id=schedule_id).values(due_at=due_at))
        elif agent_id in known.agent_ids:
            await conn.execute(delete(schedules).filter_by(id=schedule_id))


async def _count(conn: Connection, known: Knowledge | None, outcome: Outcome) -> None:
    async def count(query: Any) -> int:
        return (await conn.execute(select(func.count()).select_from(query.subquery()))).scalar_one()

    agents, api_keys = schema.agents.c, schema.api_keys.c
    agent_ids = set(
        await conn.scalars(select(agents.id).where(agents.tenant_id != DELETED_TENANT, agents.serves_id.is_(None)))
    )
    outcome.agents = len(agent_ids)
    outcome.undeleted_agents = len(agent_ids - known.agent_ids) if known else 0
    outcome.unfinished_runs = await count(select(schema.runs.c.id).where(schema.UNFINISHED))
    outcome.due_schedules = await count(select(schema.waits.c.id).where(_IS_DUE_SCHEDULE))
    unexpired = api_keys.expires_at.is_(None) | (api_keys.expires_at > func.now())
    outcome.working_keys = await count(select(api_keys.id).where(api_keys.revoked_at.is_(None), unexpired))
    outcome.has_keys = await keys.ever_made(conn)
