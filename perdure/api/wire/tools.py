from typing import Literal

from pydantic import BaseModel

from perdure.api.wire.common import Input, PageQuery
from perdure.domain.base import Json
from perdure.domain.rules import Rule
from perdure.domain.tools import Tool, ToolKind
from perdure.store.tools import ToolFilter

_TOOL_TYPES = {ToolKind.EDIT: "letta_memory_core", ToolKind.LOOKUP: "letta_core"}


class ToolRule(Input):
    unsupported = ("prompt_template",)

    type: Literal["exit_loop", "continue_loop"]
    tool_name: str

    def rule(self) -> Rule:
        return Rule(type=self.type, tool_name=self.tool_name)


class ToolQuery(PageQuery):
    name: str | None = None
    names: list[str] = []
    tool_ids: list[str] = []
    search: str | None = None
    tool_types: list[str] = []
    exclude_tool_types: list[str] = []
    return_only_letta_tools: bool = False

    def filter(self) -> ToolFilter:
        kinds = [
            kind
            for kind, name in _TOOL_TYPES.items()
            if name in (self.tool_types or [name]) and name not in self.exclude_tool_types
        ]
        names = [*self.names, *filter(None, [self.name])]
        return ToolFilter(names=names, ids=self.tool_ids, kinds=kinds, containing=self.search)


class ToolResponse(BaseModel):
    id: str
    name: str
    description: str
    tool_type: str
    json_schema: Json
    source_type: str = "python"
    tags: list[str] = []

    @classmethod
    def of(cls, tool: Tool) -> "ToolResponse":
        schema = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        return cls(
            id=tool.id,
            name=tool.name,
            description=tool.description,
            tool_type=_TOOL_TYPES[tool.kind],
            json_schema=schema,
        )
