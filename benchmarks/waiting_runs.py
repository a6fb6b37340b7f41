"""A turn beside 10,000 runs that wait, against one in a deployment with no others.

They are copies of four real ones, each with a conversation and a sleeping workflow. Half wait for an approval, a
quarter for a reply from an agent that is paused, and a quarter for the end of an outage.
"""

import asyncio
import sys
from statistics import median

import psutil
from harness import Api, ApiServer, caught_up, instant, multiply, report, sql, timed
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter

from perdure.domain.runs.protocol import ConversationRef
from perdure.starter.temporal_client import AgentWorkflows
from perdure.testing import Call, Fault, ScriptedModel

WAITING = int(sys.argv[1]) if sys.argv[1:] else 10_000
ROUNDS, TURNS = 8, 25
ASK, A_WEEK = "send_message_to_agent_and_wait_for_reply", 7 * 24 * 3600
SETTINGS = {"PERDURE_MAIL_WAIT_SECONDS": str(A_WEEK), "PERDURE_RETRY_FOR_SECONDS": str(A_WEEK)}
GATED = [{"type": "requires_approval", "tool_name": "conversation_search"}]
PARKED = "SELECT kind, count(*) FROM waits WHERE resolved_at IS NULL GROUP BY 1 ORDER BY 1"


async def real_waits(server, model):
    """Returns the conversations of four runs that wait."""
    api, made = Api(server, None), []
    pauses = model.script(otherwise=Call("conversation_search", {"query": "tea"})).handle
    pausing = await api.create_agent(model=pauses, tool_rules=GATED)
    await api.post(f"/agents/{pausing}/messages", input="Hi")
    asks = model.script(Call(ASK, {"other_agent_id": pausing, "message": "Hi"})).handle
    asking = await api.create_agent(model=asks, tools=[ASK])
    failing = await api.create_agent(model=model.script(Fault(503, headers={"retry-after": "7200"})).handle)
    for agent_id in (pausing, pausing, asking, failing):
        made.append((await api.post(f"/conversations/?agent_id={agent_id}"))["id"])
        await api.post(f"/agents/{agent_id}/messages/async?conversation_id={made[-1]}", input="Hi")
    while len(sql(server, "SELECT 1 FROM waits WHERE blocks <> 'nothing' AND conversation_id = ANY(%s)", made)) < 4:
        await asyncio.sleep(0.2)
    return made


async def crowd(server, model, temporal):
    """Copies the real waits with SQL, and starts a workflow for each copy. Returns all their conversations."""
    real = "', '".join(await real_waits(server, model))
    ids = {
        name: f"left({name}, -36) || md5({name} || n)::uuid" for name in ("id", "conversation_id", "run_id", "turn_id")
    }
    for table, column in (("conversations", "id"), ("runs", "conversation_id"), ("waits", "conversation_id")):
        multiply(server, table, WAITING // 4 - 1, f"{column} IN ('{real}')", **ids)
    sql(server, "UPDATE conversations SET indexed_until = next_position")  # Indexing would wait for their runs' ends.
    sql(server, "ANALYZE")
    found = sql(server, "SELECT agent_id, conversation_id FROM waits WHERE conversation_id <> agent_id")
    refs = [ConversationRef(agent_id=agent_id, conversation_id=conversation_id) for agent_id, conversation_id in found]
    workflows = AgentWorkflows(temporal, "perdure")
    for start in range(0, len(refs), 20):
        await asyncio.gather(*map(workflows.wake, refs[start : start + 20]))
    while await workflows.backlog():
        await asyncio.sleep(1)
    return refs


async def measure(servers, worker, model):
    apis, samples = [Api(server, instant(model)) for server in servers], [[], []]
    temporal = await Client.connect(servers[1].temporal_address, data_converter=pydantic_data_converter)
    refs = await crowd(servers[1], model, temporal)
    while psutil.Process(worker.pid).cpu_percent(1) > 15:
        pass
    print("Waiting:", dict(sql(servers[1], PARKED)))
    some = [temporal.get_workflow_handle(ref.workflow_id) for ref in refs[::99]]
    held = sum([len((await each.describe()).raw_description.pending_activities) for each in some])
    held += len(sql(servers[1], "SELECT 1 FROM pg_stat_activity WHERE state = 'idle in transaction'"))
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
