"""Deletes an agent with all that was its alone. A job then sees to what is large, and to Temporal's histories."""

from collections.abc import Sequence
from contextlib import suppress

from sqlalchemy import Column, Table, delete, func, select, update

from perdure.domain.base import now
from perdure.domain.errors import NotFound
from perdure.domain.ids import DELETED_TENANT
from perdure.domain.runs.messages import ERASED
from perdure.domain.runs.protocol import ConversationRef
from perdure.store.agents import agents, deletion, erasure_jobs, graveyard, leftovers, templates
from perdure.store.agents.erasure_jobs import Job, JobKind, Receipt
from perdure.store.agents.leftovers import Leftover
from perdure.store.db import schema
from perdure.store.db.database import Connection
from perdure.store.db.paging import Condition, delete_rows
from perdure.store.db.schema import agent_archives, agent_blocks, agent_skills, api_keys, outbox
from perdure.store.runs import conversations, forks, usage

_OUT_OF_REACH = [
    "What it wrote to other agents, and to blocks and archives that they or a template use.",
    "Exports of it, and agents that were imported from one.",
    "What was sent to model providers, tools and webhooks.",
    "The histories of your own workflows, with what they sent it and heard back, and Temporal's archive if it has one.",
    "Its tools' files under PERDURE_TOOL_FILES_DIR, on machines that do not share that folder.",
    "Its counts of runs, tokens and cost, which stay under its id.",
    "Logs and traces, which hold its id.",
    "Backups, and the databases' own files until they have recycled them.",
]


async def purge(conn: Connection, tenant_id: str, agent_id: str) -> Job:
    """Purges an agent, which may have been deleted already. Returns the job that finishes the work, stored."""
    live = await _live_with_forks(conn, tenant_id, agent_id)
    doomed = [each for one in sorted(live) for each in await conversations.of_agent(conn, one)]
    for each in live:
        await deletion.remove_agent(conn, await agents.get(conn, tenant_id, each))
    left = await leftovers.take(conn, tenant_id, [agent_id, *live])
    # An import can give an agent the id of one that was deleted.
    reborn = select(schema.agents.c.id).where(
        schema.agents.c.id.in_(left[Leftover.AGENT]), schema.agents.c.tenant_id != DELETED_TENANT
    )
    ids = sorted(left[Leftover.AGENT] - set(await conn.scalars(reborn)), key=lambda each: (each != agent_id, each))
    fork_ids = sorted({*live, *left[Leftover.FORK]}.intersection(ids) - {agent_id})
    workflow_ids = [
        *ids,
        *(ConversationRef.of(each).workflow_id for each in doomed),
        *left[Leftover.WORKFLOW],
    ]
    archive_ids, block_ids, skill_ids = left[Leftover.ARCHIVE], left[Leftover.BLOCK], left[Leftover.SKILL]
    named = await templates.named_ids(conn, tenant_id)
    kept_archives = named & archive_ids | await _still_used(
        conn, schema.archives, agent_archives.c.archive_id, archive_ids
    )
    kept_blocks = named & block_ids | await _still_used(conn, schema.blocks, agent_blocks.c.block_id, block_ids)
    kept_skills = named & skill_ids | await _still_used(conn, schema.skills, agent_skills.c.skill_id, skill_ids)
    await delete_rows(conn, schema.skills, _of_tenant(schema.skills, tenant_id, skill_ids - kept_skills))
    unused = select(schema.archives.c.id).where(_of_tenant(schema.archives, tenant_id, archive_ids - kept_archives))
    for archive_id in await conn.scalars(unused):
        await graveyard.remove_archive(conn, archive_id)
    await delete_rows(conn, schema.blocks, _of_tenant(schema.blocks, tenant_id, block_ids - kept_blocks))
    await _scrub_deliveries(conn, ids)
    await usage.forget_tags(conn, tenant_id, ids)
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
    job = Job(tenant_id=tenant_id, agent_id=agent_id, kind=JobKind.PURGE, workflow_ids=unique, receipt=receipt)
    await erasure_jobs.add(conn, job)
    return job


async def _live_with_forks(conn: Connection, tenant_id: str, agent_id: str) -> list[str]:
    with suppress(NotFound):
        return [agent_id, *await forks.descendants(conn, await agents.get(conn, tenant_id, agent_id))]
    of_tenant = select(schema.agents.c.id).filter_by(tenant_id=tenant_id)
    return list(await conn.scalars(of_tenant.where(schema.agents.c.ancestors.contains([agent_id]))))


def _of_tenant(table: Table, tenant_id: str, ids: set[str]) -> Condition:
    return table.c.id.in_(ids) & (table.c.tenant_id == tenant_id)


async def _still_used(conn: Connection, table: Table, link: Column[str], ids: set[str]) -> set[str]:
    """Locks the others, so that nobody attaches one before it is deleted."""
    unused = ~select(link).where(link == table.c.id).exists()
    await conn.execute(select(table.c.id).where(table.c.id.in_(ids), unused).with_for_update())
    return set(await conn.scalars(select(table.c.id).where(table.c.id.in_(ids), ~unused)))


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
