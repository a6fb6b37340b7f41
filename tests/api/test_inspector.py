"""The inspector, in real Chromium."""

import shutil
import threading
from uuid import uuid4

import httpx2
import pytest
from playwright.sync_api import expect, sync_playwright

from perdure.testing import Answer, Call, Fault
from tests.support.helpers import ROOT

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
REMEMBER = Call("memory_insert", {"label": "human", "new_string": "Likes tea"})

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")
expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture
def page(browser, server):
    """After each test: no script failed, nothing came from elsewhere, and no text became an element."""
    page, errors, urls = browser.new_page(base_url=server.url, viewport={"width": 1400, "height": 900}), [], []
    page.on("pageerror", lambda error: errors.append(error.message))
    page.on("request", lambda request: urls.append(request.url))
    yield page
    assert (errors, [url for url in urls if not url.startswith(server.url)], page.locator("b, img[src=x]").count()) == (
        [],
        [],
        0,
    )
    page.close()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def tab(page, name):
    page.get_by_role("link", name=name, exact=True).click()


def test_an_agent_is_created_found_and_talked_to(page, model):
    release, name = threading.Event(), f"{MARKUP} {uuid4()}"
    script = model.script(
        Answer(calls=[REMEMBER], reasoning=f"Hm {MARKUP}"), Answer(f"one two three {MARKUP}", stall=release)
    )
    page.goto("/")
    press(page, "New agent")
    page.get_by_label("Name").fill(name)
    page.get_by_label("Model").fill(script.handle)
    held = []  # The message is sent before the page has heard what was said earlier.
    page.route("**/messages?*", lambda route: held.append(route), times=1)
    press(page, "Create")
    page.get_by_label("Message").fill(MARKUP)
    page.keyboard.press("Enter")
    expect(page.locator(".bubble.assistant")).to_contain_text("one")
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    held[0].continue_()
    release.set()
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    expect(page.locator(".bubble")).to_have_text([MARKUP, f"one two three {MARKUP}"])
    expect(page.locator(".thought")).to_have_text(f"Hm {MARKUP}")
    expect(page.locator(".event.result")).to_contain_text("Likes tea")
    page.get_by_label("Search agents").fill(name[-36:])
    expect(page.locator(".list strong")).to_have_text([name])
    page.locator(".line", has_text="Messages").click()
    expect(page.locator(".panel .entry")).to_have_count(4)
    expect(page.locator(".bar div")).to_have_count(5)


def test_an_approval_is_answered_and_the_rules_are_drawn(page, make_agent):
    rules = [
        {"type": "run_first", "tool_name": "conversation_search"},
        {"type": "requires_approval", "tool_name": REMEMBER.name},
        {"type": "conditional", "tool_name": REMEMBER.name, "child_output_mapping": {MARKUP: "memory_replace"}},
    ]
    agent = make_agent(Call("conversation_search"), REMEMBER, "Saved.", tool_rules=rules)
    agent.send()
    page.goto(f"/#/{agent.id}/rules")
    expect(page.locator(".node.current .name")).to_have_text("conversation_search")
    page.get_by_label("Message").fill("Too early")
    page.keyboard.press("Enter")
    expect(page.locator(".toast")).to_contain_text("waiting for an answer")
    expect(page.get_by_label("Message")).to_have_value("Too early")
    tab(page, "Runs")
    page.locator(".panel summary").click()
    expect(page.locator(".waits")).to_have_text("Waiting for an answer about memory_insert")
    press(page, "Approve")
    expect(page.locator(".bubble.assistant")).to_have_text("Saved.")
    assert agent.block().value.endswith("Likes tea")


def test_an_approval_shows_a_long_number_digit_for_digit(page, make_agent, make_tool):
    make_tool("def refund(order_id: int):\n    'Refunds.'", default_requires_approval=True)
    (agent := make_agent(Call("refund", {"order_id": 1234567890123456789}), tools=["refund"])).send()
    page.goto(f"/#/{agent.id}")
    expect(page.locator(".approval pre")).to_have_text('{\n  "order_id": 1234567890123456789\n}')


