"""Scrubs what runs keep about their messages: providers' errors, contexts, and reports that are not yet delivered."""

from collections.abc import Collection
from datetime import datetime
from typing import Any

from sqlalchemy import delete, select, update

from perdure.domain.base import Json
from perdure.domain.runs.approvals import Approval
from perdure.domain.runs.calls import call_key
from perdure.domain.runs.conversations import Conversation
from perdure.domain.runs.messages import ERASED, Message, last_said
from perdure.domain.runs.runs import Run, RunStatus
from perdure.domain.runs.waits import Delay, wait_id
from perdure.store.db import schema
from perdure.store.db.database import Connection, load
from perdure.store.db.paging import within
from perdure.store.db.schema import agents, outbox, runs, scratch_files, steps
from perdure.store.db.schema.run_tables import WAITING
from perdure.store.runs import events, inner_calls, messages, turns, verdicts, waits
from perdure.store.runs.runs import RUNS


async def scrub(
    conn: Connection, conversation: Conversation, rewritten: Collection[Message], errors_until: datetime | None
) -> None:
    if rewritten:
        failed = await _scrub_errors(conn, conversation, min(message.position for message in rewritten), errors_until)
        await _scrub_deliveries(conn, conversation, failed | {m.run_id for m in rewritten if m.run_id})
        asked_in = {message.run_id for message in rewritten if message.role.is_input and message.run_id}
        is_closed = runs.c.status.in_([RunStatus.FAILED, RunStatus.CANCELLED])
        await conn.execute(update(runs).where(turns.in_turns_of(asked_in), is_closed).values(requester=None))
        ended = select(runs.c.turn_id).where(runs.c.id.in_({m.run_id for m in rewritten}), is_closed)
        await conn.execute(delete(scratch_files).where(scratch_files.c.turn_id.in_(ended)))
        await _scrub_calls(conn, rewritten)
        await verdicts.erase(conn, {message.run_id for message in rewritten if message.run_id})


async def _scrub_calls(conn: Connection, rewritten: Collection[Message]) -> None:
    """What their scripts' calls were given, and what any of their calls has said of its progress."""
    keys = await inner_calls.erase(conn, {message.step_id for message in rewritten if message.step_id})
    for message in rewritten:
        indexes = range(len(message.calls)) if message.call_index is None else [message.call_index]
        keys += [call_key(message.step_id or "", index) for index in indexes]
    await events.erase_progress(conn, keys)


async def _scrub_errors(
    conn: Connection, conversation: Conversation, position: int, until: datetime | None
) -> set[str]:
    """Blanks the errors of all later prompts, since a provider may quote any part of one, in any form.

    Returns the runs whose failure it has changed.
    """
    here = select(runs.c.id).filter_by(conversation_id=conversation.id)
    later = (
        steps.c.agent_id == conversation.agent_id,
        steps.c.run_id.in_(here),
        steps.c.recipe["last_position"].as_integer() >= position,
        *within(steps.c.created_at, None, until),
    )
    await conn.execute(update(steps).where(*later, steps.c.error != ERASED).values(error=ERASED))
    troubled = RUNS.where(runs.c.failure.is_not(None) | WAITING.is_not(None))
    changed = set()
    for row in await conn.execute(troubled.where(runs.c.id.in_(select(steps.c.run_id).where(*later)))):
        run = load(Run, row)
        if run.waiting:
            for delay in await waits.find(conn, Delay, id=wait_id(run.id)):
                await waits.save(conn, delay.but(waiting=delay.waiting.but(message=ERASED)))
        elif run.failure and run.failure.message != ERASED:
            await conn.execute(
                update(runs)
                .where((runs.c.id == run.id) | (runs.c.merged_into == run.id))
                .values(failure=run.failure.but(message=ERASED))
            )
            changed.add(run.id)
    return changed


async def _scrub_deliveries(conn: Connection, conversation: Conversation, run_ids: set[str]) -> None:
    waiting = select(*RUNS.selected_columns, outbox.c.id, outbox.c.body).where(
        outbox.c.agent_id == conversation.agent_id, runs.c.id == outbox.c.body["run_id"].as_string()
    )
    for row in await conn.execute(waiting):
        run, (delivery_id, body) = load(Run, row), row[-2:]
        run = next((each for each in await turns.runs_of(conn, [run.id]) if each.id == run.merged_into), run)
        if not run_ids.isdisjoint(run.chain) or body.get("approvals"):  # A deferred one may be another run's.
            await conn.execute(update(outbox).filter_by(id=delivery_id).values(body=await _scrubbed(conn, run, body)))


async def _scrubbed(conn: Connection, run: Run, body: Json) -> Json:
    """A report, with the marker in place of whatever its run no longer holds."""
    written = [message for run_id in run.chain for message in await messages.of_run(conn, run_id)]
    said, changes = last_said(written), dict[str, Any]()
    if files := body.get("files"):
        left = {link.url for message in written for link in message.file_links}
        changes["files"] = [file for file in files if file["url"] in left]
    if body.get("text") and not said.startswith(body["text"].partition("\n[Clipped")[0]):
        changes["text"] = ERASED
    if run.failure and run.failure.message == ERASED and "stop_reason" in body:  # Only a webhook has its words.
        changes["error"] = ERASED
    if calls := body.get("approvals"):
        named = schema.waits.c.key.in_([call["tool_call_id"] for call in calls])
        asked = await waits.find(conn, Approval, waits.IS_APPROVAL, named, conversation_id=run.conversation_id)
        whole = {each.key for each in asked if each.arguments != "{}"}
        changes["approvals"] = [call if call["tool_call_id"] in whole else call | {"arguments": "{}"} for call in calls]
    return body | changes


async def forks_since(conn: Connection, tenant_id: str, agent_id: str, message: Message) -> list[str]:
    """The agents that were forked at a step of this one after the message was stored, and their own forks."""
    origin = steps.c.id == agents.c.metadata["forked_from"].as_string()
    pairs = select(steps.c.agent_id, agents.c.id).where(
        origin, agents.c.tenant_id == tenant_id, agents.c.created_at >= message.created_at
    )
    found = [agent_id]
    for source, fork in await conn.execute(pairs.order_by(agents.c.ordinal)):
        if source in found:
            found.append(fork)
    return found[1:]
