"""How workflows call our activities."""

from datetime import timedelta
from typing import Any, TypeVar

from temporalio import workflow
from temporalio.common import RetryPolicy

with workflow.unsafe.imports_passed_through():
    from perdure.domain.protocol import Activity

T = TypeVar("T")

# Quick, because this covers lost workers and connections. A provider's fault brings its own delay.
_RETRY_QUICKLY = RetryPolicy(initial_interval=timedelta(milliseconds=100), maximum_interval=timedelta(seconds=2))
_LOCAL_TIMEOUT = timedelta(seconds=60)
_SLOW_TIMEOUT = timedelta(days=7)  # Heartbeats, not this, tell a slow activity from a lost one.


async def locally(name: Activity, argument: Any, result_type: type[T]) -> T:
    result: T = await workflow.execute_local_activity(
        name.value,
        argument,
        result_type=result_type,
        start_to_close_timeout=_LOCAL_TIMEOUT,
        retry_policy=_RETRY_QUICKLY,
    )
    return result


def start_slow(
    name: Activity, argument: Any, result_type: type[T], heartbeat_seconds: float
) -> workflow.ActivityHandle[T]:
    return workflow.start_activity(
        name.value,
        argument,
        result_type=result_type,
        start_to_close_timeout=_SLOW_TIMEOUT,
        heartbeat_timeout=timedelta(seconds=heartbeat_seconds),
        retry_policy=_RETRY_QUICKLY,
    )
