"""Turns, throughput and a job of 40 steps, against the OpenAI Agents SDK on the same Temporal and the same model.

The peer's tool is always an activity. In `job` ours is an edit of memory, and in `worker` an activity like the peer's.

./run uv run --with temporalio-openai-agents==1.1.0 python benchmarks/against_agents_sdk.py
"""

import asyncio
import subprocess
import sys
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from statistics import median
from uuid import uuid4

from harness import Api, ApiServer, AtLeast, caught_up, history, question, rate, reply, report, timed
from temporalio.client import Client
from temporalio.worker import Worker

from perdure.settings import LOCAL_EMBEDDING
from perdure.starter import WorkerTools, tool
from perdure.testing import Call, ScriptedModel

ROUNDS, TURNS, JOB_STEPS = 3, 14, 40
JOB, EDITS = "Do the job.", "Use your own tools."
numbers = count()


@tool
async def look_up(number: int) -> str:
    """Looks up a number."""
    return f"Found {number}."


def answer(request):
    del script.requests[:-1]
    since_asked = [*takewhile(lambda turn: turn.role != "user", reversed(request.turns))]
    is_job = JOB in request.turns[-len(since_asked) - 1].text
    if is_job and sum(turn.role == "tool" for turn in since_asked) < JOB_STEPS - 1:
        if EDITS in request.turns[-len(since_asked) - 1].text and "memory_insert" in request.tools:
            return Call("memory_insert", {"label": "human", "new_string": str(next(numbers))})
        return Call("look_up", {"number": next(numbers)})
    return reply()


@contextmanager
def agents_sdk(server, client):
    """Yields a function that starts one of the peer's agents, and returns its turn."""

    async def start(asked=question, initial_message_sequence=()):
        arguments = [script.handle.partition("/")[2], list(initial_message_sequence)]
        handle = await client.start_workflow("Peer", args=arguments, id=f"peer-{uuid4()}", task_queue="peer")
        return lambda: handle.execute_update("turn", asked())

    command = [sys.executable, Path(__file__).with_name("agents_sdk_peer.py"), server.temporal_address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=server.environment) as worker:
        assert worker.stdout.readline() == b"Ready.\n"
        yield start


async def measure(server):
    client, served = await Client.connect(server.temporal_address), WorkerTools("tools", [look_up])
    await served.register(server.url)

    async def ours(asked=question, **fields):
        return await Api(server, script.handle, asked).start_agent(tools=["look_up"], **fields)

    async def milliseconds(start, turns, **options):
        turn = await start(**options)
        await caught_up(server)
        return median(await timed(turn, turns))

    measures = {
        "new": partial(milliseconds, turns=TURNS),
        "rate": rate,
        "job": partial(milliseconds, turns=1, asked=lambda: f"{JOB} {EDITS}"),
        "worker": partial(milliseconds, turns=1, asked=lambda: JOB),
        "long": partial(milliseconds, turns=TURNS, initial_message_sequence=history(TURNS)),
    }
    found = {name: ([], []) for name in measures}
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(Worker(client, task_queue="tools", activities=served.activities))
        peer = stack.enter_context(agents_sdk(server, client))
        await Api(server, script.handle).load_embedding_model()
        for _ in range(ROUNDS):  # Alternating, so that a noisy moment hits both.
            for name, take in measures.items():
                for start, samples in zip((ours, peer), found[name], strict=True):
                    samples.append(await take(start))
                    await caught_up(server)
    return {name: [*map(median, both)] for name, both in found.items()}


with ScriptedModel() as model, ApiServer(model, {"PERDURE_EMBEDDING": LOCAL_EMBEDDING}) as server, server.worker():
    script = model.script(provider="openai", otherwise=answer)
    results = asyncio.run(measure(server))
for name, (own, theirs) in results.items():
    print(f"{name:7} Perdure {own:7.1f}, the peer {theirs:7.1f}", "turns a second" if name == "rate" else "ms")
ratios = {name: own / theirs for name, (own, theirs) in results.items()}
print(f"The job with a tool in a user's worker, over the peer's: {ratios['worker']:.2f}x")
report(
    ("a new agent's turn, over the peer's", ratios["new"], 1.25, "x"),
    ("turns a second, over the peer's", ratios["rate"], AtLeast(0.8), "x"),
    ("a job of 40 steps, over the peer's", ratios["job"], 0.9, "x"),
    ("a turn at 400 messages, over the peer's", ratios["long"], 0.3, "x"),
)
