"""The manual's code runs."""

import json
import re
import subprocess
import sys

import httpx2
import pytest

from perdure.starter import Perdure
from perdure.testing import Answer, Call
from tests.support.helpers import ROOT, eventually, prepared, run_cli
from tests.support.tenants import keys, own_server


def code_in(page, language, server, handle):
    code = "\n".join(re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
    return re.sub(r'"anthropic/[\w-]+"', repr(handle), code.replace("http://127.0.0.1:8283", server.url))


def printed_by(*command, cwd):
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "page", ["../README", "testing", "tools", "rules", "services", "memory", "remember", "clients"]
)
def test_the_examples_in_the_docs_run(page, server, model, tmp_path):
    code = code_in(f"docs/{page}.md", "python", server, model.script().handle)
    (example := tmp_path / "test_example.py").write_text(code)
    assert printed_by(sys.executable, *(["-m", "pytest", "-q"] if "def test_" in code else []), example, cwd=tmp_path)


def shopkeeper(request):
    """Says only what its prompt shows it."""
    if request.last.role == "tool":
        return request.last.text.splitlines()[-1]
    if "Order me" in request.last.text:
        return Call("order_tea", {"kind": "green", "grams": 200})
    if "I am Ada" in request.last.text:
        return Call("memory_insert", {"label": "human", "new_string": "Drinks green tea"})
    return f"It is in my block: {'Drinks green tea' in request.system}. In view: {'I am Ada' in request.text}."


@pytest.mark.parametrize("language", ["python", "typescript"])
def test_the_tutorial_does_what_it_says(language, server, model, tmp_path):
    code = code_in("docs/tutorial.md", language, server, model.script(otherwise=shopkeeper).handle)
    if language == "typescript":
        (tmp_path / "node_modules").symlink_to(prepared("node") / "node_modules")
    runner, name = (sys.executable, "shop.py") if language == "python" else ("node_modules/.bin/tsx", "shop.mts")
    (tmp_path / name).write_text(code)
    assert printed_by(runner, name, cwd=tmp_path).splitlines() == [
        "Agent: Drinks green tea",
        "It knows: Drinks green tea",
        "Agent: It is in my block: True. In view: False.",
        'It asks to call: order_tea {"kind": "green", "grams": 200}',
        "Agent: Ordered 200 g of green tea.",
    ]


def support_clerk(request):
    """Says only what its prompt shows it."""
    told, refunds = request.last.text, re.findall(r"Refunded (\d+) to customer 815", request.text)
    if "JSON" in told:
        return json.dumps({"resolved": True, "refunded": sum(map(int, set(refunds)))})
    if wanted := re.search(r"Please refund (\d+)", request.text if "card number" in told else told):
        return Call("refund", {"amount": int(wanted[1])})
    if refunded := re.search("Refunded.*", told):
        return refunded[0]
    return "I have asked a manager." if "waiting for approval" in told else "Not yet."


def test_the_guide_to_customers_does_what_it_says(model, tmp_path, monkeypatch):
    script = model.script("Your card is 4111 1111 1111 1111.", otherwise=support_clerk)
    with own_server(model) as server:
        monkeypatch.setenv("PERDURE_API_KEY", json.loads(keys(server, "create", "--json").stdout)["key"])
        eventually(lambda: httpx2.get(f"{server.url}/v1/agents/").status_code == 401)
        (tmp_path / "support.py").write_text(code_in("docs/customers.md", "python", server, script.handle))
        assert printed_by(sys.executable, "support.py", cwd=tmp_path).splitlines()[1:] == [
            "Agent: Refunded 5 to customer 815.",
            "Agent: I have asked a manager.",
            "Agent, later: Refunded 60 to customer 815.",
            "Verdict: resolved=True refunded=65",
        ]
    assert "st-93f1c2" not in script.requests[-1].text


def test_the_guide_to_fleets_does_what_it_says(server, model, tmp_path):
    handle = model.script().handle
    (tmp_path / "fleet.py").write_text(code_in("docs/fleets.md", "python", server, handle).replace("-815", "-816"))
    assert printed_by(sys.executable, "fleet.py", cwd=tmp_path).splitlines() == [
        "Now on version 2",
        "Runs: 1 Failed: 0",
        "Erased messages: 2",
        "Purged agents: 1",
    ]
    (file := tmp_path / "support.yaml").write_text(code_in("docs/fleets.md", "yaml", server, handle))
    assert "Made version 3." in run_cli(server, "apply", str(file)).stdout


def on_call(request):
    """Says only what its prompt shows it."""
    if "Plan" in request.last.text:
        return Answer("All fifty.", wait=4)
    return "All but 7." if "Leave host 7" in request.text else f"{request.text.count('Disk full')} disks are full."


def test_the_guide_to_an_agent_on_call_does_what_it_says(server, model, tmp_path):
    script = model.script(otherwise=on_call, provider="anthropic")
    (tmp_path / "on_call.py").write_text(code_in("docs/on-call.md", "python", server, script.handle))
    answers, *rest = printed_by(sys.executable, "on_call.py", cwd=tmp_path).splitlines()
    assert "'50 disks are full.'" in answers
    assert answers.count("disks") <= 2  # On a busy machine, sending them outlasts the first turn's wait.
    assert rest == [
        "Plan: All but 7.",
        "Ada: No. I am looking at it.",
        "Report: failed",
        "Again: completed True",
    ]


def releaser(request):
    """Says only what its prompt shows it."""
    if request.last.role == "user":
        return Call("ask_tester", {"version": "4.2"})
    return Call("roll_out", {"version": "4.2"}) if "checks pass" in request.last.text else request.last.text


def test_the_guide_to_long_jobs_does_what_it_says(server, http, model, tmp_path, monkeypatch):
    monkeypatch.setenv("TEMPORAL_ADDRESS", server.temporal_address)
    code = code_in("docs/jobs.md", "python", server, model.script(otherwise=releaser).handle)
    (tmp_path / "release.py").write_text(code.replace('"releases"', '"guide"'))
    assert printed_by(sys.executable, "release.py", cwd=tmp_path).splitlines() == [
        'It asks to call: roll_out {"version": "4.2"}',
        "Agent: 4.2 is live.",
        "Progress: ['A ticket is open for 4.2.']",
    ]
    (roll_out,) = http.get("/tools/", params={"name": "roll_out"}).json()
    http.delete(f"/tools/{roll_out['id']}").raise_for_status()  # Or its need of approval passes to others of that name.


def test_the_langgraph_example_recalls_in_one_process_what_it_was_told_in_another(server, model, tmp_path, monkeypatch):
    pytest.importorskip("langgraph")
    learn = Call("fact_assert", {"subject": "Ada", "predicate": "lives in", "object": "Porto"})
    learner = model.script(learn, otherwise=Call("memory_finish_edits"))
    talker = model.script(otherwise=lambda request: f"A fact: {'<current_facts>' in request.system}")
    with Perdure(server.url) as perdure:
        perdure.create_agent(key="langgraph-815", model=learner.handle, blocks={"human": ""})
    settings = model.environment | {"PERDURE_URL": server.url, "OPENAI_MODEL": talker.handle.partition("/")[2]}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    example = sys.executable, ROOT / "examples/langgraph_memory.py", "langgraph-815"
    said = [printed_by(*example, text, cwd=tmp_path).strip() for text in ("I have moved to Porto.", "Where do I live?")]
    assert said == ["A fact: False", "A fact: True"]
    assert "I have moved to Porto." in talker.requests[-1].system
