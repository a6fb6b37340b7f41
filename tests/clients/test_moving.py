"""The commands that take agents elsewhere, or open them to other clients."""

import asyncio
import json
import sys

import pytest
from letta_client import Letta
from mcp import Client, StdioServerParameters

from perdure.testing import Answer, Call, Server
from tests.support.helpers import NO_ANTHROPIC, kinds, run_cli, said

REMEMBER = Call("memory_insert", {"label": "team", "new_string": "Likes tea"})


@pytest.mark.timeout(300)
def test_a_fleet_moves_with_its_ids_and_its_sharing(model, server, letta):
    script = model.script(Answer(calls=[REMEMBER, Call("moved")]))
    with (
        Server(model, NO_ANTHROPIC | {"PERDURE_API_KEY": "sesame"}) as origin,
        Letta(base_url=origin.url, api_key="sesame") as old,
    ):
        block, archive = old.blocks.create(label="team", value="Shared"), old.archives.create(name="team notes")
        old.archives.passages.create_many(archive.id, passages=[{"text": f"Note {n}"} for n in range(210)])
        tool = old.tools.create(source_code="def moved():\n    'Doc.'\n    return 1")
        opening = [{"role": "user", "content": f"Message {n}"} for n in range(205)]
        common = {"model": script.handle, "block_ids": [block.id], "tool_ids": [tool.id]}
        first = old.agents.create(
            name="first", initial_message_sequence=opening, compaction_settings={"warn": False}, **common
        )
        old.agents.archives.attach(archive.id, agent_id=first.id)
        old.agents.messages.create(first.id, input="Hello")
        old.agents.messages.compact(first.id)
        list(old.conversations.messages.create(old.conversations.create(agent_id=first.id).id, input="Elsewhere"))
        command = ["import", "--from-letta", origin.url, "--letta-api-key", "sesame"]
        assert "Nothing was written" in run_cli(server, *command, "--dry-run").stdout
        assert first.id not in [agent.id for agent in letta.agents.list(name="first")]
        assert run_cli(server, *command).returncode == 0
        second = old.agents.create(name="second", enable_sleeptime=True, **common)
        old.agents.archives.attach(archive.id, agent_id=second.id)
        old.agents.blocks.update("team", agent_id=second.id, read_only=True)
        resumed = run_cli(server, *command)
        assert (resumed.returncode, resumed.stdout.splitlines()[-1]) == (0, "All 3 agents are here."), (
            resumed.stdout + resumed.stderr
        )
        there, here = (
            [
                m
                for m in each.agents.messages.list(first.id)
                if m.message_type not in ("system_message", "summary_message")
            ]
            for each in (old, letta)
        )
        assert ([m.id for m in here], kinds(here), said(here, "user")) == (
            [m.id for m in there],
            kinds(there),
            said(there, "user"),
        )
        assert (said(here, "user")[0], letta.agents.retrieve(first.id).created_at) == ("Elsewhere", first.created_at)
        in_view = [len(each.agents.retrieve(first.id).message_ids) for each in (old, letta)]
        old.agents.messages.create(first.id, input="Said after the move")
        late = run_cli(server, *command)
        assert (late.returncode, "INCOMPLETE" in late.stdout, in_view[0]) == (1, True, in_view[1])
    assert {agent.id for agent in letta.blocks.agents.list(block.id)} == {
        first.id,
        second.id,
        *second.managed_group.agent_ids,
    }
    assert [letta.agents.blocks.retrieve("team", agent_id=each.id).read_only for each in (first, second)] == [
        False,
        True,
    ]
    assert [each.id for each in letta.archives.list(agent_id=second.id)] == [archive.id]
    assert (said(letta.agents.messages.create(first.id, input="Hi").messages), script.refusals) == (["OK."], [])


def test_a_file_is_imported_and_a_step_shown_and_forked_from_the_command_line(make_agent, server, letta, tmp_path):
    agent = make_agent("One.", "Again.")
    agent.send()
    (tmp_path / "a.af").write_text(letta.agents.export_file(agent.id), encoding="utf-8-sig")
    assert (
        letta.agents.retrieve(run_cli(server, "import", tmp_path / "a.af", "--name", "twin").stdout.strip()).name
        == "twin"
    )
    step = run_cli(server, "steps", "list", agent.id).stdout.splitlines()[1].split()[0]
    assert json.loads(run_cli(server, "steps", "prompt", step).stdout) == agent.requests[0].body
    assert "Again." in run_cli(server, "steps", "fork", step, "--run").stdout


def test_an_mcp_client_uses_an_agent_s_memory_and_talks_to_it(make_agent, server):
    agent = make_agent("Hello from the agent.")
    agent.tell("Ada", "grows", "figs")
    calls = [
        ("send_message", {"text": "I grow quince"}),
        ("search_messages", {"query": "quince", "limit": 1}),
        ("add_note", {"text": "Medlars ripen late."}),
        ("search_notes", {"query": "medlar"}),
        ("assert_fact", {"subject": "Ada", "predicate": "grows", "object": "loquat", "replaces": True}),
        ("write_block", {"label": "human", "value": "Name: Eve", "version": 1}),
        ("write_block", {"label": "human", "value": "Stale", "version": 1}),
        ("read_memory", {}),
    ]

    async def use():
        arguments = ["-m", "perdure", "mcp", agent.id, "--url", server.url]
        async with Client(StdioServerParameters(command=sys.executable, args=arguments)) as client:
            return [(await client.call_tool(*call)).content[0].text for call in calls]

    expected = [
        "Hello from the agent.",
        "I grow quince",
        "passage-",
        "ripen",
        "loquat",
        "version 2",
        "Read it again",
        "Name: Eve",
    ]
    assert [part in text for part, text in zip(expected, asyncio.run(use()), strict=True)] == [True] * 8
    assert [fact["object"] for fact in agent.facts()] == ["loquat"]
