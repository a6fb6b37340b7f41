"""A turn beside 10,000 idle agents, each with its running workflow, against one in a deployment with no others."""

import asyncio
import sys
from statistics import median

import psutil
from harness import Api, caught_up, instant, report, timed

from perdure.settings import LOCAL_EMBEDDING
from perdure.testing import ScriptedModel, Server

IDLE = int(sys.argv[1]) if sys.argv[1:] else 10_000
CREATORS, ROUNDS, TURNS = 8, 8, 25
SETTINGS = {"PERDURE_EMBEDDING": LOCAL_EMBEDDING}


def megabytes(server):
    """Of the one process that is the worker and the API, with the embedding model in it."""
    return psutil.Process(server.pid).memory_info().rss / 1e6


async def crowd(server, api):
    async def create(count):
        for _ in range(count):
            await api.create_agent()

    sizes = []
    for _ in range(4):
        await asyncio.gather(*(create(-(-IDLE // 4 // CREATORS)) for _ in range(CREATORS)))
        while psutil.Process(server.pid).cpu_percent(1) > 15:  # Until each workflow has begun, and gone to sleep.
            pass
        sizes.append(megabytes(server))
    return sizes


async def measure(servers, handle):
    apis, samples = [Api(server, handle) for server in servers], [[], []]
    for api in apis:
        await api.load_embedding_model()
    sizes = [megabytes(servers[1]), *await crowd(servers[1], apis[1])]
    for _ in range(ROUNDS):
        for server, api, found in zip(servers, apis, samples, strict=True):
            found += await timed(await api.start_agent(), TURNS)
            await caught_up(server)
    return [*sizes, megabytes(servers[1])], *map(median, samples)


with ScriptedModel() as model, Server(model, SETTINGS) as empty, Server(model, SETTINGS) as crowded:
    sizes, alone, beside = asyncio.run(measure([empty, crowded], instant(model)))
print(f"A turn takes {alone:.1f} ms alone, and {beside:.1f} ms beside {IDLE} agents")
print("MB at the start, after each quarter, and at the end:", *map(round, sizes))
report(
    ("a turn beside idle agents, over alone", beside / alone, 1.1, "x"), ("the worker's memory", max(sizes), 600, "MB")
)
