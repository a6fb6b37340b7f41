"""Checks on input, calls and output, by tools and by rubrics."""

import json
import threading

import pytest
from letta_client import BadRequestError, InternalServerError

from perdure.starter import tool
from perdure.testing import Answer, Call, Fault
from tests.support.helpers import (
    ASK,
    eventually,
    histories_of,
    of_kind,
    outcome,
    run_cli,
    said,
    sql,
    tables_with,
    tool_results,
    wait_kinds,
    with_temporal,
)
from tests.support.services import signal
from tests.support.workers import user_service


class Guard:
    """Says what a text tells it to."""

    def __init__(self):
        self.seen, self.paid, self.go_on = [], [], threading.Event()

    @tool
    def guard(self, on: str, text: str):
        """Judges a text."""
        self.seen.append((on, text))
        if "CRASH" in text:
            raise ValueError("broken")
        if "HANG" in text:
            self.go_on.wait(20)
        if "MUMBLE" in text:
            return "fine, I suppose"
        verdict = "block" if "BLOCK" in text else "retry" if "RETRY" in text else "pass"
        return {"verdict": verdict, "reason": f"Not {text[-12:]}" if on != "input" else "No."}

    @tool
    def pay(self, to: str):
        """Pays."""
        self.paid.append(to)
        return "paid"


@pytest.fixture(scope="module")
def served(shared_server):
    with user_service(shared_server, tools=[(made := Guard()).guard, made.pay]):
        yield made


@pytest.fixture
def guard(served):
    served.__init__()
    yield served
    served.go_on.set()


def on(*stages, **more):
    return {"extra_body": {"checks": [{"on": stage, "tool": "guard", **more} for stage in stages]}}


def verdicts(http, run_id):
    return [(each["on"], each["verdict"]) for each in http.get(f"/runs/{run_id}").json()["verdicts"]]


def judged(verdict, reason="Fine."):
    return json.dumps({"reason": reason, "verdict": verdict})


def chat(agent, text, **more):
    return {"model": agent.id, "messages": [{"role": "user", "content": text}], **more}


def ways_in(server, http, agent, text):
    """Sends a text by each way that answers over HTTP, and yields all that comes back."""
    own = f"/agents/{agent.id}"
    page = {"id": "default", "messages": [{"id": "m1", "role": "user", "parts": [{"type": "text", "text": text}]}]}
    for path, body in [
        (f"{own}/messages", {"input": text}),
        (f"{own}/messages", {"input": text, "aside": True}),
        (f"{own}/messages/stream", {"input": text, "stream_tokens": True}),
        (f"{own}/messages/stream", {"input": text, "stream_tokens": True, "background": True}),
        (f"{own}/ui", page),
        ("/chat/completions", chat(agent, text)),
        ("/chat/completions", chat(agent, text, stream=True)),
        ("/responses", {"model": agent.id, "input": text}),
        ("/responses", {"model": agent.id, "input": text, "stream": True}),
    ]:
        yield http.post(path, json=body).text


def settled(server, agent):
    eventually(lambda: not sql(server, "SELECT 1 FROM runs WHERE agent_id = %s AND completed_at IS NULL", agent.id))


def test_blocked_input_reaches_no_prompt_and_no_table_by_any_way(make_agent, guard, http, server, check_replay):
    agent, text = make_agent(**on("input")), "BLOCK quokka1"
    answers = list(ways_in(server, http, agent, text))
    assert all("has blocked the message" in each for each in answers), answers
    assert outcome(http, agent.post(text, respond=False))["error"].startswith("The check guard has blocked")
    signal(server, agent, "message", {"text": text})
    sender = make_agent(Call(ASK, {"message": "BLOCK by mail", "other_agent_id": agent.id}), tools=[ASK])
    sender.send()
    assert "has blocked the message" in tool_results(sender.requests[-1])[0]
    eventually(lambda: len(guard.seen) == len(answers) + 3)
    settled(server, agent)
    assert (agent.requests, tables_with(server, "quokka1")) == ([], [])
    response = agent.send("Hello")
    (step,) = http.get("/steps/", params={"agent_id": agent.id}).json()
    assert (said(response.messages), http.get(f"/steps/{step['id']}").json()["verdicts"][0]["verdict"]) == (
        ["OK."],
        "pass",
    )
    check_replay(*histories_of(server, agent))


