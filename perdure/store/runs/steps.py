"""Reads and writes steps, and the calls in their replies."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from sqlalchemy import JSON, any_, bindparam, func, select, text, update

from perdure.domain.base import now
from perdure.domain.errors import NotFound
from perdure.domain.paging import Page
from perdure.domain.runs.calls import Call, Outcome, Reply, call_key
from perdure.domain.runs.messages import Message
from perdure.domain.runs.runs import Run
from perdure.domain.runs.steps import Step, StepKind, StepStatus, Usage
from perdure.domain.tools.tools import Tool
from perdure.store.agents.graveyard import is_live
from perdure.store.db.database import AnyRow, Connection, columns, load
from perdure.store.db.paging import fetch_page, tagged
from perdure.store.db.schema import calls, inner_calls, messages, steps, tool_revisions, tools
from perdure.store.db.writes import RowWrite
from perdure.store.runs.messages import MESSAGES

_LATELY = 200  # Steps.
_STEPS = select(*columns(steps, Step))
_LIVE = _STEPS.where(is_live(steps.c.agent_id))
_OF_RUN = _STEPS.where(steps.c.run_id == bindparam("run")).order_by(steps.c.ordinal)
_ATTEMPTS = _OF_RUN.where(steps.c.kind == bindparam("kind"), steps.c.number == bindparam("number"))
_INSERT = RowWrite.insert(steps)
_UPDATE = RowWrite.update(steps, "id")
_CALLS = select(*columns(calls, Call)).where(calls.c.step_id == bindparam("step")).order_by(calls.c.index)
_ANSWERED = text("steps.status = 'success' AND steps.kind = 'reply'")  # As literals, for the partial index.
_STORED_CALLS = select(
    *columns(calls, Call), steps.c.run_id, calls.c.step_id, calls.c.index, steps.c.snapshot_id, calls.c.started_by
).join(steps)
_REVISION = func.json_extract_path_text(bindparam("revisions", type_=JSON), calls.c.tool)
_REPLY_AT = steps.c.recipe["last_position"].as_integer() + 1  # A reply is stored only if nothing came between.
_FIND_CALL = (
    _STORED_CALLS.add_columns(
        select(tool_revisions.c.content).where(tool_revisions.c.id == _REVISION).scalar_subquery(),
        *MESSAGES.selected_columns,
    )
    .join(messages, (messages.c.conversation_id == bindparam("conversation")) & (messages.c.position == _REPLY_AT))
    .where(steps.c.run_id == any_(bindparam("runs")), _ANSWERED, steps.c.number == bindparam("number"))
    .where(calls.c.index == bindparam("index"))
)
_ADD_CALL = RowWrite.insert(calls)
_CHANGE_CALL = RowWrite.update(calls, "step_id", "index")
_CHANGE_INNER_CALL = RowWrite.update(inner_calls, "step_id", "index", "part")


@dataclass(frozen=True)
class StoredCall:
    """A call, with the step and the run that it belongs to."""

    call: Call
    run_id: str
    step_id: str
    index: int
    snapshot_id: str
    started_by: str | None
    part: int = 0  # Of the calls that a script makes.

    @property
    def idempotency_key(self) -> str:
        return call_key(self.step_id, self.index, self.part)


@dataclass(frozen=True)
class StepFilter:
    """Which steps to list."""

    agent_id: str | None = None
    run_id: str | None = None
    model_id: str | None = None
    feedback: str | None = None
    has_feedback: bool | None = None
    tags: list[str] = field(default_factory=list)
    since: datetime | None = None
    until: datetime | None = None


async def attempts(conn: Connection, run_id: str, kind: StepKind, number: int) -> list[Step]:
    """A step's attempts. There is one, unless its prompt changed between them."""
    return [load(Step, row) for row in await conn.execute(_ATTEMPTS, {"run": run_id, "kind": kind, "number": number})]


async def begin(conn: Connection, step: Step, earlier: Sequence[Step]) -> Step:
    """Records a prompt before it is sent. Sending the same one again adds no row."""
    for attempt in earlier:
        if attempt.status is StepStatus.PENDING:
            # A new snapshot can give the same request, and a reply counts only under the current one.
            if (attempt.request_hash, attempt.snapshot_id) == (step.request_hash, step.snapshot_id):
                return attempt
            await end(conn, attempt.id, StepStatus.FAILED, error=attempt.error or "A newer prompt replaced this one.")
    await conn.write_later(_INSERT, **dict(step))
    return step


async def change(conn: Connection, step_id: str, **changes: Any) -> None:
    await conn.write_later(_UPDATE, id=step_id, **changes)


async def end(conn: Connection, step_id: str, status: StepStatus, **changes: Any) -> None:
    await change(conn, step_id, status=status, completed_at=now(), **changes)


async def add_usage(conn: Connection, step_id: str, usage: Usage) -> bool:
    """Returns whether the step still exists."""
    so_far = await conn.scalar(select(steps.c.usage).filter_by(id=step_id).with_for_update(key_share=True))
    if so_far is not None:
        await change(conn, step_id, usage=Usage.model_validate(so_far) + usage)
    return so_far is not None


async def end_pending(conn: Connection, run_id: str, status: StepStatus, error: str | None) -> None:
    pending = update(steps).where(steps.c.run_id == run_id, steps.c.status == StepStatus.PENDING)
    await conn.execute(pending.values(status=status, error=error, completed_at=now()))


