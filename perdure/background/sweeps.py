"""Background work that needs no workflow, and must not: it is what brings workflows back."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial

from temporalio.service import RPCError

from perdure import watchdog
from perdure.background.pacing import PATIENCE, SOME, Paced
from perdure.control import alarms, deliveries
from perdure.domain.errors import NotFound
from perdure.domain.ids import new_id
from perdure.domain.runs.protocol import ConversationRef, Forgetting, Upload
from perdure.domain.runs.waits import StartedCall
from perdure.llm.faults import ProviderFault
from perdure.memory import files, recall, sleeptime
from perdure.memory.index import corpora, vector_indexes
from perdure.runtime import Runtime
from perdure.starter.temporal_client import LISTING_GAP_SECONDS
from perdure.store.agents import agents, audit, erasure_jobs, graveyard, keys
from perdure.store.db import paging, sweep_leases
from perdure.store.db.database import LARGE_SECONDS
from perdure.store.runs import (
    costs,
    previews,
    rate_limits,
    refusals,
    runs,
    signal_receipts,
    sleeptime_cursors,
    waits,
)
from perdure.watchdog import for_each

_RESTORE_BATCH = 100
_BUSY_BACKLOG = 10
_RESTORE, _CHECK_BEGUN = "restore", "check_begun"


class Sweeps(Paced):
    """The periodic jobs of a worker."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._indexer = runtime.indexer
        self._name = new_id("worker")  # On its leases. Temporal limits listings for all workers together.
        self._has_just_started = True
        self._listing = asyncio.Lock()

    def loops(self) -> dict[str, watchdog.Loop]:
        often, seldom = self._settings.wake_sweep_seconds, self._settings.restore_sweep_seconds
        paces = [
            (often, [self.wake_overdue, self.resolve_overdue_waits, self.refresh_index]),
            (
                often * 6,
                [self.resume_ingestion, self.resume_forgetting, self.build_vector_indexes, self.restore_workflows],
            ),
            (seldom, [self.forget_old_records]),
            (self._settings.index_seconds, [self.index, self.embed, self.start_sleeptime_passes]),
        ]
        return {sweep.__name__: partial(self._every, seconds, sweep) for seconds, sweeps in paces for sweep in sweeps}

    async def wake_overdue(self) -> None:
        """Covers a crash between a run's commit and its wake, and a workflow that was lost in mid-run."""
        await self._let_backlog_clear()
        async with self._database.connection() as conn:
            refs = await runs.overdue_conversations(conn, timedelta(seconds=self._settings.wake_sweep_seconds))
        await for_each((ref for ref, is_fresh in refs.items() if not is_fresh), self._workflows.wake)
        # Waking these too would give a worker that has fallen behind still more to do.
        begun = [ref for ref, is_fresh in refs.items() if is_fresh]
        for start in range(0, len(begun), _RESTORE_BATCH):
            if await self._lease(_CHECK_BEGUN) is None:
                return
            await self._wake_missing(begun[start : start + _RESTORE_BATCH])

    async def _lease(self, sweep: str) -> str | None:
        async with self._database.connection() as conn:
            return await sweep_leases.take(conn, sweep, self._name, self._settings.wake_sweep_seconds * 3)

    async def _wake_missing(self, refs: Sequence[ConversationRef]) -> None:
        async with self._listing:
            await watchdog.rest(LISTING_GAP_SECONDS)
            missing = await self._workflows.missing(refs)
        await for_each(missing, self._workflows.wake)

    async def _let_backlog_clear(self) -> None:
        """Waits a while for Temporal's backlog to clear.

        In a burst, runs are late because they wait for a worker, and waking them again would double its load.
        """
        with suppress(RPCError):
            for _ in range(PATIENCE):
                if await self._workflows.backlog() < _BUSY_BACKLOG:
                    return
                await watchdog.rest(self._settings.wake_sweep_seconds)

    async def resolve_overdue_waits(self) -> None:
        """Covers a workflow that is busy, or has lost its timer."""
        async with self._database.connection() as conn:
            late = await waits.overdue_conversations(conn, timedelta(seconds=self._settings.wake_sweep_seconds))
        await for_each(late, self._resolve_due)

    async def _resolve_due(self, ref: ConversationRef) -> None:
        with suppress(NotFound):
            async with self._database.transaction() as conn:
                await alarms.resolve_due(conn, ref.conversation_id)
            await self._workflows.wake(ref)

    async def restore_workflows(self) -> None:
        """Covers the loss of Temporal's database, for idle agents that may be signalled, and for calls that wait.

        One worker at a time does it. After a failure, it or another goes on where it stopped.
        """
        if self._has_just_started:
            async with self._database.connection() as conn:
                await sweep_leases.start_over(conn, _RESTORE)
            self._has_just_started = False
        while (last_id := await self._lease(_RESTORE)) is not None:
            async with self._database.connection() as conn:
                if not (ids := await agents.ids_after(conn, last_id, _RESTORE_BATCH)):
                    await sweep_leases.finish(conn, _RESTORE, self._name, self._settings.restore_sweep_seconds)
                    return
                followed = await deliveries.followed(conn, ids)
            await self._wake_missing([*map(ConversationRef.main, ids)])
            await for_each(followed, self._recover_if_lost)
            async with self._database.connection() as conn:
                await sweep_leases.advance(conn, _RESTORE, self._name, ids[-1])

    async def _recover_if_lost(self, call: StartedCall) -> None:
        if not await self._workflows.is_following(call.agent_id, call.call_key):
            with suppress(NotFound):
                async with self._database.transaction() as conn:
                    await deliveries.recover(conn, call.call_key, self._settings)

    async def forget_old_records(self) -> None:
        watchdog.allow(LARGE_SECONDS)
        async with self._database.large_transaction() as conn:
            await paging.forget_old_tombstones(conn)
            for records in (previews, signal_receipts, refusals, rate_limits, keys, erasure_jobs, costs):
                await records.forget_old(conn)
            if days := self._settings.audit_days:
                await audit.forget_older_than(conn, timedelta(days=days))

    async def resume_forgetting(self) -> None:
        """Covers an erasure, a purge or a delete whose workflow has failed, or has been lost."""
        async with self._database.connection() as conn:
            ids = [*await erasure_jobs.asked_for(conn, SOME), *await graveyard.buried(conn, SOME)]
        seconds = self._settings.heartbeat_seconds
        await for_each([Forgetting(item_id=each, heartbeat_seconds=seconds) for each in ids], self._workflows.forget)

    async def resume_ingestion(self) -> None:
        """Covers an upload whose workflow was never started, or has been lost."""
        async with self._database.connection() as conn:
            stalled = await files.stalled(conn, timedelta(seconds=self._settings.wake_sweep_seconds * 6))
        uploads = [Upload(file_id=each, heartbeat_seconds=self._settings.heartbeat_seconds) for each in stalled]
        await for_each(uploads, self._workflows.ingest)

    async def build_vector_indexes(self) -> None:
        await vector_indexes.maintain(self._database, self._settings)

    async def index(self) -> None:
        await self._until_done(partial(recall.behind, agent_id=None), self._indexer.index_batch)

    async def embed(self) -> None:
        await self._until_done(self._indexer.spaces_behind, self._embed_batch)

    async def refresh_index(self) -> None:
        await self._until_done(corpora.stale, self._add_other_forms)

    async def _add_other_forms(self, corpus_id: int) -> bool:
        async with self._database.gentle_transaction() as conn:
            return await corpora.add_other_forms(conn, corpus_id)

    async def _embed_batch(self, space_id: int) -> bool:
        watchdog.allow(self._settings.model_timeout_seconds)
        with suppress(ProviderFault):
            return await self._indexer.embed_batch(space_id, background=True)
        return False

    async def start_sleeptime_passes(self) -> None:
        await self._until_done(sleeptime_cursors.due, self._start_pass)

    async def _start_pass(self, conversation_id: str) -> bool:
        async with self._database.transaction() as conn:
            return await sleeptime.start_pass(conn, conversation_id)
