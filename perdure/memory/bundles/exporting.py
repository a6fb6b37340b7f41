"""Reads agents into a bundle. Give it a connection that sees one moment."""

from collections.abc import Sequence

from sqlalchemy import select

from perdure.domain.agents import Agent
from perdure.domain.bundles import AgentCopy, ArchiveCopy, BlockCopy, Bundle, ConversationCopy, FileCopy
from perdure.domain.conversations import Conversation
from perdure.domain.facts import FactClaim
from perdure.domain.messages import Message, Role
from perdure.domain.paging import EVERYTHING
from perdure.domain.passages import Archive, ArchiveKind
from perdure.memory import archival, archives, blocks, facts, files
from perdure.memory.context import memory_versions, open_files
from perdure.memory.index import corpora
from perdure.store import agents, schedules, schema, secrets, tools
from perdure.store.database import Connection, columns, load
from perdure.store.messages import MESSAGES
from perdure.store.run_lifecycle import result_message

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
        blocks=[
            BlockCopy(block=block, revisions=(await blocks.revisions(conn, block.id, block.version))[::-1])
            for block in held
        ],
        archives=[await _archive(conn, each) for each in attached if with_files or each.kind is ArchiveKind.ARCHIVE],
        tools=await tools.resolve(conn, main.tenant_id, [name for copy in copies for name in copy.tools]),
    )


async def _agent(conn: Connection, agent: Agent) -> AgentCopy:
    own_gates = (
        select(schema.tools.c.name, schema.agent_tools.c.requires_approval)
        .join(schema.agent_tools)
        .filter_by(agent_id=agent.id)
    )
    claims = select(*columns(schema.claims, FactClaim)).filter_by(agent_id=agent.id).order_by(schema.claims.c.ordinal)
    threads = (
        select(*columns(schema.conversations, Conversation))
        .filter_by(agent_id=agent.id)
        .order_by(schema.conversations.c.ordinal)
    )
    return AgentCopy(
        agent=agent,
        conversations=[await _conversation(conn, load(Conversation, row)) for row in await conn.execute(threads)],
        blocks={
            stamp.id: stamp.restricted
            for stamp in await memory_versions.of_agent(conn, agent)
            if stamp.id.startswith("block-")
        },
        tools={row.name: row.requires_approval for row in await conn.execute(own_gates.order_by(schema.tools.c.name))},
        claims=[load(FactClaim, row) for row in await conn.execute(claims)],
        many_valued=await facts.many_valued_predicates(conn, agent.id),
        schedules=await schedules.page_of(conn, agent.id, EVERYTHING),
        open_files=await open_files.of_agent(conn, agent),
        secret_names=(await secrets.names(conn, [agent.id]))[agent.id],
    )


async def _conversation(conn: Connection, conversation: Conversation) -> ConversationCopy:
    every = MESSAGES.where(
        schema.messages.c.conversation_id == conversation.id, schema.messages.c.role != Role.INSTRUCTIONS
    )
    stored = [load(Message, row) for row in await conn.execute(every.order_by(schema.messages.c.position))]
    read_until = await conn.scalar(select(schema.reflections.c.read_until).filter_by(conversation_id=conversation.id))
    return ConversationCopy(conversation=conversation, messages=_with_all_results(stored), read_until=read_until)


def _with_all_results(stored: Sequence[Message]) -> list[Message]:
    """A run in progress stays behind, and providers refuse a call with no result."""
    last = max((index for index, message in enumerate(stored) if message.calls), default=None)
    if last is None:
        return list(stored)
    answered = sum(message.role is Role.TOOL for message in stored[last:])
    closing = [
        result_message(stored[last], index, text=_UNANSWERED, ok=False)
        for index in range(answered, len(stored[last].calls))
    ]
    return [*stored, *(each.but(position=place) for place, each in enumerate(closing, stored[-1].position + 1))]


async def _archive(conn: Connection, archive: Archive) -> ArchiveCopy:
    copy = ArchiveCopy(archive=archive, embedding=(await corpora.spaces_of(conn, [archive.id]))[archive.id][-1].model)
    if archive.kind is ArchiveKind.ARCHIVE:
        return copy.but(passages=await archival.page_of(conn, [archive.id], None, EVERYTHING))
    pages = select(schema.file_pages.c.text).order_by(schema.file_pages.c.number)
    readable = reversed(await files.readable(conn, [archive.id]))
    return copy.but(
        files=[
            FileCopy(file=file, pages=list(await conn.scalars(pages.filter_by(file_id=file.id)))) for file in readable
        ]
    )
