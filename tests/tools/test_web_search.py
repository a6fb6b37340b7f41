"""`web_search`, against stand-ins that answer as the services' docs say."""

import asyncio
import json
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import pytest

from perdure.domain.errors import Invalid, SetupError
from perdure.settings import load_settings
from perdure.tools.builtin.web_search import WebSearch
from tests.support.raw_server import raw_server

HITS = [
    {"url": "https://tea.example/a", "title": "Tea", "content": "Green.\nOr black.", "publishedDate": None},
    {"url": "https://nottea.example/b", "title": "Other", "content": "x"},
    {"url": "https://www.tea.example/c", "title": "Long", "content": "word " * 9000, "published_date": "2026-01-02"},
]


def found(_):
    return 200, {"content-type": "application/json"}, json.dumps({"results": HITS}).encode()


def searched(settings, **arguments):
    return asyncio.run(WebSearch(**arguments).find(SimpleNamespace(settings=settings, result_tokens=1000)))


def test_searxng_is_asked_for_json_and_a_query_stays_words(make_agent, search_service):
    search_service.answer, agent = found, make_agent(tools=["web_search"])
    told = agent.use("web_search", query="!!g tea & :fr cake!", include_domains=["tea.example"], time_range="year")
    address = urlsplit(search_service.requests[-1].path)
    wanted = {"q": "g tea & fr cake! site:tea.example", "format": "json", "time_range": "year"}
    assert (address.path, dict(parse_qsl(address.query))) == ("/search", wanted)
    first, second = map(json.loads, told.tool_return.splitlines())
    assert first == {"title": "Tea", "url": "https://tea.example/a", "text": "Green.\nOr black."}
    assert (second["date"], len(second["text"]) < 12_000) == ("2026-01-02", True)
    search_service.answer = lambda _: (403, {}, b"Forbidden")
    assert "search.formats" in agent.use("web_search", query="tea").tool_return
    search_service.answer = lambda _: (200, {}, b'{"results": [], "unresponsive_engines": [["google", "CAPTCHA"]]}')
    assert "CAPTCHA" in agent.use("web_search", query="tea").tool_return
    search_service.answer = lambda _: (200, {}, b"<html>")
    assert "did not answer as searxng does" in agent.use("web_search", query="tea").tool_return


def test_tavily_gets_its_key_in_a_header():
    with raw_server(found) as service:
        settings = load_settings(web_search="tavily", web_search_url=service.url, web_search_key="tvly-1")
        assert len(searched(settings, query="tea", num_results=2).splitlines()) == 2
    (request,) = service.requests
    assert (request.path, request.headers["authorization"]) == ("/search", "Bearer tvly-1")
    assert request.json == {"query": "tea", "max_results": 2}


def test_a_missing_setting_is_named():
    with pytest.raises(Invalid, match="PERDURE_WEB_SEARCH"):
        searched(load_settings(), query="tea")
    with pytest.raises(SetupError, match="PERDURE_WEB_SEARCH_URL: must be set for searxng"):
        load_settings(web_search="searxng")
