"""A turn beside 10,000 runs that wait, against one in a deployment with no others.

Nine in twenty wait for an approval, and each of those is asked a question by another agent, which waits for the reply.
The rest wait out an outage of their provider.
"""

import asyncio
import sys
from statistics import median

import psutil
from harness import Api, ApiServer, caught_up, instant, report, sql, timed
from temporalio.client import Client

from perdure.testing import Call, Fault, ScriptedModel

WAITING = int(sys.argv[1]) if sys.argv[1:] else 10_000
CREATORS, ROUNDS, TURNS = 8, 8, 25
ASK, A_WEEK = "send_message_to_agent_and_wait_for_reply", 7 * 24 * 3600
SETTINGS = {"PERDURE_MAIL_WAIT_SECONDS": str(A_WEEK), "PERDURE_RETRY_FOR_SECONDS": str(A_WEEK)}
GATED = [{"type": "requires_approval", "tool_name": "conversation_search"}]
PARKED = "SELECT kind, count(*) FROM waits WHERE resolved_at IS NULL GROUP BY 1 ORDER BY 1"


def forgetful(model, answer):
    def step(request):
        del script.requests[:-1]
        return answer(request)

    script = model.script(otherwise=step)
    return script.handle


async def crowd(server, model):
    """Returns the ids of some of the agents that wait."""
    api, some = Api(server, None), []
    pauses = forgetful(model, lambda _: Call("conversation_search", {"query": "tea"}))
    asks = forgetful(model, lambda asked: Call(ASK, {"other_agent_id": asked.last.text.split()[-1], "message": "Hi"}))
    is_down = forgetful(model, lambda _: Fault(503, headers={"retry-after": "7200"}))

    async def start(route, text, **fields):
        agent_id = await api.create_agent(**fields)
        await api.post(f"/agents/{agent_id}/{route}", input=text)
        return agent_id

    async def create(twenties):
        for _ in range(twenties):
            for _ in range(9):
                paused = await start("messages", "Hi", model=pauses, tool_rules=GATED)
                asking = await start("messages/async", f"Ask {paused}", model=asks, tools=[ASK])
            for _ in range(2):
                failing = await start("messages/async", "Hi", model=is_down)
            some.extend([paused, asking, failing])

    shares = [len(range(first, WAITING // 20, CREATORS)) for first in range(CREATORS)]
    await asyncio.gather(*map(create, shares))
    while sum(count for _, count in sql(server, PARKED)) < WAITING:
        await asyncio.sleep(1)
    return some[::7]


async def measure(servers, worker, model):
    apis, samples = [Api(server, instant(model)) for server in servers], [[], []]
    some = await crowd(servers[1], model)
    await caught_up(servers[1])
    while psutil.Process(worker.pid).cpu_percent(1) > 15:
        pass
    print("Waiting:", dict(sql(servers[1], PARKED)))
    temporal = await Client.connect(servers[1].temporal_address)
    described = [(await temporal.get_workflow_handle(agent_id).describe()).raw_description for agent_id in some]
    held = sum(len(each.pending_activities) for each in described)
    held += len(sql(servers[1], "SELECT FROM pg_stat_activity WHERE state = 'idle in transaction'"))
    for _ in range(ROUNDS):
        for server, api, found in zip(servers, apis, samples, strict=True):
            found += await timed(await api.start_agent(), TURNS)
            await caught_up(server)
    return held, *map(median, samples)


with (
    ScriptedModel() as model,
    ApiServer(model, SETTINGS) as empty,
    ApiServer(model, SETTINGS) as crowded,
    empty.worker(),
    crowded.worker() as worker,
):
    held, alone, beside = asyncio.run(measure([empty, crowded], worker, model))
print(f"A turn takes {alone:.1f} ms alone, and {beside:.1f} ms beside {WAITING} runs that wait")
report(
    ("a turn beside waiting runs, over alone", beside / alone, 1.2, "x"),
    ("activities and transactions that they hold", held, 0, ""),
)
