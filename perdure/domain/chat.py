"""What a customer's browser is shown of an agent's work, and what it can do for the agent."""

from typing import Annotated

from pydantic import Field

from perdure.domain.base import Json, Record, at_most_bytes
from perdure.domain.tools.tools import TOOL_NAME, ToolSchema

EVERY_TOOL = "*"


class BrowserTool(ToolSchema, extra="forbid"):
    """A tool that the page runs."""

    name: str = Field(pattern=TOOL_NAME)
    description: str = Field("", max_length=10_000)
    parameters: Annotated[Json, at_most_bytes(64 * 1024)] = {"type": "object", "properties": {}}  # noqa: RUF012


class Chat(Record, extra="forbid"):
    """By default a customer sees only words and files."""

    show_tools: list[str] = Field([], max_length=1000, description="With their arguments and results. `*` is all.")
    show_reasoning: bool = False
    client_tools: list[BrowserTool] = Field([], max_length=100)

    def shows(self, tool: str) -> bool:
        return not {tool, EVERY_TOOL}.isdisjoint(self.show_tools) or self.runs(tool)

    def runs(self, tool: str) -> bool:
        return any(each.name == tool for each in self.client_tools)
