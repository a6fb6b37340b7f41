"""Takes a job that erases an agent's past, on request or for its retention, one batch further."""

from datetime import timedelta

from perdure.domain.agents import Agent
from perdure.domain.base import now
from perdure.domain.errors import NotFound
from perdure.domain.runs.protocol import Remainder
from perdure.memory.erasure import past
from perdure.memory.erasure.batch import Cutoffs
from perdure.store.agents import agents, erasure_jobs, templates
from perdure.store.agents.erasure_jobs import Job
from perdure.store.db.database import Connection
from perdure.store.runs import conversations

_GIVES_WAY_FOR = timedelta(hours=1)  # A retention waits this long for its agent to be idle.
_HELD = "a turn from before that time, which is queued, running or waiting for an approval"


async def erase_some(conn: Connection, job: Job, pause_seconds: float) -> Remainder:
    """The job must be locked. It pauses for that long if a turn holds it up."""
    agent, cutoffs = await _what_to_erase(conn, job)
    if agent and await _must_wait(conn, job, agent):
        await erasure_jobs.save(conn, job.but(receipt=job.receipt.but(waits_for=_HELD)), pause_seconds)
        return Remainder(pause_seconds=pause_seconds)
    counts = None
    if agent and cutoffs:
        counts = await past.erase_batch(conn, agent, cutoffs, is_first=not any(job.receipt.removed.values()))
    if counts is None:
        await erasure_jobs.complete(conn, job)
        return Remainder(is_done=True)
    await erasure_jobs.save(conn, job.but(receipt=job.receipt.plus(counts).but(waits_for=None)))
    return Remainder()


async def as_due(conn: Connection, some: list[Agent]) -> list[Agent]:
    """The agents with the settings of their templates' present versions, which an idle one has not yet taken up."""
    due = await templates.versions_due(conn, some)
    return [due[agent.id].definition.applied_to(agent) if agent.id in due else agent for agent in some]


async def _what_to_erase(conn: Connection, job: Job) -> tuple[Agent | None, Cutoffs | None]:
    """A retention is read again for each batch, so that raising it takes effect at once."""
    try:
        (agent,) = await as_due(conn, [await agents.get(conn, job.tenant_id, job.agent_id, metadata=False)])
    except NotFound:
        return None, None
    if job.before:
        return agent, Cutoffs.at(job.before, job.keep_learned)
    return agent, Cutoffs.of(agent.retention) if agent.retention else None


async def _must_wait(conn: Connection, job: Job, agent: Agent) -> bool:
    if job.before:
        return bool(await past.held_conversations(conn, agent, job.before))
    return now() - job.created_at < _GIVES_WAY_FOR and await conversations.is_working(conn, agent.id)
