"""Reads agents into a bundle. Give it a connection that sees one moment."""

import asyncio
from datetime import datetime

from sqlalchemy import select

from perdure.domain.agents import Agent
from perdure.domain.memory.blocks import Revision
from perdure.domain.memory.bundles import AgentCopy, ArchiveCopy, BlockCopy, Bundle, ConversationCopy, FileCopy
from perdure.domain.memory.facts import Declared, FactClaim
from perdure.domain.memory.passages import Archive, ArchiveKind, Passage
from perdure.domain.paging import EVERYTHING
from perdure.domain.runs.conversations import Conversation
from perdure.domain.runs.messages import Message, Role
from perdure.memory import archival, archives, blocks, facts, files
from perdure.memory.bundles.spool import Spool
from perdure.memory.context import memory_versions, open_files
from perdure.memory.index import corpora
from perdure.memory.skills import store as skills
from perdure.store.agents import agents, secrets, tools
from perdure.store.db import schema
from perdure.store.db.database import Connection, columns, load
from perdure.store.runs import schedules
from perdure.store.runs.messages import WITH_FILES
from perdure.store.runs.run_lifecycle import result_message

_UNANSWERED = "This call had no result yet when the agent was copied."


async def pack(conn: Connection, agent: Agent, *, with_files: bool = True) -> Bundle:
    """An agent and its sleep-time agent go together, whichever is asked for."""
    main = await agents.get(conn, agent.tenant_id, agent.memory_id)
    pair = [main, *([await agents.get(conn, main.tenant_id, main.sleeptime.helper_id)] if main.sleeptime else [])]
    copies = [await _agent(conn, each) for each in pair]
    attached = [each for kind in ArchiveKind for each in await archives.of_agent(conn, main, kind)]
    held = [
        await blocks.get(conn, main.tenant_id, each)
        for each in dict.fromkeys(b for copy in copies for b in copy.blocks)
    ]
    return Bundle(
        agents=[copies[0].but(archive_ids=[archive.id for archive in attached]), *copies[1:]],
        blocks=[BlockCopy(block=block, revisions=await revisions(conn, block.id)) for block in held],
        archives=[await _archive(conn, each) for each in attached if with_files or each.kind is ArchiveKind.ARCHIVE],
        tools=await tools.resolve(conn, main.tenant_id, [name for copy in copies for name in copy.tools]),
    )


async def revisions(conn: Connection, block_id: str, until: datetime | None = None) -> Spool[Revision]:
    table = schema.block_revisions
    query = select(*columns(table, Revision)).filter_by(block_id=block_id).order_by(table.c.version)
    return await Spool.of_rows(conn, Revision, query.where(table.c.created_at <= until) if until else query)


async def _agent(conn: Connection, agent: Agent) -> AgentCopy:
    own_gates = (
        select(schema.tools.c.name, schema.agent_tools.c.requires_approval)
        .join(schema.agent_tools)
        .filter_by(agent_id=agent.id)
    )
    claims = select(*columns(schema.claims, FactClaim)).filter_by(agent_id=agent.id).order_by(schema.claims.c.ordinal)
    held = (
        select(*columns(schema.conversations, Conversation))
        .filter_by(agent_id=agent.id)
        .where(schema.conversations.c.side.is_(None))
        .order_by(schema.conversations.c.ordinal)
    )
    return AgentCopy(
        agent=agent,
        conversations=[await _conversation(conn, load(Conversation, row)) for row in await conn.execute(held)],
        blocks={
            stamp.id: stamp.restricted
            for stamp in await memory_versions.of_agent(conn, agent)
            if stamp.id.startswith("block-")
        },
        tools={row.name: row.requires_approval for row in await conn.execute(own_gates.order_by(schema.tools.c.name))},
        claims=[load(FactClaim, row) for row in await conn.execute(claims)],
        many_valued=await facts.predicates_declared(conn, agent.id, Declared.MANY),
        single_valued=await facts.predicates_declared(conn, agent.id, Declared.ONE),
        kept_gates=await tools.gates_kept(conn, agent.id),
        schedules=await schedules.page_of(conn, agent.id, EVERYTHING),
        open_files=await open_files.of_agent(conn, agent),
        skills=[] if agent.serves_id else [await skills.files_of(conn, s) for s in await skills.of_agent(conn, agent)],
        secret_names=(await secrets.names(conn, [agent.id]))[agent.id],
    )


async def _conversation(conn: Connection, conversation: Conversation) -> ConversationCopy:
    every = WITH_FILES.where(
        schema.messages.c.conversation_id == conversation.id, schema.messages.c.role != Role.INSTRUCTIONS
    )
    stored = await Spool.of_rows(conn, Message, every.order_by(schema.messages.c.position))
    await asyncio.to_thread(_close_open_calls, stored)
    read_until = await conn.scalar(select(schema.reflections.c.read_until).filter_by(conversation_id=conversation.id))
    return ConversationCopy(conversation=conversation, messages=stored, read_until=read_until)


def _close_open_calls(stored: Spool[Message]) -> None:
    """A run in progress stays behind, and providers refuse a call with no result."""
    answered = 0
    for message in reversed(stored):
        answered += message.role is Role.TOOL
        if message.calls:
            for index in range(answered, len(message.calls)):
                closing = result_message(message, index, text=_UNANSWERED, ok=False)
                stored.append(closing.but(position=stored[-1].position + 1))
            return


async def _archive(conn: Connection, archive: Archive) -> ArchiveCopy:
    copy = ArchiveCopy(archive=archive, embedding=(await corpora.spaces_of(conn, [archive.id]))[archive.id][-1].model)
    if archive.kind is ArchiveKind.ARCHIVE:
        in_order = archival.PASSAGES.order_by(schema.passages.c.created_at, schema.passages.c.ordinal)
        return copy.but(passages=await Spool.of_rows(conn, Passage, in_order.filter_by(archive_id=archive.id)))
    pages = select(schema.file_pages.c.text).order_by(schema.file_pages.c.number)
    readable = reversed(await files.readable(conn, [archive.id]))
    return copy.but(
        files=[
            FileCopy(file=file, pages=list(await conn.scalars(pages.filter_by(file_id=file.id)))) for file in readable
        ]
    )
