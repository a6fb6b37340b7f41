"""Templates: versions, rollouts, canaries, and what stays each agent's own."""

import threading
from uuid import uuid4

import pytest

from perdure.starter import Perdure, PerdureError
from perdure.testing import Answer, Call, Fault
from tests.support.helpers import eventually, refusals, sql

EDIT = Call("memory_insert", {"label": "human", "new_string": "Likes tea"})


class Fleet:
    """A template on a scripted model."""

    def __init__(self, client, script):
        self.client, self.script, self.name = client, script, f"t{uuid4().hex[:8]}"

    def apply(self, system="One.", policy="Refund 5.", rollout=1, **more):
        blocks = [{"label": "human", "value": system}, {"label": "policy", "value": policy, "read_only": True}]
        agent = {"model": self.script.handle, "system": system, "memory_blocks": blocks, **more}
        return self.client.apply_template(self.name, agent, rollout=rollout)

    def add(self, **fields):
        return self.client.create_agent(template=self.name, **fields).id

    def prompt(self, agent_id, **options):
        assert self.client.ask(agent_id, "Hello", **options).status == "completed"
        return self.script.requests[-1]

    def state(self, agent_id):
        return self.client.request("GET", f"/agents/{agent_id}")

    def versions_run(self, agent_id):
        return [run["template_version"] for run in self.client.request("GET", "/runs/", agent_id=agent_id, order="asc")]


@pytest.fixture
def client(server):
    with Perdure(server.url) as client:
        yield client


@pytest.fixture
def fleet(client, model, make_agent):
    return Fleet(client, model.script())


def tools_in(request):
    return {tool["function"]["name"] for tool in request.body["tools"]}


def test_a_rollout_and_a_rollback_reach_the_next_run_and_leave_what_was_learned(fleet, client, server):
    assert [fleet.apply(), fleet.apply()] == [1, 1]
    agent_id = fleet.add()
    fleet.script.add(EDIT)
    fleet.prompt(agent_id)
    before = sql(server, "SELECT xmin::text FROM agents WHERE id = %s", agent_id)
    rule = {"type": "max_count_per_step", "tool_name": "fetch_webpage", "max_count_limit": 1}
    assert fleet.apply("Two.", "Refund 9.", tools=["fetch_webpage"], tool_rules=[rule]) == 2
    (listed,) = client.request("GET", "/agents/", template=fleet.name)
    assert (listed["system"], listed["template_version"], listed["tool_rules"]) == ("Two.", 2, [rule])
    assert "fetch_webpage" in [tool["name"] for tool in listed["tools"]]
    assert sql(server, "SELECT xmin::text FROM agents WHERE id = %s", agent_id) == before
    second = fleet.prompt(agent_id)
    assert (second.system[:4], "Refund 9." in second.system, "fetch_webpage" in tools_in(second)) == (
        "Two.",
        True,
        True,
    )
    assert client.roll_back_template(fleet.name, 1) == 1
    third = fleet.prompt(agent_id)
    assert (third.system[:4], "Refund 5." in third.system, "fetch_webpage" in tools_in(third)) == ("One.", True, False)
    assert client.blocks(agent_id)["human"].value == "One.\nLikes tea"
    assert fleet.versions_run(agent_id) == [1, 2, 1]
    assert [(row.group, row.runs) for row in client.usage(template=fleet.name, group_by="template_version")] == [
        (f"{fleet.name}@1", 2),
        (f"{fleet.name}@2", 1),
    ]


def test_a_queued_run_takes_the_new_version_and_one_in_flight_keeps_its_own(fleet, client):
    fleet.apply()
    agent_id, free = fleet.add(), threading.Event()
    fleet.script.add(Answer(calls=[EDIT], wait=free))
    first, queued = client.send(agent_id, "First"), client.send(agent_id, "Queued")
    eventually(lambda: fleet.script.requests)
    fleet.apply("Two.", include_base_tools=False)
    assert fleet.state(agent_id)["system"] == "Two."
    assert fleet.prompt(agent_id, conversation_id=client.create_conversation(agent_id)).system.startswith("Two.")
    free.set()
    assert [client.wait(run).status for run in (first, queued)] == ["completed"] * 2
    assert [request.system[:4] for request in fleet.script.requests] == ["One.", "Two.", "One.", "Two."]
    assert "Likes tea" in client.blocks(agent_id)["human"].value
    assert fleet.versions_run(agent_id) == [1, 2, 2]


