"""An agent that is met by its key, and then merged into, steered, interrupted, paused, answered for and retried."""

import re
from collections import Counter
from random import Random

from perdure.testing import Answer, Call, Fault

KEY, TEMPLATE = "on-call", "on-call"
MODES = ("merge", "merge", "steer", "steer", "interrupt", "queue")


class OnCall:
    """`act` is a chore. Its model makes one effect for each mark that it reads, and fails at first on `bad` ones."""

    def __init__(self, api, model, provider, seed):
        self._api, self._provider, self._random = api, provider, Random(seed)
        self.script = model.script(otherwise=self._reply, summary=lambda _: provider.trouble or "Things happened.")
        self.sent, self.answered, self.retries, self._acted_on = {}, [], {}, set()
        self.agent = f"key:{KEY}"
        api("PUT", f"/templates/{TEMPLATE}", agent={"model": self.script.handle, "tools": ["effect"]})
        self._send("first0.", "queue")

    def _reply(self, request):
        del self.script.requests[:-1]
        if self._provider.trouble:
            return self._provider.trouble
        if request.last.text.endswith("bad."):
            return Fault(401)
        marks = [mark for mark in re.findall(r"alert\d+[a-z]", request.text) if mark not in self._acted_on]
        self._acted_on.update(marks[-1:])
        return Answer(calls=[Call("effect", {"mark": marks[-1]})], wait=0.1) if marks else "Done"

    def _send(self, text, mode):
        message = {"role": "user", "content": text, "otid": text}
        sent = self._api(
            "POST", f"/agents/{self.agent}/messages/async", messages=[message], if_busy=mode, template=TEMPLATE
        )
        self.sent[text] = sent["id"]
        return sent["id"]

    def act(self, number, stopping):
        api = self._api
        for letter in "abc":
            self._send(f"alert{number}{letter}.", self._random.choice(MODES))
            stopping.wait(self._random.uniform(0, 1))
        paused = self._random.choice([f"/agents/{self.agent}", f"/templates/{TEMPLATE}"])
        api("POST", f"{paused}/pause")
        self.answered.append(asked := self._send(f"question{number}.", "queue"))
        api("POST", f"/runs/{asked}/answer", text=f"answer{number}.", name="Ada")
        api("PATCH", f"/agents/{self.agent}", budget={"per_day": 1e-9, "on_limit": "wait"})
        api("POST", f"{paused}/resume")
        failing = self._send(f"job{number}. bad.", "queue")
        stopping.wait(1)
        api("PATCH", f"/agents/{self.agent}", budget={"per_day": 1000})
        while not (run := api("GET", f"/runs/{failing}"))["completed_at"] and not stopping.wait(1):
            pass
        if run["status"] == "failed":
            self.retries[failing] = {api("POST", f"/runs/{failing}/retry")["id"] for _ in range(2)}

    def violations(self, cluster):
        ids = [agent for (agent,) in cluster.sql("SELECT id FROM agents WHERE template = %s", TEMPLATE)]
        if len(ids) != 1:
            yield f"first contact: {len(ids)} agents"
        rows = cluster.sql("SELECT id, status, merged_into FROM runs WHERE agent_id = ANY(%s)", ids)
        runs = {run: rest for run, *rest in rows}
        texts = "SELECT parts -> 0 ->> 'text' FROM messages WHERE agent_id = ANY(%s) AND copy_of IS NULL"
        heard = Counter(text for (text,) in cluster.sql(texts, ids))
        for text, run in self.sent.items():
            status, merged_into = runs[run]
            if heard[text] != 1 or status != runs[merged_into or run][0]:
                yield f"on call: {text} was heard {heard[text]} times, and is {status}"
            if status not in ("completed", "cancelled") and "bad" not in text:
                yield f"on call: {text} is {status}"
        for number in range(len(self.answered)):
            if heard[f"answer{number}."] != 1:
                yield f"answer: number {number} is there {heard[f'answer{number}.']} times"
        for failed, again in self.retries.items():
            if len(again) != 1 or runs[min(again)][0] not in ("completed", "cancelled"):
                yield f"retry: {failed} went on as {again}"
        calls = "SELECT count(*) FROM calls JOIN steps s ON s.id = step_id WHERE agent_id = ANY(%s)"
        calls += " AND outcome = 'set_aside'"
        ((set_aside,),) = cluster.sql(calls, ids)
        told = sum(count for text, count in heard.items() if "which was still running" in (text or ""))
        if told > set_aside:
            yield f"set aside: {set_aside} calls, and {told} results"
        yield from (f"effect: {mark} happened twice" for mark, count in Counter(cluster.effects()).items() if count > 1)

    def counts(self):
        return {
            "messages on call": len(self.sent),
            "answers by a person": len(self.answered),
            "retries": len(self.retries),
        }
