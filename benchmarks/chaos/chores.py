"""The work that goes on beside the agents' messages. Each chore has a thread, and notes what it was promised."""

import time
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from itertools import count
from random import Random
from threading import Event

import httpx2

from benchmarks.chaos.jobs import Jobs
from benchmarks.chaos.on_call import OnCall
from benchmarks.chaos.workload import TEMPLATE, definition
from perdure.testing import Call
from tests.support.costly import COSTLY_FORMATS, EVERY_OTHER_LINE, SHORT_LINES

SECRET = "zqerased"


class Api:
    """Asks the API processes in turn, until one gives an answer."""

    def __init__(self, cluster):
        self._apis, self._http, self._turns = cluster.apis, httpx2.Client(timeout=30, verify=False), count()

    def once(self, method, path, **body):
        """None if the outcome is unknown."""
        url = f"{self._apis[next(self._turns) % len(self._apis)].url}/v1{path}"
        with suppress(httpx2.TransportError):
            answer = self._http.request(method, url, json=body or None)
            return None if answer.status_code == 503 else answer
        return None

    def __call__(self, method, path, also=(), **body):
        while (answer := self.once(method, path, **body)) is None:
            time.sleep(0.3)
        assert answer.status_code in (200, *also), f"{method} {path}: {answer.status_code} {answer.text[:300]}"
        return answer.json()

    def send(self, agent, key, text):
        message = {"role": "user", "content": text, "otid": key}
        return self("POST", f"/agents/{agent}/messages/async", messages=[message])["id"]

    def wait_for(self, run, unless):
        while not self("GET", f"/runs/{run}")["completed_at"] and not unless.wait(1):
            pass


