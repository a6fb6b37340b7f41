"""Repeats an erasure in a database that was restored from before it."""

from sqlalchemy import Text, cast, select

from perdure.domain.agents import Agent
from perdure.domain.errors import Conflict
from perdure.domain.ids import DELETED_TENANT
from perdure.memory import archival
from perdure.memory.erasure import erase, past, purge
from perdure.memory.erasure.batch import Cutoffs
from perdure.store.agents import agents, erasure_log, leftovers
from perdure.store.agents.erasure_log import Entry, Erasable
from perdure.store.db import schema
from perdure.store.db.database import Connection
from perdure.store.db.schema import UNFINISHED, runs
from perdure.store.runs import approvals, conversations, run_lifecycle


async def repeat(conn: Connection, entry: Entry) -> None:
    """No worker may be running. What the entry names may be newer than the backup, and then nothing is done."""
    await erasure_log.add(conn, entry)
    match entry.kind:
        case Erasable.MESSAGE:
            await _message(conn, entry.item_id)
        case Erasable.PASSAGE:
            if archive_id := await conn.scalar(select(schema.passages.c.archive_id).filter_by(id=entry.item_id)):
                await erase.erase_passage(conn, await archival.get(conn, [archive_id], entry.item_id))
        case Erasable.FACT:
            owner_id = await conn.scalar(select(schema.facts.c.agent_id).filter_by(id=entry.item_id))
            if agent := await _agent(conn, owner_id):
                await erase.erase_fact(conn, agent, entry.item_id)
        case Erasable.PAST:
            await _past(conn, entry)
        case Erasable.AGENT:
            agent = await _agent(conn, entry.item_id)
            if tenant_id := agent.tenant_id if agent else await leftovers.tenant_of(conn, entry.item_id):
                await purge.purge(conn, tenant_id, entry.item_id)


async def _agent(conn: Connection, agent_id: str | None) -> Agent | None:
    live = select(schema.agents.c.tenant_id).where(schema.agents.c.tenant_id != DELETED_TENANT)
    if agent_id and (tenant_id := await conn.scalar(live.filter_by(id=agent_id))):
        return await agents.get(conn, tenant_id, agent_id)
    return None


async def _message(conn: Connection, message_id: str) -> None:
    queued = select(runs.c.conversation_id, runs.c.id).where(UNFINISHED, cast(runs.c.input, Text).contains(message_id))
    for conversation_id, run_id in await conn.execute(queued):
        await run_lifecycle.cancel(conn, conversation_id, [run_id])
    place = select(schema.messages.c.agent_id, schema.messages.c.conversation_id).filter_by(id=message_id)
    if not (row := (await conn.execute(place)).first()) or not (agent := await _agent(conn, row.agent_id)):
        return
    try:
        async with conn.savepoint():
            await erase.erase_message(conn, agent, message_id)
    except Conflict:  # Its turn was under way at the backup, and had ended by the erasure.
        await _stop(conn, row.conversation_id)
        await erase.erase_message(conn, agent, message_id)


async def _past(conn: Connection, entry: Entry) -> None:
    assert entry.before, "only a time makes a past"
    if not (agent := await _agent(conn, entry.item_id)):
        return
    for conversation_id in sorted(await past.held_conversations(conn, agent, entry.before)):
        await _stop(conn, conversation_id)
    cutoffs = Cutoffs.at(entry.before, entry.keep_learned)
    counts = await past.erase_batch(conn, agent, cutoffs, is_first=True)
    while counts is not None:
        assert counts, "no turn is left that could hold it up"
        counts = await past.erase_batch(conn, agent, cutoffs, is_first=False)


async def _stop(conn: Connection, conversation_id: str) -> None:
    await conversations.get(conn, conversation_id, lock=True)
    await approvals.cancel_everything(conn, conversation_id)
