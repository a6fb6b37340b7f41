"""A turn through REST with an instant model, against bare Temporal on the same server."""

import asyncio
from statistics import median, quantiles

import httpx2
from harness import bare_temporal, report, timed

from perdure.settings import LOCAL_EMBEDDING
from perdure.testing import ScriptedModel, Server

ROUNDS = 8
TURNS = 25
BLOCKS = [{"label": "persona", "value": "I am helpful."}, {"label": "human", "value": "Name: Ada"}]


async def measure(server, handle):
    async with (
        httpx2.AsyncClient(base_url=f"{server.url}/v1", timeout=120) as http,
        bare_temporal(server) as start_bare,
    ):

        async def start_agent():
            agent = (await http.post("/agents/", json={"model": handle, "memory_blocks": BLOCKS})).json()
            # Waits for the embedding model, so that its loading is not timed but its work is.
            await http.post(f"/agents/{agent['id']}/archival-memory", json={"text": "A note."})

            async def turn():
                answer = await http.post(f"/agents/{agent['id']}/messages", json={"input": "How are you today?"})
                assert answer.json()["messages"][0]["content"] == "OK.", answer.text

            return turn

        bare, ours = [], []
        await timed(await start_agent(), 10)
        for _ in range(ROUNDS):  # Alternating, so that a noisy moment hits both.
            ours += await timed(await start_agent(), TURNS)
            await asyncio.sleep(2.5)  # The peer must not pay for our background embedding.
            bare += await timed(await start_bare(), TURNS)
    return bare, ours


with ScriptedModel() as model, Server(model, {"PERDURE_EMBEDDING": LOCAL_EMBEDDING}) as server:
    bare, ours = asyncio.run(measure(server, model.script(provider="openai").handle))
for name, samples in (("bare Temporal", bare), ("Perdure", ours)):
    print(f"{name:14} median {median(samples):5.1f} ms, 95th percentile {quantiles(samples, n=20)[-1]:5.1f} ms")
report(("a turn through REST, over bare Temporal", median(ours) / median(bare), 3, "x"))
