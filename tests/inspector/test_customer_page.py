"""The example page, with the real `ai` and `@ai-sdk/react`, in a real browser."""

import json
import os
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import pytest
from playwright.sync_api import expect

from perdure.starter import Perdure
from perdure.testing import Answer, Call, Fault
from tests.support.helpers import ROOT, eventually, prepared
from tests.support.tenants import keys, own_server

CHAT = {"show_tools": ["*"], "show_reasoning": True, "client_tools": [{"name": "page_title"}]}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    modules, folder = prepared("chat") / "node_modules", tmp_path_factory.mktemp("site")
    shutil.copy(ROOT / "examples/chat/index.html", folder)
    bundle = [modules / ".bin/esbuild", ROOT / "examples/chat/chat.jsx", "--bundle", "--jsx=automatic"]
    subprocess.run([*bundle, f"--outfile={folder}/chat.js"], env=os.environ | {"NODE_PATH": str(modules)}, check=True)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as files:
        threading.Thread(target=files.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{files.server_port}"
        files.shutdown()


@pytest.fixture(scope="module")
def server(model, site):
    with own_server(model, PERDURE_ALLOWED_ORIGINS=site, PERDURE_RELOAD_SECONDS="15") as server:
        server.key = json.loads(keys(server, "create", "--json").stdout)["key"]
        eventually(lambda: httpx2.get(f"{server.url}/v1/agents/").status_code == 401)
        yield server


class Customer:
    def __init__(self, page, backend, script):
        self.page, self.backend, self.script = page, backend, script
        self.agent_id = backend.request("POST", "/agents/", {"model": script.handle, "chat": CHAT})["id"]
        self.texts = page.locator("article .text")

    def press(self, name, text=None):
        if text:
            self.page.get_by_label("Message").fill(text)
        self.page.get_by_role("button", name=name, exact=True).last.click()

    def sees(self, *texts):
        expect(self.texts).to_have_text(list(texts), timeout=60_000)
        expect(self.page.get_by_role("button", name="Send")).to_be_enabled()

    def get(self, what):
        return self.backend.request("GET", f"/{what}/?agent_id={self.agent_id}&order=asc")


@pytest.fixture
def customer(browser, server, site, model):
    errors = []
    with Perdure(server.url, server.key) as backend, browser.new_context() as tabs:
        tabs.on("weberror", lambda error: errors.append(error.error.message))
        made = Customer(tabs.new_page(), backend, model.script())
        key = backend.create_talk_key(made.agent_id).key
        made.page.goto(f"{site}/#server={server.url}&agent={made.agent_id}&key={key}")
        yield made
    assert (errors, made.script.refusals) == ([], [])


def test_a_chat_with_files_tools_ratings_edits_errors_and_history(customer):
    page, script = customer.page, customer.script
    script.add(Answer(calls=[Call("conversation_search", {"query": "lid"})], reasoning="Musing."), Call("page_title"))
    script.add(lambda request: f"You are on <b>{request.last.text}</b>.")
    page.get_by_label("Files").set_input_files({"name": "bill.txt", "mimeType": "text/plain", "buffer": b"Order 815"})
    customer.press("Send", "Where am I?")
    customer.sees("Where am I?", "You are on <b>Support</b>.")
    assert "Order 815" in script.requests[0].text
    for _ in ("as it was streamed", "from its history"):
        expect(page.locator(".reasoning")).to_have_text("Musing.")
        expect(page.locator(".tool")).to_contain_text(["conversation_search", 'page_title: "Support"'])
        expect(page.locator(".file")).to_have_text("bill.txt")
        page.reload()
    customer.press("Good")
    eventually(lambda: customer.get("steps")[-1]["feedback"] == "positive")

    script.add("Here.", Fault(401), "Noon.", "Night.")
    customer.press("Regenerate")
    customer.sees("Where am I?", "Here.")
    customer.press("Send", "What time is it?")
    expect(page.get_by_role("alert")).to_have_text("The agent could not answer.")
    customer.press("Regenerate")
    customer.sees("Where am I?", "Here.", "What time is it?", "Noon.")
    customer.press("Replace my last", "And in Tokyo?")
    customer.sees("Where am I?", "Here.", "And in Tokyo?", "Night.")
    assert ("Noon" in script.requests[-1].text, "What time" in script.requests[-1].text) == (False, False)

    customer.press("New chat")
    customer.sees()
    customer.press("Where am I?")
    customer.sees("Where am I?", "Here.", "And in Tokyo?", "Night.")


def test_a_reply_is_stopped_is_resumed_after_a_reload_and_outlasts_the_server(customer, server):
    never, go_on = threading.Event(), threading.Event()
    slow = "One two three four five six."
    customer.script.add(Answer(slow, stall=never), Answer(slow, stall=go_on), Answer(slow, stall=never), "Once more.")

    def until_half_way(text, count):
        customer.press("Send", text)
        expect(customer.texts).to_have_count(count)
        expect(customer.texts.last).to_contain_text("One")

    until_half_way("Stop this", 2)
    customer.press("Stop")
    eventually(lambda: customer.get("runs")[0]["status"] == "cancelled")

    until_half_way("Reload this", 4)
    customer.page.reload()
    expect(customer.texts.last).to_contain_text("One")
    go_on.set()
    customer.sees("Stop this", "Reload this", slow)

    until_half_way("Kill this", 5)
    server.kill()
    server.start()
    customer.sees("Stop this", "Reload this", slow, "Kill this", "Once more.")
    never.set()


def test_a_reply_that_ends_between_the_history_and_the_resuming_is_shown(customer):
    customer.script.add(Answer("Just in time.", stall=(go_on := threading.Event())))
    customer.press("Send", "Hello")
    expect(customer.texts).to_have_count(2)

    def once_it_has_ended(route):
        go_on.set()
        eventually(lambda: customer.get("runs")[0]["status"] == "completed")
        route.continue_()

    customer.page.route("**/stream", once_it_has_ended)
    customer.page.reload()
    customer.sees("Hello", "Just in time.")