def test_a_paused_run_goes_on_under_its_version(fleet, client):
    fleet.apply(tool_rules=[{"type": "requires_approval", "tool_name": EDIT.name}])
    fleet.script.add(EDIT)
    asked = client.ask(agent_id := fleet.add(), "Hello")
    fleet.apply("Two.")
    client.update_agent(agent_id, name="Renamed")
    client.answer_approval(asked.run_id, asked.approvals[0].tool_call_id, approve=True)
    assert client.wait(asked.run_id).status == "completed"
    assert (fleet.script.requests[-1].system[:4], fleet.versions_run(agent_id)) == ("One.", [1, 1])


def test_raising_a_canary_s_share_only_adds_agents_and_it_is_set_beside_the_rest(fleet, client):
    fleet.apply()
    for _ in range(24):
        fleet.add()

    def on_canary():
        listed = client.request("GET", "/agents/", template=fleet.name)
        return {agent["id"]: agent["template_version"] == 2 for agent in listed}

    assert fleet.apply("Two.", rollout=0) == 2
    assert not any(on_canary().values())
    assert fleet.apply("Two.", rollout=0.4) == 2
    fewer = on_canary()
    client.promote_template(fleet.name, rollout=0.6)
    more = on_canary()
    assert all(more[each] for each, is_canary in fewer.items() if is_canary)
    canary, other = max(more, key=more.get), min(more, key=more.get)
    assert (fleet.prompt(canary).system[:4], fleet.prompt(other).system[:4]) == ("Two.", "One.")
    fleet.script.add(Fault(401, "No."))
    client.ask(canary, "Hello")
    figures = [
        (each["version"], each["runs"], each["failed_runs"], each["steps"])
        for each in client.compare_template(fleet.name)
    ]
    assert figures == [(1, 1, 0, 1), (2, 2, 1, 1)]
    assert client.roll_back_template(fleet.name) == 1
    assert not any(on_canary().values())
    assert fleet.apply("Two.") == 2
    assert all(on_canary().values())
    assert (found := client.get_template(fleet.name)) in client.templates()
    assert (found.version, found.canary, found.agents) == (2, None, 24)


def test_an_update_overrides_that_field_for_that_agent_alone_until_it_is_dropped(fleet, client):
    fleet.apply(tools=["fetch_webpage"])
    own, plain = fleet.add(blocks={"human": "Name: Ada"}, tokens_per_day=10**9), fleet.add()
    client.update_agent(own, system="Mine.", add_tools=["fact_search"], remove_tools=["fetch_webpage"])
    client.set_block(own, "policy", "Refund 500.")
    fleet.apply("Two.", "Refund 9.", tools=["fetch_webpage", "memory_rethink"], max_files_open=9)
    mine, usual = fleet.prompt(own), fleet.prompt(plain)
    assert mine.system.startswith("Mine.")
    assert [text in mine.system for text in ("Name: Ada", "Refund 500.")] == [True, True]
    assert tools_in(mine) == tools_in(usual) - {"fetch_webpage"} | {"fact_search"}
    assert "memory_rethink" in tools_in(mine)
    state = fleet.state(own)
    assert (state["overrides"], state["max_files_open"]) == (["system", "tokens_per_day", "tools"], 9)
    client.update_agent(own, drop_overrides=["system", "tools", "blocks"])
    again = fleet.prompt(own)
    assert (again.system[:4], "Refund 9." in again.system, tools_in(again)) == ("Two.", True, tools_in(usual))
    assert fleet.state(own)["overrides"] == ["tokens_per_day"]


def test_blocks_and_folders_come_and_go_with_versions(fleet, client, letta, server):
    folder, shared = letta.folders.create(name=fleet.name), letta.blocks.create(label="news", value="Sale!")
    base = {"model": fleet.script.handle, "memory_blocks": [{"label": "human", "value": "x"}]}
    client.apply_template(fleet.name, base)
    agent_id, late = fleet.add(), fleet.add()
    added = [{"label": "human", "value": "y", "read_only": True}, {"label": "notes", "value": ""}]
    added.append({"label": "policy", "value": "p", "read_only": True})
    client.apply_template(
        fleet.name, base | {"memory_blocks": added, "folder_ids": [folder.id], "block_ids": [shared.id]}
    )
    assert "grep_files" in tools_in(fleet.prompt(agent_id))
    values = {label: (block.value, block.read_only) for label, block in client.blocks(agent_id).items()}
    assert values == {"human": ("y", True), "notes": ("", False), "policy": ("p", True), "news": ("Sale!", False)}
    letta.blocks.delete(shared.id)
    assert "grep_files" in tools_in(fleet.prompt(late))
    assert shared.id in refusals(server, client.get_agent(late))[0]["reason"]
    client.roll_back_template(fleet.name)
    assert "grep_files" not in tools_in(fleet.prompt(agent_id))
    assert [*client.blocks(agent_id)] == ["human", "notes"]
    with pytest.raises(PerdureError, match=shared.id):
        client.roll_back_template(fleet.name, 2)


