from enum import StrEnum

from perdure.domain.base import Json, Record

SEND_MESSAGE = "send_message"
THINKING = "thinking"
REQUEST_HEARTBEAT = "request_heartbeat"


class ToolKind(StrEnum):
    """How a tool is run."""

    EDIT = "edit"  # Built in. Its effect is in Postgres and commits with its result.
    LOOKUP = "lookup"  # Built in. It only reads, but may wait for an embedding model.


class ToolSchema(Record):
    """A tool as a model sees it."""

    name: str
    description: str
    parameters: Json


class Tool(ToolSchema):
    id: str
    kind: ToolKind
    revision: str  # Changes whenever the schema does.


class PinnedTool(Record):
    id: str
    name: str
    kind: ToolKind
    revision: str
