"""Results that come after their tool has answered "pending", or from a call's own workflow. The first one stands."""

import json
from collections.abc import Sequence
from contextlib import suppress
from enum import StrEnum

from sqlalchemy import select

from perdure import tracing
from perdure.domain.base import now
from perdure.domain.errors import Conflict, NotFound, RunOver, TooLate
from perdure.domain.ids import digest
from perdure.domain.runs.protocol import ConversationRef, Returned
from perdure.domain.runs.requesters import Requester
from perdure.domain.runs.waits import LateCall, McpTask, StartedCall, WaitKind, wait_id
from perdure.settings import Settings
from perdure.store.agents import secrets
from perdure.store.agents.secrets import Vault
from perdure.store.db import schema
from perdure.store.db.database import Connection
from perdure.store.runs import outbox, run_lifecycle, runs, started_calls, waits
from perdure.tools.results import OUTCOME_UNKNOWN, Result, failure, from_worker


class Delivered(StrEnum):
    """What became of a result."""

    ACCEPTED = "accepted"
    EARLY = "early"  # Its tool has not answered yet. It is kept, and stands.
    REPEATED = "repeated"  # The same one was taken before.


async def expect(conn: Connection, started: StartedCall, task: McpTask | None, settings: Settings) -> StartedCall:
    """Has a call whose tool has answered "pending" wait for its result."""
    waiting = started.let_go(WaitKind.CALLBACK).but(in_worker=False, is_followed=False, mcp_task=task)
    await waits.put(conn, waiting)
    if task:
        await started_calls.follow(conn, waiting, None, settings.heartbeat_seconds)
    await outbox.wake(conn, started.tenant_id, [_conversation_of(started)])  # To set its alarm.
    return waiting


def not_found(call_key: str) -> NotFound:
    return NotFound(f"No call with the key {call_key} waits for a result. It may have had one from its own tool.")


async def lock(conn: Connection, call_key: str, **whose: str) -> tuple[StartedCall, Requester | None]:
    """Locks the conversation of a call that has begun. Returns the call, and who it was made for."""
    for seen in await waits.find(conn, StartedCall, id=wait_id(call_key), call_key=call_key, **whose):
        with suppress(RunOver):
            requester = (await run_lifecycle.lock(conn, seen.run_id, even_if_over=True)).run.requester
            for late in await waits.find(conn, LateCall, waits.IS_LATE, run_id=seen.run_id, call_key=call_key):
                requester = late.requester
            if started := await started_calls.get(conn, call_key):
                return started, requester
    raise not_found(call_key)


async def deliver(conn: Connection, vault: Vault, call_key: str, returned: Returned, **whose: str) -> Delivered:
    """Takes a result from outside. Raises TooLate, or Conflict if the call has had another."""
    started, requester = await lock(conn, call_key, **whose)
    if not started.token_digest:
        raise Conflict(f"{started.key} takes no delivered result, since it brings its own.")
    sent = digest(returned.ok, json.dumps(returned.value, sort_keys=True))
    if started.delivered == sent:
        return Delivered.REPEATED
    if started.delivered or started.result:
        raise Conflict(f"The call {call_key} has already had another result, which stands.")
    require_waiting(started)
    await waits.put(conn, started.but(kind=WaitKind.CALLBACK, delivered=sent))
    hidden = await secrets.of_call(conn, vault, started.agent_id, requester)
    await resolve(conn, started, from_worker(returned, None).without(hidden))
    return Delivered.ACCEPTED if started.due_at else Delivered.EARLY


def require_waiting(started: StartedCall) -> None:
    if started.was_cancelled:
        raise TooLate(f"The call {started.call_key} was cancelled.")
    if started.delivered or started.result:
        raise TooLate(f"The call {started.call_key} has had its result.")
    if started.resolved_at or (started.due_at and started.due_at < now()):
        raise TooLate(f"The call {started.call_key} is overdue. The model is told that no result came in time.")


async def resolve(conn: Connection, started: StartedCall, result: Result) -> None:
    """Gives a locked call its result, unless it has had one."""
    if await waits.resolve(conn, started.id, result.as_json()):
        await outbox.wake(conn, started.tenant_id, [_conversation_of(started)])
        if tracing.is_on():
            run = await runs.get(conn, started.tenant_id, started.run_id)
            tracing.record_call(run, started.key, started.call_key, started.created_at, ok=result.ok)


async def followed(conn: Connection, agent_ids: Sequence[str]) -> list[StartedCall]:
    """The calls of these agents whose own workflows have been started, and should be running."""
    is_in_outbox = select(schema.outbox.c.id).where(schema.outbox.c.lane == schema.waits.c.call_key).exists()
    theirs = schema.waits.c.agent_id.in_(agent_ids)
    waiting = await waits.find(conn, StartedCall, waits.IS_DELIVERED, waits.PENDING, theirs, ~is_in_outbox)
    return [each for each in waiting if each.is_followed or each.mcp_task]


async def recover(conn: Connection, call_key: str, settings: Settings) -> None:
    """Deals with a call whose own workflow is gone. Only a poll is safe to start again."""
    started, _ = await lock(conn, call_key)
    if started.mcp_task and not started.resolved_at:
        await started_calls.follow(conn, started, None, settings.heartbeat_seconds)
    elif started.is_followed:
        await resolve(conn, started, failure(OUTCOME_UNKNOWN.format(cause="its workflow was lost")))


def _conversation_of(started: StartedCall) -> ConversationRef:
    return ConversationRef(agent_id=started.agent_id, conversation_id=started.conversation_id)
