"""Texts that look the same, and searching more than once."""

import json

import pytest

from perdure.memory.search.excerpts import excerpt
from perdure.testing import Call
from perdure.tools.python.signature import schema_of
from tests.support.helpers import eventually, results, sql

LOOK_THE_SAME = [
    ("cafe\u0301 au lait", "café au lait"),
    ("Ada\u2019s \ufb01rst\xa0cus\xadtomer", "Ada's first customer"),
    ("\uff76\uff9e\uff7d", "ガス"),
    ("\u2f42\u2ed1\uff08\uff11\uff09", "文長(1)"),
]


def hits(result):
    assert result.status == "success", result.tool_return
    return [json.loads(line) for line in result.tool_return.splitlines() if line.startswith("{")]


@pytest.mark.parametrize(("stored", "typed"), [*LOOK_THE_SAME, *(pair[::-1] for pair in LOOK_THE_SAME)])
def test_texts_that_look_the_same_are_replaced_found_and_not_stored_twice(make_agent, letta, stored, typed):
    folder = letta.folders.create(name=f"same-{stored.encode().hex()}")
    file = letta.folders.files.upload(folder.id, file=("a.txt", stored.encode()))
    eventually(lambda: letta.folders.files.retrieve(file.id, folder_id=folder.id).processing_status == "completed")
    agent = make_agent(memory_blocks=[{"label": "human", "value": f"é {stored} é"}], folder_ids=[folder.id])
    assert agent.use("memory_replace", label="human", old_string=typed, new_string="tea").status == "success"
    assert agent.block().value == "é tea é"
    assert agent.use("grep_files", pattern=typed.replace("(", r"\(").replace(")", r"\)")).tool_return.startswith(
        "a.txt:1"
    )
    first, second = (letta.agents.passages.create(agent.id, text=text)[0].id for text in (stored, typed))
    assert first == second


def test_words_are_found_in_other_forms_also_in_an_index_from_before_them(make_agent, server):
    agent = make_agent()
    said = ["Ferry to KADIKÖY", "سافرت بالقطار", "Lunch in Sar\u0131yer"]
    ids = agent.import_history([{"role": "user", "content": text} for text in said])
    asked = ["Kad\u0131köy", "القطار", "Sariyer"]

    def found(queries):
        return [[hit.message_id for hit in agent.search(query, search_mode="fts")][:1] for query in queries]

    assert found(asked) == [[each] for each in ids]
    ((corpus,),), added = sql(server, "SELECT id FROM corpora WHERE key = %s", agent.id), ["قطار", "sariy"]
    sql(server, "UPDATE entries SET terms = terms - %s::text[] WHERE corpus_id = %s", added, corpus)
    sql(server, "DELETE FROM postings WHERE term = ANY(%s) AND corpus_id = %s", added, corpus)
    assert (found(said), found(asked[1:])) == ([[each] for each in ids], [[], []])
    sql(server, "UPDATE corpora SET stale_until = size WHERE id = %s", corpus)
    eventually(lambda: found(asked) == [[each] for each in ids], 20)


def test_a_match_deep_in_a_japanese_text_is_shown():
    text = "今日は天気が良いので散歩に行きました。" * 420 + "合言葉は紫陽花です。" + "明日も晴れるでしょう。" * 200
    assert "紫陽花" in excerpt(text, "紫陽花", room=3000)


def test_a_field_in_an_annotation_gives_its_bounds_and_description():
    source = (
        "def f(n: Annotated[int, Field(ge=-1, le=9, description='Size.')], m: list[Annotated[int, Field(gt=0)]] = []):"
    )
    assert schema_of(source + "\n 'Does.'").parameters == {
        "type": "object",
        "properties": {
            "n": {"type": "integer", "minimum": -1, "maximum": 9, "description": "Size."},
            "m": {"type": "array", "items": {"type": "integer", "exclusiveMinimum": 0}},
        },
        "required": ["n"],
    }


def test_a_later_page_repeats_and_misses_no_hit_though_better_ones_have_come(make_agent):
    agent = make_agent()
    old = agent.import_history(
        [{"role": "user", "content": f"A kayak trip, number {n}, on the lake"} for n in range(9)]
    )
    pages = [hits(agent.use("conversation_search", query="kayak", limit=4))]
    new = agent.import_history([{"role": "user", "content": "Kayak, kayak, kayak trip on the lake"}] * 2)
    pages += [hits(agent.use("conversation_search", query="kayak", limit=4, offset=offset)) for offset in (4, 8)]
    shown = [hit["message_id"] for page in pages for hit in page]
    assert (len(set(shown)), {*old, *new} <= set(shown)) == (12, True)


def test_several_queries_go_in_one_call_and_a_hit_opens_with_its_neighbours(make_agent):
    agent = make_agent()
    said = [*["My sofa is green."] * 6, "Guess what?", "We bought a kayak.", "It was 300.", "Anyway."]
    agent.import_history([{"role": "user", "content": text} for text in said])
    sofa, kayak = hits(agent.use("conversation_search", queries=["sofa", "kayak"], limit=2))
    assert (sofa["text"], kayak["text"]) == (said[0], said[7])
    assert [
        hit["text"] for hit in hits(agent.use("conversation_search", message_id=kayak["message_id"], around=1))
    ] == said[6:9]


def test_a_customer_s_turn_is_shown_no_internal_neighbour(make_agent):
    agent = make_agent()
    agent.send("The margin is 40%.")
    agent.send("I want a kayak.", extra_body={"audience": "customer"})
    asked = next(each for each in agent.history() if getattr(each, "content", "") == "I want a kayak.")
    agent.script.add(Call("conversation_search", {"message_id": asked.id, "around": 5}))
    (result,) = results(agent.send("More?", extra_body={"audience": "customer"}))
    assert ("kayak" in result.tool_return, "margin" in result.tool_return) == (True, False)
