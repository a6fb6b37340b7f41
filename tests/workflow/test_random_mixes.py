"""Whatever mix of modes, cancels and pauses comes, each message has one outcome, in order, under its own context."""

import json
import re
import time
from random import Random

import pytest

from perdure.starter import ToolContext, tool
from perdure.testing import Answer, Call, Fault
from tests.support.helpers import eventually, sql
from tests.support.services import Receiver
from tests.support.workers import user_service

MODES = ["queue", "merge", "merge", "steer", "steer", "interrupt", "reject"]
acted = []


@tool
def act(message: str, context: ToolContext):
    """Notes in whose name a message was acted on."""
    acted.append((message, context.context["caller"], context.secrets["TOKEN"]))
    time.sleep(1.3 if message.endswith("7") else 0)


def obedient(random):
    """Acts on every message that it sees and that has no answer yet, as the least careful model would."""

    def reply(request):
        if random.random() < 0.04:
            return Fault(401)
        answered = {
            mark for turn in request.turns if turn.role == "assistant" for mark in re.findall(r"[ab]\d+", turn.text)
        }
        called = {json.loads(call.arguments_text)["message"] for turn in request.turns for call in turn.calls}
        seen = [
            mark for turn in request.turns if turn.role == "user" for mark in re.findall(r"Do ([ab]\d+)", turn.text)
        ]
        calls = [Call("act", {"message": mark}) for mark in seen if mark not in answered | called]
        return Answer("" if calls else " ".join(["Done", *seen]), calls, wait=random.uniform(0, 0.15))

    return reply


@pytest.mark.parametrize("seed", range(3))
def test_every_accepted_message_has_one_outcome_in_order_and_only_its_own_context(make_agent, server, http, seed):
    random, accepted = Random(seed), {}
    acted.clear()
    with user_service(server, tools=[act]), Receiver() as receiver:
        agent = make_agent(otherwise=obedient(Random(seed)), tools=["act"])
        for number in range(40):
            caller, mode = random.choice("aaab"), random.choice(MODES)
            body = {"input": f"Do {caller}{number}", "if_busy": mode, "callback_url": receiver.url}
            own = {"context": {"caller": caller}, "secrets": {"TOKEN": f"token-{caller}"}}
            answer = http.post(f"/agents/{agent.id}/messages/async", json=body | own)
            assert answer.status_code in ((200, 409) if mode == "reject" else (200,))
            if answer.is_success:
                accepted[answer.json()["id"]] = (f"{caller}{number}", mode)
            if (chance := random.random()) < 0.1 and accepted:
                http.post(f"/agents/{agent.id}/messages/cancel", json={"run_ids": [random.choice([*accepted][-3:])]})
            elif chance < 0.35:
                (agent.pause if chance < 0.17 else agent.resume)()
            time.sleep(random.choice([0, 0, 0.1, 0.4]))
        agent.resume()
        left = ("runs WHERE completed_at IS NULL AND", "waits WHERE", "outbox WHERE")
        eventually(lambda: not any(sql(server, f"SELECT 1 FROM {rows} agent_id = %s", agent.id) for rows in left))
        told = [body for body in receiver.await_bodies(len(accepted)) if body["run_id"] in accepted]
    runs = {run.id: run for run in agent.runs()}
    assert sorted(body["run_id"] for body in told) == sorted(accepted)
    for body in told:
        mark, run = accepted[body["run_id"]][0], runs[body["run_id"]]
        assert body["status"] == run.status == runs[run.merged_into or run.id].status
        assert run.status != "completed" or mark in body["text"].split()
    assert acted
    assert [(caller, token) for _, caller, token in acted] == [(mark[0], f"token-{mark[0]}") for mark, *_ in acted]
    assert len(acted) == len(set(acted))
    heard = [
        text.removeprefix("Do ")
        for (text,) in sql(
            server,
            "SELECT parts -> 0 ->> 'text' FROM messages WHERE agent_id = %s AND role = 'user' ORDER BY position",
            agent.id,
        )
    ]
    in_line = [mark for mark, mode in accepted.values() if mode not in ("steer", "interrupt") and mark in heard]
    assert len(heard) == len(set(heard))
    assert [mark for mark in heard if mark in in_line] == in_line
