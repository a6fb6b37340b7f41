"""What every activity gets: heartbeats from a timer, and failures that carry no text into Temporal."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.worker import ActivityInboundInterceptor, ExecuteActivityInput, Interceptor

from perdure import metrics
from perdure.activities.watch import RunWatch, watched_run_id
from perdure.domain.errors import Parked, RunOver
from perdure.domain.runs import activities
from perdure.domain.runs.protocol import PARKED
from perdure.logs import log, log_defect
from perdure.store.db.database import is_transient, took_too_long

# The workflow has no way on without these, so even a defect in one is retried until a fix is deployed.
_INDISPENSABLE = (
    activities.CLAIM.name,
    activities.FINISH.name,
    activities.STORE_SIGNALS.name,
    activities.CANCEL_ASK.name,
    activities.REPORT_RESULT.name,
    activities.POLL_TASK.name,
)
# These stop by themselves when their run ends.
_WATCHED = {
    each.name
    for each in (
        activities.CLAIM_AND_STEP,
        activities.CALL_MODEL,
        activities.COMPACT,
        activities.RUN_TOOL,
        activities.RUN_SCRIPT,
    )
}
OWN_FAILURES = 3  # How often work may outlast its deadline before its run is ended.


class KeptOverrunning(Exception):
    """Storing a result has outlasted its deadline too often. Retrying the activity would only pay for it again."""


class TryAgain(Exception):
    """Has Temporal retry the activity after that many seconds."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


class ActivityInterceptor(Interceptor):
    """Keeps an activity's work going when its heartbeat is missed, and lets the retry join it.

    A worker that is merely slow misses heartbeats too, and starting its work over would only make it slower.
    """

    def __init__(self, watch: RunWatch, fail: Callable[[str, str], Awaitable[None]]) -> None:
        self.watch = watch
        self._fail = fail
        self._overruns = Counter[tuple[str | None, str]]()
        self._under_way: dict[tuple[str | None, str], asyncio.Task[Any]] = {}

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _Supervised(next, self)

    async def attempt(self, work: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        info = activity.info()
        if (key := (info.workflow_run_id, info.activity_id)) not in self._under_way:
            self._under_way[key] = asyncio.create_task(work(), name=info.activity_type)
            self._under_way[key].add_done_callback(lambda _: self._forget(key))
        task = self._under_way[key]
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            cause = activity.cancellation_details()
            has_missed_heartbeat = cause and (cause.timed_out or cause.not_found)
            if not (has_missed_heartbeat and info.activity_type in _WATCHED):
                task.cancel()
                await asyncio.wait([task])
            raise

    def _forget(self, key: tuple[str | None, str]) -> None:
        if not (task := self._under_way.pop(key)).cancelled():
            task.exception()  # If nobody waits, the next attempt finds what it needs in Postgres.

    async def failure(self, error: Exception, info: activity.Info, run_id: str | None) -> ApplicationError:
        """What Temporal is told of an error. One that no retry will mend first ends the run, with its cause."""
        name, key = type(error).__name__, (info.workflow_run_id, info.activity_id)
        if isinstance(error, TryAgain):
            delay = timedelta(seconds=error.seconds)
            return ApplicationError("It is to be tried again.", type=name, next_retry_delay=delay)
        if isinstance(error, Parked):
            benign = ApplicationErrorCategory.BENIGN
            return ApplicationError("The run says what it waits for.", type=PARKED, non_retryable=True, category=benign)
        if isinstance(error, RunOver):
            return ApplicationError("The run is over.", type=name, non_retryable=True)
        overruns = self._overruns.pop(key, 0) + 1 if took_too_long(error) else 0
        if is_transient(error) and overruns < OWN_FAILURES:
            self._overruns += Counter({key: overruns})
            log.warning("the database is not available", activity=info.activity_type, error=name)
            return ApplicationError("The database is not available.", type=name)
        log_defect("an activity failed", error, activity=info.activity_type, workflow=info.workflow_id)
        if (is_final := info.activity_type not in _INDISPENSABLE) and run_id:
            overran = overruns or isinstance(error, KeptOverrunning)
            how = "kept outlasting the database's deadline" if overran else f"raised {name}"
            with suppress(Exception):  # The workflow ends the run in any case, though without the cause.
                await self._fail(run_id, f"Perdure failed: {info.activity_type} {how}. The worker's log says where.")
        return ApplicationError("See the worker's log.", type=name, non_retryable=is_final)

    @property
    def under_way(self) -> list[asyncio.Task[Any]]:
        """The work of slow activities, each task named for its activity."""
        return [*self._under_way.values()]


class _Supervised(ActivityInboundInterceptor):
    def __init__(self, next: ActivityInboundInterceptor, supervision: ActivityInterceptor) -> None:
        super().__init__(next)
        self._supervision = supervision

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        if not (deadline := activity.info().heartbeat_timeout):
            return await self._execute(input)
        heartbeats = asyncio.create_task(_beat(deadline))
        try:
            return await self._supervision.attempt(lambda: self._execute(input))
        finally:
            heartbeats.cancel()

    async def _execute(self, input: ExecuteActivityInput) -> Any:
        info, run_id = activity.info(), getattr(input.args[0], "run_id", None)
        try:
            with metrics.timed(metrics.ACTIVITIES, info.activity_type):
                if run_id and info.activity_type in _WATCHED:
                    async with self._supervision.watch.while_live(run_id):
                        return await super().execute_activity(input)
                return await super().execute_activity(input)
        except Exception as error:  # noqa: BLE001
            failure = await self._supervision.failure(error, info, run_id or watched_run_id.get())
        raise failure  # Outside the handler, so that Temporal finds no cause to record with it.


async def _beat(deadline: timedelta) -> None:
    while True:
        await asyncio.sleep(deadline.total_seconds() / 2.5)
        activity.heartbeat()
