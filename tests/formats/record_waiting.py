"""As `record_running`, but of runs that wait, each in another way.

./run python -m tests.formats.record_waiting NAME
"""

import sys
import threading
import time
from pathlib import Path

from perdure.testing import Answer, Call, Fault
from tests.formats.record_running import TOOL, record

ASK = "send_message_to_agent_and_wait_for_reply"


def start_waits(http, model):
    """Returns the ids of agents, by what each waits for."""

    def post(path, **body):
        return http.post(path, json=body).raise_for_status().json()

    def create(*steps, otherwise="OK.", **fields):
        return post("/agents/", model=model.script(*steps, otherwise=otherwise).handle, **fields)["id"]

    post("/tools/", source_code=TOOL, default_requires_approval=True)
    post("/tools/", json_schema={"name": "ship"}, task_queue="orders")
    never = Answer(wait=threading.Event())
    expert = create(never)
    agents = {
        "approval": create(Call("answer"), Call("answer"), tools=["answer"]),
        "question": create(Call(ASK, {"other_agent_id": expert, "message": "How many?"}), tools=[ASK]),
        "worker": create(Call("ship"), tools=["ship"]),
        "outage": create(otherwise=Fault(503)),
    }
    if http.get("/tools/", params={"name": "delegate"}).json():  # The first format had neither of these.
        agents["task"] = create(Call("delegate", {"task": "Count them."}), never, tools=["delegate"])
        rule = {"type": "requires_approval", "tool_name": "answer", "deferred": True}
        agents["deferred"] = create(Call("answer"), tools=["answer"], tool_rules=[rule])
    for agent_id in agents.values():
        post(f"/agents/{agent_id}/messages/async", input="Hi")
    time.sleep(10)
    (first,) = http.get("/approvals/", params={"agent_id": agents["approval"]}).json()
    post(f"/approvals/{first['id']}", approve=True)  # So that the turn which waits has two runs.
    time.sleep(5)
    return agents


if __name__ == "__main__":
    record(Path(__file__).with_name(f"{sys.argv[1]}-waiting"), start_waits)
