"""What the inspector must get right when there is much to show, or the page is out of date."""

import re
from base64 import b64decode
from uuid import uuid4

from playwright.sync_api import expect

from perdure.testing import Call
from tests.inspector.steps import REMEMBER, come_back, press, say, text_file
from tests.support.pdfs import pdf

PNG = b64decode("iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg==")


def test_a_further_conversation_has_its_own_name_image_and_rules(page, make_agent, letta):
    ways = [{"tool": REMEMBER.name, "value": "Q&A", "to": "asked"}, {"tool": REMEMBER.name, "to": "done"}]
    states = [{"name": "open", "tools": [REMEMBER.name], "transitions": ways}, {"name": "asked"}, {"name": "done"}]
    agent = make_agent(REMEMBER, extra_body={"flow": {"initial": "open", "states": states}})
    further = letta.conversations.create(agent_id=agent.id)
    page.goto(f"/#/{agent.id}/rules/{further.id}")
    page.evaluate("window.prompt = () => 'Returns'")
    press(page, "Rename")
    expect(page.locator(".threads option:checked")).to_contain_text("Returns")
    page.locator(".composer input[type=file]").set_input_files(
        {"name": "a.png", "mimeType": "image/png", "buffer": PNG}
    )
    say(page, "Look")
    expect(page.get_by_alt_text("An attached image")).to_have_js_property("naturalWidth", 1)
    expect(page.locator(".node.current .name")).to_have_text("done")
    expect(page.locator(".graph .label", has_text=re.compile(r"\S"))).to_have_text(["1", "2"])
    expect(page.locator(".legend li")).to_contain_text([re.compile("open → asked.*Q&A"), "open → done"])
    page.get_by_label("Conversation").select_option("default")
    expect(page.locator(".node.current .name")).to_have_text("open")


def test_earlier_messages_come_in_above_what_is_read_and_the_start_is_one_step_away(page, make_agent):
    agent = make_agent()
    agent.import_history([{"role": "user", "content": f"Old {number}"} for number in range(170)])
    page.goto(f"/#/{agent.id}/chat/all")
    (earlier := page.get_by_role("button", name="Show earlier")).scroll_into_view_if_needed()
    top = (read := page.get_by_text("Old 120", exact=True)).bounding_box()["y"]
    earlier.click()
    expect(page.locator(".bubble")).to_have_count(100)
    assert abs(read.bounding_box()["y"] - top) < 2
    for button, text in (("Go to the start", "Old 0"), ("Go to the end", "Old 169")):
        press(page, button)
        expect(page.get_by_text(text, exact=True)).to_be_in_viewport()


def test_all_who_share_a_block_are_listed(page, make_agent, http):
    agent = make_agent()
    sharer = {"model": agent.script.handle, "block_ids": [agent.block().id]}
    ids = [http.post("/agents/", json=sharer).json()["id"] for _ in range(59)]
    page.goto(f"/#/{agent.id}/blocks")
    for count in (20, 40):
        expect(page.locator(".block a")).to_have_count(count)
        page.locator(".block").get_by_role("button", name="Show more").click()
    expect(page.locator(".block a")).to_have_count(59)
    http.delete(f"/agents/{ids[0]}").raise_for_status()
    come_back(page)
    expect(page.locator(".block a")).to_have_count(58)


def test_a_sleep_time_agent_searches_the_memory_that_it_keeps_with_dates_in_its_zone(page, make_agent, letta):
    agent = make_agent(enable_sleeptime=True, timezone="Asia/Tokyo")
    agent.import_history([{"role": "user", "content": "Quince jam", "created_at": "2024-03-01T20:00:00Z"}])
    letta.agents.passages.create(agent.id, text="A note on quince.")
    page.goto(f"/#/{agent.state.managed_group.agent_ids[0]}/search")
    page.get_by_label("Search memory").fill("quince")
    page.keyboard.press("Enter")
    expect(page.locator(".panel .card")).to_have_text(["user2 Mar 2024, 05:00, Asia/TokyoQuince jam"])
    page.get_by_label("Where").select_option("Archival memory")
    expect(page.locator(".panel .text")).to_have_text(["A note on quince."])


