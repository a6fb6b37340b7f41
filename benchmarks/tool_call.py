"""What a trivial Python tool adds to a turn, in the sandbox."""

import asyncio
from statistics import median

import httpx2
from harness import report, timed

from perdure.testing import Call, ScriptedModel, Server

ROUNDS = 6
TURNS = 15
TRIVIAL = 'def trivial():\n    """Does nothing."""\n    return "done"'


def calling(call):
    return lambda request: "OK." if request.last.role == "tool" else call


async def measure(server, model):
    async with httpx2.AsyncClient(base_url=f"{server.url}/v1", timeout=120) as http:
        await http.post("/tools/", json={"source_code": TRIVIAL})

        async def start(call, status):
            handle = model.script(otherwise=calling(call), provider="openai").handle
            agent = (await http.post("/agents/", json={"model": handle, "tools": ["trivial"]})).json()

            async def turn():
                answer = await http.post(f"/agents/{agent['id']}/messages", json={"input": "Go."})
                assert answer.json()["messages"][1]["status"] == status, answer.text

            return turn

        refused, run = [], []
        for _ in range(ROUNDS):  # Both turns have two steps, so the difference is the running of the tool.
            refused += await timed(await start(Call("no_such_tool"), "error"), TURNS)
            run += await timed(await start(Call("trivial"), "success"), TURNS)
    return median(refused), median(run)


with ScriptedModel() as model, Server(model) as server:
    refused, run = asyncio.run(measure(server, model))
print(f"a turn whose call is refused: {refused:.1f} ms; whose call is run: {run:.1f} ms ({run / refused:.2f}x)")
report(("what a trivial Python tool adds", run - refused, 100, "ms"))
