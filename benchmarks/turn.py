"""A turn through REST with an instant model, against bare Temporal on the same server."""

import asyncio
from statistics import median, quantiles

from harness import Api, bare_temporal, caught_up, instant, report, timed

from perdure.settings import LOCAL_EMBEDDING
from perdure.testing import ScriptedModel, Server

ROUNDS, TURNS = 8, 25


async def measure(server, api):
    bare, ours = [], []
    async with bare_temporal(server) as start_bare:
        await api.load_embedding_model()
        await timed(await api.start_agent(), 10)
        for _ in range(ROUNDS):  # Alternating, so that a noisy moment hits both.
            ours += await timed(await api.start_agent(), TURNS)
            await caught_up(server)
            bare += await timed(await start_bare(), TURNS)
    return bare, ours


with ScriptedModel() as model, Server(model, {"PERDURE_EMBEDDING": LOCAL_EMBEDDING}) as server:
    bare, ours = asyncio.run(measure(server, Api(server, instant(model))))
for name, samples in (("bare Temporal", bare), ("Perdure", ours)):
    print(f"{name:14} median {median(samples):5.1f} ms, 95th percentile {quantiles(samples, n=20)[-1]:5.1f} ms")
report(("a turn through REST, over bare Temporal", median(ours) / median(bare), 2.5, "x"))
