"""What programs that were written for Letta send, and what they can read."""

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
