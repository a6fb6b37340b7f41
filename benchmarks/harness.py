"""What the benchmarks share: a server with an instant model, the bare Temporal peer, and the report."""

import asyncio
import sys
import time
from contextlib import asynccontextmanager
from datetime import timedelta
from uuid import uuid4

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker


@activity.defn
async def nothing() -> None:
    pass


@workflow.defn
class Bare:
    @workflow.run
    async def run(self) -> None:
        await workflow.wait_condition(lambda: False)

    @workflow.update
    async def turn(self) -> None:
        await workflow.execute_activity(nothing, start_to_close_timeout=timedelta(seconds=10))


@asynccontextmanager
async def bare_temporal(server):
    """Yields a function that starts a bare workflow on the server's own Temporal, and returns its turn."""
    client = await Client.connect(f"127.0.0.1:{(server.data_dir / 'temporal.port').read_text()}")

    async def start():
        handle = await client.start_workflow(Bare.run, id=f"bare-{uuid4()}", task_queue="bare")
        return lambda: handle.execute_update(Bare.turn)

    runner = UnsandboxedWorkflowRunner()
    async with Worker(client, task_queue="bare", workflows=[Bare], activities=[nothing], workflow_runner=runner):
        yield start


async def timed(turn, times):
    """Milliseconds for each of some turns, taken back to back after one that is not counted."""
    await turn()
    samples = []
    for _ in range(times):
        started = time.perf_counter()
        await turn()
        samples.append((time.perf_counter() - started) * 1000)
    await asyncio.sleep(0.2)
    return samples


def report(*results):
    """Prints (name, value, target, unit) rows, and exits with 1 if a value is over its target."""
    for name, value, target, unit in results:
        print(f"{name:42}{value:8.2f}{unit:3} target {target}{unit}  {'ok' if value <= target else 'MISSED'}")
    sys.exit(any(value > target for _, value, target, _ in results))
