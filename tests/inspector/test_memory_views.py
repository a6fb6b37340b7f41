"""The inspector's views of an agent's memory, runs and rules."""

from uuid import uuid4

import httpx2
import pytest
from playwright.sync_api import expect

from perdure.testing import Answer, Fault
from tests.inspector.steps import MARKUP, REMEMBER, come_back, press, tab, text_file
from tests.support.helpers import PROVIDERS, ROOT


def test_a_block_keeps_what_was_typed_and_is_merged_compared_and_restored(page, make_agent, letta):
    agent = make_agent()
    make_agent(name="Sharer", memory_blocks=[], block_ids=[agent.block().id])
    page.goto(f"/#/{agent.id}/blocks")
    expect(page.locator(".block a")).to_have_text("Sharer")
    (editor := page.get_by_label("Block human")).fill(MARKUP)
    tab(page, "Facts")
    page.reload()
    tab(page, "Blocks")
    held = []
    page.route(
        "**/blocks/block-*", lambda route: held.append(route) if route.request.method == "PATCH" else route.continue_()
    )
    page.get_by_role("button", name="Save").dblclick()
    editor.fill("Typed during the save")
    (save,) = held
    save.continue_()
    page.unroute("**/blocks/block-*")
    page.get_by_text("History · version 2").click()
    expect(editor).to_have_value("Typed during the save")
    assert agent.block().value == MARKUP
    letta.agents.blocks.update("human", agent_id=agent.id, value="Someone else's", read_only=True)
    come_back(page)
    expect(page.locator(".block > .diff .added")).to_have_text("+Someone else's")
    expect(page.locator(".block .warn")).to_have_text("read-only for this agent")
    with page.expect_event("dialog"):
        press(page, "Overwrite")
    page.get_by_text("History · version 4").wait_for()
    page.get_by_text("v1", exact=True).click()
    press(page, "Restore this version")
    expect(editor).to_have_value("Name: Ada")


def test_a_restore_is_refused_after_a_change_that_it_has_not_seen(make_agent, http):
    block = make_agent().block()
    http.patch(f"/blocks/{block.id}", json={"value": "New"})
    assert http.post(f"/blocks/{block.id}/restore", json={"version": 1, "if_version": 1}).status_code == 409


def test_memory_is_searched_and_facts_and_files_are_shown_on_a_narrow_screen(page, make_agent, letta):
    agent = make_agent()
    agent.import_history([{"role": "user", "content": f"Quince {number} {MARKUP}"} for number in range(45)])
    letta.agents.passages.create(agent.id, text="A note on quince.", tags=[MARKUP])
    for value, day in (("Lisbon", "2020-01-01"), (MARKUP, "2024-01-01")):
        agent.tell("Ada", "lives in", value, valid_from=day, replaces=True)
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(f"/#/{agent.id}/search")
    page.get_by_label("Search memory").fill("quince")
    page.keyboard.press("Enter")
    for count in (20, 40):
        expect(page.locator(".panel .text")).to_have_count(count)
        page.locator(".panel").get_by_role("button", name="Show more").click()
    expect(page.locator(".panel .text")).to_have_count(45)
    page.get_by_label("Where").select_option("Archival memory")
    expect(page.locator(".panel .text")).to_have_text(["A note on quince."])
    tab(page, "Facts")
    expect(page.locator(".closed .object, .holds .object")).to_have_text(["Lisbon", MARKUP])
    expect(page.locator(".holds .muted")).to_contain_text("1 Jan 2024")
    page.get_by_label("As of, in UTC").fill("2022-06-01")
    expect(page.locator(".holds .object, .closed")).to_have_text(["Lisbon"])
    assert page.locator(".holds .object").bounding_box()["width"] > 100
    agent.tell("Ada", "lives in", "Porto", valid_from="2025-01-01T18:00:00Z", replaces=True)
    page.get_by_label("As of, in UTC").fill("2025-01-01")
    expect(page.locator(".holds .object")).to_have_text(["Porto"])  # The day's end.
    tab(page, "Files")
    files = [text_file(f"{number}.txt", text) for number, text in enumerate([MARKUP, "", "c", "d"])]
    page.locator(".panel input[type=file]").set_input_files(files)
    expect(page.locator(".refusal")).to_contain_text("1.txt")
    tab(page, "Facts")
    tab(page, "Files")
    expect(page.locator(".refusal")).to_contain_text("1.txt")
    expect(page.get_by_text("1 lines")).to_have_count(3)
    page.get_by_text("0.txt").click()
    expect(page.locator(".panel pre")).to_have_text(MARKUP)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.goto(f"/#/agent-{uuid4()}")
    tab(page, "See all agents")
    expect(page.get_by_label("Search agents")).to_be_visible()


def test_a_past_prompt_is_forked_once_and_a_waiting_run_says_why(page, make_agent, letta):
    agent = make_agent("First.", otherwise=Fault(529, "Overloaded."))
    agent.send(MARKUP)
    agent.enqueue()
    page.goto(f"/#/{agent.id}/runs")
    expect(page.locator(".panel .waits")).to_contain_text("Overloaded.")
    letta.agents.messages.cancel(agent.id)
    assert httpx2.get(page.get_by_text("Open in Temporal").get_attribute("href")).is_success
    (first := page.locator(".panel .line", has_text="end turn")).click()
    first.get_by_role("button", name="Fork").click()
    page.locator("dialog .primary").evaluate("button => [button.click(), button.click()]")
    expect(page.locator("h1")).to_have_text(f"{agent.state.name}-fork")
    expect(page.locator(".bubble")).to_have_text([MARKUP])
    assert len(letta.agents.list(name=f"{agent.state.name}-fork").items) == 1


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_prompt_is_readable_in_each_dialect(page, make_agent, provider):
    (agent := make_agent(Answer(calls=[REMEMBER], reasoning="Hm."), provider=provider)).send(MARKUP)
    page.goto(f"/#/{agent.id}/runs")
    page.locator(".panel summary").click()
    press(page, "Prompt")
    expect(page.locator("dialog .entry")).to_contain_text(["Name: Ada", MARKUP, "memory_insert", "Likes tea"])


def test_the_rules_name_where_the_last_run_ended_and_where_the_next_begins(page, make_agent):
    states = [
        {"name": "open", "tools": [REMEMBER.name], "transitions": [{"tool": REMEMBER.name, "to": "done"}]},
        {"name": "done", "final": True},
    ]
    agent = make_agent(REMEMBER, extra_body={"flow": {"initial": "open", "states": states}})
    page.goto(f"/#/{agent.id}/rules")
    expect(page.locator(".node.current .name")).to_have_text("open")
    agent.send()
    expect(page.locator(".ended .badge, .standing header .badge")).to_have_text(["done", "state: open"])


def test_no_script_writes_markup():
    sources = "".join(path.read_text() for path in (ROOT / "perdure/api/static").glob("*.js"))
    assert "createElement" in sources
    sinks = ("nnerHTML", "outerHTML", "insertAdjacentHTML", "document.write", "eval(")
    assert [sink for sink in sinks if sink in sources] == []
