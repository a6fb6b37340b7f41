"""An agent whose jobs start workflows, wait for callbacks and run scripts, on tools in a user's own worker."""

import asyncio
import re
from collections import Counter
from contextlib import asynccontextmanager, contextmanager
from datetime import timedelta

from anyio.from_thread import start_blocking_portal
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from perdure.starter import Pending, ToolContext, WorkerTools, tool
from perdure.testing import Answer, Call

SCRIPT = """
for letter in "abcd":
    try:
        stamp(mark="{mark}" + letter)
    except RuntimeError:
        pass
"scripted"
"""


@workflow.defn
class Ship:
    """Takes a second."""

    @workflow.run
    async def run(self, mark: str) -> str:
        seen = [mark, workflow.info().run_id]
        await workflow.execute_activity("note_start", args=seen, start_to_close_timeout=timedelta(seconds=5))
        await workflow.sleep(1)
        return f"shipped {mark}"


@tool(background=True)
@workflow.defn
class ShipLater(Ship):
    """The same, in the background."""

    @workflow.run
    async def run(self, mark: str) -> str:
        return await super().run(mark)


class Jobs:
    """`act` is a chore, and `deliver` plays those who owe a result."""

    def __init__(self, api, model, provider):
        self._api, self._provider = api, provider
        self.script = model.script(otherwise=self._reply, summary=lambda _: provider.trouble or "Things happened.")
        self.runs, self.starts, self.stamps, self.owed, self.delivered = [], set(), [], [], set()
        self.agent = None

    @contextmanager
    def served(self, cluster):
        with start_blocking_portal() as portal, portal.wrap_async_context_manager(self._worker(cluster)):
            gate = {"properties": {"mark": {"pattern": "c$"}}}
            self.agent = self._api(
                "POST",
                "/agents/",
                model=self.script.handle,
                tools=["ship", "ship_later", "ask_around", "stamp", "run_script"],
                tool_rules=[{"type": "requires_approval", "tool_name": "stamp", "when": gate}],
            )["id"]
            yield

    @asynccontextmanager
    async def _worker(self, cluster):
        tools = WorkerTools("jobs", [self.stamp, self.ask_around], workflows=[Ship, ShipLater])
        await tools.register(cluster.apis[0].url)
        own = {"workflows": tools.workflows, "activities": [*tools.activities, self.note_start]}
        client = await Client.connect(cluster.temporal.address)
        async with Worker(client, task_queue="jobs", **own, workflow_runner=UnsandboxedWorkflowRunner()):
            yield

    @activity.defn
    async def note_start(self, mark: str, execution: str):
        self.starts.add((mark, execution))

    @tool
    async def stamp(self, mark: str):
        """Has an effect."""
        self.stamps.append(mark)

    @tool(parallel=True, timeout_seconds=90)
    async def ask_around(self, mark: str, context: ToolContext):
        """Answers later."""
        self.stamps.append(mark)
        self.owed.append((context.idempotency_key, mark))
        await asyncio.sleep(0.5)  # So that some results are early.
        return Pending()

    def _reply(self, request):
        del self.script.requests[:-1]
        if self._provider.trouble:
            return self._provider.trouble
        if not (job := re.search(r"job\d+$", request.last.text)) or request.last.role != "user":
            return "Done"
        script = Call("run_script", {"code": SCRIPT.format(mark=job[0])})
        others = (("ship_later", "w"), ("ask_around", "x"), ("ask_around", "y"), ("ship", "z"))
        return Answer(calls=[script, *(Call(name, {"mark": job[0] + letter}) for name, letter in others)])

    def act(self, number, stopping):
        self.runs.append(run := self._api.send(self.agent, f"job{number}", f"job{number}"))
        outcome = f"/runs/{run}/outcome?through_approvals=true&wait_seconds=2"
        while self._api("GET", outcome)["status"] != "completed" and not stopping.wait(1):
            pass

    def deliver(self):
        while self.owed:
            key, mark = self.owed.pop()
            for _ in range(2):
                if "status" in self._api("POST", f"/calls/{key}/result", also=[404], value=f"answered {mark}"):
                    self.delivered.add(mark)

    def violations(self, cluster):
        texts = "SELECT parts -> 0 ->> 'text' FROM messages WHERE agent_id = %s AND role IN ('tool', 'notice')"
        told = Counter(found for (text,) in cluster.sql(texts, self.agent) for found in re.findall(r"\w+ job\w+", text))
        started = Counter(mark for mark, _ in self.starts)
        for mark in (f"job{number}{letter}" for number in range(len(self.runs)) for letter in "wz"):
            if (started[mark], told[f"shipped {mark}"]) != (1, 1):
                yield f"workflow: {mark} was started {started[mark]} times, and told {told[f'shipped {mark}']} times"
        for mark in self.delivered:
            if told[f"answered {mark}"] != 1:
                yield f"late result: {mark} was told {told[f'answered {mark}']} times"
        yield from (f"effect: {mark} happened twice" for mark, count in Counter(self.stamps).items() if count > 1)
        if (ended := [text for (text,) in cluster.sql(texts, self.agent)].count("scripted")) != len(self.runs):
            yield f"script: {ended} of {len(self.runs)} came to their end"

    def counts(self):
        return {"workflows": len(self.starts), "late results": len(self.delivered), "scripts": len(self.runs)}