def test_a_block_is_edited_compared_and_restored(page, make_agent, letta):
    agent = make_agent()
    make_agent(name="Sharer", memory_blocks=[], block_ids=[agent.block().id])
    page.goto(f"/#/{agent.id}/blocks")
    expect(page.locator(".block a")).to_have_text("Sharer")
    page.get_by_label("Block human").fill(MARKUP)
    press(page, "Save")
    page.get_by_text("History · version 2").click()
    page.get_by_text("v1", exact=True).click()
    expect(page.locator(".diff .added")).to_have_text("+Name: Ada")
    press(page, "Restore this version")
    expect(page.get_by_label("Block human")).to_have_value("Name: Ada")
    letta.blocks.update(agent.block().id, value="Someone else's")
    page.get_by_label("Block human").fill("Mine")
    press(page, "Save")
    expect(page.locator(".toast")).to_contain_text("at version 4, not 3")


def test_memory_is_searched_and_facts_and_files_are_shown_on_a_narrow_screen(page, make_agent, letta):
    agent = make_agent()
    agent.import_history([{"role": "user", "content": text} for text in (f"Quince {MARKUP}", "Medlar")])
    letta.agents.passages.create(agent.id, text="A note on quince.", tags=[MARKUP])
    for value, day in (("Lisbon", "2020-01-01"), (MARKUP, "2024-01-01")):
        agent.tell("Ada", "lives in", value, valid_from=day)
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(f"/#/{agent.id}/search")
    page.get_by_label("Search memory").fill("quince")
    page.keyboard.press("Enter")
    expect(page.locator(".panel .text").first).to_have_text(f"Quince {MARKUP}")
    page.get_by_label("Where").select_option("Archival memory")
    expect(page.locator(".panel .text")).to_have_text(["A note on quince."])
    tab(page, "Facts")
    expect(page.locator(".closed .object, .holds .object")).to_have_text(["Lisbon", MARKUP])
    tab(page, "Files")
    page.locator(".panel input[type=file]").set_input_files(
        {"name": "a.txt", "mimeType": "text/plain", "buffer": MARKUP.encode()}
    )
    page.get_by_text("1 lines").click()
    expect(page.locator(".panel pre")).to_have_text(MARKUP)
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_a_past_prompt_is_shown_and_forked_and_a_waiting_run_says_why(page, make_agent, letta):
    agent = make_agent("First.", provider="anthropic", otherwise=Fault(529, "Overloaded."))
    agent.send(MARKUP)
    agent.enqueue()
    agent.script.wait_for_requests(3)
    page.goto(f"/#/{agent.id}/runs")
    expect(page.locator(".waits")).to_contain_text("Overloaded.")
    assert httpx2.get(page.get_by_text("Open in Temporal").get_attribute("href")).is_success
    letta.agents.messages.cancel(agent.id)
    page.reload()
    page.locator(".panel summary", has_text="end turn").click()
    expect(page.locator(".step")).to_have_count(1)
    press(page, "Prompt")
    expect(page.locator("dialog .entry").last).to_contain_text(MARKUP)
    press(page, "Close")
    press(page, "Fork")
    page.locator("dialog .primary").evaluate("button => [button.click(), button.click()]")
    expect(page.locator("h1")).to_have_text(f"{agent.state.name}-fork")
    assert len(letta.agents.list(name=f"{agent.state.name}-fork").items) == 1
    expect(page.locator(".bubble")).to_have_text([MARKUP])


def test_no_script_writes_markup():
    sources = "".join(path.read_text() for path in (ROOT / "perdure/api/static").glob("*.js"))
    assert "createElement" in sources
    assert [
        sink for sink in ("innerHTML", "outerHTML", "insertAdjacentHTML", "document.write", "eval(") if sink in sources
    ] == []
