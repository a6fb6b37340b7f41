"""Handling an incident from the keyboard alone."""

import threading
from uuid import uuid4

from playwright.sync_api import expect

from perdure.testing import Answer, Fault
from tests.inspector.steps import REMEMBER
from tests.support.helpers import eventually

MOST_TABS = 300
WAY_TO = """target => {
  const from = document.activeElement;
  if (from === target) return null;
  return from.compareDocumentPosition(target) & Node.DOCUMENT_POSITION_PRECEDING ? "Shift+Tab" : "Tab";
}"""
NO_POLLING = """
  const soon = setTimeout;
  window.setTimeout = (action, delay) => (delay >= 10000 ? 0 : soon(action, delay));
"""


def use(target, key="Enter"):
    """Goes there by Tab or Shift+Tab, from a focus that has not been lost, and presses a key."""
    expect(target).to_be_enabled()
    expect(target.page.locator("#app :focus")).to_be_visible()
    element = target.element_handle()
    for _ in range(MOST_TABS):
        if not (way := element.evaluate(WAY_TO)):
            return target.page.keyboard.press(key)
        target.page.keyboard.press(way)
    raise AssertionError(f"Tab does not reach {target}.")


def button(within, name):
    return within.get_by_role("button", name=name, exact=True).first


def test_an_incident_is_handled_with_keys_and_only_the_feed_tells_of_changes(page, make_agent, http):
    gate, release = {"type": "requires_approval", "tool_name": REMEMBER.name}, threading.Event()
    steps = (Answer(calls=[REMEMBER, REMEMBER]), Answer("Hm.", wait=release), Fault(401, "Wrong key."), "Done.")
    agent, name = make_agent(*steps, name=str(uuid4()), tool_rules=[gate]), f"t{uuid4().hex}"
    for system in ("One.", "Two."):
        http.put(f"/templates/{name}", json={"agent": {"model": agent.script.handle, "system": system}})
    page.add_init_script(NO_POLLING)
    page.goto("/#/overview")
    expect(template := page.locator(".template", has_text=name)).to_be_visible()
    page.keyboard.press("Tab")
    use(button(page, "Skip to the page"))
    expect(page.locator("main")).to_be_focused()

    use(button(template, "Pause"), "Space")
    expect(button(template, "Resume")).to_be_focused()
    use(button(template, "Roll back"))
    use(button(page, "Version 1"), "Escape")
    expect(button(template, "Roll back")).to_be_focused()
    page.keyboard.press("Enter")
    use(button(page, "Version 1"))
    expect(template.locator("header .badge")).to_have_text(["v1", "paused"])
    expect(button(template, "Roll back")).to_be_focused()

    page.set_viewport_size({"width": 390, "height": 800})
    use(page.get_by_role("link", name="All agents"))
    use(page.get_by_role("link", name=agent.state.name))
    expect(page.locator("h1")).to_have_text(agent.state.name)
    use(button(page, "Skip to the end of the chat"))
    expect(message := page.get_by_label("Message")).to_be_focused()
    agent.enqueue("Go")
    expect(cards := page.locator(".approval")).to_have_count(2)
    use(button(page, "Approve"))
    expect(cards).to_have_count(1)
    expect(cards).to_be_focused()
    use(button(page, "Approve"))
    eventually(lambda: len(agent.requests) == 2)
    use(page.get_by_label("While it works"), "ArrowDown")
    use(message, "x")
    page.keyboard.press("Enter")
    expect(page.locator(".queued")).to_have_text("x")
    release.set()
    use(button(page, "Retry"))
    expect(page.locator(".bubble").last).to_have_text("Done.")

    use(page.get_by_label("Conversation"), "ArrowDown")
    expect(message).to_have_count(0)
    expect(page.get_by_label("Conversation")).to_be_focused()
    use(page.get_by_role("link", name="Runs"))
    use(page.locator(".panel summary", has_text="requires approval"), "Space")
    use(button(page, "Prompt"))
    use(button(page, "Close"))
    expect(button(page, "Prompt")).to_be_focused()
