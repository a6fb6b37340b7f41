import json
import re
import subprocess
import sys
from pathlib import Path

import psutil

from perdure.testing import Call, Fault
from perdure.testing.server import isolated_environment
from tests.support import forked
from tests.support.helpers import NO_ANTHROPIC


def perdure(*arguments, typed="", succeeds=True, cwd=None, **environment):
    done = forked.run(arguments, {**isolated_environment(), **environment}, typed, cwd)
    assert (done.returncode == 0) == succeeds, done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout if succeeds else done.stdout + done.stderr


def test_help_imports_nothing_heavy():
    heavy = "{'temporalio', 'sqlalchemy', 'pydantic', 'openai', 'httpx2'}"
    subprocess.run(
        [sys.executable, "-c", f"import sys, perdure.cli.main; assert not {heavy} & set(sys.modules)"], check=True
    )


def test_agents_are_managed_from_the_command_line(server, model):
    edit = Call("memory_replace", {"label": "human", "old_string": "Lisbon", "new_string": "Porto"})
    script = model.script(edit, "[bold]Noted[/bold]\x1b[2J", "Again.", Fault(400, "Refused."))

    def agents(*arguments, **options):
        return perdure("agents", *arguments, "--url", server.url, "--api-key", "ignored", **options)

    agent_id = agents("create", "from the cli", "--model", script.handle, "--block", "human=In Lisbon").strip()
    assert agents("message", "from the cli", "I moved").splitlines() == [
        "  memory_replace",
        "    human - In Lisbon",
        "    human + In Porto",
        "agent> [bold]Noted[/bold][2J",
    ]
    assert json.loads(agents("message", agent_id, "-", "--json", typed="Piped"))["messages"][0]["content"] == "Again."
    assert "Refused." in agents("message", agent_id, "Hi", succeeds=False)
    assert re.search(f"{agent_id} +from the cli", agents("list"))
    assert script.handle in agents("show", agent_id)
    assert json.loads(agents("blocks", agent_id, "--json"))[0]["value"] == "In Porto"
    assert re.search(r"Piped.*core memory +\d+.*total", agents("context", agent_id), re.DOTALL)
    assert "no such unfinished run" in agents("cancel", agent_id, succeeds=False)
    agents("delete", agent_id, typed="n\n", succeeds=False)
    agents("delete", agent_id, "--yes")
    assert "No agent is named" in agents("show", "from the cli", succeeds=False)


def test_text_that_the_terminal_cannot_encode_is_escaped(make_agent, server):
    agent = make_agent("Tea is 茶.")
    shown = perdure("agents", "message", agent.id, "Hi", "--url", server.url, PYTHONIOENCODING="ascii")
    assert r"Tea is \u8336." in shown


def test_chat_starts_the_stack_stops_it_and_meets_the_same_agent_next_time(model, tmp_path):
    script = model.script(Call("memory_insert", {"label": "human", "new_string": "Likes tea"}), "Noted.", "Tea.")
    environment = {**model.environment, "PERDURE_MODEL": script.handle, "PERDURE_EMBEDDING": "openai/scripted-8"}
    environment |= NO_ANTHROPIC | {"PERDURE_DATA_DIR": str(tmp_path / "a folder, with spaces")}
    assert "human + Likes tea\nagent> Noted." in perdure("chat", typed="I like tea\n", **environment)
    assert not [p for p in psutil.process_iter(["cmdline"]) if str(tmp_path) in " ".join(p.info["cmdline"] or ())]
    assert not (tmp_path / "a folder, with spaces/postgres/postmaster.pid").exists()
    shown = perdure("chat", typed="What do I like?\n/memory\n/exit\n", **environment)
    assert re.search(r"agent> Tea\..*Likes tea", shown, re.DOTALL)
    assert "I like tea" in script.requests[-1].text
    assert {"archival_memory_search", "conversation_search", "memory_rethink"} <= set(script.requests[-1].tools)
    assert [agent["name"] for agent in json.loads(perdure("agents", "list", "--json", **environment))] == ["chat"]


