"""Saving before messages leave the window, by the agent itself or by its sleep-time agent."""

import threading

import letta_client
import pytest

from perdure.testing import Answer, Call, Fault
from tests.support.helpers import eventually, kinds, prose, refusals, said, sql

SAVE = Call("memory_insert", {"label": "human", "new_string": "Keeps bees"})
FINISH = Call("memory_finish_edits")


def save_when_warned(request):
    return SAVE if "Memory pressure" in request.last.text else "OK."


@pytest.mark.parametrize("size", [200, 850])
def test_the_agent_is_warned_once_before_each_compaction(make_agent, size):
    agent = make_agent(otherwise=save_when_warned, context_window_limit=4000, window=4000)
    while len(agent.summary_requests) < 2:
        agent.send(prose(size))
    events = "".join(
        "c" if r.is_summary else "w" if "Memory pressure" in r.last.text else "" for r in agent.script.requests
    )
    assert events.startswith("wcwc")
    assert agent.block().value.count("Keeps bees") == events.count("w")


@pytest.mark.parametrize("style", ["letta_v1_agent", "memgpt_v2_agent"])
@pytest.mark.parametrize("action", ["reset", "compact"])
def test_a_reset_or_a_compact_lets_the_agent_save_first(make_agent, letta, action, style):
    agent = make_agent(
        Call("send_message", {"message": "Hi"}) if "memgpt" in style else "Hi",
        otherwise=save_when_warned,
        agent_type=style,
    )
    agent.send("I keep bees.")
    getattr(letta.agents.messages, action)(agent.id)
    assert ("I keep bees." in agent.requests[1].text, agent.requests[1].tools) == (
        True,
        ["memory_insert", "memory_replace"],
    )
    assert (agent.block().value.endswith("Keeps bees"), said(agent.history()), len(agent.runs())) == (True, ["Hi"], 1)


def test_saving_never_blocks_a_reset_or_gets_round_a_rule(make_agent, letta, server):
    agent = make_agent(
        "Hi", otherwise=Fault(500), tool_rules=[{"type": "requires_approval", "tool_name": "memory_replace"}]
    )
    agent.send()
    assert len(letta.agents.messages.reset(agent.id).message_ids) == 1
    assert [request.tools for request in agent.requests[1:]] == [["memory_insert"]] * 6
    assert "saved nothing" in refusals(server, agent)[0]["reason"]


def test_saving_waits_out_a_short_outage(make_agent, letta):
    agent = make_agent("Hi", Fault(503), Fault(503), Fault(503), otherwise=save_when_warned)
    agent.send("I keep bees.")
    letta.agents.messages.reset(agent.id)
    assert agent.block().value.endswith("Keeps bees")


def test_block_history_is_diffed_and_restored_and_a_stale_write_refused(make_agent, letta, http, server):
    agent = make_agent(memory_blocks=[{"label": "human", "value": "Name: Ada", "limit": 25}])
    agent.use(SAVE.name, **SAVE.arguments)
    agent.use(SAVE.name, **SAVE.arguments)
    assert "over its limit" in refusals(server, agent)[0]["reason"]
    block = f"/blocks/{agent.block().id}"
    assert http.get(f"{block}/diff").json()["diff"].endswith(" Name: Ada\n+Keeps bees")
    restored = http.post(f"{block}/restore", json={"version": 1}).json()
    assert (restored["value"], restored["version"], http.get(f"{block}/diff?since=1").json()["diff"]) == (
        "Name: Ada",
        3,
        "",
    )
    assert http.post(f"{block}/restore", json={"version": 9}).status_code == 404
    with pytest.raises(letta_client.ConflictError, match="at version 3, not 2"):
        letta.blocks.update(agent.block().id, value="x", extra_body={"if_version": 2})


@pytest.fixture
def sleeping(make_agent, model, http):
    def make(*steps, settings=None, **fields):
        script = model.script(*steps, otherwise=FINISH)
        agent = make_agent(
            enable_sleeptime=True, extra_body={"sleeptime": {"model": script.handle, **(settings or {})}}, **fields
        )
        agent.helper, agent.helper_id = script, agent.state.managed_group.agent_ids[0]
        agent.passes = lambda count: eventually(
            lambda: (
                len(
                    found := [
                        p
                        for p in http.get(f"/agents/{agent.id}/passes").json()[::-1]
                        if p["status"] not in ("created", "running")
                    ]
                )
                >= count
                and found
            )
        )
        return agent

    return make


