"""Carries out long erasures, purges and deletes, a little at a time."""

import asyncio
import shutil
import time
from contextlib import suppress
from datetime import timedelta

from temporalio.service import RPCError, RPCStatusCode

from perdure.activities.definition import implements
from perdure.domain.base import now
from perdure.domain.runs import activities
from perdure.domain.runs.protocol import Remainder
from perdure.logs import log
from perdure.memory.erasure import jobs, purge
from perdure.memory.owned import deleting
from perdure.settings import Settings
from perdure.starter.temporal_client import LISTING_GAP_SECONDS, AgentWorkflows
from perdure.store.agents import erasure_jobs
from perdure.store.agents.erasure_jobs import Job, JobKind
from perdure.store.db.database import Database

_WORK_SECONDS = 2  # For each activity. With less, the workflow's history would grow for nothing.
_MOST_AT_ONCE = 8  # In one worker. The others wait in their workflows, and hold no slot.
_LONGEST_PAUSE_SECONDS = 300
_WORKFLOWS_AT_ONCE = 50
_TIME_TO_END = timedelta(seconds=15)  # For a deleted agent's workflow, which first answers the signals that it holds.
_REFUSED = (
    "Its workflows' histories: Temporal did not allow deleting them. They go when the namespace's retention ends."
)


class ForgettingActivities:
    """The `forget_some` activity. A worker does one batch at a time, so that turns keep most of the database's time."""

    def __init__(self, database: Database, workflows: AgentWorkflows, settings: Settings) -> None:
        self._database = database
        self._workflows = workflows
        self._settings = settings
        self._places = asyncio.Semaphore(_MOST_AT_ONCE)
        self._in_postgres, self._in_temporal = asyncio.Lock(), asyncio.Lock()

    @implements(activities.FORGET_SOME)
    async def forget_some(self, item_id: str) -> Remainder:
        if self._places.locked():
            return Remainder(pause_seconds=self._settings.wake_sweep_seconds * 6)
        deadline = time.monotonic() + _WORK_SECONDS
        async with self._places:
            while True:
                remainder = await self._batch(item_id)
                if remainder.is_done or remainder.pause_seconds or time.monotonic() > deadline:
                    return remainder

    async def _batch(self, item_id: str) -> Remainder:
        async with self._in_postgres, self._database.gentle_transaction() as conn:
            if not item_id.startswith("erasure-"):
                return Remainder(is_done=not await deleting.remove_batch(conn, item_id))
            if not (job := await erasure_jobs.lock(conn, item_id)):
                return Remainder(is_done=True)
            if job.kind is not JobKind.PURGE:
                return await jobs.erase_some(conn, job, self._pause_if_held(job))
            is_gone = await purge.is_gone_from_postgres(conn, job)
            job = job.but(receipt=job.receipt.but(waits_for="Temporal" if is_gone else "its rows to be removed"))
            await erasure_jobs.save(conn, job)
        return Remainder(is_done=is_gone and await self._purge_outside_postgres(job), pause_seconds=1)

    def _pause_if_held(self, job: Job) -> float:
        """It grows, since an approval can hold a job for days, and each look is an activity and a timer."""
        tenth_of_its_age = (now() - job.created_at).total_seconds() / 10
        return min(max(tenth_of_its_age, self._settings.wake_sweep_seconds), _LONGEST_PAUSE_SECONDS)

    async def _purge_outside_postgres(self, job: Job) -> bool:
        try:
            async with self._in_temporal:
                job, is_done = await self._delete_histories(job)
        except RPCError as error:
            if error.status not in (RPCStatusCode.PERMISSION_DENIED, RPCStatusCode.UNIMPLEMENTED):
                log.warning("a purge must wait for Temporal", status=error.status.name)
                return False
            job, is_done = job.but(receipt=job.receipt.but(not_reached=[_REFUSED, *job.receipt.not_reached])), True
        if is_done and (parent := self._settings.tool_files_dir):
            for agent_id in job.receipt.removed_ids["agents"]:
                with suppress(FileNotFoundError):
                    await asyncio.to_thread(shutil.rmtree, parent / agent_id)
        async with self._database.connection() as conn:
            await (erasure_jobs.complete(conn, job) if is_done else erasure_jobs.save(conn, job))
        return is_done

    async def _delete_histories(self, job: Job) -> tuple[Job, bool]:
        """Asks for some to be deleted, which Temporal does in its own time. It is done when none can be found."""
        some, rest = job.workflow_ids[:_WORKFLOWS_AT_ONCE], job.workflow_ids[_WORKFLOWS_AT_ONCE:]
        await asyncio.sleep(LISTING_GAP_SECONDS)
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
