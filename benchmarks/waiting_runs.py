"""A turn beside 10,000 runs that wait, against one in a deployment with no others.

Each has a conversation and a workflow of its own. Half wait for an approval, a quarter for a reply from an agent
that is paused, and a quarter for the end of an outage.
"""

import asyncio
import sys
from itertools import cycle, islice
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
BUSY = "SELECT count(*) FROM runs WHERE status = 'created' AND conversation_id <> agent_id"
PARKED = "SELECT kind, count(*) FROM waits WHERE resolved_at IS NULL GROUP BY 1 ORDER BY 1"


def forgetful(model, answer):
    def step(request):
        del script.requests[:-1]
        return answer(request)

    script = model.script(otherwise=step)
    return script.handle


async def crowd(server, model):
    """Returns the ids of some of the workflows that wait."""
    api, some = Api(server, None), []
    pauses = forgetful(model, lambda _: Call("conversation_search", {"query": "tea"}))
    asks = forgetful(model, lambda asked: Call(ASK, {"other_agent_id": asked.last.text.split()[-1], "message": "Hi"}))
    is_down = forgetful(model, lambda _: Fault(503, headers={"retry-after": "7200"}))

    async def create(count):
        pausing = await api.create_agent(model=pauses, tool_rules=GATED)
        await api.post(f"/agents/{pausing}/messages", input="Hi")
        asking, failing = await api.create_agent(model=asks, tools=[ASK]), await api.create_agent(model=is_down)
        for agent_id in islice(cycle([pausing, pausing, asking, failing]), count):
            conversation_id = (await api.post(f"/conversations/?agent_id={agent_id}"))["id"]
            await api.post(f"/agents/{agent_id}/messages/async?conversation_id={conversation_id}", input=pausing)
            some.append(f"{agent_id}/{conversation_id}")
            while len(some) % 25 == 0 and sql(server, BUSY)[0][0] > 100:
                await asyncio.sleep(0.5)

    await asyncio.gather(*(create(WAITING // CREATORS) for _ in range(CREATORS)))
    while sum(count for _, count in sql(server, PARKED)) < WAITING:
        await asyncio.sleep(1)
    return some[::49]


async def measure(servers, worker, model):
    apis, samples = [Api(server, instant(model)) for server in servers], [[], []]
    some = await crowd(servers[1], model)
    await caught_up(servers[1])
    while psutil.Process(worker.pid).cpu_percent(1) > 15:
        pass
    print("Waiting:", dict(sql(servers[1], PARKED)))
    temporal = await Client.connect(servers[1].temporal_address)
    described = [(await temporal.get_workflow_handle(each).describe()).raw_description for each in some]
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
