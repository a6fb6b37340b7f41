"""Starts long erasures, and waits a while for them. Workers carry them out, whether or not anyone waits."""

import asyncio
import time

from fastapi import Response

from perdure.api.dependencies import Scope
from perdure.api.erasures.shapes import EraseRequest, ErasureResponse
from perdure.domain.agents import Agent
from perdure.domain.base import now
from perdure.domain.errors import Conflict, Invalid, NotFound
from perdure.memory.erasure import past, purge
from perdure.memory.erasure.batch import Cutoffs
from perdure.store.agents import erasure_jobs, leftovers
from perdure.store.agents.erasure_jobs import Job, JobKind, Receipt
from perdure.store.runs import approvals

WAIT_SECONDS = 25  # Within the timeouts of common clients and proxies.
_POLL_SECONDS = 0.2
_OUT_OF_REACH = [
    "What its blocks held at that time and still hold, and whatever has repeated it since, such as a later reply.",
    "Its folders and skills, the schedules that you gave it, and what it wrote to other agents.",
    "Exports of it, and what was sent to model providers, tools and webhooks.",
    "Temporal's history, if it came in a signal or left in a reply, until the namespace's retention ends.",
    "Backups, and Postgres's own files until it has vacuumed and recycled them.",
]


async def erase_before(scope: Scope, agent: Agent, body: EraseRequest) -> Job:
    _refuse_helper(agent)
    wanted = {"agent_id": agent.id, "before": min(body.before, now()), "keep_learned": body.keep_learned}
    async with scope.database.large_transaction(scope.tenant_id) as conn:
        if under_way := await erasure_jobs.alike(conn, scope.tenant_id, **wanted, completed_at=None):
            return under_way
        if waiting := await approvals.pending_from_before(conn, agent.with_helper, min(body.before, now())):
            raise Conflict(f"{waiting}, from before that time, is still waiting. Answer it first.")
        kept = await past.kept_ids(conn, agent, Cutoffs.at(min(body.before, now()), body.keep_learned))
        begun = Receipt(removed=dict.fromkeys(past.ERASERS, 0), kept_ids=kept, not_reached=_OUT_OF_REACH)
        await erasure_jobs.add(
            conn, job := Job(tenant_id=scope.tenant_id, kind=JobKind.BEFORE, receipt=begun, **wanted)
        )
    return job


async def purge_agent(scope: Scope, agent_id: str) -> Job:
    """The agent may have been deleted already. The same request again finds the first one's job."""
    async with scope.database.large_transaction(scope.tenant_id) as conn:
        try:
            _refuse_helper(await scope.locked_agent(conn, agent_id))
        except NotFound:
            if await leftovers.was_deleted(conn, scope.tenant_id, agent_id):
                return await purge.purge(conn, scope.tenant_id, agent_id)
            if first := await erasure_jobs.alike(conn, scope.tenant_id, agent_id=agent_id, kind=JobKind.PURGE):
                return first
            raise
        return await purge.purge(conn, scope.tenant_id, agent_id)


def _refuse_helper(agent: Agent) -> None:
    if agent.serves_id:
        raise Invalid(f"That is a sleep-time agent. Name {agent.serves_id}, whose memory it keeps.")


async def receipt(scope: Scope, job_id: str, response: Response, seconds: float = WAIT_SECONDS) -> ErasureResponse:
    """A job's receipt once it is complete, or else as it stands after that long."""
    deadline = time.monotonic() + seconds
    while True:
        async with scope.database.connection() as conn:
            job = await erasure_jobs.get(conn, scope.tenant_id, job_id)
        if job.completed_at or time.monotonic() >= deadline or scope.services.closing:
            response.status_code = 200 if job.completed_at else 202
            return ErasureResponse.of(job)
        await asyncio.sleep(_POLL_SECONDS)
