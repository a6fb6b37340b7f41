import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from perdure.domain.models.profiles import Profile
from perdure.llm.schemas import adapted
from perdure.testing.provider_rules import check_provider
from tests.support.schemas import AWKWARD

LEVELS = {"openai": "full", "anthropic": "plain_keys", "xai": "simple"}
NAMES = st.sampled_from(["a", "type", "properties", "$ref", "odd name"])
TYPES = st.sampled_from(["string", "integer", "array", "object", "null"])


def keywords(child):
    return st.fixed_dictionaries(
        {},
        optional={
            "type": TYPES | st.lists(TYPES, min_size=1, max_size=3, unique=True),
            "properties": st.dictionaries(NAMES, child, max_size=3),
            "required": st.lists(NAMES, max_size=2, unique=True),
            "items": child | st.lists(child, min_size=1, max_size=2),
            "enum": st.lists(st.sampled_from(["x", 1, None]), min_size=1, unique=True),
            "$ref": st.sampled_from(["#", "#/$defs/a", "#/properties/a", "#/missing", "https://example.com/s"]),
            **dict.fromkeys(("anyOf", "oneOf", "allOf"), st.lists(child, min_size=1, max_size=2)),
        },
    )


SCHEMAS = st.recursive(st.booleans() | st.just({"type": "string"}), keywords, max_leaves=8)


@given(keywords(SCHEMAS), SCHEMAS)
def test_any_schema_becomes_a_valid_one_that_each_provider_takes(root, defined):
    for provider, level in LEVELS.items():
        result = adapted({**root, "type": "object", "$defs": {"a": defined}}, Profile(schemas=level))
        Draft202012Validator.check_schema(result)
        check_provider(provider, {"model": "any", "tools": [{"parameters": result}]})


def test_what_cannot_be_kept_as_a_keyword_is_told_in_words():
    simple, plain = (adapted(AWKWARD, Profile(schemas=level)) for level in ("simple", "plain_keys"))
    assert (simple["required"], simple["description"]) == (
        ["item"],
        "Give one of these sets of arguments: (item, email) or (item, phone).",
    )
    assert simple["properties"]["size"] == {"type": "integer", "description": "(enum: [1, 2, null])"}
    assert simple["properties"]["note"] == {"type": "string", "description": "(maxLength: 80)"}
    assert simple["properties"]["item"]["properties"]["sku"] == {"type": "string", "enum": ["A"]}
    assert ("$filter" in plain["properties"], "$filter" in plain["description"]) == (False, True)


@pytest.mark.parametrize("level", LEVELS.values())
def test_a_plain_schema_is_left_as_it_is(level):
    schema = {"type": "object", "properties": {"a": {"type": "array", "items": {"type": "string"}}}, "required": ["a"]}
    assert json.dumps(adapted(schema, Profile(schemas=level)), sort_keys=True) == json.dumps(schema, sort_keys=True)


def test_references_that_multiply_are_written_out_only_so_far():
    levels = {str(n): {"properties": {name: {"$ref": f"#/$defs/{n + 1}"} for name in "abcdefghij"}} for n in range(30)}
    assert len(json.dumps(adapted({"$ref": "#/$defs/0", "$defs": levels}, Profile(schemas="simple")))) < 50_000