async def add_calls(conn: Connection, step_id: str, new: Sequence[Call]) -> None:
    for index, call in enumerate(new):
        await conn.write_later(_ADD_CALL, step_id=step_id, index=index, key=call_key(step_id, index), **dict(call))


async def change_call(conn: Connection, step_id: str, index: int, part: int = 0, **changes: Any) -> None:
    if part:
        await conn.write_later(_CHANGE_INNER_CALL, step_id=step_id, index=index, part=part, **changes)
    else:
        await conn.write_later(_CHANGE_CALL, step_id=step_id, index=index, **changes)


async def find_call(conn: Connection, run: Run, number: int, index: int) -> tuple[StoredCall, Message, Tool | None]:
    """A call, the reply that made it, and its tool as the run pinned it, unless that has been deleted."""
    assert run.plan, "it has taken a step"
    place = {"conversation": run.conversation_id, "runs": run.chain, "number": number, "index": index}
    revisions = {pin.name: pin.revision for pin in run.plan.tools}
    row = (await conn.execute(_FIND_CALL, {**place, "revisions": revisions})).one()
    end = len(_STORED_CALLS.selected_columns)
    return _stored_call(row[:end]), load(Message, row[end + 1 :]), Tool.model_validate(row[end]) if row[end] else None


def _stored_call(row: AnyRow | tuple[Any, ...]) -> StoredCall:
    return StoredCall(load(Call, row), *row[len(Call.model_fields) :])


async def reply(conn: Connection, step: Step) -> Reply:
    return Reply(calls=[load(Call, row) for row in await conn.execute(_CALLS, {"step": step.id})], flaw=step.flaw)


async def replies(conn: Connection, run_ids: Sequence[str], first_step: int = 0) -> list[Reply]:
    query = select(*columns(calls, Call), calls.c.index, steps.c.number, steps.c.flaw).select_from(
        steps.outerjoin(calls)
    )
    found: dict[int, Reply] = {}
    for row in await conn.execute(
        query.where(steps.c.run_id.in_(run_ids), _ANSWERED, steps.c.number >= first_step).order_by(
            steps.c.number, calls.c.index
        )
    ):
        *_, index, number, flaw = row
        step_calls = found.setdefault(number, Reply(flaw=flaw)).calls
        if index is not None:
            step_calls.append(load(Call, row))
    return list(found.values())


async def count_replies(conn: Connection, run_ids: Sequence[str]) -> int:
    return (await conn.execute(select(func.count()).where(steps.c.run_id.in_(run_ids), _ANSWERED))).scalar_one()


async def calls_of(conn: Connection, run_ids: Sequence[str]) -> list[StoredCall]:
    query = _STORED_CALLS.where(steps.c.run_id.in_(run_ids))
    return [*map(_stored_call, await conn.execute(query.order_by(steps.c.ordinal, calls.c.index)))]


async def open_calls(conn: Connection, run_ids: Sequence[str]) -> list[StoredCall]:
    query = _STORED_CALLS.where(steps.c.run_id.in_(run_ids), calls.c.outcome.is_(None))
    return [*map(_stored_call, await conn.execute(query.order_by(calls.c.index)))]


async def has_lately_used(conn: Connection, agent_id: str, mcp_server_id: str) -> bool:
    """Whether any of an agent's latest steps got a result from that server."""
    latest = select(steps.c.id).filter_by(agent_id=agent_id).order_by(steps.c.ordinal.desc()).limit(_LATELY)
    names = select(tools.c.name).filter_by(mcp_server_id=mcp_server_id)
    found = select(calls).where(
        calls.c.step_id.in_(latest), calls.c.tool.in_(names), calls.c.outcome == Outcome.SUCCESS
    )
    return bool(await conn.scalar(select(found.exists())))


async def of_run(conn: Connection, run_id: str) -> list[Step]:
    return [load(Step, row) for row in await conn.execute(_OF_RUN, {"run": run_id})]


async def get(conn: Connection, tenant_id: str, step_id: str) -> Step:
    row = (await conn.execute(_LIVE.filter_by(id=step_id, tenant_id=tenant_id))).first()
    if row is None:
        raise NotFound(f"Step {step_id} was not found.")
    return load(Step, row)


async def search(conn: Connection, tenant_id: str, wanted: StepFilter, page: Page) -> list[Step]:
    query = _LIVE.where(steps.c.tenant_id == tenant_id)
    for name in ("agent_id", "run_id", "feedback"):
        if value := getattr(wanted, name):
            query = query.where(steps.c[name] == value)
    if wanted.model_id:
        named = steps.c.model.endswith(f"/{wanted.model_id}", autoescape=True)
        query = query.where(named | (steps.c.model == wanted.model_id))
    if wanted.has_feedback is not None:
        query = query.where(steps.c.feedback.is_not(None) == wanted.has_feedback)
    if wanted.tags:
        query = query.where(tagged(steps.c.tags, wanted.tags, match_all=False))
    if wanted.since:
        query = query.where(steps.c.created_at >= wanted.since)
    if wanted.until:
        query = query.where(steps.c.created_at <= wanted.until)
    return [load(Step, row) for row in await fetch_page(conn, query, steps, page)]