def test_a_sleep_time_agent_comes_follows_and_goes(fleet, client, model):
    first, second = model.script(), model.script()
    fleet.apply()
    agent_id = fleet.add()

    def pass_on(script):
        fleet.apply(enable_sleeptime=True, sleeptime={"model": script.handle, "frequency": 1})
        assert EDIT.name not in tools_in(fleet.prompt(agent_id))
        (helper_id,) = fleet.state(agent_id)["managed_group"]["agent_ids"]
        eventually(lambda: script.requests and client.request("GET", "/runs/", agent_id=helper_id)[0]["completed_at"])
        return helper_id

    assert (helper_id := pass_on(first)) == pass_on(second)
    assert fleet.versions_run(helper_id) == [2, 3]
    client.roll_back_template(fleet.name, 1)
    assert EDIT.name in tools_in(fleet.prompt(agent_id))
    assert fleet.state(agent_id)["managed_group"] is None


@pytest.mark.parametrize("kind", ["letta_v1_agent", "memgpt_agent"])
def test_a_template_is_made_from_an_agent_which_joins_and_leaves_it(fleet, client, make_agent, kind):
    flow = {"states": [{"name": "start", "instruction": "Go.", "tools": ["fetch_webpage", "send_message"]}]}
    fields = {"agent_type": kind, "system": "Mine.", "tools": ["fetch_webpage"], "model_settings": {"temperature": 0.5}}
    fields["memory_blocks"] = [{"label": "human", "value": "Name: Ada"}, {"label": "persona", "value": "A tea seller."}]
    agent = make_agent(**fields, compaction_settings={"clip_chars": 500}, extra_body={"flow": flow, "retention": 900})
    client.set_block(agent.id, "human", "Name: Ada. Has diabetes.")
    definition = client.agent_definition(agent.id)
    client.apply_template(fleet.name, definition)
    twin, original = fleet.state(fleet.add()), fleet.state(agent.id)
    same = ("system", "llm_config", "tools", "tool_rules", "flow", "compaction_settings", "retention")
    assert [twin[name] for name in same] == [original[name] for name in same]
    assert [block["value"] for block in twin["blocks"]] == ["", "A tea seller."]
    assert client.update_agent(agent.id, template=fleet.name).template_version == 1
    client.apply_template(fleet.name, definition | {"system": "Two."})
    with pytest.raises(PerdureError, match="2 agents are on"):
        client.request("DELETE", f"/templates/{fleet.name}")
    assert client.update_agent(agent.id, template="").template is None
    client.apply_template(fleet.name, definition | {"system": "Three."})
    assert (fleet.state(agent.id)["system"], agent.block().value) == ("Two.", "Name: Ada. Has diabetes.")
    client.delete_agent(twin["id"])
    client.request("DELETE", f"/templates/{fleet.name}")
    assert fleet.name not in [each.name for each in client.templates()]