def test_chat_with_no_model_says_how_to_give_it_one(tmp_path):
    assert "export ANTHROPIC_API_KEY" in perdure("chat", "--data-dir", str(tmp_path), succeeds=False)
    assert list(tmp_path.iterdir()) == []


def test_chat_talks_to_a_named_agent_on_a_named_server(make_agent, server):
    agent = make_agent("Hello from afar.")
    assert "Hello from afar." in perdure("chat", "--url", server.url, "--agent", agent.id, typed="Hi\n")


def test_chat_compacts_on_request(make_agent, server):
    agent = make_agent(summary="They like tea.")
    shown = perdure("chat", "--url", server.url, "--agent", agent.id, typed="/compact\nA secret\n/compact\nHi\n")
    assert re.findall("Summary: (.*)", shown) == ["none, as nothing has been said.", "They like tea."]
    assert "A secret" not in agent.script.requests[-1].text


def test_chat_lets_an_agent_work_in_the_current_folder_one_approval_at_a_time(make_agent, server, tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "notes.txt").write_bytes(b"alpha\r\nbeta\r\n")
    (tmp_path / "private").write_text("beta")
    (folder / "link").symlink_to(tmp_path / "private")
    calls = [
        ("list_local_files", {}, "link\nnotes.txt"),
        ("search_local_files", {"pattern": "b.ta"}, "notes.txt:2: beta"),
        ("edit_local_file", {"path": "notes.txt", "old_text": "alpha\nbeta", "new_text": "a\nb"}, "Edited notes.txt."),
        ("read_local_file", {"path": "notes.txt", "first_line": 2}, "2: b"),
        ("read_local_file", {"path": "link"}, "Error: link is outside the folder."),
        ("run_local_command", {"command": "wc -c < notes.txt"}, "Exit code 0.\n6\n"),
        ("run_local_command", {"command": "rm notes.txt"}, "Error: This call was denied. Reason: Keep it."),
    ]
    agent = make_agent(*[Call(name, arguments) for name, arguments, _ in calls], "Done.")
    typed = "Tidy up\n" + "y\n" * 6 + "Keep it.\n"
    shown = perdure("chat", "--local-tools", "--url", server.url, "--agent", agent.id, typed=typed, cwd=folder)
    assert [request.last.text for request in agent.requests[1:]] == [result for *_, result in calls]
    assert re.search(r"command: rm notes.txt.*agent> Done", shown, re.DOTALL)
    assert (folder / "notes.txt").read_bytes() == b"a\r\nb\r\n"


def test_approvals_are_listed_and_answered_and_rules_are_drawn(make_agent, server):
    edit = Call("memory_insert", {"label": "human", "new_string": "x"})
    agent = make_agent(edit, tool_rules=[{"type": "requires_approval", "tool_name": "memory_insert"}])
    (waiting,) = re.findall(r"approval-\S+", perdure("agents", "message", agent.id, "Hi", "--url", server.url))
    assert "is denied" in perdure(
        "approvals", "deny", waiting, "--reason", "No.", "--approver", "ada", "--url", server.url
    )
    assert re.search(
        "denied +local +ada +memory_insert",
        perdure("approvals", "list", "--all", "--agent", agent.id, "--url", server.url),
    )
    assert (
        perdure("agents", "rules", agent.id, "--url", server.url)
        == 'flowchart TD\n    t0["memory_insert<br>requires approval"]\n'
    )


def test_the_demo_tells_its_story():
    story = [
        "scripted",
        r"human - Lives in Lisbon\n +human \+ Lives in Porto",
        "were summarized",
        "It was The Salt Orchard",
        r"\+ Sister: Inês\n +kill -9",
        "The run is completed. Replies: 1. Memory edits: 1.",
    ]
    shown = perdure("demo")
    assert re.search(".*".join(story), shown, re.DOTALL)
    assert not Path(re.search(r" in (\S+) \.\.\.", shown)[1]).exists()
