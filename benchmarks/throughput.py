"""Turns a second from 32 agents that are each sent the next as soon as they reply, against bare Temporal."""

import asyncio
from statistics import median

from harness import Api, ApiServer, AtLeast, bare_temporal, caught_up, instant, rate, report

from perdure.settings import LOCAL_EMBEDDING
from perdure.testing import ScriptedModel

ROUNDS = 5


async def measure(server, api):
    bare, ours = [], []
    async with bare_temporal(server) as start_bare:
        await api.turn(await api.create_agent())
        await caught_up(server)
        for _ in range(ROUNDS):
            ours.append(await rate(api.start_agent))
            await caught_up(server)
            bare.append(await rate(start_bare))
    return median(bare), median(ours)


with ScriptedModel() as model, ApiServer(model, {"PERDURE_EMBEDDING": LOCAL_EMBEDDING}) as server, server.worker():
    bare, ours = asyncio.run(measure(server, Api(server, instant(model))))
print(f"Turns a second: bare Temporal {bare:.1f}, Perdure {ours:.1f}")
report(("turns a second, over bare Temporal", ours / bare, AtLeast(0.55), "x"))
