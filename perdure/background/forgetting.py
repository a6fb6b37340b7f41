"""Carries out long erasures, purges and agents' retention."""

import asyncio
import shutil
import time
from contextlib import suppress
from datetime import timedelta
from functools import partial

from temporalio.service import RPCError, RPCStatusCode

from perdure import watchdog
from perdure.background.pacing import LISTING_GAP_SECONDS, Paced
from perdure.domain.agents import Agent
from perdure.domain.base import now
from perdure.domain.errors import NotFound
from perdure.memory.erasure import past, purge
from perdure.memory.erasure.past import Cutoffs
from perdure.store.agents import agents, erasure_jobs, templates
from perdure.store.agents.erasure_jobs import Job, JobKind
from perdure.store.db.database import Connection
from perdure.store.runs import asides, conversations

_AGENTS_AT_ONCE = 50
_REST = 50  # Times as long as it took to look at some agents, so that a large fleet takes 2% of a worker's time.
_WORKFLOWS_AT_ONCE = 50
_LEASE_SECONDS = 30
_TIME_TO_END = timedelta(seconds=15)  # For a deleted agent's workflow, which first answers the signals that it holds.
_GIVES_WAY_FOR = timedelta(hours=1)  # A retention waits this long for its agent to be idle.
_HELD = "a turn from before that time, which is queued, running or waiting for an approval"
_REFUSED = (
    "Its workflows' histories: Temporal did not allow deleting them. They go when the namespace's retention ends."
)


