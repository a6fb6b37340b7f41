"""What agents have used and cost, and finding the runs that failed."""

import csv
import json
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import letta_client
import pytest

from perdure.domain.runs.steps import Usage
from perdure.llm.endpoints import Endpoints
from perdure.llm.prices import Prices
from perdure.settings import Settings
from perdure.store.db.migrations.versions import v10_old_rows
from perdure.testing import Call, Fault
from tests.support.helpers import eventually, run_cli, said, sql
from tests.support.migrations import migrate_again

PRICED = {"provider": "anthropic"}  # The shared server has a price for these, of $3 in and $15 out.


def report(http, **query):
    return http.get("/usage", params=query).raise_for_status().json()


def steps_of(http, *agent_ids):
    return [step for each in agent_ids for step in http.get("/steps/", params={"agent_id": each}).json()]


def fail_once(agent):
    agent.script.add(Fault(401, "The key is wrong."))
    with pytest.raises(letta_client.APIStatusError):
        agent.send()


def now():
    return datetime.now(UTC).isoformat()


def test_a_total_has_summaries_and_passes_and_outlives_its_agent(make_agent, letta, http):
    tag = str(uuid4())
    agent = make_agent(**PRICED, tags=[tag], enable_sleeptime=True, compaction_settings={"warn": False})
    agent.use("conversation_search", query="tea")
    fail_once(agent)
    letta.agents.messages.compact(agent.id, compaction_settings={"mode": "all"})
    eventually(lambda: "completed" in http.get(f"/agents/{agent.id}/passes").text)
    steps = steps_of(http, agent.id, helper_id := agent.state.managed_group.agent_ids[0])
    assert {(step["agent_id"], step["kind"]) for step in steps} >= {(agent.id, "summary"), (helper_id, "reply")}
    (total,) = report(http, agent_id=agent.id)
    assert total == {
        "group": None,
        "runs": 3,
        "failed_runs": 1,
        **{f"checks_{verdict}": 0 for verdict in ("passed", "retried", "blocked", "failed")},
        "prompt_tokens": sum(step["prompt_tokens"] for step in steps),
        "cached_tokens": sum(step["cached_input_tokens"] for step in steps),
        "completion_tokens": sum(step["completion_tokens"] for step in steps),
        "cost": pytest.approx(sum(step["cost"] for step in steps)),
        "known_cost": pytest.approx(sum(step["cost"] for step in steps)),
        "unpriced_tokens": 0,
        "unpriced_models": [],
    }
    assert total["cost"] > 0
    assert report(http, agent_id=helper_id) == [total]
    letta.agents.delete(agent.id)
    assert report(http, agent_id=agent.id) == report(http, tag=tag) == [total]


def test_groups_and_periods_and_an_unknown_cost(make_agent, http, server):
    tag = str(uuid4())
    priced, unpriced = make_agent(**PRICED, tags=[tag]), make_agent(tags=[tag])
    priced.send()
    between = now()
    unpriced.send()
    unpriced.send()
    by_agent = {row["group"]: row for row in report(http, tag=tag, group_by="agent")}
    assert (by_agent[priced.id]["runs"], by_agent[unpriced.id]["runs"]) == (1, 2)
    assert (by_agent[priced.id]["cost"] > 0, by_agent[unpriced.id]["cost"]) == (True, None)
    assert {row["group"] for row in report(http, tag=tag, group_by="model")} == {
        each.script.handle for each in (priced, unpriced)
    }
    assert [(row["group"], row["runs"], row["cost"]) for row in report(http, tag=tag, group_by="day")] == [
        (between[:10], 3, None)
    ]
    (day,), without_price = report(http, tag=tag, group_by="day"), by_agent[unpriced.id]
    assert (day["known_cost"], day["unpriced_models"]) == (by_agent[priced.id]["cost"], [unpriced.script.handle])
    assert day["unpriced_tokens"] == without_price["prompt_tokens"] + without_price["completion_tokens"]
    assert f"${day['known_cost']:.4f} + unknown" in run_cli(server, "usage", "--tag", tag).stdout
    assert report(http, tag=tag, until=between, group_by="agent") == [by_agent[priced.id]]
    assert report(http, tag=tag, since=between, group_by="agent") == [by_agent[unpriced.id]]
    assert "`since` is after `until`" in http.get("/usage", params={"since": now(), "until": "2020-01-01"}).text