def rules(*pairs):
    return {"tool_rules": [{"type": kind, "tool_name": tool} for kind, tool in pairs]}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": ["fact_search", "refnud"]}, "agent.tools.1: There is no tool refnud"),
        ({"model": "opnai/gpt"}, "agent.model: The model handle"),
        ({"model": "mistral/large"}, "agent.model: .* MISTRAL_API_KEY"),
        ({"sistem": "x"}, "agent.sistem: Extra"),
        ({"secrets": {"A": "b"}}, "agent.secrets: cannot be in a template"),
        ({"memory_blocks": [{"label": "a", "value": "long", "limit": 2}]}, "agent.memory_blocks.0: .* limit"),
        ({"memory_blocks": [{"label": "a", "value": ""}] * 2}, "agent.memory_blocks.1: Two blocks"),
        ({"folder_ids": ["source-1"]}, "agent.folder_ids.0: Folder"),
        (
            rules(("exit_loop", "memory_insert"), ("requires_approval", "refnud")),
            "agent.tool_rules.1: There is no tool",
        ),
        (rules(("run_first", "fetch_webpage")), "agent.tool_rules.0: .* not among the `tools`"),
        ({"flow": {"states": [{"name": "a"}, {"name": "b"}]}}, "agent.flow: No transition leads to state b"),
        ({"context_window_limit": 1000}, "agent: .* no room"),
        ({"agent_type": "memgpt_agent"}, "agent.agent_type: .* another template"),
    ],
)
def test_what_cannot_work_is_refused_with_its_place(fleet, client, server, fields, cause):
    fleet.apply()
    agents = sql(server, "SELECT count(*) FROM agents")
    with pytest.raises(PerdureError, match=cause):
        fleet.apply(**fields)
    assert (client.get_template(fleet.name).latest, sql(server, "SELECT count(*) FROM agents")) == (1, agents)


def test_a_model_that_its_provider_denies_is_refused(fleet, model, monkeypatch):
    monkeypatch.setattr(model, "listing", [{"id": (real := fleet.script.handle.partition("/")[2])}])
    fleet.apply()
    with pytest.raises(PerdureError, match=f"agent.model: openai-proxy has no model {real}x. It has {real}"):
        fleet.apply(model=fleet.script.handle + "x")
    monkeypatch.undo()
    fleet.apply(model=fleet.script.handle + "x")  # With no listing, nothing is known. This also renews the server's.


def test_an_update_adds_and_removes_tools_by_name_at_a_version(client, make_agent):
    agent = make_agent()
    before = client.get_agent(agent.id)
    after = client.update_agent(
        agent.id, add_tools=["fetch_webpage"], remove_tools=[EDIT.name], if_version=before.version
    )
    assert set(after.tools) == {*before.tools, "fetch_webpage"} - {EDIT.name}
    with pytest.raises(PerdureError, match=f"at version {after.version}, not {before.version}"):
        client.update_agent(agent.id, system="Lost.", if_version=before.version)
    with pytest.raises(PerdureError, match="no tool refnud"):
        client.update_agent(agent.id, system="Lost.", add_tools=["refnud"])
    assert client.get_agent(agent.id) == after
    only = client.update_agent(agent.id, tool_ids=["fetch_webpage"], include_base_tools=False)
    assert only.tools == ["fetch_webpage"]


def test_a_plain_rollback_passes_over_a_canary_that_was_rejected(fleet, client):
    fleet.apply("One.")
    fleet.apply("Bad.", rollout=0.1)
    client.roll_back_template(fleet.name)
    assert [fleet.apply("Three."), fleet.apply("Four.")] == [3, 4]
    assert [client.roll_back_template(fleet.name) for _ in range(2)] == [3, 1]
    with pytest.raises(PerdureError, match="no version before 1"):
        client.roll_back_template(fleet.name)


def test_joining_keeps_a_customer_s_read_only_block_and_a_gate_outlasts_its_tool(fleet, client, make_agent, letta):
    agent = make_agent(memory_blocks=[{"label": "policy", "value": "Bob's own.", "read_only": True}])
    fleet.apply(tools=["fact_search"])
    client.update_agent(agent.id, template=fleet.name)
    letta.agents.tools.update_approval("fact_search", agent_id=agent.id, body_requires_approval=True)
    fleet.apply(policy="Refund 9.")
    assert (agent.block("policy").value, "fact_search" in client.get_agent(agent.id).tools) == ("Bob's own.", False)
    client.roll_back_template(fleet.name)
    assert fleet.state(agent.id)["tool_rules"] == [{"type": "requires_approval", "tool_name": "fact_search"}]


def test_a_purge_spares_what_any_version_names(fleet, client, letta, make_agent):
    folder = letta.folders.create(name=fleet.name)
    first = make_agent(memory_blocks=[{"label": "news", "value": "Sale!"}], folder_ids=[folder.id])
    fleet.apply(block_ids=[block_id := first.block("news").id], folder_ids=[folder.id])
    fleet.apply("Two.")
    kept = client.purge_agent(first.id)["kept_ids"]
    assert (kept["shared_blocks"], kept["shared_archives_and_folders"]) == ([block_id], [folder.id])
    client.roll_back_template(fleet.name)
    assert client.blocks(fleet.add())["news"].value == "Sale!"