def test_a_pass_follows_every_fifth_run_and_shows_what_it_changed(sleeping, letta):
    release = threading.Event()
    fact = Call("fact_assert", {"subject": "Ada", "predicate": "keeps", "object": "bees"})
    agent = sleeping(Answer(calls=[SAVE, fact], wait=release))
    assert [tool.name for tool in agent.state.tools] == ["archival_memory_search", "conversation_search"]
    for text in ("one", "I keep bees", "three", "four", "five"):
        assert agent.helper.requests == []
        agent.send(text)
    agent.helper.wait_for_requests(1)
    assert said(agent.send("six").messages) == ["OK."]
    release.set()
    (done,) = agent.passes(1)
    assert (len(done["message_ids"]), done["blocks"][0]["diff"].endswith("+Keeps bees")) == (10, True)
    assert [write["tool"] for write in done["writes"]] == ["memory_insert", "fact_assert"]
    assert agent.facts()[0]["message_id"] == agent.history()[3].id
    for text in ("seven", "eight", "nine", "ten"):
        agent.send(text)
    assert all(text in agent.requests[-1].system for text in ("Keeps bees", '"keeps", "bees"'))
    agent.passes(2)
    assert [text in agent.helper.requests[-1].text for text in ("five", "six", "ten")] == [False, True, True]
    letta.agents.delete(agent.id)
    with pytest.raises(letta_client.NotFoundError):
        letta.agents.retrieve(agent.helper_id)


def test_a_pass_follows_idleness_and_eviction_and_the_agent_itself_is_not_warned(sleeping, letta):
    idle = sleeping(settings={"idle_seconds": 0.5})
    idle.send()
    busy = sleeping(settings={"frequency": 1000}, context_window_limit=2000, tools=["memory_insert"])
    while not busy.summary_requests:
        busy.send(prose(300))
    busy.passes(1)
    busy.send("Last words")
    letta.agents.messages.reset(busy.id)
    eventually(lambda: "Last words" in busy.helper.requests[-1].text)
    assert not any("Memory pressure" in request.text for request in busy.requests)
    assert idle.passes(1)[0]["status"] == "completed"


@pytest.mark.parametrize(
    "failure",
    [Call("memory_replace", {"label": "human", "old_string": "?", "new_string": "!"}), Fault(401)],
    ids=["edits", "model"],
)
def test_a_pass_that_fails_is_shown_so_and_its_messages_are_offered_again(sleeping, failure):
    agent = sleeping(failure, settings={"frequency": 1})
    agent.send("first")
    assert agent.passes(1)[0]["status"] == "failed"
    agent.send("second")
    assert (agent.passes(2)[1]["status"], len(agent.passes(2)[1]["message_ids"])) == ("completed", 4)


def test_a_background_rewrite_cannot_undo_an_append(sleeping):
    release = threading.Event()
    rewrite = Call("memory_rethink", {"label": "human", "new_memory": "Ada"})
    agent = sleeping(Answer(calls=[rewrite], wait=release), settings={"frequency": 2}, tools=["memory_insert"])
    agent.send()
    agent.send()
    agent.helper.wait_for_requests(1)
    agent.use(SAVE.name, **SAVE.arguments)
    release.set()
    assert "Keeps bees" in agent.passes(1)[0]["writes"][0]["result"]
    assert agent.block().value == "Name: Ada\nKeeps bees"


def test_sleep_time_is_turned_on_and_off_and_blocks_stay_shared(make_agent, letta, http, server):
    agent = make_agent()
    before = [tool.name for tool in agent.state.tools]
    state = agent.update(enable_sleeptime=True)
    assert "memory_insert" not in [tool.name for tool in state.tools]
    group = state.managed_group
    letta.agents.blocks.attach(letta.blocks.create(label="later", value="").id, agent_id=agent.id)
    letta.agents.blocks.detach(agent.block().id, agent_id=agent.id)
    helper = letta.agents.retrieve(group.agent_ids[0])
    assert (helper.agent_type, [block.label for block in helper.blocks]) == ("sleeptime_agent", ["later"])
    changed = http.patch(f"/groups/{group.id}", json={"manager_config": {"sleeptime_agent_frequency": 2}}).json()
    assert (group.sleeptime_agent_frequency, changed["sleeptime_agent_frequency"]) == (5, 2)
    agent.send()
    letta.agents.delete(helper.id)
    state = letta.agents.retrieve(agent.id)
    assert (state.enable_sleeptime, {tool.name for tool in state.tools} >= set(before)) == (False, True)
    assert (kinds(agent.send().messages), sql(server, "SELECT 1 FROM reflections WHERE agent_id = %s", agent.id)) == (
        ["assistant"],
        [],
    )


def test_within_a_pass_the_later_call_wins(sleeping):
    home = {"subject": "Ada", "predicate": "lives in", "replaces": True}
    moves = [Call("fact_assert", home | {"object": city}) for city in ("Lisbon", "Porto")]
    agent = sleeping(Answer(calls=moves), settings={"frequency": 3})
    for text in ("I live in Lisbon.", "I have moved to Porto.", "I miss Lisbon."):
        agent.send(text)
    agent.passes(1)
    assert [fact["object"] for fact in agent.facts()] == ["Porto"]
