"""`perdure apply`, `perdure templates`, and `perdure eval` on a template's file."""

from functools import partial
from uuid import uuid4

import pytest

from perdure.cli import template_files
from perdure.domain.errors import SetupError
from tests.support.helpers import run_cli

FILE = """\
name: {name}
agent:
  model: {model}
  system: |
    You are the café's clerk.
    {tone}
  tools:
    - fetch_webpage
"""


@pytest.fixture
def write(tmp_path, model):
    script, name = model.script(otherwise=lambda request: request.system.splitlines()[1]), f"t{uuid4().hex[:8]}"

    def write(tone="Be brief.", more=""):
        (file := tmp_path / "support.yaml").write_text(FILE.format(name=name, model=script.handle, tone=tone) + more)
        return str(file)

    write.name = name
    return write


def test_a_file_is_applied_tried_on_a_share_promoted_and_rolled_back(server, write, letta, tmp_path):
    cli, name = partial(run_cli, server), write.name
    assert cli("apply", write()).stdout.endswith(f"Made version 1.\n{name} has 0 agents, on version 1.\n")
    agent = letta.agents.create(template=name)
    dry = cli("apply", write("Be kind."), "--dry-run").stdout
    assert "-  Be brief.\n+  Be kind.\n" in dry
    assert dry.endswith("This would make version 2. Nothing was changed.\n")
    assert "percentage" in cli("apply", write("Be kind."), "--canary", "10").stderr
    assert "on version 1, and 10% of them on version 2." in cli("apply", write("Be kind."), "--canary", "10%").stdout
    letta.agents.messages.create(agent.id, input="Hello")
    heads, runs, *_ = cli("templates", "compare", name).stdout.splitlines()
    assert (heads.split()[-2:], sorted(runs.split())) == (["2", "(canary)"], ["0", "1", "runs"])
    assert "2 at 10%" in cli("templates", "list").stdout
    assert cli("templates", "promote", name).stdout == f"{name} has 1 agents, on version 2.\n"
    assert cli("templates", "rollback", name).stdout == f"{name} has 1 agents, on version 1.\n"
    (shown := tmp_path / "shown.yaml").write_text(cli("templates", "show", name).stdout)
    assert cli("apply", str(shown), "--dry-run").stdout.strip() == "This is the same as version 1. Nothing was changed."
    (made := tmp_path / f"{name}-2.yaml").write_text(cli("templates", "from-agent", agent.id).stdout)
    cli("apply", str(made))
    assert cli("templates", "join", f"{name}-2", agent.id).stdout == f"{agent.id} is on {name}-2, at version 1.\n"


def test_each_fault_is_named_with_its_line(server, write):
    refused = run_cli(server, "apply", file := write(more="    - refnud\n"))
    assert (refused.returncode, refused.stderr) == (1, f"Error: {file}:9: tools.1: There is no tool refnud.\n")
    refused = run_cli(server, "apply", write(more="  memory_blocks:\n    - label: a\n      valeu: b\n  tols: []\n"))
    assert sorted(refused.stderr.removeprefix("Error: ").splitlines()) == [
        f"{file}:10: memory_blocks.0.value: Field required",
        f"{file}:11: memory_blocks.0.valeu: There is no such field.",
        f"{file}:12: tols: There is no such field.",
    ]


def test_a_file_is_the_same_however_it_was_saved(tmp_path):
    text, file = FILE.format(name="support", model="a/b", tone="Be brief."), tmp_path / "support.yaml"
    flat = "".join(line[2:] for line in text.splitlines(keepends=True)[2:])
    found = []
    for content in (
        text.encode(),
        text.replace("\n", "\r\n").encode("utf-8-sig"),
        text.encode("utf-16"),
        flat.encode(),
    ):
        file.write_bytes(content)
        found.append(((loaded := template_files.load(file)).name, loaded.agent))
    assert found == [found[0]] * 4
    for content, cause in [
        (text + "tags: []", ":9: tags: Only"),
        (text + "  model: c", "duplicate key"),
        ("", "mapping"),
        (text + "  memory_blocks: [{label: a, value: Refunds, no exceptions}]", ":9: no exceptions: It has no value"),
    ]:
        file.write_text(content)
        with pytest.raises(SetupError, match=cause):
            template_files.load(file)


def test_golden_dialogues_gate_a_template_s_file(server, write, tmp_path):
    (suite := tmp_path / "golden.yaml").write_text(
        "template: support.yaml\ncases:\n- name: tone\n  steps:\n  - {say: Hi, expect: {reply_matches: brief}}"
    )
    write()
    assert run_cli(server, "eval", str(suite)).returncode == 0
    (other := tmp_path / "other.yaml").write_text((tmp_path / "support.yaml").read_text().replace("brief", "rude"))
    assert run_cli(server, "eval", str(suite), "--template", str(other)).returncode == 1
    assert write.name not in run_cli(server, "templates", "list").stdout
