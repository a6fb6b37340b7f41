"""How workflows call our activities."""

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

with workflow.unsafe.imports_passed_through():
    from perdure.domain.runs.activities import A, Activity, R
    from perdure.domain.runs.protocol import PARKED

# Far below Temporal's limit of 51,200 events. Past this, starting afresh is worth a repeated model call.
HISTORY_CEILING = 10_000
# Quick, because this covers lost workers and connections. A provider's fault brings its own delay.
_RETRY_QUICKLY = RetryPolicy(initial_interval=timedelta(milliseconds=100), maximum_interval=timedelta(seconds=2))
_LOCAL_TIMEOUT = timedelta(seconds=60)
_SLOW_TIMEOUT = timedelta(days=7)  # Heartbeats, not this, tell a slow activity from a lost one.


async def locally(signature: Activity[A, R], argument: A) -> R:
    """Runs short database work as a local activity."""
    result: R = await workflow.execute_local_activity(
        signature.name,
        argument,
        result_type=signature.returns,
        start_to_close_timeout=_LOCAL_TIMEOUT,
        retry_policy=_RETRY_QUICKLY,
        summary=signature.summary(argument),
    )
    return result


def start_slow(signature: Activity[A, R], argument: A, heartbeat_seconds: float) -> workflow.ActivityHandle[R]:
    """Starts work of any length as a regular activity, which heartbeats."""
    return workflow.start_activity(
        signature.name,
        argument,
        result_type=signature.returns,
        start_to_close_timeout=_SLOW_TIMEOUT,
        heartbeat_timeout=timedelta(seconds=heartbeat_seconds),
        retry_policy=_RETRY_QUICKLY,
        summary=signature.summary(argument),
    )


def is_parked(error: Exception) -> bool:
    """Whether an activity has ended because its run has a wait. A local one's error is not wrapped."""
    cause = error.cause if isinstance(error, ActivityError) else error
    return isinstance(cause, ApplicationError) and cause.type == PARKED
