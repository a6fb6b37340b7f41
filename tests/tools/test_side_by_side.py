"""The calls of one reply run side by side, where their tools allow it."""

import asyncio

import pytest

from perdure.starter import Pending, ToolContext, tool
from perdure.testing import Answer, Call
from tests.support.helpers import eventually, histories_of, outcome, tool_results, wait_kinds
from tests.support.workers import user_service


class Shelf:
    def __init__(self):
        self.log, self.keys = [], {}

    @tool(idempotent=True)
    async def look_up(self, name: str, after: list[str] = []):  # noqa: B006
        """Ends once those others have."""
        self.log.append(f"+{name}")
        while not all(f"-{other}" in self.log for other in after):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)
        self.log.append(f"-{name}")
        return name

    @tool
    async def charge(self, name: str):
        """Has an effect."""
        return await self.look_up(name)

    @tool(parallel=True)
    async def order(self, name: str, context: ToolContext):
        """Answers later."""
        self.keys[name] = context.idempotency_key
        self.log.append(name)
        return Pending()


@pytest.fixture
def shelf(server):
    with user_service(server, tools=[(made := Shelf()).look_up, made.charge, made.order]):
        yield made
        made.log.append("-never")


def look_up(name, *after):
    return Call("look_up", {"name": name, "after": after})


def test_ten_calls_that_end_in_reverse_have_their_results_in_order(make_agent, shelf, server, check_replay):
    names = list("abcdefghij")
    calls = [look_up(name, *names[index + 1 :]) for index, name in enumerate(names)]
    agent = make_agent(Answer(calls=[*calls, Call("conversation_search", {"query": "x"})]), tools=["look_up"])
    agent.send()
    assert tool_results(agent.requests[-1])[:10] == names
    check_replay(*histories_of(server, agent))


def test_an_effect_an_edit_or_a_rule_keeps_calls_in_order(make_agent, shelf):
    edit = Call("memory_insert", {"label": "human", "new_string": "x"})
    calls = [
        look_up("a"),
        Call("charge", {"name": "b"}),
        Call("charge", {"name": "c"}),
        look_up("d"),
        edit,
        look_up("e"),
    ]
    make_agent(Answer(calls=calls), tools=["look_up", "charge"]).send()
    rules = [{"type": "max_count_per_step", "tool_name": "look_up", "max_count_limit": 1}]
    make_agent(Answer(calls=[look_up("f"), look_up("g")]), tools=["look_up"], tool_rules=rules).send()
    assert shelf.log == [f"{sign}{name}" for name in "abcdef" for sign in "+-"]


def test_calls_run_on_while_an_earlier_one_has_parked_the_run(make_agent, shelf, http):
    orders = [Call("order", {"name": name}) for name in "ab"]
    agent = make_agent(Answer(calls=[*orders, look_up("c"), look_up("d", "go")]), tools=["look_up", "order"])
    run = agent.post()
    eventually(lambda: wait_kinds(http, run).count("callback") == 2 and "-c" in shelf.log)
    for name in "ba":
        http.post(f"/calls/{shelf.keys[name]}/result", json={"value": name}).raise_for_status()
    eventually(lambda: wait_kinds(http, run) == ["worker"])
    shelf.log.append("-go")
    outcome(http, run)
    assert tool_results(agent.requests[-1]) == list("abcd")
    assert sorted(entry for entry in shelf.log if entry[0] != "-") == ["+c", "+d", "a", "b"]


def test_a_steer_sets_aside_only_those_that_have_not_ended(make_agent, shelf, http):
    agent = make_agent(Answer(calls=[look_up("a", "go"), look_up("b"), look_up("c", "go")]), tools=["look_up"])
    agent.post()
    eventually(lambda: "-b" in shelf.log)
    outcome(http, agent.post("Well?", if_busy="steer"))
    assert ["still running" in text for text in tool_results(agent.requests[-1])] == [True, False, True]
    shelf.log.append("-go")
    eventually(lambda: "> a" in agent.requests[-1].text and "> c" in agent.requests[-1].text)
