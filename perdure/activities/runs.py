"""The short database work that ends a run."""

from contextlib import suppress

from perdure.activities.definition import implements
from perdure.control import joining, progress
from perdure.domain.errors import RunOver
from perdure.domain.runs import activities
from perdure.domain.runs.messages import OUTCOME_NOTICE
from perdure.domain.runs.protocol import Ending
from perdure.domain.runs.runs import Failure
from perdure.domain.runs.stop_reasons import StopReason
from perdure.memory.context import prompt_texts
from perdure.memory.context.rendering import notice
from perdure.settings import Settings
from perdure.store.db.database import Database
from perdure.store.runs import (
    approvals,
    conversations,
    run_lifecycle,
    sleeptime_cursors,
)
from perdure.store.runs.run_lifecycle import LockedRun, lock_run


class RunActivities:
    """The activities that check, reset and finish a run."""

    def __init__(self, database: Database, settings: Settings) -> None:
        self._database = database
        self._approval_policy = approvals.Policy.of(settings)

    @implements(activities.IS_LIVE)
    async def is_live(self, run_id: str) -> bool:
        async with self._database.connection() as conn:
            return await run_lifecycle.is_live(conn, run_id)

    async def fail(self, run_id: str, cause: str) -> None:
        async with lock_run(self._database, run_id) as locked:
            await locked.finish(StopReason.ERROR, Failure(type="internal_error", message=cause))

    @implements(activities.RESET)
    async def reset(self, run_id: str) -> bool:
        async with lock_run(self._database, run_id) as locked:
            await sleeptime_cursors.note_eviction(locked.conn, locked.agent, locked.conversation)
            await conversations.clear_window(locked.conn, locked.conversation)
            await conversations.change(locked.conn, locked.conversation, state=None)
        return True

    @implements(activities.FINISH)
    async def finish(self, ending: Ending) -> bool:
        """Returns whether this ending is the one that counts."""
        with suppress(RunOver):
            async with lock_run(self._database, ending.run_id) as locked:
                if ending.stuck:
                    cause = prompt_texts.stuck(locked.plan)
                    await locked.append([notice(cause).but(name=OUTCOME_NOTICE)])
                    await locked.finish(ending.reason, Failure(type="rules_stuck", message=cause))
                elif ending.reason is StopReason.REQUIRES_APPROVAL:
                    await self._pause(locked)
                elif ending.next_step and await _goes_on(locked, ending.next_step):
                    return False
                else:
                    await locked.finish(ending.reason, Failure.behind(ending.reason))
            return True
        return False

    async def _pause(self, locked: LockedRun) -> None:
        await approvals.pause(locked, self._approval_policy)
        if await joining.is_steered(locked, look_again=True):  # It has come since the reply was stored.
            await approvals.defer_pause(locked.conn, locked.conversation, locked.run)


async def _goes_on(locked: LockedRun, next_step: int) -> bool:
    """Takes in any steer that has come during the turn's last step. The next claim then starts at a new one."""
    if await joining.take_steers(locked):
        await progress.fold(locked)
    return locked.plan.progress is not None and locked.plan.progress.replies >= next_step
