"""What the agents are asked, and the model that does it. Every call carries a mark that is used only once."""

import asyncio
import re
from contextlib import suppress
from datetime import timedelta
from itertools import count
from random import Random

import httpx2
from temporalio.client import Client
from temporalio.service import RPCError

from perdure.testing import Answer, Call

TEAM = 5
TEMPLATE = "crew"
TELL, ASK = "send_message_to_agent_async", "send_message_to_agent_and_wait_for_reply"
TASKS = ("edit", "effect", "tell", "ask", "delegate", "chat")
PADDING = " word" * 300  # So that windows fill, and are compacted.
EFFECT = '''
def effect(mark: str):
    """Appends a line to a file."""
    import time
    with open("effects", "a") as file:
        file.write(mark + "\\n")
    time.sleep(1)
    with open("ended", "a") as file:
        file.write(mark + "\\n")
'''
_ORDER = re.compile(r"ORDER (\w+) (\S+) (\S+)")


class Provider:
    def __init__(self, model):
        self.trouble = None  # While set, every request gets this.
        self.script = model.script(otherwise=self._reply, summary=lambda _: self.trouble or "Things happened.")
        self._marks = count()

    def _reply(self, request):
        del self.script.requests[:-1]
        if self.trouble:
            return self.trouble
        orders = [
            (at, m) for at, turn in enumerate(request.turns) if turn.role == "user" for m in _ORDER.findall(turn.text)
        ]
        at, (task, key, other) = orders[-1] if orders else (0, ("chat", "-", "-"))  # A verdict can outlast its order.
        if task == "chat" or any(turn.calls for turn in request.turns[at:]):
            return Answer(f"Done {key}", wait=0.1)
        mark = f"x{next(self._marks)}"
        calls = {
            "edit": [
                Call("memory_insert", {"label": label, "new_string": mark + label[0]}) for label in ("own", "team")
            ],
            "effect": [Call("effect", {"mark": mark})],
            "tell": [Call(TELL, {"other_agent_id": other, "message": f"ORDER chat {mark} -"})],
            "delegate": [Call("delegate", {"task": f"ORDER chat {mark}{n} -"}) for n in "ab"],
            "ask": [Call(ASK, {"other_agent_id": other, "message": f"ORDER chat {mark} -"})],
        }
        return Answer(calls=calls[task], wait=0.1)


def definition(handle, edition):
    return {
        "model": handle,
        "system": f"Edition {edition}.",
        "context_window_limit": 5000,
        "tools": ["effect", "delegate", TELL, ASK],
        "memory_blocks": [{"label": "own", "value": ""}],
    }


def create_agents(cluster, handle, number):
    with httpx2.Client(base_url=f"{cluster.apis[0].url}/v1", timeout=60) as http:

        def create(path, **fields):
            return http.post(path, json=fields).raise_for_status().json()["id"]

        create("/tools/", source_code=EFFECT, default_requires_approval=False)
        teams = [create("/blocks/", label="team", value="") for _ in range(0, number, TEAM)]
        http.put(f"/templates/{TEMPLATE}", json={"agent": definition(handle, 1)}).raise_for_status()
        gate = {"type": "requires_approval", "tool_name": "effect"}
        rules = [{}, {"tool_rules": [gate]}, {"tool_rules": [gate | {"deferred": True}]}]
        bases = [definition(handle, 0), {"template": TEMPLATE}]
        return [create("/agents/", **bases[n % 2], **rules[n % 3], block_ids=[teams[n // TEAM]]) for n in range(number)]


class Senders:
    """Each agent's sender repeats a message until it is acknowledged. One in five signals, and the rest use REST."""

    def __init__(self, cluster, agents, seed, tasks, pause):
        self.acknowledged = {agent: [] for agent in agents}
        self.stopping = asyncio.Event()
        self._cluster, self._seed, self._tasks, self._pause = cluster, seed, tasks, pause

    async def run(self):
        self._temporal = await Client.connect(self._cluster.temporal.address)
        async with httpx2.AsyncClient(timeout=10) as self._http:
            await asyncio.gather(*(self._keep_sending(*each) for each in enumerate(self.acknowledged)))

    async def _keep_sending(self, number, agent):
        random, keys = Random(f"{self._seed} {number}"), self.acknowledged[agent]
        others = [other for other in self.acknowledged if other != agent]
        while not await self._stopped_within(random.uniform(0, self._pause * 2)):
            for _ in range(random.randint(1, 3)):
                key = f"m{number}-{len(keys)}"
                text = f"ORDER {random.choice(self._tasks)} {key} {random.choice(others)}{PADDING}"
                while not await (self._signal if number % 5 == 4 else self._post)(agent, key, text, random):
                    await asyncio.sleep(0.5)
                keys.append(key)
            while not await self._stopped_within(1) and await self._is_busy(agent):
                pass

    async def _stopped_within(self, seconds):
        with suppress(TimeoutError):
            await asyncio.wait_for(self.stopping.wait(), seconds)
        return self.stopping.is_set()

    async def _post(self, agent, key, text, random):
        url = f"{random.choice(self._cluster.apis).url}/v1/agents/{agent}/messages/async"
        with suppress(httpx2.TransportError):
            answer = await self._http.post(url, json={"messages": [{"role": "user", "content": text, "otid": key}]})
            return answer.status_code != 503 and answer.raise_for_status()
        return False

    async def _signal(self, agent, key, text, _):
        with suppress(RPCError):
            handle = self._temporal.get_workflow_handle(agent)
            await handle.signal("message", {"text": text, "key": key}, rpc_timeout=timedelta(seconds=10))
            return True
        return False

    async def _is_busy(self, agent):
        for api in self._cluster.apis:
            with suppress(httpx2.HTTPError):
                answer = await self._http.get(
                    f"{api.url}/v1/runs/", params={"agent_id": agent, "active": True, "limit": 1}
                )
                return bool(answer.raise_for_status().json())
        return True