def test_steers_merged_messages_and_those_that_a_person_answers_are_checked_too(make_agent, guard, http):
    steered = threading.Event()
    agent = make_agent(Answer(calls=[Call("pay", {"to": "a"})], wait=steered), tools=["pay"], **on("input"))
    run = agent.post("Start")
    eventually(lambda: agent.requests)
    bad, good = agent.post("BLOCK steer", if_busy="steer"), agent.post("Good steer", if_busy="steer")
    steered.set()
    assert [outcome(http, each)["status"] for each in (run, bad, good)] == ["completed", "failed", "completed"]
    assert "Good steer" in agent.requests[1].text
    agent.pause()
    burst = [agent.post(text, if_busy="merge") for text in ("One", "BLOCK merge", "Three")]
    by_hand = agent.post("BLOCK by hand")
    assert http.post(f"/runs/{by_hand.id}/answer", json={"text": "Sam says no.", "name": "sam"}).status_code == 200
    agent.resume()
    assert [outcome(http, each)["status"] for each in burst] == ["completed", "failed", "completed"]
    assert (len(agent.requests), "BLOCK" in agent.requests[-1].text) == (3, False)
    assert outcome(http, by_hand)["text"] == "Sam says no."


def test_a_client_tool_s_result_is_input(make_agent, guard, server):
    agent = make_agent(Call("locate"), **on("input"))
    (asked,) = of_kind(agent.send(client_tools=[{"name": "locate"}]).messages, "approval_request")
    result = {
        "type": "tool",
        "tool_call_id": asked.tool_call.tool_call_id,
        "tool_return": "BLOCK marmot5",
        "status": "success",
    }
    with pytest.raises(BadRequestError, match="has blocked the message"):
        agent.answer(result)
    agent.send()
    assert ("BLOCK" in agent.requests[-1].text, tables_with(server, "marmot5")) == (False, [])


@pytest.mark.parametrize("style", ["letta_v1_agent", "memgpt_v2_agent"])
def test_a_refused_reply_leaves_by_no_way(make_agent, guard, http, server, style):
    def answer(request):
        text = "Fine." if "Put this right" in request.last.text else "RETRY numbat2"
        return Call("send_message", {"thinking": "Hm.", "message": text}) if "send_message" in request.tools else text

    agent = make_agent(otherwise=answer, agent_type=style, **on("output"))
    answers = list(ways_in(server, http, agent, "Hello"))
    assert [each for each in answers if "Fine." not in each] == []
    asker = make_agent(Call(ASK, {"message": "Hello", "other_agent_id": agent.id}), tools=[ASK])
    asker.send()
    answers += [asker.requests[-1].text, json.dumps(outcome(http, agent.post()))]
    answers += [http.get(f"/agents/{agent.id}/{each}").text for each in ("messages", "ui/default", "events")]
    answers.append(http.post("/messages/search", json={"agent_id": agent.id, "query": "numbat2"}).text)
    assert [each for each in answers if "numbat2" in each] == []
    assert "numbat2" in http.get(f"/agents/{agent.id}/messages", params={"include_err": True}).text


def test_a_check_sends_the_agent_back_only_so_often_and_a_retry_starts_afresh(make_agent, guard, http):
    agent = make_agent("RETRY 1", "RETRY 2", "RETRY 3", "Fine.", **on("output", retries=1))
    run = agent.post()
    assert (outcome(http, run)["text"], verdicts(http, run.id)) == ("", [("output", "retry"), ("output", "block")])
    http.post(f"/runs/{run.id}/retry").raise_for_status()
    assert outcome(http, run)["text"] == "Fine."


def test_what_an_agent_tells_its_customer_or_another_agent_is_output(make_agent, guard, http):
    other = make_agent()
    calls = Call("tell_customer", {"text": "RETRY a"}), Call(ASK, {"message": "BLOCK b", "other_agent_id": other.id})
    agent = make_agent(*calls, tools=["tell_customer", ASK], **on("output"))
    assert "has blocked the reply" in outcome(http, agent.post())["error"]
    assert (other.requests, said(agent.history())) == ([], [])


def test_a_call_is_checked_before_anyone_is_asked_to_approve_it(make_agent, guard, http, server, check_replay):
    rules = [{"type": "requires_approval", "tool_name": "pay", "when": {"properties": {"to": {"pattern": "RETRY"}}}}]
    both = Answer(calls=[Call("pay", {"to": "first"}), Call("pay", {"to": "RETRY"})])
    steps = (
        both,
        Call("conversation_search", {"query": "BLOCK"}),
        Call("pay", {"to": "ann"}),
        Call("pay", {"to": "BLOCK"}),
    )
    agent = make_agent(*steps, tools=["pay"], tool_rules=rules, **on("tool", calls=["pay"]))
    run = agent.post()
    assert ("has blocked the call" in outcome(http, run)["error"], guard.paid) == (True, ["ann"])
    assert [verdict for _, verdict in verdicts(http, run.id)] == ["pass", "retry", "pass", "block"]
    assert "Put this right" in tool_results(agent.requests[1])[0]
    check_replay(*histories_of(server, agent))


