"""A turn beside 10,000 idle agents, each with its running workflow, against one in a deployment with no others."""

import asyncio
import sys
from statistics import median

import psutil
from harness import Api, ApiServer, caught_up, instant, report, timed

from perdure.settings import LOCAL_EMBEDDING
from perdure.testing import ScriptedModel

IDLE = int(sys.argv[1]) if sys.argv[1:] else 10_000
CREATORS, ROUNDS, TURNS = 8, 8, 25
SETTINGS = {"PERDURE_EMBEDDING": LOCAL_EMBEDDING}


def megabytes(worker):
    """With the embedding model in it."""
    return psutil.Process(worker.pid).memory_info().rss / 1e6


async def crowd(worker, api):
    async def create(count):
        for _ in range(count):
            await api.create_agent()

    sizes = []
    for _ in range(4):
        await asyncio.gather(*(create(-(-IDLE // 4 // CREATORS)) for _ in range(CREATORS)))
        while psutil.Process(worker.pid).cpu_percent(1) > 15:  # Until each workflow has begun, and gone to sleep.
            pass
        sizes.append(megabytes(worker))
    return sizes


async def measure(servers, worker, handle):
    apis, samples = [Api(server, handle) for server in servers], [[], []]
    for server, api in zip(servers, apis, strict=True):
        await api.turn(await api.create_agent())
        await caught_up(server)
    sizes = [megabytes(worker), *await crowd(worker, apis[1])]
    for _ in range(ROUNDS):
        for server, api, found in zip(servers, apis, samples, strict=True):
            found += await timed(await api.start_agent(), TURNS)
            await caught_up(server)
    return [*sizes, megabytes(worker)], *map(median, samples)


with (
    ScriptedModel() as model,
    ApiServer(model, SETTINGS) as empty,
    ApiServer(model, SETTINGS) as crowded,
    empty.worker(),
    crowded.worker() as worker,
):
    sizes, alone, beside = asyncio.run(measure([empty, crowded], worker, instant(model)))
print(f"A turn takes {alone:.1f} ms alone, and {beside:.1f} ms beside {IDLE} agents")
print("MB at the start, after each quarter, and at the end:", *map(round, sizes))
report(
    ("a turn beside idle agents, over alone", beside / alone, 1.1, "x"), ("the worker's memory", max(sizes), 600, "MB")
)
