"""Budgets in dollars. Each call here costs a dollar, and a thousand embedded tokens do too."""

import json

import httpx2
import pytest

from perdure.testing import Answer, Call, Server
from tests.support.helpers import NO_ANTHROPIC, QUICK, eventually, outcome, prose, run_cli, sql, wait_kinds
from tests.support.services import Receiver
from tests.support.tenants import keys

PRICES = {"openai-proxy/*": {"input": 1000, "output": 0}, "openai/paid-embedding-256": {"input": 1000, "output": 0}}


def paid(text="", *calls):
    return Answer(text, calls, prompt_tokens=1000)


def work(request):
    return paid("", Call("memory_insert", {"label": "human", "new_string": f"Line {len(request.turns)}"}))


@pytest.fixture(scope="module")
def operator():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def server(model, operator):
    settings = {
        "PERDURE_PRICES": json.dumps(PRICES),
        "PERDURE_BUDGET_WEBHOOK_URL": operator.url,
        "PERDURE_PRIVATE_HOSTS": "127.0.0.1",
        "PERDURE_INDEX_SECONDS": "0.3",
    }
    with Server(model, QUICK | NO_ANTHROPIC | settings) as server:
        yield server


def cost(http, run):
    return http.get(f"/runs/{run.id}").json()["cost"]


def test_a_run_fails_at_its_limit_after_one_warning_and_a_retry_goes_on_once_that_is_raised(
    make_agent, http, operator, server
):
    agent = make_agent(otherwise=work, extra_body={"budget": {"per_run": 4.5}})
    report = outcome(http, run := agent.post())
    assert (report["status"], "`per_run` budget of $4.5" in report["error"], cost(http, run)) == ("failed", True, 5)
    (warning,) = operator.await_bodies(1)
    assert [warning[name] for name in ("type", "run_id", "limit", "spent")] == ["budget_warning", run.id, 4.5, 4]
    assert 'budget_warnings_total{owner="agent",period="per_run"} 1.0' in httpx2.get(f"{server.url}/metrics").text
    agent.update(extra_body={"budget": {"per_run": 7}})
    outcome(http, http.post(f"/runs/{run.id}/retry").json()["id"])
    assert [each.cost for each in agent.runs()] == [5, 2]


@pytest.mark.parametrize("owner", ["agent", "template", "tenant"])
def test_a_run_that_waits_goes_on_when_its_limit_is_raised(model, letta, http, owner, server):
    script = model.script(work, work, paid("Done."))
    fields = {"model": script.handle, "memory_blocks": [{"label": "human", "value": ""}]}
    http.put(f"/templates/{owner}", json={"agent": fields}).raise_for_status()
    agent = letta.agents.create(extra_body={"template": owner})

    def set_to(budget):
        if owner == "agent":
            return http.patch(f"/agents/{agent.id}", json={"budget": budget})
        return (
            http.put("/budget", json=budget)
            if owner == "tenant"
            else http.put(f"/templates/{owner}", json={"agent": fields | {"budget": budget}})
        )

    set_to({"per_run": 1, "on_limit": "wait"}).raise_for_status()
    run = letta.agents.messages.create_async(agent.id, input="Go.")
    for spent in (1, 2):
        eventually(lambda spent=spent: wait_kinds(http, run) == ["budget"] and cost(http, run) == spent)
        set_to({"per_run": 2, "on_limit": "wait"} if spent == 1 else {}).raise_for_status()
    assert (outcome(http, run)["text"], len(script.requests)) == ("Done.", 3)


def test_a_day_s_limit_counts_what_came_before_it_and_ends_with_the_day(make_agent, http, server):
    agent = make_agent(otherwise=paid("OK."))
    agent.send()
    assert "wait" in run_cli(server, "budget", "--agent", agent.id, "--per-day", "1", "--on-limit", "wait").stdout
    run = agent.post()
    (wait,) = eventually(lambda: [w for w in http.get(f"/runs/{run.id}").json()["waits"] if w["kind"] == "budget"])
    assert "T00:00:00" in wait["due_at"]
    sql(server, "UPDATE daily_costs SET day = day - 1 WHERE agent_id = %s", agent.id)
    sql(server, "UPDATE waits SET due_at = now() WHERE agent_id = %s", agent.id)
    assert outcome(http, run)["text"] == "OK."


def test_a_task_spends_the_budget_of_the_run_that_gave_it(make_agent, http):
    def search(request):
        return paid("", Call("conversation_search", {"query": f"tea {len(request.turns)}"}))

    agent = make_agent(
        paid("", Call("delegate", {"task": "Search"})),
        otherwise=search,
        tools=["delegate"],
        extra_body={"budget": {"per_run": 3}},
    )
    assert outcome(http, run := agent.post())["status"] == "failed"
    assert (cost(http, run), len(agent.requests)) == (3, 3)