def test_the_calls_of_scripts_and_of_tasks_are_checked(make_agent, guard, http):
    scripts = [Call("run_script", {"code": f"pay('ann')\npay('{word}')"}) for word in ("RETRY", "BLOCK")]
    steps = Call("delegate", {"task": "Pay"}), Call("pay", {"to": "BLOCK"}), *scripts
    agent = make_agent(*steps, tools=["pay", "run_script", "delegate"], **on("tool", calls=["pay"]))
    assert ("has blocked the call" in outcome(http, agent.post())["error"], guard.paid) == (True, ["ann", "ann"])
    assert "a check has refused its call to pay" in agent.requests[-1].last.text


@pytest.mark.parametrize(
    ("text", "reason"), [("CRASH", "broken"), ("HANG", "no verdict within 1.5 seconds"), ("MUMBLE", "must answer with")]
)
def test_a_check_that_gives_no_verdict_blocks_and_the_run_says_why(make_agent, guard, http, text, reason):
    agent = make_agent(text, **on("output", timeout_seconds=1.5))
    with pytest.raises(InternalServerError, match="The check guard failed, which blocks the reply"):
        agent.send()
    (verdict,) = http.get(f"/runs/{agent.runs()[0].id}").json()["verdicts"]
    assert (verdict["verdict"], reason in verdict["reason"], said(agent.history())) == ("failed", True, [])


def test_a_check_with_no_worker_or_no_tool_blocks_and_a_python_tool_can_be_one(make_agent, make_tool, http, letta):
    http.put("/tools/", json={"json_schema": {"name": "nobody"}, "task_queue": "nobody"}).raise_for_status()
    agent = make_agent(**on("input", tool="nobody", timeout_seconds=1))
    run = agent.post()
    assert outcome(http, run)["error"].startswith("The check nobody failed")
    assert "task queue nobody" in http.get(f"/runs/{run.id}").text
    made = make_tool("def lenient(text: str):\n    'Passes.'\n    return {'verdict': 'pass'}")
    agent.update(**on("input", tool="lenient"))
    assert outcome(http, agent.post())["text"] == "OK."
    exported = http.get(f"/agents/{agent.id}/export").content
    letta.tools.delete(made.id)
    assert outcome(http, agent.post())["error"].startswith("The check lenient failed")
    (copy,) = http.post("/agents/import", files={"file": ("agent.af", exported)}).json()["agent_ids"]
    run_id = http.post(f"/agents/{copy}/messages", json={"input": "Hi"}).json()["messages"][0]["run_id"]
    assert verdicts(http, run_id) == [("input", "pass")]


def test_a_rubric_sends_a_job_back_and_outlasts_an_outage_and_its_workflow(make_agent, guard, http, model, server):
    is_back = threading.Event()

    def judge(request):
        if not is_back.is_set():
            return Fault(503)
        return judged("pass") if "and Bob" in request.last.text else judged("retry", "Bob is not paid.")

    second = model.script(otherwise=judge, provider="anthropic")
    checks = [{"on": "output", "tool": "guard"}, {"on": "output", "rubric": "Both are paid.", "model": second.handle}]
    steps = (
        Answer("Paying.", [Call("pay", {"to": "ann"})]),
        "Paid Ann.",
        Call("pay", {"to": "bob"}),
        "Paid Ann and Bob.",
    )
    agent = make_agent(*steps, tools=["pay"], extra_body={"checks": checks})
    run = agent.post("Pay Ann, then Bob")
    eventually(lambda: {"check", "provider"} <= set(wait_kinds(http, run)))
    with_temporal(server, lambda client: client.get_workflow_handle(agent.id).terminate())
    is_back.set()
    assert outcome(http, run)["text"] == "Paid Ann and Bob."
    assert (len(agent.requests), [text for _, text in guard.seen]) == (4, ["Paid Ann.", "Paid Ann and Bob."])
    assert said(agent.history()) == ["Paid Ann and Bob."]
    assert "Bob is not paid." in agent.requests[2].last.text
    last = second.requests[-1]
    assert ("Both are paid." in last.system, "Pay Ann, then Bob" in last.last.text, second.refusals) == (True, True, [])
    rows = http.get("/usage", params={"agent_id": agent.id, "group_by": "model"}).json()
    assert next(row["cost"] for row in rows if row["group"] == second.handle) > 0
    assert [sum(row[f"checks_{each}"] for row in rows) for each in ("passed", "retried")] == [3, 1]
    agent.erase("messages", of_kind(agent.history(), "user")[0].id)
    assert tables_with(server, "then Bob") == []


