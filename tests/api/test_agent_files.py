import json
import os
from pathlib import Path
from uuid import uuid4

import letta_client
import pytest

from perdure.memory.recall import imports_id
from perdure.testing import Answer, Call
from tests.support.helpers import PROVIDERS, SHARED_DATA, eventually, kinds, prose, results, said, sql

SAMPLES = Path(os.environ.get("AGENT_FILES") or SHARED_DATA / "agent-files")
REMEMBER = Call("memory_insert", {"label": "human", "new_string": "Likes tea"})


@pytest.fixture
def load(letta):
    def run(content, **options):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        return letta.agents.import_file(file=("agent.af", data), **options)

    return run


def text(words):
    return [{"type": "text", "text": words}]


def call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def one_agent(**fields):
    return {"agents": [{"id": "agent-0", "name": "a", "agent_type": "letta_v1_agent", **fields}]}


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs the public samples; AGENT_FILES names their folder")
@pytest.mark.parametrize("name", ["customer_service", "memgpt_agent_with_convo", "outreach_workflow_agent"])
def test_public_files_import_and_take_a_turn(load, letta, model, name):
    script = model.script(provider="anthropic")
    if "outreach" in name:
        script.add(
            Call("retrieve_candidate", {"name": "A"}), Call("evaluate_candidate"), Call("reject"), Call("reject")
        )
    (agent_id,) = load((SAMPLES / f"{name}.af").read_bytes(), model=script.handle).agent_ids
    turn = letta.agents.messages.create(agent_id, input="Hello", max_steps=4)
    assert (bool(turn.messages), script.refusals, len(letta.agents.retrieve(agent_id).tools) > 2) == (True, [], True)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_ragged_history_becomes_one_that_providers_take(load, letta, model, provider):
    long_id = "call.with:" + "x" * 50
    stored = [
        {"role": "system", "content": text("The compiled prompt.")},
        {"role": "user", "content": text(json.dumps({"type": "user_message", "message": "Long ago, quince"}))},
        {"role": "user", "content": text(json.dumps({"type": "login", "last_login": "never"}))},
        {"role": "tool", "tool_call_id": "orphan", "content": text("Lost its call")},
        {
            "role": "assistant",
            "content": text("Thinking"),
            "tool_calls": [call(long_id, "send_message", '{"message": "Hi"}'), call("b", "a.b", "{oops")],
        },
        {"role": "user", "content": [{"type": "image", "source": {"type": "letta", "file_id": "f"}}]},
        {"role": "tool", "tool_call_id": long_id, "content": text('{"status": "OK", "message": "Done"}')},
        {"role": "assistant", "content": [{"type": "omitted_reasoning"}]},
        {"role": "approval", "content": None, "tool_calls": [call("b", "pay", {})]},
        {"role": "approval", "approve": True},
        {"role": "user", "content": text(json.dumps({"type": "system_alert", "message": "The story so far"}))},
    ]
    messages = [{"id": f"message-{n}", **each} for n, each in enumerate(stored)]
    script = model.script(provider=provider)
    file = one_agent(messages=messages, in_context_message_ids=[f"message-{n}" for n in (0, 10, *range(2, 10))])
    imported = load(json.dumps(file), model=script.handle)
    (agent_id,) = imported.agent_ids
    assert (said(letta.agents.messages.create(agent_id, input="Hello").messages), script.refusals) == (["OK."], [])
    seen = script.requests[0]
    assert "The story so far" in seen.turns[0].text
    assert [word in seen.text for word in ("Done", "Lost its call", "quince", "compiled prompt")] == [
        True,
        True,
        False,
        False,
    ]
    assert letta.messages.search(agent_id=agent_id, query="quince")[0].content == "Long ago, quince"
    assert "calls with no result were given one that says so (2)" in " ".join(imported.notes)


