"""Real Chromium, for the inspector's tests."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture
def page(browser, server):
    """After each test: no script failed, nothing came from elsewhere, and no text became an element."""
    size, errors, urls = {"width": 1400, "height": 900}, [], []
    abroad = {"timezone_id": "America/New_York", "locale": "en-GB"}
    with browser.new_context(base_url=server.url, viewport=size, **abroad) as tabs:
        tabs.on("weberror", lambda error: errors.append(error.error.message))
        tabs.on("request", lambda request: urls.append(request.url))
        page = tabs.new_page()
        page.on("dialog", lambda question: question.accept())
        yield page
        foreign = [url for url in urls if not url.removeprefix("blob:").startswith(server.url)]
        assert (errors, foreign, page.locator("b, img[src=x]").count()) == ([], [], 0)
