"""What stands between a model and a tool cannot be lifted by accident, or from inside a tool."""

import asyncio

import pytest

from perdure import starter
from perdure.testing import Call
from tests.support.helpers import asked, effects, eventually, results, write_line, yes

SCHEMA = {"description": "Pays.", "parameters": {"type": "object", "properties": {}}}
PEEK = '''
def peek(whose: str):
    """Reads a block."""
    return client.agents.blocks.retrieve("human", agent_id=whose).value
'''
RELAY = '''
def relay(to: str):
    """Passes the word on."""
    return client.agents.messages.create_async(to, input="Pass it on.").id
'''


def test_a_tool_that_is_detached_while_its_call_waits_does_not_run(make_agent, make_tool, letta, server):
    tool = make_tool(write_line)
    gate = {"type": "requires_approval", "tool_name": tool.name}
    agent = make_agent(Call(tool.name, {"text": "paid"}), tool_ids=[tool.id], tool_rules=[gate])
    (call,) = asked(agent.send())
    letta.agents.tools.detach(tool.id, agent_id=agent.id)
    assert results(agent.answer(yes(call)))[0].status == "error"
    assert "taken away" in agent.requests[-1].last.text
    assert effects(server, agent) == []


def register(http, name, queue, **fields):
    return http.put("/tools/", json={"json_schema": {"name": name, **SCHEMA}, "task_queue": queue, **fields})


def test_registering_a_tool_again_with_fewer_safeguards_is_warned_of(http, server):
    first = register(http, "pay_out", "billing", default_requires_approval=True).json()
    assert register(http, "pay_out", "billing").json() == first | {"warnings": []}
    second = register(http, "pay_out", "elsewhere", default_requires_approval=False).json()
    assert second["warnings"] == [
        "pay_out: it no longer needs approval.",
        "pay_out: its calls go to elsewhere, and went to billing.",
    ]
    assert [line for line in server.log.read_text().splitlines() if "fewer safeguards" in line and first["id"] in line]


def test_a_worker_s_restart_keeps_an_approval_that_its_code_does_not_mention(http, server):
    def start_worker(**options):
        @starter.tool(**options)
        def wire_money():
            """Wire it."""

        (tool_id,) = asyncio.run(starter.WorkerTools("billing", [wire_money]).register(server.url))
        return http.get(f"/tools/{tool_id}").json()

    first = start_worker()
    assert first["default_requires_approval"] is False
    http.patch(f"/tools/{first['id']}", json={"default_requires_approval": True}).raise_for_status()
    assert start_worker()["default_requires_approval"] is True
    assert start_worker(requires_approval=False)["default_requires_approval"] is False


def test_a_locked_tool_is_loosened_only_by_its_id(http):
    tool = register(http, "pay_all", "billing", default_requires_approval=True, locked=True).json()
    for looser in (
        register(http, "pay_all", "elsewhere"),
        register(http, "pay_all", "billing", default_requires_approval=False),
    ):
        assert (looser.status_code, "is locked" in looser.text) == (409, True)
    assert register(http, "pay_all", "billing").json()["locked"]
    assert http.patch(f"/tools/{tool['id']}", json={"task_queue": "elsewhere"}).json()["task_queue"] == "elsewhere"


@pytest.mark.parametrize(
    ("reach", "allowed"), [("tenant", [1, 1]), (None, [1, 0]), ("agent", [1, 0]), ("none", [0, 0])]
)
def test_a_tool_s_client_reaches_only_as_far_as_it_may(make_agent, make_tool, reach, allowed):
    tool = make_tool(PEEK.replace("peek", f"peek_{reach}"), extra_body={"client": reach} if reach else {})
    agent, other = make_agent(tool_ids=[tool.id]), make_agent()
    assert ["Name: Ada" in agent.use(tool.name, whose=each.id).tool_return for each in (agent, other)] == allowed


def test_agents_that_message_each_other_through_a_client_run_out_of_budget(make_agent, make_tool):
    tool = make_tool(RELAY, extra_body={"client": "tenant"})
    pair = [make_agent(tool_ids=[tool.id]) for _ in range(2)]
    for agent, other in (pair, pair[::-1]):
        relay = Call("relay", {"to": other.id})
        agent.script.otherwise = lambda request, relay=relay: "Done." if request.last.role == "tool" else relay
    pair[0].send()
    eventually(lambda: any("hops" in request.last.text for agent in pair for request in agent.requests), 120)
    assert sum(len(agent.runs()) for agent in pair) == 11


def test_a_fork_has_no_secrets_until_it_is_given_some(make_agent, make_tool, letta, http):
    make_tool("def key_length():\n    'Doc.'\n    import os\n    return len(os.environ.get('KEY', ''))")
    agent = make_agent(tools=["key_length"], secrets={"KEY": "seven77"})
    step_id = agent.send().messages[0].step_id
    forks = [http.post(f"/steps/{step_id}/fork", json=body).json()["id"] for body in ({}, {"secrets": {"KEY": "four"}})]
    lengths = [letta.agents.tools.run("key_length", agent_id=each).func_return for each in (agent.id, *forks)]
    assert list(map(int, lengths)) == [7, 0, 4]