class Forgetting(Paced):
    """The periodic jobs that erase."""

    def loops(self) -> dict[str, watchdog.Loop]:
        often, seldom = self._settings.index_seconds, self._settings.wake_sweep_seconds * 6
        paces = [(often, self.erase_pasts), (often, self.finish_purges), (seldom, self.find_expired)]
        paces.append((self._settings.wake_sweep_seconds, self.remove_asides))
        return {sweep.__name__: partial(self._every, seconds, sweep) for seconds, sweep in paces}

    async def remove_asides(self) -> None:
        """Covers an API process that was killed before it could delete a request that is not to be remembered."""
        grace = timedelta(seconds=self._settings.wake_sweep_seconds * 6)
        await self._until_done(partial(asides.abandoned, grace=grace), self._remove_aside)

    async def _remove_aside(self, conversation_id: str) -> bool:
        async with self._database.transaction() as conn:
            await asides.remove(conn, conversation_id)
        return False

    async def find_expired(self) -> None:
        """Gives a job to each agent that holds something older than its retention allows."""
        after = ""
        while True:
            started = time.monotonic()
            async with self._database.connection() as conn:
                some = await agents.that_may_have_retention(conn, after, _AGENTS_AT_ONCE)
                retained = [agent for agent in await _as_due(conn, some) if agent.retention]
            await watchdog.for_each(
                (agent.id for agent in retained), partial(self._look_at, {a.id: a for a in retained})
            )
            if len(some) < _AGENTS_AT_ONCE:
                return
            await watchdog.rest((time.monotonic() - started) * _REST)
            after = some[-1].id

    async def _look_at(self, known: dict[str, Agent], agent_id: str) -> None:
        agent = known[agent_id]
        async with self._database.connection() as conn:
            if agent.retention and await past.has_any(conn, agent, Cutoffs.of(agent.retention)):
                await erasure_jobs.add(conn, Job(tenant_id=agent.tenant_id, agent_id=agent.id, kind=JobKind.RETENTION))

    async def erase_pasts(self) -> None:
        await self._until_done(partial(erasure_jobs.due, kinds=[JobKind.BEFORE, JobKind.RETENTION]), self._erase_batch)

    async def _erase_batch(self, job_id: str) -> bool:
        async with self._gently() as conn:
            if not (job := await erasure_jobs.take(conn, job_id)):
                return False
            agent, cutoffs = await _what_to_erase(conn, job)
            if agent and await _must_wait(conn, job, agent):
                waiting = job.but(receipt=job.receipt.but(waits_for=_HELD))
                await erasure_jobs.save(conn, waiting, self._settings.wake_sweep_seconds)
                return False
            counts = None
            if agent and cutoffs:
                counts = await past.erase_batch(conn, agent, cutoffs, is_first=not any(job.receipt.removed.values()))
            if counts is None:
                await erasure_jobs.complete(conn, job)
                return False
            await erasure_jobs.save(conn, job.but(receipt=job.receipt.plus(counts).but(waits_for=None)))
            return True

    async def finish_purges(self) -> None:
        await self._until_done(partial(erasure_jobs.due, kinds=[JobKind.PURGE]), self._purge_some)

    async def _purge_some(self, job_id: str) -> bool:
        async with self._database.transaction() as conn:
            if not (job := await erasure_jobs.take(conn, job_id)):
                return False
            is_ready = await purge.is_gone_from_postgres(conn, job)
            job = job.but(receipt=job.receipt.but(waits_for="Temporal" if is_ready else "its rows to be removed"))
            await erasure_jobs.save(conn, job, _LEASE_SECONDS if is_ready else 1)
        if not is_ready:
            return False
        try:
            job, is_done = await self._delete_histories(job)
        except RPCError as error:
            if error.status not in (RPCStatusCode.PERMISSION_DENIED, RPCStatusCode.UNIMPLEMENTED):
                raise
            job, is_done = job.but(receipt=job.receipt.but(not_reached=[_REFUSED, *job.receipt.not_reached])), True
        if is_done and (parent := self._settings.tool_files_dir):
            for agent_id in job.receipt.removed_ids["agents"]:
                with suppress(FileNotFoundError):
                    await asyncio.to_thread(shutil.rmtree, parent / agent_id)
        async with self._database.connection() as conn:
            await (erasure_jobs.complete(conn, job) if is_done else erasure_jobs.save(conn, job, 1))
        return False

    async def _delete_histories(self, job: Job) -> tuple[Job, bool]:
        """Asks for some to be deleted, which Temporal does in its own time. It is done when none can be found."""
        some, rest = job.workflow_ids[:_WORKFLOWS_AT_ONCE], job.workflow_ids[_WORKFLOWS_AT_ONCE:]
        await watchdog.rest(LISTING_GAP_SECONDS)
        # A listing has the earlier executions and those of deleted conversations, but it can lag.
        found = await self._workflows.executions_of(job.receipt.removed_ids["agents"], _WORKFLOWS_AT_ONCE)
        found += [execution for each in some if (execution := await self._workflows.latest_execution(each))]
        for execution in found:
            if execution.close_time or now() - job.created_at > _TIME_TO_END:
                await self._workflows.delete(execution)
        seen = {execution.id for execution in found}
        removed = job.receipt.removed_ids | {"workflows": sorted({*job.receipt.removed_ids["workflows"], *seen})}
        left = [*rest, *(each for each in some if each in seen)]
        return job.but(workflow_ids=left, receipt=job.receipt.but(removed_ids=removed)), not (found or left)


async def _as_due(conn: Connection, some: list[Agent]) -> list[Agent]:
    """The agents with the settings of their templates' present versions, which an idle one has not yet taken up."""
    due = await templates.versions_due(conn, some)
    return [due[agent.id].definition.applied_to(agent) if agent.id in due else agent for agent in some]


async def _what_to_erase(conn: Connection, job: Job) -> tuple[Agent | None, Cutoffs | None]:
    """A retention is read again for each batch, so that raising it takes effect at once."""
    try:
        (agent,) = await _as_due(conn, [await agents.get(conn, job.tenant_id, job.agent_id, metadata=False)])
    except NotFound:
        return None, None
    if job.before:
        return agent, Cutoffs.at(job.before, job.keep_learned)
    return agent, Cutoffs.of(agent.retention) if agent.retention else None


async def _must_wait(conn: Connection, job: Job, agent: Agent) -> bool:
    if job.before:
        return bool(await past.held_conversations(conn, agent, job.before))
    return now() - job.created_at < _GIVES_WAY_FOR and await conversations.is_working(conn, agent.id)
