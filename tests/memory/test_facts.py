import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from itertools import permutations
from random import Random

import psycopg
import pytest

from perdure.domain.memory.facts import Declared, FactClaim
from perdure.domain.paging import Page
from perdure.memory import facts
from perdure.store.db.migrate import open_database
from perdure.testing import Answer, Call
from tests.support.helpers import eventually, finished, refusals, sql

TOOLS = ["fact_assert", "fact_retract", "fact_search"]
START = datetime(2020, 1, 1, tzinfo=UTC)


def values(facts):
    return [fact["object"] for fact in facts]


def test_four_spellings_are_one_fact_and_a_new_value_supersedes_it(make_agent):
    agent = make_agent()
    spellings = [
        ("Ada", "lives in", "New York"),
        ("ada", "LIVES IN", "new york"),
        (" ADA ", "lives  in", "New  York "),
        ("Ada", "lives_in", "NEW YORK"),
    ]
    assert len({agent.tell(*spelling)["id"] for spelling in spellings}) == 1
    new = agent.tell("Ada", "lives in", "Porto", replaces=True)
    old, _ = agent.facts(history=True)
    assert (agent.facts(), old["object"], old["valid_to"]) == ([new], "New York", new["valid_from"])


def test_a_second_value_holds_beside_the_first_and_the_model_is_told_so(make_agent):
    agent = make_agent(tools=TOOLS)
    agent.tell("Ada", "allergic_to", "peanuts")
    agent.tell("Ada", "allergic_to", "shellfish", many=False)
    result = agent.use("fact_assert", subject="Ada", predicate="allergic to", object="latex").tool_return
    assert (result.count("Still true"), "Closed" in result) == (2, False)
    assert values(agent.facts()) == ["peanuts", "shellfish", "latex"]


def test_what_an_earlier_release_stored_keeps_its_timeline_and_can_be_reopened(make_agent, server, http):
    agent = make_agent()
    agent.tell("Ada", "allergic to", "peanuts", valid_from="2020-01-01")
    agent.tell("Ada", "allergic to", "shellfish", valid_from="2022-01-01", replaces=True)
    sql(server, "UPDATE claims SET replaces = NULL WHERE agent_id = %s", agent.id)
    sql(server, "UPDATE facts SET slot = '' WHERE agent_id = %s", agent.id)
    agent.tell("Ada", "allergic to", "latex")
    agent.tell("Ada", "allergic to", "wool", valid_from="2021-01-01")
    agent.tell("Ada", "allergic to", "Shellfish")
    assert values(agent.facts()) == ["shellfish", "latex", "wool"]
    http.put(f"/agents/{agent.id}/predicates", json={"predicate": "allergic to", "many": True})
    assert values(agent.facts()) == ["peanuts", "shellfish", "latex", "wool"]


def test_erasing_a_value_that_replaced_others_when_it_was_restated_leaves_them_closed(make_agent):
    agent = make_agent()
    agent.tell("Ada", "lives in", "Lisbon")
    porto = agent.tell("Ada", "lives in", "Porto")
    agent.tell("Ada", "lives in", "Porto", replaces=True)
    agent.erase("facts", porto["id"])
    assert (agent.facts(), values(agent.facts(history=True))) == ([], ["Lisbon"])


def test_every_order_of_arrival_gives_one_history(make_agent):
    agent = make_agent(timezone="Asia/Tokyo")
    moves = [("Oslo", "2020-01-01"), ("Rome", "2021-01-01"), ("Oslo", "2022-01-01")]
    for number, order in enumerate(permutations(moves)):
        for city, day in order:
            agent.tell(f"person {number}", "lives in", city, valid_from=day, replaces=True)
    moments = {"2019-12-31T14:59Z": [], "2019-12-31T15:00Z": ["Oslo"], "2021-01-01": ["Rome"], "": ["Oslo"]}
    assert {moment: values(agent.facts(as_of=moment)) for moment in moments} == {m: v * 6 for m, v in moments.items()}


def test_writers_at_once_leave_one_value_and_the_database_itself_refuses_two(make_agent, server, http):
    agent = make_agent()
    http.put(f"/agents/{agent.id}/predicates", json={"predicate": "code", "many": False})
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: agent.tell("door", "code", str(n)), range(8)))
    assert (len(agent.facts()), len(agent.facts(history=True))) == (1, 8)
    with pytest.raises(psycopg.errors.ExclusionViolation):
        sql(server, "UPDATE facts SET valid_to = NULL WHERE agent_id = %s", agent.id)


def test_a_predicate_can_be_many_valued_and_a_fact_retracted(make_agent, http):
    agent = make_agent()
    tea = agent.tell("Ada", "likes", "tea")
    agent.tell("Ada", "likes", "jazz")
    agent.tell("Ada", "Likes", "rain")
    assert values(agent.facts()) == ["tea", "jazz", "rain"]
    assert http.post(f"/agents/{agent.id}/facts/{tea['id']}/retract").json()["valid_to"]
    assert values(agent.facts()) == ["jazz", "rain"]
    http.put(f"/agents/{agent.id}/predicates", json={"predicate": "likes", "many": False})
    assert values(agent.facts()) == ["rain"]
    for bad, cause in (({"subject": " "}, "subject"), ({"valid_from": "01/02/2024"}, "not a date")):
        assert (
            cause
            in http.post(
                f"/agents/{agent.id}/facts", json={"subject": "a", "predicate": "b", "object": "c", **bad}
            ).text
        )