def test_summaries_passes_and_embeddings_are_part_of_a_run_s_cost(make_agent, model, http, letta):
    helper = model.script(otherwise=paid("", Call("memory_finish_edits")))
    sleeper = make_agent(
        paid("OK."), enable_sleeptime=True, extra_body={"sleeptime": {"frequency": 1, "model": helper.handle}}
    )
    run = sleeper.post()
    eventually(lambda: cost(http, run) == 2)
    forgetful = make_agent(otherwise=paid("OK."), summary=paid("A summary."), context_window_limit=5000)
    runs = [forgetful.post(prose(700)) for _ in range(6)]
    outcome(http, runs[-1])
    of_steps = [step.cost for run in runs for step in letta.runs.steps.list(run.id)]
    assert (len(of_steps), sum(cost(http, run) for run in runs)) == (6 + 1, pytest.approx(sum(of_steps)))
    embedded = make_agent(paid("OK."), embedding="openai/paid-embedding-256")
    run = embedded.post(prose(500))
    eventually(lambda: 1.5 < cost(http, run) < 1.51)


def test_a_budget_needs_a_price_and_says_how_to_give_one(make_agent, model, http):
    unpriced, budget = model.script(provider="openai").handle, {"budget": {"per_day": 5}}
    agent, free = make_agent(extra_body=budget), make_agent(provider="openai")
    answers = [
        http.post("/agents/", json={"model": unpriced, **budget}),
        http.put("/templates/unpriced", json={"agent": {"model": unpriced, **budget}}),
        http.patch(f"/agents/{free.id}", json=budget),
        http.patch(f"/agents/{agent.id}", json={"model": unpriced}),
        http.put("/budget", json=budget["budget"]),
        http.post(f"/agents/{agent.id}/messages", json={"input": "Hi", "override_model": unpriced}),
    ]
    assert [(each.status_code, "PERDURE_PRICES" in each.text) for each in answers] == [(400, True)] * 6
    outcome(http, run := free.post())
    assert cost(http, run) is None


@pytest.mark.parametrize(
    "budget",
    [
        {"per_run": 0},
        {"per_day": "5"},
        {"per_run": True},
        {"per_week": 1},
        {"on_limit": "wait"},
        {"per_run": 1, "on_limit": "stop"},
    ],
)
def test_a_bad_budget_is_refused_by_name(make_agent, http, budget):
    answer = http.patch(f"/agents/{make_agent().id}", json={"budget": budget})
    assert (answer.status_code, [*budget][-1] in answer.text) == (422, True)


def test_a_talk_key_has_its_own_budget_and_steers_and_interrupts_only_its_own_turns(model, server):
    """Last, since it gives the server keys."""
    full = json.loads(keys(server, "create", "--json").stdout)["key"]
    eventually(lambda: httpx2.get(f"{server.url}/v1/agents/").status_code == 401)

    def call(key, method, path, **body):
        headers = {"authorization": f"Bearer {key}"}
        return (
            httpx2.request(method, f"{server.url}/v1{path}", json=body or None, headers=headers, timeout=60)
            .raise_for_status()
            .json()
        )

    agent = call(full, "POST", "/agents/", model=model.script(otherwise=paid("OK.")).handle)["id"]
    ada, bob = (
        call(
            full,
            "POST",
            "/keys/",
            access="talk",
            agent_id=agent,
            sender=name,
            budget={"per_day": 1, "on_limit": "wait"},
        )
        for name in ("ada", "bob")
    )

    def send(key, **fields):
        return call(key["key"], "POST", f"/agents/{agent}/messages/async", input="Hi", **fields)["id"]

    def state(run):
        return call(full, "GET", f"/runs/{run}")

    first, parked = send(ada), send(ada)
    eventually(lambda: [wait["kind"] for wait in state(parked)["waits"]] == ["budget"])
    others = [send(bob, if_busy="steer"), send(bob, if_busy="interrupt")]
    assert state(parked)["status"] == "running"
    own = send(ada, if_busy="interrupt")
    assert state(parked)["status"] == "cancelled"
    for key in (ada, bob):
        call(full, "PATCH", f"/keys/{key['id']}", budget={"per_day": 5})
    eventually(lambda: state(others[-1])["completed_at"])
    assert [(state(run)["merged_into"], state(run)["cost"]) for run in (first, own, *others)] == [(None, 1)] * 4
    assert call(ada["key"], "GET", f"/runs/{own}")["cost"] is None
