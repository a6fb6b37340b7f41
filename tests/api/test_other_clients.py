"""What programs that were written for Letta send, and what they can read."""

import json

from tests.support.helpers import said


def test_an_export_has_nothing_that_letta_refuses_and_keeps_a_tool_s_safeguards(make_agent, make_tool, letta, http):
    tool = make_tool("def exported():\n    'Is exported.'", extra_body={"client": "none", "idempotent": True})
    file = http.get(f"/agents/{make_agent(tool_ids=[tool.id]).id}/export")
    assert [each for each in file.json()["tools"] if {"perdure", "client"} & each.keys()] == []
    config = file.json()["agents"][0]["llm_config"]
    assert {"temperature", "enable_reasoner", "max_reasoning_tokens", "max_tokens"} & config.keys() == set()
    letta.tools.delete(tool.id)
    http.post("/agents/import", files={"file": file.content}).raise_for_status()
    (again,) = letta.tools.list(name="exported")
    assert (again.client, again.idempotent) == ("none", True)


def test_what_lettactl_sends_works(make_agent, model, letta, http):
    first, summarizer = make_agent(), model.script(summary="From the other model.")
    block = http.get(f"/agents/{first.id}/core-memory/blocks/human").json()
    agent = make_agent(include_base_tools=False, memory_blocks=[block], compaction_settings={"warn": False})
    assert (agent.block().value, agent.block().id != block["id"]) == (block["value"], True)
    updated = http.patch(f"/agents/{agent.id}", json={"include_base_tools": True}).json()
    assert {tool["name"] for tool in updated["tools"]} == {tool.name for tool in first.state.tools}
    agent.send()
    body = {"agent_id": agent.id, "model": summarizer.handle, "compaction_settings": {"mode": "all"}}
    assert http.post("/conversations/default/compact", json=body).json()["summary"] == "From the other model."


def test_n8n_turns_thinking_off_for_a_turn(make_agent):
    agent = make_agent(provider="anthropic", reasoning=True)
    assert [said(agent.send(enable_thinking=each).messages) for each in ("false", "true")] == [["OK."]] * 2
    off, on = (request.body.get("thinking", {}).get("type", "disabled") for request in agent.requests)
    assert (off, on != "disabled") == ("disabled", True)


def test_a_tool_that_is_uploaded_again_keeps_its_tags(letta):
    source = "def tagged():\n    'Has tags.'"
    letta.tools.upsert(source_code=source, tags=["shop"])
    assert [letta.tools.upsert(source_code=source, **more).tags for more in ({}, {"tags": []})] == [["shop"], []]


def test_letta_s_further_conversations_arrive_in_time_order_and_without_their_prompts(model, letta, http):
    prompt = "Sell tea.\n<memory_blocks>zqcompiled</memory_blocks>"
    texts = [("system", prompt), ("user", "Old"), ("user", "In view"), ("system", prompt), ("user", "Elsewhere")]
    messages = [
        {"id": f"message-{n}", "role": role, "content": text, "created_at": f"2026-01-0{n + 1}T00:00:00Z"}
        for n, (role, text) in enumerate(texts)
    ]
    agent = {"id": "agent-0", "system": "Sell tea.\n{CORE_MEMORY}", "messages": messages}
    file = json.dumps({"agents": [agent | {"in_context_message_ids": ["message-0", "message-2"]}]})
    (agent_id,) = http.post("/agents/import", files={"file": file}, data={"model": model.script().handle}).json()[
        "agent_ids"
    ]
    listed = list(letta.agents.messages.list(agent_id, order="asc"))
    assert (said(listed, "user"), "zqcompiled" in str(listed)) == (["Old", "In view", "Elsewhere"], False)