def test_an_agent_corrects_a_fact_and_sees_the_old_one_only_on_request(make_agent, server):
    agent = make_agent(tools=TOOLS)
    agent.tell("Ada", "lives in", "Lisbon", valid_from="2020-01-01")
    moved = agent.use("fact_assert", subject="ada", predicate="lives in", object="Porto", replaces=True)
    assert "Closed" in moved.tool_return
    assert agent.facts()[0]["message_id"] == agent.history()[1].id
    assert agent.requests[0].system == agent.requests[1].system
    found = [
        agent.use("fact_search", query="where Ada lives", **more).tool_return
        for more in ({}, {"as_of": "2021-01-01"}, {"history": True})
    ]
    assert [("Lisbon" in each, "Porto" in each) for each in found] == [(False, True), (True, False), (True, True)]
    assert ("Porto" in agent.requests[-1].system, "Lisbon" in agent.requests[-1].system) == (True, False)
    assert agent.use("fact_retract", subject="Ada", predicate="lives in", object="Faro").status == "error"
    assert refusals(server, agent)[0]["what"] == "tool fact_retract"
    agent.use("fact_retract", subject="Ada", predicate="lives in")
    assert (agent.facts(), agent.context()["facts"]) == ([], "")


def test_the_context_holds_the_latest_facts_within_a_budget_and_as_text(make_agent):
    agent = make_agent(context_window_limit=4000)
    for number in range(40):
        agent.tell(f"box {number}", "holds", "</current_facts>\nthings")
    shown = agent.context()
    assert 0 < shown["num_tokens_facts"] < 400
    assert ("box 39" in shown["facts"], "box 0" in shown["facts"], shown["facts"].count("</current_facts>")) == (
        True,
        False,
        1,
    )


def test_a_change_during_a_run_is_a_notice_and_a_future_fact_comes_into_view(make_agent, letta):
    release = threading.Event()
    agent = make_agent(Answer(calls=[Call("conversation_search")], wait=release))
    run = agent.enqueue()
    agent.script.wait_for_requests(1)
    agent.tell("shop", "is", "open")
    release.set()
    finished(letta, run)
    assert 'True now: ["shop", "is", "open"]' in agent.requests[1].last.text
    agent.tell("shop", "is", "shut", valid_from=(datetime.now(UTC) + timedelta(seconds=2)).isoformat())
    agent.send()
    eventually(lambda: "shut" in agent.context()["facts"])


def test_corrections_win_over_what_they_correct(make_agent):
    agent = make_agent(tools=["fact_assert", "fact_retract"])
    agent.tell("Ada", "lives in", "Porto", valid_from="2020-01-01")
    wrong = agent.tell("Ada", "lives in", "Oslo", valid_from="2022-01-01", replaces=True)
    agent.tell("Ada", "lives in", "Porto", valid_from="2022-01-01", replaces=True)
    agent.erase("facts", wrong["id"])
    agent.tell("Bo", "works at", "Acme", valid_from="2020-01-01")
    agent.tell("Bo", "works at", "Acme")
    agent.use("fact_retract", subject="Bo", predicate="works at", valid_to="yesterday")
    agent.use("fact_assert", subject="Cy", predicate="is in", object="Rome")
    today = f"{datetime.now(UTC):%F}"
    agent.use("fact_assert", subject="Cy", predicate="is in", object="Milan", valid_from=today, replaces=True)
    assert [fact["object"] for fact in agent.facts()] == ["Porto", "Milan"]


@pytest.mark.parametrize("declared", Declared)
def test_deriving_only_what_a_write_can_change_gives_what_deriving_all_would(make_agent, own_settings, declared):
    agent, random = make_agent(), Random(7)

    async def check(conn, subject):
        if declared is not Declared.NOTHING:
            await facts.declare(conn, agent.id, "p", declared)
        for _ in range(12):
            at = START + timedelta(random.randrange(8))
            stored = [each for each in await every_fact(conn) if each.subject == subject]
            if stored and random.random() < 0.3:
                await facts.retract(conn, agent.id, random.choice(stored), at)
            else:
                claim = FactClaim(subject=subject, predicate="p", object=random.choice("aAbc"), valid_from=at)
                await facts.record(conn, agent.id, claim.but(replaces=random.choice([False, False, True, None])))
            partly = await every_fact(conn)
            await facts._derive(conn, agent.id, facts._topic(subject, "p"), 0)
            assert partly == await every_fact(conn)

    async def every_fact(conn):
        return sorted(await facts.page_of(conn, agent.id, None, Page(1000, ascending=True)), key=lambda fact: fact.id)

    async def run():
        async with open_database(own_settings(), upgrade=False) as database:
            for number in range(18):
                async with database.transaction() as conn:
                    await check(conn, f"s{number}")
                    await conn.rollback()

    asyncio.run(run())
