"""What every activity gets: heartbeats from a timer, and failures that carry no text into Temporal."""

import asyncio
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError
from temporalio.worker import ActivityInboundInterceptor, ExecuteActivityInput, Interceptor

from perdure import metrics
from perdure.domain.errors import RunOver
from perdure.domain.protocol import Activity
from perdure.logs import log, log_defect
from perdure.store.database import is_passing

# The workflow has no way on without these, so even a defect in one is retried until a fix is deployed.
_INDISPENSABLE = (Activity.CLAIM, Activity.FINISH, Activity.STORE_SIGNALS)


class TryAgain(Exception):
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


class Supervision(Interceptor):
    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _Supervised(next)


class _Supervised(ActivityInboundInterceptor):
    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        info = activity.info()
        heartbeats = asyncio.create_task(_beat(info.heartbeat_timeout)) if info.heartbeat_timeout else None
        try:
            with metrics.timed(metrics.ACTIVITIES, info.activity_type):
                return await super().execute_activity(input)
        except Exception as error:  # noqa: BLE001
            failure = _failure(error, info)
        finally:
            if heartbeats:
                heartbeats.cancel()
        raise failure  # Outside the handler, so that Temporal finds no cause to record with it.


async def _beat(deadline: timedelta) -> None:
    while True:
        await asyncio.sleep(deadline.total_seconds() / 5)
        activity.heartbeat()


def _failure(error: Exception, info: activity.Info) -> ApplicationError:
    name = type(error).__name__
    if isinstance(error, TryAgain):
        delay = timedelta(seconds=error.seconds)
        return ApplicationError("The run in Postgres says why it waits.", type=name, next_retry_delay=delay)
    if isinstance(error, RunOver):
        return ApplicationError("The run is over.", type=name, non_retryable=True)
    if is_passing(error):
        log.warning("the database is not available", activity=info.activity_type, error=name)
        return ApplicationError("The database is not available.", type=name)
    log_defect("an activity failed", error, activity=info.activity_type, workflow=info.workflow_id)
    return ApplicationError("See the worker's log.", type=name, non_retryable=info.activity_type not in _INDISPENSABLE)
