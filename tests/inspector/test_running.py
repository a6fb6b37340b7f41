"""Running an agent and a fleet from the inspector."""

import json
import re
import threading
from uuid import uuid4

import httpx2
from playwright.sync_api import expect

from perdure.testing import Answer, Fault
from tests.inspector.steps import MARKUP, come_back, confirm, press, say, tab, text_file
from tests.support.helpers import eventually
from tests.support.tenants import keys, own_server


def test_an_agent_is_edited_given_a_skill_and_a_schedule_and_deleted(page, make_agent, model, letta, http):
    agent, other = make_agent(), model.script()
    page.goto(f"/#/{agent.id}/settings")
    page.get_by_label("Instructions").fill("Sell tea.")
    page.get_by_label("Model").fill(other.handle)
    page.get_by_label("fact_assert").check()
    page.get_by_label("memory_replace", exact=True).uncheck()
    agent.update(system="Someone else's.", name="Renamed")
    come_back(page)
    expect(page.locator("h1")).to_have_text("Renamed")
    with page.expect_event("dialog") as asked:
        press(page, "Save")
    assert "changed its instructions" in asked.value.message
    expect(page.locator(".title")).to_contain_text(other.handle)
    tab(page, "Skills")
    page.locator(".panel input[type=file]").set_input_files(
        text_file("SKILL.md", "---\nname: brew\ndescription: How.\n---\nBoil.")
    )
    page.locator(".panel summary").click()
    expect(page.locator(".panel pre")).to_contain_text("Boil.")
    agent.send()
    assert "Sell tea." in other.requests[0].system
    assert sorted(other.requests[0].tools) == ["conversation_search", "fact_assert", "memory_insert", "skill_open"]
    tab(page, "Schedules")
    press(page, "New schedule")
    page.get_by_label("What it is told").fill(MARKUP)
    page.get_by_label("Or by cron").fill("0 9 1 6 *")
    press(page, "Schedule")
    expect(page.locator(".schedule")).to_contain_text(MARKUP)
    assert "this one schedule" in confirm(page, "Delete")
    expect(page.get_by_text("Nothing is scheduled.")).to_be_visible()
    tab(page, "Settings")
    assert re.search(r"2 messages.*1 block and 0 passages", confirm(page, "Delete this agent"))
    expect(page.locator("h1")).to_have_text("Overview")
    assert http.get(f"/agents/{agent.id}").status_code == 404


def test_the_overview_leads_from_a_failure_to_its_prompt_and_promotes_a_canary(page, make_agent, http):
    agent, name = make_agent(Fault(401, cause := f"Wrong key {uuid4()}")), f"t{uuid4().hex}"
    agent.enqueue(MARKUP)
    eventually(lambda: agent.runs()[0].status == "failed")
    for system, rollout in (("One.", 1), ("Two.", 0.1)):
        body = {"agent": {"model": agent.script.handle, "system": system}, "rollout": rollout}
        http.put(f"/templates/{name}", json=body).raise_for_status()
    page.goto("/")
    expect(page.locator(".chart.bad .columns > div").last).to_have_attribute("title", re.compile(r": [1-9]"))
    page.locator(".failure", has_text=cause).get_by_role("button", name="Prompt").click()
    expect(page.locator("dialog .entry").last).to_contain_text(MARKUP)
    press(page, "Close")
    expect((card := page.locator(".template", has_text=name)).locator("tbody td:first-child")).to_have_text(
        ["v1", "v2"]
    )
    card.get_by_role("button", name="Promote").click()
    expect(card.locator(".badge")).to_have_text(["v2"])


def test_the_list_of_agents_keeps_its_place_when_a_late_row_is_chosen(page, model, letta):
    name, handle = str(uuid4()), model.script().handle
    for number in range(35):
        letta.agents.create(name=f"{name} {number}", model=handle)
    page.goto("/")
    page.get_by_label("Search agents").fill(name)
    expect(page.locator(".list strong", has_text=name)).to_have_count(30)
    page.locator(".list").get_by_role("button", name="Show more").click()
    expect(rows := page.locator(".list a")).to_have_count(35)
    rows.last.click()
    expect(page.get_by_label("Message")).to_be_visible()
    expect(rows).to_have_count(35)
    expect(rows.last).to_have_attribute("aria-current", "page")
    expect(rows.last).to_be_in_viewport()


def test_a_file_s_progress_resumes_after_a_cut_network(page, make_agent, model, monkeypatch):
    monkeypatch.setattr(model, "embedding_fault", Fault(500))
    page.goto(f"/#/{make_agent().id}/files")
    page.locator(".panel input[type=file]").set_input_files(text_file("jam.txt", f"Quince {uuid4()}"))
    expect(page.locator(".panel .badge")).to_contain_text("embedding")
    page.context.set_offline(True)
    expect(page.locator(".panel")).to_contain_text("out of date")
    monkeypatch.undo()
    page.context.set_offline(False)
    expect(page.get_by_text("1 lines")).to_be_visible()


def test_a_message_that_was_accepted_stays_sent_through_a_restart(page, model):
    script = model.script(Answer("Half", stall=(release := threading.Event())), otherwise="Whole.")
    with own_server(model) as restarted, page.context.browser.new_page() as own:
        agent = httpx2.post(f"{restarted.url}/v1/agents/", json={"model": script.handle}).json()
        own.goto(f"{restarted.url}/#/{agent['id']}")
        say(own, "Hello")
        eventually(lambda: script.requests)
        expect(own.locator(".working")).to_be_visible()
        restarted.kill(services=False)
        expect(own.locator(".note")).to_contain_text("Trying again")
        release.set()
        restarted.start()
        expect(own.locator(".bubble")).to_have_text(["Hello", "Whole."], timeout=60_000)
        expect(own.get_by_label("Message")).to_have_value("")


def test_a_key_is_asked_for_checked_and_named_and_leaves_nothing_behind(page, model):
    with own_server(model) as locked:
        first, second = (
            json.loads(keys(locked, "create", "--tenant", name, "--json").stdout) for name in ("acme", "beta")
        )
        eventually(lambda: httpx2.get(f"{locked.url}/v1/agents/").status_code == 401)
        agent = {"name": "Of Acme", "model": model.script().handle}
        httpx2.post(f"{locked.url}/v1/agents/", json=agent, headers={"authorization": f"Bearer {first['key']}"})
        with page.context.browser.new_page() as own:

            def enter(key):
                own.get_by_label("API key").fill(key)
                press(own, "Open")

            own.goto(locked.url)
            for key, told in (("wrong", "does not take"), (f"\u201c{first['key']}\u201d", "Remove any quotes")):
                enter(key)
                expect(own.locator(".over")).to_contain_text(told)
            enter(first["key"])
            expect(own.locator(".list strong, .tenant")).to_have_text(["Of Acme", "acme"])
            keys(locked, "revoke", first["id"])
            come_back(own)
            expect(own.locator(".over")).to_contain_text("no longer takes")
            enter(second["key"])
            expect(own.locator(".list strong, .tenant")).to_have_text(["beta"])
            press(own, "Sign out")
            expect(own.get_by_label("API key")).to_be_visible()
