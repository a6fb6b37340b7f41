"""A user's worker whose tools misbehave: `python tool_worker.py TEMPORAL_ADDRESS PERDURE_URL FOLDER`."""

import asyncio
import signal
import sys
import time
from pathlib import Path

from temporalio.client import Client
from temporalio.worker import Worker

from perdure.starter import ToolContext, WorkerTools, tool

address, url, folder = sys.argv[1:]


def note(name, text):
    with Path(folder, name).open("a") as file:
        file.write(text + "\n")
    return len(Path(folder, name).read_text().splitlines())


@tool
def charge(name: str, context: ToolContext):
    """Has an effect, then waits until it is asked to stop."""
    note(name, "charged")
    context.cancelled.wait()
    note(name, "stopped")


@tool(idempotent=True)
async def synchronize(name: str, context: ToolContext):
    """Hangs the first time."""
    await asyncio.sleep(600 if note(name, context.idempotency_key) == 1 else 0)
    return "synchronized"


@tool
def report(json: str, seconds: float = 0):
    """Takes a while, and says a lot."""
    time.sleep(seconds)
    return json * 1_000_000


@tool(idempotent=True)
async def migrate(name: str):
    """Hangs six times."""
    await asyncio.sleep(600 if note(name, "began") <= 6 else 0)
    return "migrated"


@tool
async def pay(name: str):
    """Takes two seconds."""
    note(name, "paid")
    await asyncio.sleep(2)
    return "paid"


async def main():
    tools = WorkerTools("unruly", [charge, synchronize, report, migrate, pay])
    await tools.register(url)
    shutdown = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, shutdown.set)
    print("Ready.", flush=True)
    async with Worker(await Client.connect(address), task_queue="unruly", activities=tools.activities):
        await shutdown.wait()


asyncio.run(main())
