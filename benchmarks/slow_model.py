"""500 agents are each sent a message at once, on one worker, and the model takes 10 s, or as many as are given."""

import asyncio
import sys
import time

from harness import Api, ApiServer, report

from perdure.testing import Answer, ScriptedModel

AGENTS, MODEL_SECONDS = 500, float(sys.argv[1]) if sys.argv[1:] else 10
arrivals = []


def slowly(_):
    arrivals.append(time.perf_counter())
    return Answer("OK.", wait=MODEL_SECONDS)


async def measure(api):
    turns = [await api.start_agent() for _ in range(AGENTS)]
    await asyncio.sleep(3)
    started = time.perf_counter()
    await asyncio.gather(*(turn() for turn in turns))
    return time.perf_counter() - started


with ScriptedModel() as model, ApiServer(model) as server, server.worker():
    seconds = asyncio.run(measure(Api(server, model.script(provider="openai", otherwise=slowly).handle)))
in_flight = max(sum(0 <= moment - other < MODEL_SECONDS for other in arrivals) for moment in arrivals)
print(f"Done in {seconds:.1f} s. Calls began over {arrivals[-1] - arrivals[0]:.1f} s, {in_flight} in flight together.")
report(
    ("all done, over the model's time", seconds / MODEL_SECONDS, 3.5, "x"),
    ("calls not in flight with all the others", max(AGENTS - in_flight, 0), 0, ""),
    ("model calls repeated", len(arrivals) - AGENTS, 0, ""),
)
