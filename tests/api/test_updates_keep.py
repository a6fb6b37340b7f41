"""What a change to an agent keeps unless it is named, and what is refused because it could never work."""

import json
import time
from uuid import uuid4

import letta_client
import pytest

from perdure.starter import Perdure
from perdure.store.db.migrations.versions import v7_memory
from perdure.testing import Call
from tests.support.helpers import connect, refusals, sql

SAVE = "so call it before you reply"
MEMORY_TOOLS = {"conversation_search", "memory_insert", "memory_replace"}


@pytest.fixture
def client(server):
    with Perdure(server.url) as client:
        yield client


@pytest.fixture
def name():
    return f"t{uuid4().hex[:8]}"


def tools_of(state):
    return {tool.name for tool in state.tools}


def gated(letta, agent_id):
    return [rule.tool_name for rule in letta.agents.retrieve(agent_id).tool_rules if rule.type == "requires_approval"]


def imported(http, file):
    return http.post("/agents/import", files={"file": json.dumps(file).encode()}).raise_for_status().json()


def test_tool_ids_replace_all_but_what_keeps_memory(make_agent, letta, name):
    agent = make_agent(tools=["fact_assert", "schedule_wakeup"], folder_ids=[letta.folders.create(name=name).id])
    after = tools_of(agent.update(tool_ids=["fetch_webpage"]))
    assert after == tools_of(agent.state) - {"schedule_wakeup"} | {"fetch_webpage"}
    assert after > {*MEMORY_TOOLS, "fact_assert", "grep_files"}
    assert tools_of(agent.update(tool_ids=[], extra_body={"remove_tools": ["fact_assert"]})) > MEMORY_TOOLS
    assert tools_of(agent.update(tool_ids=[], extra_body={"include_base_tools": False})) == set()
    assert "send_message" in tools_of(make_agent(agent_type="memgpt_agent").update(tool_ids=[]))


def test_an_agent_s_own_system_is_followed_by_the_instructions_for_its_memory(make_agent, letta, http):
    agent = make_agent(system="Be a pirate.")
    agent.send()
    agent.send(override_system="Be a parrot.")
    for request, own in zip(agent.requests, ("Be a pirate.", "Be a parrot."), strict=True):
        assert (request.system.startswith(own), request.system.count(SAVE)) == (True, 1)
        assert "Name: Ada" in request.system
    step = letta.steps.list(agent_id=agent.id, order="asc").items[0]
    assert http.post(f"/steps/{step.id}/fork").json()["system"] == "Be a pirate."
    (copy,) = imported(http, http.get(f"/agents/{agent.id}/export").json())["agent_ids"]
    assert SAVE in http.get(f"/agents/{copy}/context").json()["system_prompt"]
    agent.update(extra_body={"memory_instructions": False})
    (copy,) = imported(http, http.get(f"/agents/{agent.id}/export").json())["agent_ids"]
    assert http.get(f"/agents/{copy}/context").json()["system_prompt"] == "Be a pirate."
    assert make_agent(system="Plain.", include_base_tools=False).context()["system_prompt"] == "Plain."
    assert make_agent().context()["system_prompt"].count(SAVE) == 1


def test_joining_a_template_keeps_memory_tools_and_approvals(make_agent, client, letta, name):
    rule = {"type": "requires_approval", "tool_name": "fetch_webpage"}
    agent = make_agent(tools=["fact_assert", "fetch_webpage"], tool_rules=[rule])
    client.apply_template(name, {"model": agent.script.handle, "system": "Be brief.", "tools": ["fetch_webpage"]})
    assert set(client.update_agent(agent.id, template=name).tools) == {*MEMORY_TOOLS, "fact_assert", "fetch_webpage"}
    assert gated(letta, agent.id) == ["fetch_webpage"]
    assert SAVE in agent.context()["system_prompt"]


@pytest.mark.parametrize("way", ["detach", "tool_ids", "delete", "rename", "export"])
def test_a_gate_is_kept_while_its_tool_is_away(make_agent, make_tool, letta, http, name, way):
    source = f"def {name}():\n    'Pay.'\n    return 'paid'"
    tool = make_tool(source)
    agent = make_agent(tool_ids=[tool.id])
    agent_id = agent.id
    letta.agents.tools.update_approval(name, agent_id=agent_id, body_requires_approval=True)
    if way == "tool_ids":
        agent.update(tool_ids=[])
    elif way == "delete":
        letta.tools.delete(tool.id)
        tool = make_tool(source)
    else:
        letta.agents.tools.detach(tool.id, agent_id=agent_id)
    if way == "rename":
        tool = letta.tools.update(tool.id, source_code=source.replace(name, f"{name}x"))
    if way == "export":
        (agent_id,) = imported(http, http.get(f"/agents/{agent_id}/export").json())["agent_ids"]
    letta.agents.tools.attach(tool.id, agent_id=agent_id)
    agent.script.add(Call(tool.name))
    assert letta.agents.messages.create(agent_id, input="Pay").stop_reason.stop_reason == "requires_approval"
    letta.agents.tools.update_approval(tool.name, agent_id=agent_id, body_requires_approval=False)
    letta.agents.tools.detach(tool.id, agent_id=agent_id)
    letta.agents.tools.attach(tool.id, agent_id=agent_id)
    assert gated(letta, agent_id) == []