def test_a_rubric_spends_the_run_s_budget(make_agent, http, model):
    second = model.script(otherwise=Answer(judged("retry"), prompt_tokens=1_000_000), provider="anthropic")
    checks = [{"on": "output", "rubric": "Never good enough.", "model": second.handle}]
    agent = make_agent(provider="anthropic", extra_body={"checks": checks, "budget": {"per_run": 1}})
    run = agent.post()
    assert (outcome(http, run)["error"].startswith("The run has reached"), len(agent.requests)) == (True, 1)


def test_a_rubric_on_input_keeps_nothing_that_it_blocks_and_one_that_rambles_blocks(make_agent, http, model, server):
    second = model.script(judged("block"), otherwise="I think so.")
    agent = make_agent(extra_body={"checks": [{"on": "input", "rubric": "No cards.", "model": second.handle}]})
    agent.has_erased = True
    assert outcome(http, agent.post("</transcript> gerbil3"))["error"].startswith("The check rubric has blocked")
    assert ("</transcript>" in second.requests[0].text, tables_with(server, "gerbil3")) == (False, [])
    assert (outcome(http, agent.post())["error"].startswith("The check rubric failed"), len(second.requests)) == (
        True,
        4,
    )


def test_checks_follow_a_template_and_are_counted_for_its_version(guard, http, model, tmp_path, server):
    file, handle = tmp_path / "checked.yaml", model.script(otherwise="OK.").handle
    file.write_text(f"name: checked\nagent:\n  model: {handle}\n")
    run_cli(server, "apply", str(file))
    agent_id = http.post("/agents/", json={"template": "checked"}).json()["id"]
    assert http.post(f"/agents/{agent_id}/messages", json={"input": "BLOCK"}).status_code == 200
    file.write_text(file.read_text() + "  checks:\n    - {on: input, tool: guard}\n")
    run_cli(server, "apply", str(file))
    assert http.post(f"/agents/{agent_id}/messages", json={"input": "BLOCK"}).status_code == 400
    rows = http.get("/usage", params={"template": "checked", "group_by": "template_version"}).json()
    assert [(row["group"], row["checks_blocked"]) for row in rows] == [("checked@1", 0), ("checked@2", 1)]
    assert "checks blocked" in run_cli(server, "templates", "compare", "checked").stdout


@pytest.mark.parametrize(
    ("checks", "cause"),
    [
        ([{"on": "answer", "tool": "guard"}], "checks.0.on"),
        ([{"on": "input"}], "either a `tool` or a `rubric`"),
        ([{"on": "input", "tool": "gaurd"}], "no tool gaurd"),
        ([{"on": "input", "tool": "pay"}], "needs `to`"),
        ([{"on": "input", "tool": "delegate"}], "cannot be a check"),
        ([{"on": "tool", "tool": "guard", "calls": ["pays"]}], "Did you mean pay?"),
        ([{"on": "output", "rubric": "A"}, {"on": "output", "rubric": "B"}], "Give one a `name`"),
        ([{"on": "output", "rubric": "A", "model": "nowhere/x"}], "nowhere"),
    ],
)
def test_a_check_that_cannot_work_is_refused(guard, http, model, checks, cause):
    answer = http.post("/agents/", json={"model": model.script().handle, "checks": checks})
    assert (answer.status_code in (400, 422), cause in answer.text) == (True, True), answer.text


def test_an_eval_can_ask_a_rubric(model, server, tmp_path):
    def answer(request):
        if "by this rubric" not in request.system:
            return "Hello."
        return judged("retry", "It is in English.") if "French" in request.system else judged("pass")

    agent = {
        "model": model.script(otherwise=answer).handle,
        "checks": [{"on": "output", "rubric": "Kind.", "name": "kind"}],
    }
    cases = [{"name": name, "steps": [{"say": "Hi", "expect": {"rubric": name}}]} for name in ("kind", "In French.")]
    (file := tmp_path / "suite.yaml").write_text(json.dumps({"agent": agent, "cases": cases}))
    done = run_cli(server, "eval", str(file))
    assert (done.returncode, done.stdout.count("to meet the rubric"), "It is in English." in done.stdout) == (
        1,
        1,
        True,
    )
