"""The manual's links lead somewhere, and its reference is up to date."""

import re

import pytest

from tests.support import reference
from tests.support.helpers import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("client/*.md")])


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def dead_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_no_link_is_dead(page):
    assert list(dead_links(page)) == []


def test_a_missing_page_and_a_missing_heading_are_both_noticed(tmp_path):
    (page := tmp_path / "a.md").write_text("# It's `here`\n[1](#its-here) [2](a.md#gone) [3](b.md)")
    assert list(dead_links(page)) == ["a.md#gone", "b.md"]


def test_the_index_lists_every_page():
    index = (ROOT / "docs/README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"]({page.name})" not in index] == ["README.md"]


def test_the_map_of_the_code_names_paths_that_exist():
    named = re.findall(r"`([\w/]+(?:/|\.py))`", prose_of(ROOT / "docs/architecture.md"))
    assert [path for path in named if not ((ROOT / "perdure" / path).exists() or (ROOT / path).exists())] == []


@pytest.mark.parametrize("page", reference.PAGES, ids=lambda page: page.name)
def test_the_reference_is_as_the_code_makes_it(page):
    assert page.read_text() == reference.PAGES[page](), "run `./run python -m tests.support.reference`"