def test_a_block_that_was_read_only_for_an_agent_comes_back_so(make_agent, letta, http):
    block, agent = letta.blocks.create(label="policy", value="Refund 5."), make_agent()
    http.patch(f"/agents/{agent.id}/core-memory/blocks/attach/{block.id}?read_only=true").raise_for_status()
    letta.agents.blocks.detach(block.id, agent_id=agent.id)
    letta.agents.blocks.attach(block.id, agent_id=agent.id)
    assert agent.block("policy").read_only


def test_a_rollback_locks_a_block_again_and_a_lock_keeps_what_was_learned(make_agent, client, server, name):
    agent = make_agent(memory_blocks=[])

    def apply(locked):
        blocks = [{"label": "policy", "value": "Refund 5."}, {"label": "human", "value": ""}]
        blocks = [block | {"read_only": block["label"] == locked} for block in blocks]
        client.apply_template(name, {"model": agent.script.handle, "memory_blocks": blocks})

    def blocks():
        agent.send()
        return {label: (block.value, block.read_only) for label, block in client.blocks(agent.id).items()}

    apply("policy")
    client.update_agent(agent.id, template=name)
    agent.use("memory_insert", label="human", new_string="Likes tea")
    apply("human")
    agent.use("memory_replace", label="policy", old_string="5", new_string="500")
    assert blocks() == {"policy": ("Refund 500.", False), "human": ("Likes tea", True)}
    client.roll_back_template(name)
    assert blocks() == {"policy": ("Refund 5.", True), "human": ("Likes tea", False)}
    assert "locked again" in refusals(server, agent)[0]["reason"]


def test_the_migration_locks_what_a_rollback_left_writable_and_not_what_a_person_unlocked(client, model, server, name):
    policy = {"label": "policy", "value": "Refund 5.", "read_only": True}
    client.apply_template(name, {"model": model.script().handle, "memory_blocks": [policy]})
    by_template, by_hand = (client.create_agent(template=name).id for _ in range(2))
    ids = [client.blocks(agent_id)["policy"].id for agent_id in (by_template, by_hand)]
    for block_id in ids:
        client.request("PATCH", f"/blocks/{block_id}", {"read_only": False})
    sql(server, "UPDATE block_revisions SET author = 'template t@2' WHERE block_id = %s AND version = 2", ids[0])
    with connect(server, autocommit=True) as database:
        database.execute(v7_memory._LOCK_AGAIN)
    assert [client.blocks(agent_id)["policy"].read_only for agent_id in (by_template, by_hand)] == [True, False]
    assert sql(server, "SELECT version FROM block_revisions WHERE block_id = %s AND read_only ORDER BY 1", ids[0]) == [
        (1,),
        (3,),
    ]


def test_a_model_that_is_misspelt_or_has_no_key_is_refused_wherever_it_is_named(make_agent, model, http, monkeypatch):
    agent = make_agent()
    real = agent.script.handle
    monkeypatch.setattr(model, "listing", [{"id": real.partition("/")[2]}])
    for handle, cause in ((f"{real}x", "has no model"), ("azure/gpt-6-luna", "is not set")):
        for fields in (
            {"model": handle},
            {"fallback_model": handle},
            {"compaction_settings": {"model": handle}},
            {"enable_sleeptime": True, "sleeptime": {"model": handle}},
        ):
            assert cause in http.post("/agents/", json={"model": real, **fields}).text
            assert cause in http.patch(f"/agents/{agent.id}", json=fields).text
        assert cause in http.post("/conversations/", params={"agent_id": agent.id}, json={"model": handle}).text
    assert "needs AZURE" in http.patch(f"/agents/{agent.id}", json={"embedding": "azure/embed"}).text
    monkeypatch.undo()
    assert agent.update(model=f"{real}x").model == f"{real}x"  # With no listing, nothing is known.


def test_a_one_time_schedule_in_the_past_is_refused_and_left_out_of_a_copy(make_agent, letta, http):
    agent, tick = make_agent(), [{"role": "user", "content": "Tick"}]
    with pytest.raises(letta_client.UnprocessableEntityError, match="in the past"):
        letta.agents.schedule.create(agent.id, messages=tick, schedule={"scheduled_at": (time.time() - 60) * 1000})
    letta.agents.schedule.create(agent.id, messages=tick, schedule={"scheduled_at": 4e12})
    file = http.get(f"/agents/{agent.id}/export").json()
    file["agents"][0]["perdure"]["schedules"][0]["due_at"] = "2020-01-01T00:00:00Z"
    answer = imported(http, file)
    assert any("their time is past" in note for note in answer["notes"])
    assert letta.agents.schedule.list(answer["agent_ids"][0]).scheduled_messages == []