def test_a_price_that_is_set_later_applies_to_what_had_none(make_agent, http, server):
    (agent := make_agent(**PRICED)).send()
    (before,) = report(http, agent_id=agent.id)
    sql(server, "UPDATE usage SET cost = NULL WHERE agent_id = %s", agent.id)
    assert report(http, agent_id=agent.id)[0]["cost"] == pytest.approx(before["cost"])


def test_the_migration_counts_an_older_release_s_runs_once(make_agent, http, server):
    agent = make_agent(**PRICED)
    agent.use("conversation_search", query="tea")
    fail_once(agent)
    (before,) = report(http, agent_id=agent.id)
    sql(server, "DELETE FROM usage WHERE agent_id = %s AND failed_runs = 0", agent.id)
    counted = f"boolean GENERATED ALWAYS AS (agent_id <> '{agent.id}') STORED"
    migrate_again(server, v10_old_rows.count_old_runs, ("runs", "counted", counted))
    assert report(http, agent_id=agent.id) == [
        before | dict.fromkeys(("cost", "known_cost"), pytest.approx(before["cost"]))
    ]


def test_the_operator_s_prices_win_and_the_package_knows_the_rest():
    own = {"ollama/*": {"input": 0, "output": 0}, "openai/gpt-4o": {"input": 2, "output": 10, "cached_input": 1}}
    settings = Settings(prices=own | {"openai/gpt-4*": {"input": 99, "output": 99}})
    prices, at = Prices(Endpoints(settings), settings.prices), datetime(2026, 1, 1, tzinfo=UTC)
    used = Usage(prompt_tokens=100_000, cached_tokens=40_000, completion_tokens=10_000)
    assert prices.cost("openai/gpt-4o", used, at) == pytest.approx(0.12 + 0.04 + 0.1)
    assert prices.cost("openai/gpt-5", used, at) == pytest.approx(0.06 * 1.25 + 0.04 * 0.125 + 0.01 * 10)
    assert prices.cost("gemini/gemini-2.5-flash", used, at) > 0
    assert prices.cost("ollama/qwen3", used, at) == 0
    assert [prices.cost(handle, used, at) for handle in ("openai/unheard-of", "gone/gpt-5")] == [None, None]


def test_runs_and_messages_are_found_by_time_tag_and_failed_tool(make_agent, make_tool, letta, http):
    make_tool("def breaks():\n    'Fails.'\n    raise ValueError('No.')")
    agent = make_agent(tags=[tag := str(uuid4())], tools=["breaks"])
    agent.send("Early")
    between = now()
    agent.script.add(Call("breaks"))
    agent.send("Late")
    early, late = (run.id for run in agent.runs())

    def found(**query):
        return [run["id"] for run in http.get("/runs/", params={"tag": tag, **query}).raise_for_status().json()]

    assert (found(), found(since=between), found(until=between)) == ([late, early], [late], [early])
    assert [found(failed_tool=name) for name in ("breaks", "*", "memory_insert")] == [[late], [late], []]
    assert said(agent.history(extra_query={"since": between}), "user") == ["Late"]
    assert said(agent.history(extra_query={"until": between}), "user") == ["Early"]


def test_the_commands_say_what_it_cost_and_what_broke(make_agent, server):
    agent = make_agent(tags=[tag := str(uuid4())])
    agent.send()
    fail_once(agent)
    table = run_cli(server, "usage", "--tag", tag, "--since", "30d")
    assert table.stdout.splitlines()[1].split()[:3] == ["all", "2", "1"]
    assert table.stdout.split()[-1] == "unknown"
    assert f"No price is known for {agent.script.handle}" in table.stderr
    (row,) = csv.DictReader(
        run_cli(server, "usage", "--agent", agent.id, "--group-by", "agent", "--csv").stdout.split()
    )
    assert (row["group"], row["runs"], row["cost"]) == (agent.id, "2", "")
    (line,) = run_cli(server, "runs", "list", "--failed", "--since", "12h", "--tag", tag).stdout.splitlines()[1:]
    assert agent.runs()[1].id in line
    assert "The key is wrong." in line
    tomorrow = f"{datetime.now(UTC) + timedelta(days=1):%Y-%m-%d}"
    assert json.loads(run_cli(server, "runs", "list", "--since", tomorrow, "--json").stdout) == []
    assert "12h" in run_cli(server, "runs", "list", "--since", "lately").stderr
