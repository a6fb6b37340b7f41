"""What the benchmarks share: a server with an instant model, the bare Temporal peer, and the report."""

import asyncio
import sys
import time
from contextlib import asynccontextmanager
from datetime import timedelta
from uuid import uuid4

import psycopg
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from perdure.embedded.postgres import Postgres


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
    client = await Client.connect(server.temporal_address)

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


def sql(server, query, *parameters):
    postgres = Postgres(server.data_dir, server.data_dir)
    assert postgres.is_run_by_another()
    with psycopg.connect(postgres.url, autocommit=True) as connection:
        cursor = connection.execute(query, parameters)
        return cursor.fetchall() if cursor.description else None


def report(*results, at_least=False):
    """Prints (name, value, target, unit) rows, and exits with 1 if a value misses its target."""
    met = [value >= target if at_least else value <= target for _, value, target, _ in results]
    for (name, value, target, unit), ok in zip(results, met, strict=True):
        print(f"{name:42}{value:8.2f}{unit:3} target {target}{unit}  {'ok' if ok else 'MISSED'}")
    sys.exit(not all(met))
