"""Talking to an agent in the inspector, and answering its approvals."""

import re
import threading
from uuid import uuid4

from playwright.sync_api import expect

from perdure.testing import Answer, Call, Fault
from tests.inspector.steps import MARKUP, REMEMBER, press, say, tab, text_file
from tests.support.helpers import eventually, said


def test_an_agent_is_created_found_and_talked_to(page, model, letta):
    release, name = threading.Event(), f"{MARKUP} {uuid4()}"
    words = f"one **two** three {MARKUP} [x](javascript:alert(1)) ![y](https://example.com/y.png)"
    script = model.script(Answer(calls=[REMEMBER], reasoning=f"Hm {MARKUP}"), Answer(words, stall=release))
    page.goto("/")
    press(page, "New agent")
    page.get_by_label("Name", exact=True).fill(name)
    page.get_by_label("Model").fill(script.handle)
    page.locator("dialog .primary").evaluate("button => [button.click(), button.click()]")
    say(page, MARKUP)
    expect(page.locator(".bubble.assistant")).to_contain_text("one")
    page.locator(".line", has_text="Messages").click()
    release.set()
    expect(page.locator(".working")).to_have_count(0)
    expect(page.locator(".bubble")).to_have_text([MARKUP, f"one two three {MARKUP} [x](javascript:alert(1)) y"])
    expect(page.locator(".bubble strong, .bubble a")).to_have_text(["two", "y"])
    expect(page.locator(".thought")).to_have_text(f"Hm {MARKUP}")
    expect(page.locator(".edit .added")).to_have_text("+Likes tea")
    expect(page.locator(".panel .entry")).to_have_count(4)  # The open section has followed.
    (agent,) = letta.agents.list(name=name).items
    for wanted in (name[-36:], agent.id):
        page.get_by_label("Search agents").fill(wanted)
        expect(page.locator(".list strong")).to_have_text([name])


def test_a_running_turn_shows_after_a_reload_in_a_second_tab_and_through_a_cut_network(page, make_agent):
    agent = make_agent(Answer("Slowly now", stall=(release := threading.Event())), otherwise=Fault(529, "Overloaded."))
    page.goto(f"/#/{agent.id}")
    say(page, "One")
    expect(page.locator(".bubble.assistant")).to_contain_text("Slow")
    page.reload()
    expect(page.locator(".working")).to_have_text("Waiting for the model")
    page.context.set_offline(True)
    say(page, "Two")
    expect(page.locator(".toast")).to_have_text("The server cannot be reached.")
    release.set()
    page.context.set_offline(False)
    expect(page.locator(".bubble")).to_have_text(["One", "Slowly now"])
    page.get_by_label("Message").press("Enter")
    (second := page.context.new_page()).goto(f"/#/{agent.id}")
    expect(second.locator(".working")).to_contain_text("Overloaded.")
    press(second, "Stop")
    expect(page.locator(".note")).to_have_text("This run was stopped.")
    expect(page.get_by_label("Message")).to_have_value("")
    assert said(agent.history(), "user") == ["One", "Two"]


def test_runs_that_fail_or_reach_their_limit_leave_a_note(page, make_agent):
    agent = make_agent(REMEMBER, Answer("Half", cut_off=True), Fault(401, "Wrong key."))
    agent.send(max_steps=1)
    agent.send()
    agent.enqueue()
    page.goto(f"/#/{agent.id}")
    expect(page.locator(".note")).to_contain_text(["used all its steps", "limit of tokens", "Wrong key."])


def test_each_approval_shows_what_will_run_and_keeps_its_reason_and_its_verdict(page, make_agent, make_tool):
    make_tool("def refund(order_id: int):\n    'Refunds.'\n    return order_id", default_requires_approval=True)
    calls = [Call("refund", {"order_id": number}) for number in (1, 1234567890123456789)]
    (agent := make_agent(Answer(calls=calls), tools=["refund"])).send()
    page.goto(f"/#/{agent.id}")
    say(page, "Too early")
    expect(page.locator(".toast")).to_contain_text("waiting for an answer")
    expect(page.get_by_label("Message")).to_have_value("Too early")
    expect(page.locator(".approval pre").last).to_contain_text("1234567890123456789")
    page.get_by_label("Reason").first.fill("Too old")
    tab(page, "Overview")
    page.locator(".places a", has_text="Approvals").click()
    own = page.locator(".approval", has_text=agent.state.name)
    expect(own).to_have_count(2)  # Each card loads the name by itself.
    own.last.get_by_role("button", name="Edit").click()
    own.get_by_label("Arguments").fill('{"order_id": 1234567890123456787}')
    own.last.get_by_role("button", name="Approve").dblclick()
    expect(own).to_have_count(1)
    own.get_by_role("link").click()
    expect(page.get_by_label("Reason")).to_have_value("Too old")
    press(page, "Deny")
    verdicts = [re.compile(r"Denied by local.*: 1\}Too old"), re.compile("Edited and approved.*6787")]
    expect(page.locator(".verdict")).to_have_text(verdicts)
    expect(page.locator(".event.result").last).to_contain_text("1234567890123456787")


def test_the_inbox_leads_to_the_conversation_in_which_a_call_waits(page, make_agent, letta):
    agent = make_agent(REMEMBER, tool_rules=[{"type": "requires_approval", "tool_name": REMEMBER.name}])
    list(letta.conversations.messages.create(letta.conversations.create(agent_id=agent.id).id, input="On the side"))
    page.goto("/#/approvals")
    page.locator(".approval").get_by_role("link", name=agent.state.name).click()
    expect(page.locator(".bubble")).to_have_text(["On the side"])


def test_an_approval_shows_a_character_that_would_turn_its_text_around(page, make_agent):
    gate = {"type": "requires_approval", "tool_name": REMEMBER.name}
    (agent := make_agent(Call(REMEMBER.name, {"label": "human", "new_string": "\u202e0001"}), tool_rules=[gate])).send()
    page.goto(f"/#/{agent.id}")
    expect(page.locator(".approval pre")).to_contain_text("\\u202e0001")


def test_imported_history_and_further_conversations_are_read_and_a_file_is_attached(page, make_agent):
    agent = make_agent()
    agent.import_history([{"role": "user", "content": f"Old {number}"} for number in range(120)])
    page.goto(f"/#/{agent.id}")
    page.get_by_label("Conversation").select_option("all")
    page.get_by_role("button", name="Show earlier").dblclick()
    expect(page.locator(".bubble")).to_have_text([f"Old {number}" for number in range(20, 120)])
    held = []
    page.route(
        "**/conversations/?*", lambda route: held.append(route) if route.request.method == "POST" else route.fallback()
    )
    page.get_by_label("Conversation").select_option("default")
    press(page, "New conversation")
    eventually(lambda: page.get_by_label("Message").is_disabled() and held)
    held[0].fallback()
    expect(page.get_by_label("Message")).to_be_enabled()
    page.locator(".composer input[type=file]").set_input_files(text_file("list.txt", "Quince jam"))
    say(page, "Read it")
    expect(page.locator(".bubble").last).to_have_text("OK.")
    with page.expect_download() as download:
        page.locator(".attached button").click()
    assert (download.value.path().read_text(), "Quince jam" in agent.requests[0].text) == ("Quince jam", True)
    assert said(agent.history(conversation_id="default"), "user") == []
