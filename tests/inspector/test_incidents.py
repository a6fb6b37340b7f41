"""Handling an incident in the inspector, with no terminal."""

import re
import threading
from uuid import uuid4

import pytest
from playwright.sync_api import expect

from perdure.testing import Answer, Call, Fault
from tests.inspector.steps import REMEMBER, confirm, press, say, tab, text_file
from tests.support.helpers import eventually, prepared

GATE = [{"type": "requires_approval", "tool_name": REMEMBER.name}]


def apply(http, name, agent, rollout=1, **fields):
    body = {"agent": {"model": agent.script.handle, **fields}, "rollout": rollout}
    http.put(f"/templates/{name}", json=body).raise_for_status()


def test_a_stuck_canary_says_so_and_is_widened_promoted_paused_and_rolled_back(page, make_agent, http):
    down, name = make_agent(otherwise=Fault(529, "Overloaded.")), f"t{uuid4().hex}"
    apply(http, name, down, system="One.")
    apply(http, name, down, system="Two.", rollout=0.99)
    members = [http.post("/agents/", json={"template": name}).json() for _ in range(3)]
    canary = next(each["id"] for each in members if each["template_version"] == 2)
    http.post(f"/agents/{canary}/messages/async", json={"input": "Hi"}).raise_for_status()
    eventually(lambda: http.get(f"/templates/{name}/comparison").json()[1]["waiting_runs"])
    page.goto("/")
    card = page.locator(".template", has_text=name)
    expect(card.locator(".waits")).to_contain_text(re.compile("v2 has 1 run waiting for its provider.*Overloaded"))
    expect(page.locator(".attention")).to_contain_text("for a provider")
    http.post(f"/agents/{canary}/messages/cancel", json={}).raise_for_status()
    for button, field, badges in (
        ("Widen", "50", ["v1", "v2 for 50%"]),
        ("Promote", None, ["v2"]),
        ("Pause", None, ["v2", "paused"]),
    ):
        card.get_by_role("button", name=button).click()
        if field:
            page.get_by_label("Per cent").fill(field)
            press(page, "Set the share")
        expect(card.locator("header .badge")).to_have_text(badges)
    card.get_by_role("button", name="Roll back").click()
    with page.expect_event("dialog") as asked:
        press(page, "Version 1")
    assert "all 3 agents" in asked.value.message
    expect(card.locator("header .badge")).to_have_text(["v1", "paused"])
    card.get_by_text("Budget and checks").click()
    card.get_by_role("button", name="Edit checks").click()
    page.get_by_label("As JSON").fill('[{"on": "output", "rubric": "It is kind."}]')
    press(page, "Set the checks")
    expect(card.locator(".badge")).to_have_text(["v3", "paused", "output: rubric"])
    card.get_by_text("Who has changed it").click()
    expect(card.locator("td", has_text="rollback")).to_be_visible()


def test_the_first_page_retries_failures_raises_a_limit_and_resumes_an_agent(page, make_agent, http):
    failing, paused = make_agent(Fault(402, "No credit.")), make_agent(name=str(uuid4()))
    spender = make_agent(
        provider="anthropic", name=str(uuid4()), extra_body={"budget": {"per_day": 0.000001, "on_limit": "wait"}}
    )
    failing.enqueue()
    spender.send()
    spender.enqueue()
    paused.pause()
    reason = eventually(lambda: failing.runs()[0].stop_reason).replace("_", " ")
    page.goto("/")
    with page.expect_event("dialog") as asked:
        page.locator(".attention details", has_text=f": {reason}").get_by_role("button", name="Retry all").click()
    assert re.match(r"Retry \d+ runs?\?", asked.value.message)
    page.locator(".item", has_text=spender.state.name).get_by_role("button", name="Raise the limit").click()
    page.get_by_label("Dollars a day").fill("5")
    press(page, "Set the budget")
    page.locator(".item", has_text=paused.state.name).get_by_role("button", name="Resume").click()
    eventually(lambda: [run.status for run in (*failing.runs(), *spender.runs())] == ["failed", *["completed"] * 3])
    assert http.get(f"/agents/{paused.id}").json()["paused"] is False


def test_the_chat_stops_the_running_turn_behind_a_long_queue_and_deals_with_what_waits(page, make_agent):
    agent = make_agent(Answer(wait=threading.Event()))
    running = agent.enqueue("Work")
    eventually(lambda: agent.requests)
    agent.pause()
    queued = [agent.post(f"Note {number}", audience="customer") for number in range(52)]
    page.goto(f"/#/{agent.id}")
    press(page, "Stop")
    expect(page.locator(".note").first).to_have_text("This run was stopped.")
    page.get_by_role("button", name="Answer in its place").first.click()
    page.get_by_label("Your answer").fill("We are on it.")
    page.get_by_label("Your name").fill("Ada")
    press(page, "Answer")
    expect(page.locator(".bubble.assistant + .seen")).to_have_text("The customer sees this")
    expect(page.locator(".queued").first).to_have_text("Note 1")
    page.get_by_role("button", name="Cancel", exact=True).first.click()
    expect(page.locator(".note").nth(1)).to_contain_text("A queued message of")
    ended = {run.id: run.status for run in agent.runs() if run.completed_at}
    assert ended == {running.id: "cancelled", queued[0].id: "completed", queued[1].id: "cancelled"}


