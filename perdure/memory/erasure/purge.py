"""Deletes an agent with all that was its alone. A job then sees to what is large, and to Temporal's histories."""

from contextlib import suppress

from sqlalchemy import select

from perdure.domain.errors import NotFound
from perdure.domain.ids import DELETED_TENANT
from perdure.domain.runs.protocol import ConversationRef
from perdure.memory.owned import deleting
from perdure.memory.owned.base import Purge
from perdure.memory.owned.registry import OWNED
from perdure.store.agents import agents, erasure_jobs, leftovers, templates
from perdure.store.agents.erasure_jobs import Job, JobKind, Receipt
from perdure.store.agents.leftovers import Leftover
from perdure.store.db import schema
from perdure.store.db.database import Connection
from perdure.store.db.schema import outbox
from perdure.store.runs import conversations, forks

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
        await deleting.remove_agent(conn, await agents.get(conn, tenant_id, each))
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
    purged = Purge(tenant_id, ids, left, await templates.named_ids(conn, tenant_id))
    for owned in OWNED:
        await owned.purge(conn, purged)
    removed = {"agents": ids, "forks": fork_ids, **purged.removed_ids, "workflows": []}
    receipt = Receipt(removed_ids=removed, kept_ids=purged.kept_ids, not_reached=_OUT_OF_REACH)
    unique = [*dict.fromkeys(workflow_ids)]
    job = Job(tenant_id=tenant_id, agent_id=agent_id, kind=JobKind.PURGE, workflow_ids=unique, receipt=receipt)
    await erasure_jobs.add(conn, job)
    return job


async def _live_with_forks(conn: Connection, tenant_id: str, agent_id: str) -> list[str]:
    with suppress(NotFound):
        return [agent_id, *await forks.descendants(conn, await agents.get(conn, tenant_id, agent_id))]
    of_tenant = select(schema.agents.c.id).filter_by(tenant_id=tenant_id)
    return list(await conn.scalars(of_tenant.where(schema.agents.c.ancestors.contains([agent_id]))))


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
