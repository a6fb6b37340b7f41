"""Background work that needs no workflow, and must not: it is what brings workflows back."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta

from temporalio.service import RPCError

from perdure.domain.calls import Consent
from perdure.domain.errors import NotFound
from perdure.domain.protocol import ConversationRef, Upload
from perdure.logs import log, log_defect
from perdure.memory import files, sleeptime
from perdure.memory.index import vector_indexes
from perdure.memory.search.indexer import Indexer
from perdure.settings import Settings
from perdure.starter.temporal_client import AgentWorkflows
from perdure.store import agents, approvals, paging, previews, rate_limits, refusals, runs, schedules, signal_receipts
from perdure.store.database import Database, is_transient

_RESTORE_BATCH = 100
_PATIENCE = 6  # For how many of its intervals a sweep gives way to turns.
_BUSY_LAP_SECONDS = 0.002
_BUSY_BACKLOG = 10


class Sweeps:
    """The periodic jobs of a worker."""

    def __init__(self, database: Database, workflows: AgentWorkflows, indexer: Indexer, settings: Settings) -> None:
        self._database = database
        self._workflows = workflows
        self._indexer = indexer
        self._settings = settings

    async def run(self) -> None:
        settings = self._settings
        async with asyncio.TaskGroup() as group:
            group.create_task(self._every(settings.wake_sweep_seconds, self.wake_overdue))
            group.create_task(self._every(settings.wake_sweep_seconds, self.expire_approvals))
            group.create_task(self._every(settings.wake_sweep_seconds, self.fire_late_schedules))
            group.create_task(self._every(settings.restore_sweep_seconds, self.forget_old_records))
            group.create_task(self._every(settings.restore_sweep_seconds, self.restore_workflows))
            group.create_task(self._every(settings.wake_sweep_seconds * 6, self.resume_ingestion))
            group.create_task(self._every(settings.wake_sweep_seconds * 6, self.build_vector_indexes))
            for sweep in (self.index, self.embed, self.start_sleeptime_passes):
                group.create_task(self._every(settings.index_seconds, sweep))

    async def wake_overdue(self) -> None:
        """Covers a crash between a run's commit and its wake, and a workflow that was lost in mid-run."""
        await self._let_backlog_clear()
        async with self._database.connection() as conn:
            threads = await runs.overdue_threads(conn, timedelta(seconds=self._settings.wake_sweep_seconds))
        for thread in (thread for thread, is_fresh in threads.items() if not is_fresh):
            await self._workflows.wake(thread)
        # Waking these too would give a worker that has fallen behind still more to do.
        begun = [thread for thread, is_fresh in threads.items() if is_fresh]
        for start in range(0, len(begun), _RESTORE_BATCH):
            for thread in await self._workflows.missing(begun[start : start + _RESTORE_BATCH]):
                await self._workflows.wake(thread)

    async def _let_backlog_clear(self) -> None:
        """Waits a while for Temporal's backlog to clear.

        In a burst, runs are late because they wait for a worker, and waking them again would double its load.
        """
        with suppress(RPCError):
            for _ in range(_PATIENCE):
                if await self._workflows.backlog() < _BUSY_BACKLOG:
                    return
                await asyncio.sleep(self._settings.wake_sweep_seconds)

    async def expire_approvals(self) -> None:
        async with self._database.connection() as conn:
            overdue = await approvals.overdue_conversations(conn)
        for conversation_id in overdue:
            async with self._database.transaction() as conn:
                run = await approvals.settle_all(conn, conversation_id, Consent.EXPIRED)
            if run:
                await self._workflows.wake(ConversationRef(agent_id=run.agent_id, conversation_id=conversation_id))

    async def fire_late_schedules(self) -> None:
        """Covers a workflow that is busy, or has lost its timer."""
        async with self._database.connection() as conn:
            late = await schedules.overdue_threads(conn, timedelta(seconds=self._settings.wake_sweep_seconds))
        for thread in late:
            with suppress(NotFound):
                async with self._database.transaction() as conn:
                    await schedules.fire_due(conn, thread.conversation_id)
                await self._workflows.wake(thread)

    async def restore_workflows(self) -> None:
        """Covers the loss of Temporal's database, for agents that have nothing to do but may be signalled."""
        ids = [""]
        while True:
            async with self._database.connection() as conn:
                if not (ids := await agents.ids_after(conn, ids[-1], _RESTORE_BATCH)):
                    return
            for thread in await self._workflows.missing([*map(ConversationRef.main, ids)]):
                await self._workflows.wake(thread)

    async def forget_old_records(self) -> None:
        async with self._database.connection() as conn:
            await paging.forget_old_tombstones(conn)
            for records in (previews, signal_receipts, refusals, rate_limits):
                await records.forget_old(conn)

    async def resume_ingestion(self) -> None:
        """Covers an upload whose workflow was never started, or has been lost."""
        async with self._database.connection() as conn:
            stalled = await files.stalled(conn, timedelta(seconds=self._settings.wake_sweep_seconds * 6))
        for file_id in stalled:
            await self._workflows.ingest(Upload(file_id=file_id, heartbeat_seconds=self._settings.heartbeat_seconds))

    async def build_vector_indexes(self) -> None:
        await vector_indexes.maintain(self._database, self._settings)

    async def index(self) -> None:
        while await self._indexer.index_some():
            pass

    async def embed(self) -> None:
        while await self._indexer.embed_some():
            pass

    async def start_sleeptime_passes(self) -> None:
        while True:
            async with self._database.transaction() as conn:
                if not await sleeptime.start_a_due_pass(conn):
                    return

    async def _every(self, seconds: float, sweep: Callable[[], Awaitable[None]]) -> None:
        while True:
            pause = min(seconds, self._settings.wake_sweep_seconds)
            await _calm(pause * _PATIENCE)
            try:
                await sweep()
                pause = seconds
            except Exception as error:  # noqa: BLE001
                if isinstance(error, RPCError) or is_transient(error):
                    log.warning("a sweep must wait", sweep=sweep.__name__, error=type(error).__name__)
                else:
                    log_defect("a sweep failed", error, sweep=sweep.__name__)
            await asyncio.sleep(pause)


async def _calm(seconds: float) -> None:
    """Returns when the event loop has time to spare, or after that long."""
    deadline = time.monotonic() + seconds
    while (started := time.monotonic()) < deadline:
        for _ in range(10):
            await asyncio.sleep(0)
        if time.monotonic() - started < _BUSY_LAP_SECONDS * 10:
            return
        await asyncio.sleep(1)