def test_settings_name_the_template_refuse_a_blank_name_and_change_only_the_tool_that_is_ticked(page, model, http):
    template = {"agent": {"model": model.script().handle}}
    http.put(f"/templates/{(name := f't{uuid4().hex}')}", json=template).raise_for_status()
    agent = http.post("/agents/", json={"template": name}).json()
    route = f"/agents/{agent['id']}"
    page.goto(f"/#/{agent['id']}/settings")
    expect(page.locator(".panel")).to_contain_text(f"version 1 of the template {name}")
    page.get_by_label("Name", exact=True).fill("  ")
    expect(page.locator(".panel input:invalid")).to_have_value("  ")
    press(page, "Discard")
    page.get_by_label("fact_assert").check()
    http.patch(route, json={"add_tools": ["fact_search"]}).raise_for_status()
    press(page, "Save")
    expect(page.get_by_role("button", name="tools ✕")).to_be_visible()
    expect(page.get_by_role("button", name="Discard")).to_have_count(0)
    before, after = ({tool["name"] for tool in state["tools"]} for state in (agent, http.get(route).json()))
    assert after == before | {"fact_assert", "fact_search"}


def test_files_say_what_was_not_read_and_what_is_not_shown(page, make_agent):
    page.goto(f"/#/{make_agent().id}/files")
    scan = {"name": "scan.pdf", "mimeType": "application/pdf", "buffer": pdf(["Quince", "", ""])}
    page.locator(".panel input[type=file]").set_input_files([scan, text_file("long.txt", "Quince jam.\n" * 4200)])
    expect(page.locator(".panel summary", has_text="scan.pdf")).to_contain_text("2 pages with no text")
    page.get_by_text("long.txt").click()
    expect(page.locator(".panel .waits")).to_contain_text("the first 50,000 of 50,")


def test_a_patch_and_a_deletion_show_as_stored_and_a_deferred_call_says_so(page, make_agent):
    patch = Call("memory_apply_patch", {"label": "human", "patch": "-Name: Ada\n+Name: Eve"})
    cut = Call("memory", {"command": "str_replace", "path": "/memories/human", "old_string": "Eve", "new_string": "E"})
    gate = {"type": "requires_approval", "tool_name": REMEMBER.name, "deferred": True}
    agent = make_agent(patch, cut, REMEMBER, tools=[patch.name, cut.name], extra_body={"tool_rules": [gate]})
    agent.send()
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(f"/#/{agent.id}")
    expect(page.locator(".edit .removed")).to_have_text(["-Name: Ada", "-Name: Eve"])
    expect(page.locator(".approval")).to_contain_text(re.compile(r"deferred.*Asked \d.*expires \d"))
    assert page.locator(".approval header code").bounding_box()["height"] < 30
    press(page, "Deny")
    expect(page.locator(".approval")).to_have_count(0)


def test_a_chart_s_figures_open_from_the_keyboard_and_a_dialog_outlasts_its_row(page, make_agent):
    agent = make_agent(provider="anthropic", name=str(uuid4()), extra_body={"budget": {"per_day": 0.000001}})
    agent.send()
    page.goto("/")
    page.locator(".chart summary").first.press("Enter")
    expect(page.locator(".chart td").nth(1)).to_have_text(re.compile(r"\d"))
    page.locator(".item", has_text=agent.state.name).get_by_role("button", name="Raise the limit").click()
    page.get_by_label("Dollars a day").fill("7")
    agent.update(extra_body={"budget": {}})
    come_back(page)
    page.wait_for_timeout(500)  # Nothing is to happen, so there is nothing to wait for.
    expect(page.get_by_label("Dollars a day")).to_have_value("7")
    page.keyboard.press("Escape")
    expect(page.locator(".item", has_text=agent.state.name)).to_have_count(0)
