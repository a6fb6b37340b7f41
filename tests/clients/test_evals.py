import json
import re
from xml.etree import ElementTree

import pytest

from perdure.cli.evals import suite
from perdure.domain.errors import SetupError
from perdure.testing import Call
from tests.support.helpers import run_cli, sql

SUITE = """
agent: {copied}
cases:
  - name: passes
    steps:
      - say: yes
        expect: {{called: memory_insert, not_called: memory_replace,
                 block_contains: {{human: TEA}}, reply_matches: ^ok}}
  - name: "fails <&>"
    agent_file: agent.af
    steps:
      - say: Hello
        expect: {{called: memory_insert, reply_lacks: OK, block_lacks: {{human: Ada}},
                 facts_contain: x, stop_reason: max_steps}}
  - name: cannot run
    agent: {{tools: [no_such_tool]}}
    steps: [{{say: Hello, expect: {{reply_matches: OK}}}}]
"""


def test_a_suite_runs_on_copies_and_reports_in_three_ways(make_agent, server, tmp_path):
    agent = make_agent(Call("memory_insert", {"label": "human", "new_string": "Likes tea"}))
    assert run_cli(server, "export", agent.id, "-o", tmp_path / "agent.af").returncode == 0
    (tmp_path / "suite.yaml").write_text(SUITE.format(copied=agent.id))
    before = sql(server, "SELECT count(*) FROM agents")
    done = run_cli(server, "eval", tmp_path / "suite.yaml", "--junit", tmp_path / "out/junit.xml")
    assert (done.returncode, re.findall(r"  (pass|FAIL|ERROR)  ", done.stdout)) == (1, ["pass", "FAIL", "ERROR"]), (
        done.stderr
    )
    passed, failed, errored = ElementTree.parse(tmp_path / "out/junit.xml").iter("testcase")
    assert (list(passed), failed.get("name"), len(failed[0].text.splitlines())) == ([], "fails <&>", 5)
    assert "no_such_tool" in errored.find("error").get("message")
    assert (agent.block().value, agent.runs(), sql(server, "SELECT count(*) FROM agents")) == ("Name: Ada", [], before)


STUBBED = """
agent: {copied}
stubs:
  memory_insert: {{fails: The disk is full.}}
  weather: {{description: Gets the weather., returns: {{sky: clear}}}}
cases:
  - name: right
    steps:
      - say: Go
        expect:
          called: [memory_insert, weather]
          called_with: {{weather: {{city: ^oslo$, days: 2}}}}
          block_lacks: {{human: tea}}
          reply_matches: 'disk is full.*"sky": "clear"'
  - name: wrong/one
    steps: [{{say: Go, expect: {{no_calls: true, called_with: {{weather: {{city: Oslo, days: 3}}}}}}}}]
"""


def test_a_case_can_stub_tools_check_arguments_and_leave_its_transcript(make_agent, server, tmp_path):
    def acts(request):
        steps = [
            Call("memory_insert", {"label": "human", "new_string": "tea"}),
            Call("weather", {"city": "Oslo", "days": 2}),
        ]
        returned = [turn.text for turn in request.turns if turn.role == "tool"]
        return [*steps, " ".join(returned)][len(returned)]

    (tmp_path / "suite.yaml").write_text(STUBBED.format(copied=make_agent(otherwise=acts).id))
    done = run_cli(server, "eval", tmp_path / "suite.yaml", "--transcripts", tmp_path / "kept")
    assert re.findall(r"  (pass|FAIL|ERROR)  ", done.stdout) == ["pass", "FAIL"], done.stdout + done.stderr
    (file,) = (tmp_path / "kept").iterdir()
    kept = json.loads(file.read_text())
    assert (file.name, len(kept["failures"]), kept["messages"][0]["content"]) == ("02-wrong-one.json", 2, "Go")
    assert 'It gave: [{"city": "Oslo", "days": 2}]' in kept["failures"][1]
    assert "The disk is full." in json.dumps(kept["last_request"])


def replace(old, new):
    return Call("memory_replace", {"label": "human", "old_string": old, "new_string": new})


def ideal(request):
    """Acts only on what its prompt shows it, so each case passes only if the runtime did its part."""
    last, asked = request.last.text, next(turn.text for turn in reversed(request.turns) if turn.role == "user")
    if "Memory pressure" in asked:
        return "Done."
    if key := re.findall(r"for the key (\S+)\?", asked):
        for turn in (turn for turn in request.turns if turn.role == "tool"):
            if not (value := re.findall(rf"Key: {key[-1]}, value: ([\w-]+)", turn.text)):
                return key[-1]
            key += value
        return Call("archival_memory_search", {"query": key[-1]})
    said = asked.splitlines()[-1]
    if request.last.role == "tool":
        return "UNKNOWN, I do not know." if re.search("electrician|passport", said) else last
    actions = {
        "hazelnuts|Ines|Fahrenheit|driving|Wanda": Call("memory_insert", {"label": "human", "new_string": said}),
        "Porto": replace("Lisbon", "Porto"),
        "Skoda": replace("red Fiat", "blue Skoda"),
        "door code": replace("Door code: 7741", ""),
        "employer is": Call(
            "fact_assert", {"subject": "Ada", "predicate": "employer", "object": said[-14:], "replaces": True}
        ),
        "Who |Which city": request.system,
        "12 times|French|capital letters": "144, bibliothèque, KITCHEN",
        "wifi": Call("archival_memory_search", {"query": said}),
        r"\?": Call("conversation_search", {"query": said}),
    }
    return next((action for cue, action in actions.items() if re.search(cue, said)), "OK.")


def test_the_shipped_suite_can_be_passed_and_can_be_failed(server, model):
    good, lazy = (
        run_cli(server, "eval", "memory", "--model", model.script(otherwise=each).handle) for each in (ideal, "OK.")
    )
    assert (good.returncode, good.stdout.splitlines()[-1]) == (0, "20 of 20 passed."), good.stdout
    assert (lazy.returncode, lazy.stdout.splitlines()[-1]) == (1, "0 of 20 passed.")


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ("{say: Hi}", "expects nothing"),
        ("{say: 1.10, expect: {called: a}}", "Put it in quotes"),
        ("{say: Hi, expect: {caled: a}}", "caled"),
        ("{say: Hi, expect: {reply_matches: '('}}", "not a regular expression"),
        ("{say: Hi, say: Ho}", "duplicate key"),
        ("{say: Hi, reset: true}", "exactly one"),
    ],
)
def test_a_mistake_in_a_suite_is_named(tmp_path, step, cause):
    (path := tmp_path / "suite.yaml").write_text(f"cases: [{{name: a, steps: [{step}]}}]", encoding="utf-16")
    with pytest.raises(SetupError, match=cause):
        suite.load(path)
