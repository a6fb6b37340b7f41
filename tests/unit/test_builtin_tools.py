"""What a built-in tool declares, and what is derived from that."""

from enum import StrEnum

import pytest
from pydantic import BaseModel, Field

from perdure.domain.agents import AgentType
from perdure.domain.errors import BadArguments
from perdure.domain.tools.tools import Tool, ToolKind, Trait
from perdure.tools.builtin.base import Builtin, Edit
from perdure.tools.builtin.registry import BUILTINS, default_tools


class Colour(StrEnum):
    RED = "red"


class Place(BaseModel):
    city: str
    floor: int | None = None


class Paint(Edit):
    """Paint something."""

    name = "paint"

    place: Place | None = Field(None, description="Where.")
    others: list[Place] | None = None
    colour: Colour | None = None

    async def apply(self, scope):
        return "Painted."


def test_an_argument_can_be_an_optional_nested_model():
    place = {"type": "object", "properties": {"city": {"type": "string"}, "floor": {"type": "integer"}}}
    place["required"] = ["city"]
    assert Paint.as_tool("tenant").parameters["properties"] == {
        "place": {**place, "description": "Where."},
        "others": {"type": "array", "items": place},
        "colour": {"type": "string", "enum": ["red"]},
    }
    assert Paint.parse({"place": {"city": "Porto"}, "others": None}).place == Place(city="Porto")
    with pytest.raises(BadArguments, match=r"place\.city"):
        Paint.parse({"place": {}})


def descendants(cls):
    return {each for child in cls.__subclasses__() for each in (child, *descendants(child))}


def test_every_tool_that_is_defined_is_in_the_registry():
    named = {cls for cls in descendants(Builtin) if "name" in vars(cls) and cls.__module__.startswith("perdure.")}
    assert named == set(BUILTINS.values())


@pytest.mark.parametrize("tool", BUILTINS.values(), ids=BUILTINS)
def test_a_tool_that_writes_memory_says_where_its_text_can_be_erased(tool):
    """An erasure lists blocks and skills. Anything else is erased together with the call that wrote it."""
    is_listed = Trait.EDITS_BLOCKS in tool.traits or tool.name == "skill_write"
    assert (Trait.WRITES_MEMORY in tool.traits) == (is_listed or Trait.QUOTES_MEMORY in tool.traits)


def test_each_type_of_agent_gets_the_tools_that_declare_it():
    assert default_tools(AgentType.LETTA_V1) == ["conversation_search", "memory_insert", "memory_replace"]
    helped = default_tools(AgentType.MEMGPT, with_sleeptime=True)
    assert helped == ["send_message", "conversation_search", "archival_memory_search"]
    assert len(default_tools(AgentType.SLEEPTIME)) == 9


def test_a_tool_that_was_stored_with_no_reach_gets_its_own_agent():
    stored = {"id": "tool-1", "name": "a", "description": "A.", "parameters": {}, "kind": ToolKind.PYTHON}
    assert Tool.model_validate(stored).model_dump()["client"] == "agent"