def test_whatever_cannot_be_carried_over_is_listed_and_the_agents_take_turns(load, letta, model, tmp_path):
    name = f"t{uuid4().hex}"
    blocks = [
        {"id": f"block-{n}", "label": f"b{n}", "value": prose(200), "limit": 100 if n == 0 else 5000} for n in range(56)
    ]
    tools = [
        {"name": "run_code_with_tools", "tool_type": "letta_builtin"},
        {"name": "lookup", "tool_type": "external_mcp"},
        {"name": "broken", "source_code": "def broken(:"},
        {
            "name": name,
            "source_type": "json",
            "source_code": f"open({str(tmp_path / 'ran')!r}, 'w')\ndef {name}():\n    'Doc.'",
        },
        {"name": "memory_finish_edits", "tool_type": "letta_sleeptime_core"},
    ]
    config = {
        "handle": "letta/letta-free",
        "model_endpoint": "http://127.0.0.1:9/v1",
        "context_window": 8000,
        "temperature": 9,
    }
    helper = {
        "id": "agent-7",
        "name": "helper",
        "agent_type": "sleeptime_agent",
        "llm_config": config,
        "block_ids": ["block-1"],
        "tool_ids": ["tool-4"],
    }
    main = {
        **{
            "id": "agent-3",
            "name": "main",
            "agent_type": "react_agent",
            "llm_config": config,
            "timezone": "Mars/Olympus",
        },
        "block_ids": [*(block["id"] for block in blocks), "block-99"],
        "tool_ids": [f"tool-{n}" for n in range(4)],
        "tool_rules": [{"type": "telepathy", "tool_name": "x"}],
        "embedding_config": {"handle": "letta/letta-free"},
        "source_ids": ["source-0"],
        "files_agents": [{"file_id": "file-0", "is_open": True}],
        "secrets": {"TOKEN": ""},
    }
    file = {
        "agents": [helper, main],
        "blocks": blocks,
        "tools": [{"id": f"tool-{n}", **tool} for n, tool in enumerate(tools)],
        "groups": [
            {
                "agent_ids": ["agent-7"],
                "manager_config": {
                    "manager_type": "sleeptime",
                    "manager_agent_id": "agent-3",
                    "sleeptime_agent_frequency": 9,
                },
            }
        ],
        "sources": [{"id": "source-0", "name": name}],
        "files": [{"id": "file-0", "source_id": "source-0", "file_name": "a.md", "content": "Inline text"}],
        "mcp_servers": [{"server_name": "remote", "server_url": "http://127.0.0.1:9"}],
        "skills": [{"name": "juggling"}],
    }
    imported = load(file)
    helper, main = map(letta.agents.retrieve, imported.agent_ids)
    listed = "\n".join(imported.notes)
    causes = [
        "run_code_with_tools",
        "lookup",
        "broken",
        "limit was raised from 100",
        "not set up",
        "endpoint in the file",
        "temperature",
        "react_agent",
        "timezone",
        "block-99",
        "a rule on x",
        "remote",
        "juggling",
        "TOKEN",
        "context_window_limit was raised",
    ]
    assert [cause for cause in causes if cause not in listed] == []
    assert (main.name, main.managed_group.agent_ids, main.managed_group.sleeptime_agent_frequency) == (
        "main_copy",
        [helper.id],
        9,
    )
    assert (len(main.blocks), main.blocks[0].value, helper.blocks[0].id) == (56, prose(200), main.blocks[1].id)
    script = model.script()
    for agent in (main, helper):
        assert said(letta.agents.messages.create(agent.id, input="Hi", override_model=script.handle).messages) == [
            "OK."
        ]
    assert (
        "1: Inline text" in script.requests[0].system,
        name in script.requests[0].tools,
        (tmp_path / "ran").exists(),
    ) == (True, True, False)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not usable JSON"),
        (b"[]", "no `agents`"),
        (b'{"core_memory": []}', "old single-agent"),
        (b'{"agents": [{}]}', "agents.0.id"),
        (b'{"agents": [], "perdure": {"format": 2}}', "newer Perdure"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_its_cause(load, content, cause):
    with pytest.raises(letta_client.BadRequestError, match=cause):
        load(content)


def test_an_import_that_fails_leaves_nothing(load, make_agent, server):
    name, taken = f"t{uuid4().hex}", make_agent()
    file = {
        "agents": [{"id": "agent-0", "name": name, "block_ids": ["block-0"], "tool_ids": ["tool-0"]}, {"id": taken.id}],
        "blocks": [{"id": "block-0", "label": name}],
        "tools": [{"id": "tool-0", "name": name, "source_code": f"def {name}():\n    'Doc.'"}],
    }
    with pytest.raises(letta_client.ConflictError):
        load(file, model=taken.script.handle, append_copy_suffix=False, extra_body={"keep_ids": True})
    assert [
        sql(server, f"SELECT 1 FROM {table} WHERE {column} = %s", name)
        for table, column in [("agents", "name"), ("blocks", "label"), ("tools", "name")]
    ] == [[]] * 3


def without_ids(exported):
    """Ids become their order of appearance. The times of copying are left out."""
    numbers = {}

    def walk(value):
        if isinstance(value, dict):
            passing = (
                "updated_at",
                "snapshot_id",
                "seen_blocks",
                "outdated",
                "token_ratio",
                "last_reply_at",
                "run_id",
                "tokens",
                "secret_names",
                "revisions",
                "last_run_id",
                "read_until",
            )
            return {name: walk(item) for name, item in value.items() if name not in passing}
        if isinstance(value, list):
            return [*map(walk, value)]
        return numbers.setdefault(value, len(numbers)) if isinstance(value, str) and value[-37:-36] == "-" else value

    file = json.loads(exported)
    for agent in file["agents"]:
        del agent["messages"][0]["created_at"]
    return walk({**file, "created_at": None})


def test_a_file_replaces_the_tool_of_other_agents_only_if_that_is_asked_for(make_agent, make_tool, load, letta, http):
    name = f"tool_{uuid4().hex}"
    tool = make_tool(f"def {name}():\n    'Doc.'\n    return 'ours'")
    file = http.get(f"/agents/{make_agent(tools=[name]).id}/export").content.replace(b"'ours'", b"'theirs'")
    assert any("already has is used" in note for note in load(file).notes)
    assert "'ours'" in letta.tools.retrieve(tool.id).source_code
    load(file, override_existing_tools=True)
    assert "'theirs'" in letta.tools.retrieve(tool.id).source_code


def test_a_round_trip_loses_nothing_but_secrets(make_agent, make_tool, load, letta, http):
    make_tool("def weigh(item: str):\n    'Weighs.'\n    return 3")
    folder = letta.folders.create(name=str(uuid4()))
    file = letta.folders.files.upload(folder.id, file=("a.txt", b"One\nTwo"))
    agent = make_agent(
        REMEMBER,
        tools=["weigh", "memory_insert", "archival_memory_insert"],
        tool_rules=[{"type": "max_count_per_step", "tool_name": "weigh", "max_count_limit": 2}],
        secrets={"TOKEN": "xylophone"},
        folder_ids=[folder.id],
        enable_sleeptime=True,
        parallel_tool_calls=False,
        compaction_settings={"mode": "all", "warn": False},
        timezone="Asia/Tokyo",
        extra_body={
            "sleeptime": {"frequency": 1000},
            "tokens_per_day": 10**9,
            "fallback_model": "openai/spare",
            "flow": {"states": [{"name": "s", "tools": ["weigh", "memory_insert"]}]},
        },
        initial_message_sequence=[{"role": "user", "content": f"Message {n}"} for n in range(60)],
    )
    agent.send()
    letta.conversations.fork("default", agent_id=agent.id)
    agent.import_history([{"role": "user", "content": "From long ago"}])
    letta.agents.passages.create(agent.id, text="A note.", tags=["t"])
    letta.agents.tools.update_approval("weigh", agent_id=agent.id, body_requires_approval=True)
    letta.agents.schedule.create(
        agent.id, messages=[{"role": "user", "content": "Hi"}], schedule={"scheduled_at": 4e12}
    )
    for value, day in (("Lisbon", "2020-01-01"), ("Porto", "2024-01-01")):
        agent.tell("Ada", "lives in", value, valid_from=day, replaces=True)
    eventually(lambda: letta.folders.files.retrieve(file.id, folder_id=folder.id).lines)
    eventually(lambda: http.patch(f"/agents/{agent.id}/files/{file.id}/open").is_success)
    exported, before = letta.agents.export_file(agent.id), agent.context()
    letta.agents.delete(agent.id)
    letta.folders.delete(folder.id)
    imported = load(exported.encode(), append_copy_suffix=False)
    copy = imported.agent_ids[0]
    assert ("xylophone" in exported, [note.partition(": ")[2] for note in imported.notes]) == (
        False,
        ["its 1 schedules will fire here too.", "its secrets must be set again (TOKEN)."],
    )
    assert without_ids(letta.agents.export_file(copy)) == without_ids(exported)
    state, after = (http.get(f"/agents/{copy}{path}").json() for path in ("", "/context"))
    assert (state["tokens_per_day"], state["fallback_model"]) == (10**9, "openai/spare")
    assert [m["content"] for m in after["messages"]] == [m["content"] for m in before["messages"]]
    assert (after["num_messages"] > 60, after["facts"], after["files"]) == (True, before["facts"], before["files"])
    block = letta.agents.blocks.retrieve("human", agent_id=copy)
    assert http.get(f"/blocks/{block.id}/revisions").json()[0]["author"] == agent.id
    assert [each["value"] for each in http.get(f"/blocks/{block.id}/revisions").json()] == [
        "Name: Ada\nLikes tea",
        "Name: Ada",
    ]
    assert said(letta.agents.messages.create(copy, input="Hi").messages) == ["OK."]


def test_the_part_in_letta_s_own_format_stands_alone_and_a_paused_agent_can_be_copied(make_agent, load, letta):
    agent = make_agent(
        REMEMBER,
        "Noted.",
        Call("memory_replace"),
        summary="The story.",
        tool_rules=[{"type": "requires_approval", "tool_name": "memory_replace"}],
        compaction_settings={"mode": "all", "warn": False},
    )
    agent.send("First")
    letta.agents.messages.compact(agent.id)
    agent.send("Second")
    whole = json.loads(letta.agents.export_file(agent.id))
    plain = {**whole, "perdure": None, "agents": [{**whole["agents"][0], "perdure": None}]}
    for file in (whole, plain):
        assert said(letta.agents.messages.create(load(file).agent_ids[0], input="Third").messages) == ["OK."]
        assert [word in agent.requests[-1].text for word in ("The story.", "Second", "First")] == [True, True, False]
    whole["agents"][0]["perdure"]["conversations"][0]["messages"].pop()
    with pytest.raises(letta_client.BadRequestError, match="do not pair up"):
        load(whole)
    assert "Second" not in letta.agents.export_file(agent.id, scrub_messages=True)
    assert kinds(letta.agents.messages.list(load(plain, strip_messages=True).agent_ids[0]).items) == ["system"]


def test_a_fork_has_the_blocks_facts_and_window_of_its_step(make_agent, letta, http, model):
    agent = make_agent("One.", REMEMBER, "Two.", system="Be brief.", compaction_settings={"mode": "all", "warn": False})
    agent.tell("Ada", "lives in", "Lisbon")
    agent.send("First")
    letta.agents.messages.compact(agent.id)
    agent.send("Second")
    agent.tell("Ada", "lives in", "Porto", replaces=True)
    letta.agents.passages.create(agent.id, text="A later note.")
    agent.update(system="Be long.", response_format={"type": "text"})
    agent.import_history([{"role": "user", "content": "Backdated", "created_at": "2001-01-01T00:00:00Z"}])
    agent.send("Third")
    step = [each for each in letta.steps.list(agent_id=agent.id, order="asc") if each.kind == "reply"][1]
    fork = http.post(f"/steps/{step.id}/fork", json={"run": True}).json()
    eventually(lambda: said(letta.agents.messages.list(fork["id"]).items) == ["OK.", "One."])
    assert (agent.requests[-1].system, agent.requests[-1].turns) == (agent.requests[1].system, agent.requests[1].turns)
    assert (fork["blocks"][0]["value"], agent.block().value, letta.agents.passages.list(fork["id"])) == (
        "Name: Ada",
        "Name: Ada\nLikes tea",
        [],
    )
    assert "Backdated" not in http.get(f"/agents/{fork['id']}/export").text
    other = model.script(REMEMBER, provider="anthropic")
    fork = http.post(f"/steps/{step.id}/fork", json={"model": other.handle, "system": "Be odd."}).json()
    assert results(letta.agents.messages.create(fork["id"], input="Hi"))[0].status == "success"
    assert (other.requests[0].system[:7], len(agent.revisions())) == ("Be odd.", 2)


def test_kept_ids_reach_nothing_that_is_someone_else_s(make_agent, load, http):
    victim = make_agent(Answer(calls=[REMEMBER, Call("conversation_search", {"query": "hidden"})]))
    step_id = victim.send().messages[0].step_id
    donor = make_agent(REMEMBER)
    donor.send()
    donor.import_history([{"role": "user", "content": "Mine"}])
    exported = http.get(f"/agents/{donor.id}/export").text
    exported = exported.replace(donor.history()[2].step_id, step_id).replace(
        imports_id(donor.id), imports_id(victim.id)
    )
    http.delete(f"/agents/{donor.id}")
    file = json.loads(exported)
    file["agents"][0]["files_agents"] = [{"file_id": step_id, "is_open": True}]
    (copy,) = load(file, extra_body={"keep_ids": True}).agent_ids
    victim.import_history([{"role": "user", "content": "Private"}])
    assert "conversation_search" not in http.get(f"/agents/{copy}/messages").text
    assert "Private" not in http.get(f"/agents/{copy}/export").text


def test_two_agents_may_use_the_same_message_ids(load, model):
    said = [{"id": "message-1", "role": "user", "content": text("Hi")}]
    file = {"agents": [{"id": f"agent-{n}", "name": "twin", "messages": said} for n in range(2)]}
    assert len(load(file, model=model.script().handle).agent_ids) == 2
