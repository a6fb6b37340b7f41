"""Erases what has outlived its time. These are loops, since a workflow for each agent and day would cost far more."""

import time
from datetime import timedelta
from functools import partial

from perdure import watchdog
from perdure.background.pacing import Paced
from perdure.domain.agents import Agent
from perdure.memory.erasure import jobs, past
from perdure.memory.erasure.batch import Cutoffs
from perdure.store.agents import agents, erasure_jobs
from perdure.store.agents.erasure_jobs import Job, JobKind
from perdure.store.runs import asides

_AGENTS_AT_ONCE = 50
_REST = 50  # Times as long as it took to look at some agents, so that a large fleet takes 2% of a worker's time.


class Retention(Paced):
    """The periodic jobs that erase."""

    def loops(self) -> dict[str, watchdog.Loop]:
        often, seldom = self._settings.index_seconds, self._settings.wake_sweep_seconds * 6
        paces = [(often, self.erase_expired), (seldom, self.find_expired)]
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
                retained = [agent for agent in await jobs.as_due(conn, some) if agent.retention]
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

    async def erase_expired(self) -> None:
        await self._until_done(erasure_jobs.due_retentions, self._erase_batch)

    async def _erase_batch(self, job_id: str) -> bool:
        async with self._database.gentle_transaction() as conn:
            if not (job := await erasure_jobs.lock(conn, job_id, skip_locked=True)):
                return False
            remainder = await jobs.erase_some(conn, job, self._settings.wake_sweep_seconds)
        return not (remainder.is_done or remainder.pause_seconds)