def test_the_chat_steers_retries_and_shows_only_the_edits_that_were_made(page, make_agent):
    wrong = Call("memory_replace", {"label": "human", "old_string": "Bob", "new_string": "Never"})
    rewrite, release = Call("memory_rethink", {"label": "human", "new_memory": "Likes tea"}), threading.Event()
    agent = make_agent(
        wrong, rewrite, Answer("Hm.", wait=release), Fault(401, "Wrong key."), "Done.", tools=[rewrite.name]
    )
    page.goto(f"/#/{agent.id}")
    say(page, "Go")
    expect(page.locator(".edit .removed, .edit .added")).to_have_text(["-Name: Ada", "+Likes tea"])
    page.get_by_label("While it works").select_option("steer")
    say(page, "Quince")
    expect(page.locator(".queued")).to_have_text("Quince")
    release.set()
    press(page, "Retry")
    expect(page.locator(".bubble").last).to_have_text("Done.")
    assert agent.runs()[1].merged_into == agent.runs()[0].id
    agent.erase("messages", next(each.id for each in agent.history() if getattr(each, "content", "") == "Quince"))
    press(page, "Pause")
    expect(page.locator(".log")).not_to_contain_text("Quince")
    tab(page, "Runs")
    page.locator(".panel summary", has_text="llm api error").last.click()
    expect(page.locator(".step .row.wrap .badge")).to_have_text(["memory_replace: error", "memory_rethink: success"])


def test_a_card_that_moves_while_it_has_the_focus_still_takes_a_key(page, make_agent):
    (agent := make_agent(REMEMBER, tool_rules=GATE)).send()
    page.goto(f"/#/{agent.id}")
    (approve := page.get_by_role("button", name="Approve")).focus()
    page.evaluate("setInterval(() => dispatchEvent(new Event('card-gone')), 50)")
    expect(approve).to_be_disabled()
    page.keyboard.press("Enter")
    expect(page.locator(".bubble").last).to_have_text("OK.")


def test_a_card_that_slides_under_the_pointer_takes_no_click(page, make_agent, http):
    (agent := make_agent(Answer(calls=[REMEMBER, REMEMBER]), tool_rules=GATE)).send()
    page.goto(f"/#/{agent.id}")
    page.get_by_role("button", name="Approve").first.click()
    page.evaluate(
        """async () => {
          while (document.querySelectorAll(".approval").length > 1) await new Promise(requestAnimationFrame);
          document.querySelector(".approval .primary").dispatchEvent(new MouseEvent("click", { detail: 1 }));
        }"""
    )
    expect(page.locator(".approval")).to_contain_text("expires")
    assert "1 waiting call?" in confirm(page, "Cancel run")
    expect(page.locator(".approval")).to_have_count(0)
    decided = http.get("/approvals/", params={"agent_id": agent.id, "status": "any"}).json()
    assert [each["status"] for each in decided] == ["approved", "cancelled"]


def test_a_shared_folder_asks_first_and_a_skill_keeps_its_encoding(page, make_agent, letta):
    folder = letta.folders.create(name=str(uuid4()))
    agent, _ = (make_agent(folder_ids=[folder.id]) for _ in range(2))
    page.goto(f"/#/{agent.id}/files")
    for text, lines in (("One", "1 lines"), ("One\nTwo", "2 lines")):
        with page.expect_event("dialog") as asked:
            page.locator(".panel input[type=file]").set_input_files(text_file("a.txt", text))
        assert "1 other agent" in asked.value.message
        expect(page.locator(".panel summary")).to_have_text([f"a.txt{lines}"])
    page.get_by_text("a.txt").click()
    press(page, "Remove")
    expect(page.get_by_text("This folder is empty.")).to_be_visible()
    tab(page, "Skills")
    skill = "---\nname: tea\ndescription: L'été était très chaud à Genève\n---".encode("cp1252")
    page.locator(".panel input[type=file]").set_input_files(
        {"name": "SKILL.md", "mimeType": "text/plain", "buffer": skill}
    )
    expect(page.locator(".panel summary")).to_contain_text("très chaud à Genève")
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.locator(".panel summary .grow").bounding_box()["width"] > 100
    page.locator(".panel summary").click()
    assert "deleted with its 1 version" in confirm(page, "Remove")


@pytest.mark.parametrize(("width", "scheme"), [(1400, "light"), (390, "dark")])
def test_axe_finds_nothing_serious_and_nothing_is_too_wide(page, make_agent, width, scheme):
    axe = (prepared("axe") / "node_modules/axe-core/axe.min.js").read_text()
    agent = make_agent("Hello.", Fault(401, "Wrong key."), REMEMBER, tool_rules=GATE)
    agent.tell("Ada", "lives in", "Lisbon")
    for _ in range(4):
        agent.post(audience="customer")
    eventually(lambda: agent.runs()[2].completed_at)
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(color_scheme=scheme)
    page.goto("/")
    page.evaluate(axe)
    views = ("chat", "blocks", "search", "facts", "files", "skills", "runs", "rules", "schedules", "settings")
    for place in ("overview", "approvals", "audit", *(f"{agent.id}/{view}" for view in views)):
        page.evaluate("place => (location.hash = `#/${place}`)", place)
        expect(page.get_by_text("Loading…")).to_have_count(0)
        found = page.evaluate("axe.run({ resultTypes: ['violations'] })")["violations"]
        serious = [
            (each["id"], each["nodes"][0]["html"]) for each in found if each["impact"] in ("serious", "critical")
        ]
        assert (place, serious, page.evaluate("document.documentElement.scrollWidth")) == (place, [], width)