class Chores:
    def __init__(self, cluster, model, provider, seed, pause):
        self.stopping, self.settled = Event(), Event()
        self._pause = pause
        self.scheduled, self.noted, self.erased, self.deleted = {}, [], [], []
        self._api, self._random, self._provider = Api(cluster), Random(seed), provider
        self.script = model.script(otherwise=self._reply, summary=lambda _: provider.trouble or "Things happened.")
        self.scheduler, self._forgetter = self._create("scheduler"), self._create("forgetter")
        self._with_a_past, self.long_erasures, self.rollouts = self._create("past"), [], 0
        self.sleeper = self._create("sleeper", enable_sleeptime=True, sleeptime={"frequency": 1})
        self.on_call = OnCall(self._api, model, provider, seed)
        self.jobs = Jobs(self._api, model, provider)

    def loops(self):
        agents = [partial(each.act, stopping=self.stopping) for each in (self.on_call, self.jobs)]
        chores = (*agents, self._schedule, self._note, self._erase, self._erase_past, self._delete, self._roll_out)
        return [partial(self._repeat, chore) for chore in chores]

    def _create(self, key, **fields):
        return self._api("POST", "/agents/", model=self.script.handle, key=key, **fields)["id"]

    def _reply(self, request):
        del self.script.requests[:-1]
        wants_search = request.last.text.endswith("Search.")
        return self._provider.trouble or (Call("conversation_search", {"query": "word"}) if wants_search else "Done")

    def _repeat(self, chore):
        for number in count():
            chore(number)
            if self.stopping.wait(self._random.uniform(0, self._pause * 2)):
                return

    def approve(self):
        while not self.settled.wait(1):
            self.jobs.deliver()
            for approval in self._api("GET", "/approvals/"):
                self._api("POST", f"/approvals/{approval['id']}", also=[409], approve=True)

    def _schedule(self, number):
        """Creating one has no key, so it is asked for only once."""
        when = {"type": "one-time", "scheduled_at": (time.time() + 25) * 1000}
        messages = [{"role": "user", "content": (mark := f"due{number}.")}]
        answer = self._api.once("POST", f"/agents/{self.scheduler}/schedule", messages=messages, schedule=when)
        self.scheduled[mark] = bool(answer and answer.raise_for_status())

    def _note(self, number):
        run = self._api.send(self.sleeper, mark := f"note{number}.", mark)
        self.noted.append(mark)
        self._api.wait_for(run, self.stopping)

    def _erase(self, number):
        """Erases a message that a search has quoted."""
        agent, mark = self._forgetter, f"{SECRET}{number}x"
        run = self._api.send(agent, f"secret{number}", f"The word is {mark}")
        self._api.wait_for(self._api.send(agent, f"search{number}", "Search."), self.stopping)
        if self.stopping.is_set():  # The message may still be queued, and then it is not yet in the history.
            return
        for message in self._api("GET", f"/runs/{run}/messages")[:1]:
            self._api("DELETE", f"/agents/{agent}/messages/{message['id']}")
            self.erased.append(mark)

    def _erase_past(self, number):
        """Erases several batches of messages, while their agent is at work."""
        agent, mark = self._with_a_past, f"{SECRET}{number}y"
        old = [{"role": "user", "content": mark}] * 450
        if self._api.once("POST", f"/agents/{agent}/messages/import", messages=old) is None:
            return  # It may yet be stored, after the cut.
        self._api.send(agent, f"past{number}", mark)
        cut = datetime.now(UTC).isoformat()
        self.long_erasures.append(receipt := self._api("POST", f"/agents/{agent}/erase", also=[202], before=cut)["id"])
        self.erased.append(mark)
        while not self._api("GET", f"/erasures/{receipt}")["completed_at"] and not self.stopping.wait(1):
            pass
        self.stopping.wait(self._pause * 3)

    def _roll_out(self, number):
        """Gives half of the template's agents a new version, and then all of them, or else takes it back."""
        new = definition(self._provider.script.handle, number + 2)
        self._api("PUT", f"/templates/{TEMPLATE}", agent=new, rollout=0.5)
        self.stopping.wait(self._pause)
        self._api("POST", f"/templates/{TEMPLATE}/{'promote' if number % 2 else 'rollback'}", also=[409, 422])
        self.rollouts += 1

    def _delete(self, number):
        """Deletes an agent at work. One in eight is too large to be removed on the spot, and one in five is purged."""
        agent = self._create(f"doomed{number}")
        if number % 8 == 1:
            self._api.once(
                "POST", f"/agents/{agent}/messages/import", messages=[{"role": "user", "content": "x"}] * 1100
            )
        for key in "abc":
            self._api.send(agent, key, "Hi")
        if number % 5 == 4:
            self.long_erasures.append(self._api("DELETE", f"/agents/{agent}?purge=true", also=[202])["id"])
        else:
            self._api("DELETE", f"/agents/{agent}", also=[404])
        self.deleted.append(agent)


class CostlyInputs:
    """Each of these could freeze a process for many seconds."""

    def __init__(self, cluster, model):
        self._api, self._keys, self._formats = Api(cluster), count(), []
        for schema, reply in COSTLY_FORMATS.values():
            script = model.script(otherwise=lambda asked, reply=reply: reply if "Go." in asked.last.text else "{}")
            wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
            fields = {"response_format": wanted, "message_buffer_autoclear": True, "context_window_limit": 200_000}
            self._formats.append(self._api("POST", "/agents/", model=script.handle, **fields)["id"])
        self._block = self._api("POST", "/blocks/", label="lines", value=SHORT_LINES)["id"]
        self._api("PATCH", f"/blocks/{self._block}", value=EVERY_OTHER_LINE)

    def strike(self, chance):
        if chance < 0.5:
            self._api.send(self._formats[chance < 0.25], f"costly{next(self._keys)}", "Go.")
        elif chance < 0.75:
            self._api("GET", f"/blocks/{self._block}/diff")
        else:
            self._api("PATCH", f"/agents/{self._formats[0]}", also=[422], metadata={"a": [[]] * 7_000_000})
