"""Which passages count as the same."""

from uuid import uuid4

import pytest

from perdure.domain.ids import digest
from perdure.domain.text import canonical
from tests.support.helpers import sql

FISH = "The user doesn't eat fish"
CURLY = FISH.replace("'", "\N{RIGHT SINGLE QUOTATION MARK}")
SPELLINGS = [FISH, f"{FISH}.", CURLY, f"{CURLY} !", FISH.replace("'", "\N{ACUTE ACCENT}")]


@pytest.fixture
def add(letta):
    archive = letta.archives.create(name=str(uuid4()))
    return lambda text: letta.archives.passages.create(archive.id, text=text).id


def test_final_punctuation_and_the_kind_of_apostrophe_make_no_new_passage(add):
    assert len({add(text) for text in SPELLINGS}) == 1


def test_other_punctuation_does(add):
    texts = ["It is 1.5", "It is 15", "Ada knows C", "Ada knows C#", "We're here", "Were here", "?", "!"]
    assert len({add(text) for text in texts}) == len(texts)


@pytest.mark.parametrize("stored", [f"{FISH}.", CURLY, f"{CURLY}!"])
def test_a_passage_under_the_key_that_earlier_releases_gave_it_is_found(add, server, stored):
    first = add(stored)
    sql(server, "UPDATE passages SET text_key = %s WHERE id = %s", digest(canonical(stored))[:32], first)
    assert {add(text) for text in [stored, *SPELLINGS]} == {first}
