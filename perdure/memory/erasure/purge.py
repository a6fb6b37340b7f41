"""Deletes an agent with all that was its alone. A job then sees to what is large, and to Temporal's histories."""

from collections.abc import Sequence

from sqlalchemy import Column, Table, delete, func, select, update

from perdure.domain.agents import Agent
from perdure.domain.base import now
from perdure.domain.ids import DELETED_TENANT
from perdure.domain.messages import ERASED
from perdure.domain.protocol import ConversationRef
from perdure.memory import archives, blocks
from perdure.store import agents, conversations, deletion, forks, graveyard, schema, templates, usage
from perdure.store.database import Connection
from perdure.store.erasure_jobs import Job, JobKind, Receipt
from perdure.store.paging import delete_rows
from perdure.store.schema import agent_archives, agent_blocks, agent_skills, api_keys, outbox, runs

_OUT_OF_REACH = [
    "What it wrote to other agents, and to blocks and archives that they or a template use.",
    "Exports of it, and agents that were imported from one.",
    "What was sent to model providers, tools and webhooks.",
    "The histories of your own workflows, with what they sent it and heard back, and Temporal's archive if it has one.",
    "The histories of a sleep-time agent that it had earlier, and of Nexus operations whose runs had expired.",
    "Its tools' files under PERDURE_TOOL_FILES_DIR, on machines that do not share that folder.",
    "Its counts of runs, tokens and cost, which stay under its id.",
    "Logs and traces, which hold its id.",
    "Backups, and the databases' own files until they have recycled them.",
]


async def purge(conn: Connection, agent: Agent) -> Job:
    """Returns the job that finishes the work, not yet stored."""
    fork_ids = await forks.descendants(conn, agent)
    threads = [each for one in sorted([agent.id, *fork_ids]) for each in await conversations.of_agent(conn, one)]
    doomed = [await agents.get(conn, agent.tenant_id, each) for each in (agent.id, *fork_ids)]
    ids = [each for one in doomed for each in one.with_helper]
    workflow_ids = [*ids, *(ConversationRef.of(each).workflow_id for each in threads), *await _nexus_ids(conn, ids)]
    archive_ids = await _used(conn, agent_archives.c.archive_id, ids) | {
        *await conn.scalars(archives.unshared_ids(ids))
    }
    block_ids = await _used(conn, agent_blocks.c.block_id, ids) | {*await conn.scalars(blocks.unshared_ids(ids))}
    skill_ids = await _used(conn, agent_skills.c.skill_id, ids)
    for each in doomed:
        await deletion.remove_agent(conn, each)
    named = await templates.named_ids(conn, agent.tenant_id)
    kept_archives = named & archive_ids | await _still_used(
        conn, schema.archives, agent_archives.c.archive_id, archive_ids
    )
    kept_blocks = named & block_ids | await _still_used(conn, schema.blocks, agent_blocks.c.block_id, block_ids)
    kept_skills = named & skill_ids | await _still_used(conn, schema.skills, agent_skills.c.skill_id, skill_ids)
    await delete_rows(conn, schema.skills, schema.skills.c.id.in_(skill_ids - kept_skills))
    for archive_id in archive_ids - kept_archives:
        await graveyard.remove_archive(conn, archive_id)
    await delete_rows(conn, schema.blocks, schema.blocks.c.id.in_(block_ids - kept_blocks))
    await _scrub_deliveries(conn, ids)
    await usage.forget_tags(conn, agent.tenant_id, ids)
    revoked = update(api_keys).where(api_keys.c.agent_id.in_(ids))
    await conn.execute(
        revoked.values(revoked_at=func.coalesce(api_keys.c.revoked_at, now()), name=None, requester=None)
    )
    receipt = Receipt(
        removed_ids={
            "agents": ids,
            "forks": fork_ids,
            "archives_and_folders": sorted(archive_ids - kept_archives),
            "blocks": sorted(block_ids - kept_blocks),
            "skills": sorted(skill_ids - kept_skills),
            "workflows": [],
        },
        kept_ids={
            "shared_archives_and_folders": sorted(kept_archives),
            "shared_blocks": sorted(kept_blocks),
            "shared_skills": sorted(kept_skills),
        },
        not_reached=_OUT_OF_REACH,
    )
    unique = [*dict.fromkeys(workflow_ids)]
    return Job(tenant_id=agent.tenant_id, agent_id=agent.id, kind=JobKind.PURGE, workflow_ids=unique, receipt=receipt)


async def _used(conn: Connection, link: Column[str], agent_ids: Sequence[str]) -> set[str]:
    return set(await conn.scalars(select(link).where(link.table.c.agent_id.in_(agent_ids))))


async def _still_used(conn: Connection, table: Table, link: Column[str], ids: set[str]) -> set[str]:
    """Locks the others, so that nobody attaches one before it is deleted."""
    unused = ~select(link).where(link == table.c.id).exists()
    await conn.execute(select(table.c.id).where(table.c.id.in_(ids), unused).with_for_update())
    return set(await conn.scalars(select(table.c.id).where(table.c.id.in_(ids), ~unused)))


async def _nexus_ids(conn: Connection, agent_ids: Sequence[str]) -> list[str]:
    """The workflows that have stood behind a Nexus `ask`. They hold its message and the reply."""
    listened_to = select(runs.c.listeners).where(
        runs.c.agent_id.in_(agent_ids), func.json_array_length(runs.c.listeners) > 0
    )
    return [
        listener["workflow_id"]
        for listeners in await conn.scalars(listened_to)
        for listener in listeners
        if listener.get("may_be_gone")
    ]


async def _scrub_deliveries(conn: Connection, agent_ids: Sequence[str]) -> None:
    """Whoever waits is still told how a run ended, but not what was said."""
    for delivery_id, body in await conn.execute(
        select(outbox.c.id, outbox.c.body).where(outbox.c.agent_id.in_(agent_ids))
    ):
        if "type" in body:  # It asks the operator for an approval.
            await conn.execute(delete(outbox).filter_by(id=delivery_id))
        elif body:
            blank = {"text": ERASED, "error": ERASED, "approvals": [], "files": []}
            scrubbed = body | {name: value for name, value in blank.items() if body.get(name)}
            await conn.execute(update(outbox).filter_by(id=delivery_id).values(body=scrubbed))


async def is_gone_from_postgres(conn: Connection, job: Job) -> bool:
    """Whether its large parts have been removed, and no wake is left that would start its workflows again."""
    removed = job.receipt.removed_ids
    left = [
        select(schema.agents.c.id).filter_by(tenant_id=DELETED_TENANT).where(schema.agents.c.id.in_(removed["agents"])),
        select(schema.archives.c.id).where(schema.archives.c.id.in_(removed["archives_and_folders"])),
        select(outbox.c.id).where(
            outbox.c.agent_id.in_(removed["agents"]), outbox.c.target["kind"].as_string() == "wake"
        ),
    ]
    return not any((await conn.execute(select(*(each.exists() for each in left)))).one())
