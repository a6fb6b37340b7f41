"""Writing a fact that has had 3,000 earlier values, against writing one that has had none."""

import asyncio
from itertools import count
from statistics import median

from harness import Api, instant, report, timed

from perdure.testing import ScriptedModel, Server

EARLIER, WRITES = 3_000, 100


async def measure(api):
    agent, values = await api.create_agent(), count()

    def write(subject):
        return api.post(
            f"/agents/{agent}/facts", subject=subject, predicate="is at", object=str(next(values)), replaces=True
        )

    for _ in range(EARLIER):
        await write("old")
    return [median(await timed(turn, WRITES)) for turn in (lambda: write(f"new {next(values)}"), lambda: write("old"))]


with ScriptedModel() as model, Server(model) as server:
    new, old = asyncio.run(measure(Api(server, instant(model))))
print(f"A write takes {new:.1f} ms for a new fact, and {old:.1f} ms after {EARLIER} values")
report(("a write after a long history, over none", old / new, 1.5, "x"))
