"""What a long job costs: its 5,000th step against its 100th, ten calls side by side, and a script against plain calls.

./run python benchmarks/long_job.py [STEPS]
"""

import asyncio
import json
import sys
import time
from statistics import mean

import psutil
from harness import Api, report, sql
from temporalio.client import Client
from temporalio.worker import Worker

from perdure.starter import WorkerTools, tool
from perdure.testing import Answer, Call, ScriptedModel, Server

STEPS = int(sys.argv[1]) if sys.argv[1:] else 5_000
SPAN = 100  # Steps around each of the two that are compared.
LOOKUPS = 500
TASK, STEER = "Count the crates in every aisle, and note each.", "Leave aisle 7 out: it is being painted."


@tool(idempotent=True)
async def slow_look_up(number: int):
    """Takes a second."""
    await asyncio.sleep(1)
    return number


@tool(idempotent=True)
async def get_order(number: int):
    """Reads an order."""
    return {"number": number, "customer": f"customer-{number}", "status": "shipped", "total": number % 90}


async def many_steps(server, model, temporal):
    times, memory, process, lacking = [], [], psutil.Process(server.pid), []

    def step(request):
        del script.requests[:-1]
        times.append(time.time())
        memory.append(process.memory_info().rss)
        if TASK not in request.text or (len(times) > 40 and STEER not in request.text):
            lacking.append(len(times))
        if len(times) > STEPS + SPAN // 2:
            return "Done."
        return Call("memory_rethink", {"label": "human", "new_memory": f"Aisle {len(times)} is counted."})

    script = model.script(otherwise=step, provider="openai")
    api = Api(server, script.handle)
    agent = await api.create_agent(context_window_limit=8_000, tools=["memory_rethink"], max_steps=STEPS * 2)
    run = (await api.post(f"/agents/{agent}/messages/async", input=TASK))["id"]
    await api.post(f"/agents/{agent}/messages/async", input=STEER, if_busy="steer")
    while not (ended := sql(server, "SELECT stop_reason FROM runs WHERE id = %s", run)[0][0]):
        await asyncio.sleep(2)
    assert (ended, lacking) == ("end_turn", []), (ended, lacking[:5])
    executions = [each async for each in temporal.list_workflows(f"WorkflowId = '{agent}'")]
    ((summaries,),) = sql(server, "SELECT count(*) FROM messages WHERE agent_id = %s AND role = 'summary'", agent)
    print(f"{len(times)} steps, {summaries} summaries, {len(executions)} executions")
    events = []
    for each in executions:
        history = await temporal.get_workflow_handle(agent, run_id=each.run_id).fetch_history()
        events += [(event.event_time.ToNanoseconds() / 1e9, event.ByteSize()) for event in history.events]

    def around(number):
        first, last = number - SPAN // 2, number + SPAN // 2
        size = sum(size for moment, size in events if times[first] <= moment < times[last])
        return (times[last] - times[first]) / SPAN * 1000, size / SPAN, mean(memory[first:last]) / 2**20

    early, late = around(100), around(STEPS)
    for number, (milliseconds, size, megabytes) in ((100, early), (STEPS, late)):
        print(f"Step {number}: {milliseconds:.0f} ms, {size:.0f} bytes of history, {megabytes:.0f} MB")
    names = ("time", "history", "memory")
    return [
        (f"Step {STEPS} over step 100: {name}", b / a, 1.2, "x") for name, a, b in zip(names, early, late, strict=True)
    ]


async def job(server, model, steps, **fields):
    """The seconds that a turn takes, and its prompts' tokens."""
    api = Api(server, model.script(*steps, provider="openai").handle)
    agent = await api.create_agent(max_steps=1000, context_window_limit=128_000, **fields)
    started = time.perf_counter()
    answer = await api.post(f"/agents/{agent}/messages", input="Go.")
    assert "error" not in json.dumps([each.get("status") for each in answer["messages"]]), answer
    return time.perf_counter() - started, answer["usage"]["prompt_tokens"]


async def side_by_side(server, model):
    async def lookups(count):
        calls = [Call("slow_look_up", {"number": number}) for number in range(count)]
        return (await job(server, model, [Answer(calls=calls)], tools=["slow_look_up"]))[0]

    await lookups(1)
    one, ten = await lookups(1), await lookups(10)
    print(f"One lookup of a second: {one:.2f} s. Ten in one reply: {ten:.2f} s")
    return [("Ten lookups, over one lookup's second", ten, 2, "x")]


async def script_against_calls(server, model):
    """The plain job makes fifty calls in each reply, which is the cheapest that a model could well do it."""
    code = f"sum(get_order(number=number)['total'] for number in range({LOOKUPS}))"
    calls = [Call("get_order", {"number": number}) for number in range(LOOKUPS)]
    replies = [Answer(calls=calls[first : first + 50]) for first in range(0, LOOKUPS, 50)]
    script_seconds, script = await job(
        server, model, [Call("run_script", {"code": code})], tools=["get_order", "run_script"]
    )
    plain_seconds, plain = await job(server, model, replies, tools=["get_order"])
    print(f"{LOOKUPS} lookups by a script: {script} prompt tokens, {script_seconds:.0f} s")
    print(f"{LOOKUPS} lookups without: {plain} prompt tokens, {plain_seconds:.0f} s")
    return [("A script's prompt tokens, in 100", script / plain * 100, 10, "%")]


async def measure(server, model):
    temporal, tools = await Client.connect(server.temporal_address), WorkerTools("shop", [slow_look_up, get_order])
    await tools.register(server.url)
    async with Worker(temporal, task_queue="shop", activities=tools.activities):
        await Api(server, model.script().handle).load_embedding_model()
        results = [*await side_by_side(server, model), *await script_against_calls(server, model)]
    return [*results, *await many_steps(server, model, temporal)]


if __name__ == "__main__":
    with ScriptedModel() as scripted, Server(scripted) as running:
        measured = asyncio.run(measure(running, scripted))
    report(*measured)
