"""Stores a bundle. A block or an archive whose id the tenant already has is shared, not stored again."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from heapq import merge
from itertools import count, groupby, repeat
from operator import itemgetter

from sqlalchemy import delete, insert, select

from perdure.domain.agents import Agent
from perdure.domain.base import Json, now
from perdure.domain.errors import NotFound
from perdure.domain.memory.blocks import Author
from perdure.domain.memory.bundles import AgentCopy, ArchiveCopy, BlockCopy, Bundle, ConversationCopy
from perdure.domain.memory.files import File
from perdure.domain.memory.skills import Skill
from perdure.domain.paging import Page
from perdure.domain.runs.conversations import Conversation
from perdure.domain.runs.protocol import ConversationRef
from perdure.memory import archival, archives, blocks, facts, files, recall
from perdure.memory.bundles.spool import batches
from perdure.memory.context.rendering import all_measured
from perdure.memory.skills import checks
from perdure.memory.skills import store as skills
from perdure.store.agents import agents, tools
from perdure.store.db import schema
from perdure.store.db.database import Connection
from perdure.store.runs import conversations, outbox, schedules


async def unpack(conn: Connection, tenant_id: str, bundle: Bundle, notes: list[str]) -> list[Agent]:
    """Stores a bundle. Its tools must be there already. Adds to `notes` whatever it has to change."""
    owners = {item: copy.agent.id for copy in reversed(bundle.agents) for item in (*copy.blocks, *copy.archive_ids)}
    mains = {copy.agent.id: copy.agent.memory_id for copy in bundle.agents}
    for block in bundle.blocks:
        await _block(conn, tenant_id, block, mains.get(owners.get(block.block.id, "")))
    for archive in bundle.archives:
        await _archive(conn, tenant_id, archive, mains.get(owners.get(archive.archive.id, "")), notes)
    made = [await _agent(conn, tenant_id, copy, notes) for copy in bundle.agents]
    # Paired only now, so that each has first been given its own blocks and no others.
    paired = [agent.but(serves_id=copy.agent.serves_id) for agent, copy in zip(made, bundle.agents, strict=True)]
    for helper in (agent for agent in paired if agent.serves_id):
        await agents.save(conn, helper)
    await outbox.wake(conn, tenant_id, [ConversationRef.main(agent.id) for agent in paired])
    return paired


async def _block(conn: Connection, tenant_id: str, copy: BlockCopy, owner: str | None) -> None:
    with suppress(NotFound):
        await blocks.get(conn, tenant_id, copy.block.id)
        return
    is_current = bool(copy.revisions) and copy.revisions[-1].value == copy.block.value
    version = len(copy.revisions) + (not is_current)
    await blocks.create(conn, tenant_id, copy.block.but(version=version), owner)
    if is_current:  # With its own author and time.
        await conn.execute(delete(schema.block_revisions).filter_by(block_id=copy.block.id))
    numbered = (r.but(block_id=copy.block.id, version=n, step_id=None) for n, r in enumerate(copy.revisions, 1))
    for batch in batches(numbered):
        await conn.execute(insert(schema.block_revisions), [*map(dict, batch)])


async def _archive(conn: Connection, tenant_id: str, copy: ArchiveCopy, owner: str | None, notes: list[str]) -> None:
    archive = copy.archive.but(tenant_id=tenant_id, created_with=owner)
    with suppress(NotFound):
        await archives.get(conn, tenant_id, archive.kind, archive.id)
        return
    numbers = count(2)
    while archive.kind.has_unique_names and await archives.page_of(
        conn, tenant_id, archive.kind, Page(1, ascending=True), archive.name
    ):
        archive = archive.but(name=f"{copy.archive.name} ({next(numbers)})")
    if archive.name != copy.archive.name:
        notes.append(f"The folder {copy.archive.name!r} is named {archive.name!r}, since its name is taken.")
    await archives.create(conn, archive, copy.embedding)
    first_with_key: dict[str | None, str] = {}
    for batch in batches(copy.passages):
        keys = [key if first_with_key.setdefault(key := archival.text_key(p), p.id) == p.id else None for p in batch]
        await archival.store(
            conn,
            archive.id,
            [(p.but(archive_id=archive.id, file_id=None), key) for p, key in zip(batch, keys, strict=True)],
        )
    for each in copy.files:
        file = File(
            **each.file.model_dump(include={"id", "name", "original_name", "media_type", "size", "created_at"}),
            folder_id=archive.id,
        )
        await conn.execute(insert(schema.files), dict(file))
        for number, page in enumerate(each.pages):
            await files.add_page(conn, file.id, number, len(each.pages), page)
        await files.end_reading(conn, file.id, None)


async def _agent(conn: Connection, tenant_id: str, copy: AgentCopy, notes: list[str]) -> Agent:
    agent = copy.agent.but(tenant_id=tenant_id, serves_id=None)
    if agent.key and await agents.with_key(conn, tenant_id, agent.key):
        notes.append(f"{agent.name}: its key was left out, since another agent has it.")
        agent = agent.but(key=None)
    await agents.create(conn, agent)
    await recall.create(conn, agent)
    for conversation in copy.conversations:
        await _conversation(conn, agent, conversation)
    await _messages(conn, agent, copy.conversations)
    for block_id, restricted in copy.blocks.items():
        await blocks.attach(conn, agent.id, await blocks.get(conn, tenant_id, block_id), restricted)
    await tools.keep_gates(conn, agent.id, copy.kept_gates)
    attached = await tools.resolve(conn, tenant_id, [*copy.tools])
    await tools.attach(conn, agent.id, attached)
    for tool in attached:
        if (gated := copy.tools[tool.name]) is not None:
            await tools.gate(conn, agent.id, tool, gated)
    own = set(
        await conn.scalars(
            select(schema.archives.c.id)
            .filter_by(tenant_id=tenant_id)
            .where(schema.archives.c.id.in_(copy.archive_ids))
        )
    )
    if archive_ids := [each for each in dict.fromkeys(copy.archive_ids) if each in own]:
        await conn.execute(
            insert(schema.agent_archives), [{"agent_id": agent.id, "archive_id": each} for each in archive_ids]
        )
    readable = {file.id: file for file in await files.readable(conn, archive_ids)}
    if views := [
        view
        for view in copy.open_files
        if view.file_id in readable and 0 < view.first_line <= readable[view.file_id].lines
    ]:
        await conn.execute(insert(schema.open_files), [{"agent_id": agent.id, **dict(view)} for view in views])
    for content in copy.skills:
        name, description = await asyncio.to_thread(checks.described, content)
        await skills.create(
            conn,
            tenant_id,
            skill := Skill(name=name, description=description, created_with=agent.id),
            content,
            Author(),
        )
        await skills.attach(conn, agent, skill)
    await facts.restore(conn, agent.id, copy.claims, copy.many_valued, copy.single_valued)
    for schedule in copy.schedules:
        await schedules.add(conn, schedule.but(tenant_id=tenant_id, agent_id=agent.id, last_run_id=None))
    return agent


async def _conversation(conn: Connection, agent: Agent, copy: ConversationCopy) -> None:
    kept = copy.conversation.model_dump(
        include={
            "id",
            "title",
            "description",
            "hidden",
            "model",
            "context_window_limit",
            "window",
            "summary_id",
            "state",
            "archived_at",
            "created_at",
        }
    )
    conversation = Conversation(**kept, tenant_id=agent.tenant_id, agent_id=agent.id)
    await conversations.create(conn, conversation)
    last = copy.messages[-1].position if copy.messages else 0
    await conversations.change(conn, conversation, next_position=max(last + 1, conversation.window.start))
    if agent.sleeptime or copy.read_until:
        cursor: Json = {
            "conversation_id": conversation.id,
            "agent_id": agent.id,
            "read_until": copy.read_until or last + 1,
        }
        if conversation.id == recall.remembered_id(agent.id):
            cursor |= {"remembered": True, "due_at": now()}
        await conn.execute(insert(schema.reflections), cursor)


async def _messages(conn: Connection, agent: Agent, copies: Sequence[ConversationCopy]) -> None:
    """Stores an agent's messages.

    Interleaved by time, since the order of storing is the order in which all of an agent's are listed.
    """
    numbered = [zip(repeat(number), each.messages) for number, each in enumerate(copies)]
    stored = set[str]()
    for number, stretch in groupby(merge(*numbered, key=lambda each: each[1].created_at), key=itemgetter(0)):
        into = copies[number].conversation.model_copy(update={"agent_id": agent.id})
        for batch in batches(message for _, message in stretch):
            linked = [m.but(run_id=None, copy_of=m.copy_of if m.copy_of in stored else None) for m in batch]
            await conversations.put(conn, into, await all_measured(linked))
            stored.update(message.id for message in batch)
