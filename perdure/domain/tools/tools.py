"""Tools of every kind, as they are stored and as a run pins them."""

import re
from collections.abc import Iterable
from enum import StrEnum

from pydantic import Field

from perdure.domain.base import Json, Record
from perdure.domain.errors import Conflict
from perdure.domain.ids import digest

SEND_MESSAGE = "send_message"
HANDED_BACK = "HandedBack"  # The type of failure with which a worker that is stopping gives a call up.
TELL_CUSTOMER = "tell_customer"
CONVERSATION_SEARCH = "conversation_search"
ARCHIVAL_INSERT = "archival_memory_insert"
SCHEDULE_WAKEUP = "schedule_wakeup"
DELEGATE = "delegate"
WAIT = "wait"
RUN_CODE = "run_code"
RUN_SCRIPT = "run_script"
FINISH_EDITS = "memory_finish_edits"
# The built-in tools that say something to someone, each with the argument that holds it.
SPEECH_ARGUMENTS = {
    SEND_MESSAGE: "message",
    TELL_CUSTOMER: "text",
    "send_message_to_agent_async": "message",
    "send_message_to_agent_and_wait_for_reply": "message",
    "send_message_to_agents_matching_tags": "message",
}
THOUGHT_ARGUMENTS = ("thinking", "step_note")  # A MemGPT-style call has one of these, as its profile says.
REQUEST_HEARTBEAT = "request_heartbeat"
ADDED_ARGUMENTS = (*THOUGHT_ARGUMENTS, REQUEST_HEARTBEAT)

TOOL_NAME = r"^[A-Za-z0-9_-]{1,64}$"  # What every provider accepts.
RETURN_CHARS = 50_000
LONGEST_WAIT_SECONDS = 366 * 24 * 3600
CROSSING_BYTES = 256 * 1024  # Of any text that goes through Temporal, to or from another service.


class ToolKind(StrEnum):
    """How a tool is run."""

    EDIT = "edit"  # Built in. Its effect is in Postgres and commits with its result.
    LOOKUP = "lookup"  # Built in. It only reads, but may be slow.
    ASK = "ask"  # Built in. It messages other agents, and the workflow waits for their replies.
    PYTHON = "python"  # A user's source, in a sandbox.
    WORKER = "worker"  # An activity in a user's own worker.
    WORKFLOW = "workflow"  # A workflow in a user's own worker.
    SCRIPT = "script"  # Built in. It runs a model's Python, which calls other tools.
    MCP = "mcp"
    CLIENT = "client"  # The caller runs it, while the run is paused.

    @property
    def built_in(self) -> bool:
        return self in (ToolKind.EDIT, ToolKind.LOOKUP, ToolKind.ASK, ToolKind.SCRIPT)

    @property
    def is_users_own(self) -> bool:
        """Whether a user registers it, and can replace it."""
        return self in (ToolKind.PYTHON, ToolKind.WORKER, ToolKind.WORKFLOW)


class Trait(StrEnum):
    """What the rest of Perdure must know of a built-in tool. Each tool declares its own."""

    WRITES_MEMORY = "writes_memory"  # Its calls are listed among what a sleep-time pass changed.
    SAVES = "saves"  # It can keep something, so the model is offered it before messages leave the window.
    EDITS_BLOCKS = "edits_blocks"  # A sleep-time agent takes it over, and its `label` lists the blocks that exist.
    QUOTES_MEMORY = "quotes_memory"  # Its arguments hold the item that its result cites first, and are erased with it.


class ClientReach(StrEnum):
    """What a Python tool's `client` can act on, from the most to the least."""

    TENANT = "tenant"
    AGENT = "agent"
    NONE = "none"

    def within(self, other: "ClientReach") -> "ClientReach":
        return max(self, other, key=list(ClientReach).index)


class ToolCaller(Record):
    """The tool behind a request that its `client` makes."""

    tenant_id: str
    agent_id: str
    run_id: str | None
    reach: ClientReach


class ToolSchema(Record):
    """A tool as a model sees it."""

    name: str
    description: str
    parameters: Json


class Requirement(Record):
    """A package that a Python tool needs."""

    name: str
    version: str | None = None

    @property
    def spec(self) -> str:
        return self.name + ("==" if re.match(r"\w", self.version or "") else "") + (self.version or "")


class Occasion(Record):
    """When to call a tool, as a small model is told it."""

    when: str
    examples: dict[str, Json] = Field(default_factory=dict)  # What a user says, and the arguments that it calls for.


class Tool(ToolSchema):
    """A tool's whole definition."""

    id: str
    kind: ToolKind
    source: str | None = None
    requirements: list[Requirement] = Field(default_factory=list)
    task_queue: str | None = None
    mcp_server_id: str | None = None
    remote_name: str | None = None  # What its MCP server calls it.
    schema_given: bool = False  # By its author, rather than derived from the source.
    idempotent: bool = False
    requires_approval: bool = False
    return_chars: int = RETURN_CHARS
    tags: list[str] = Field(default_factory=list)
    metadata: Json | None = None
    client: ClientReach = ClientReach.AGENT  # Always stored: an older release takes its absence for the tenant.
    # Left out when empty, so that the revisions of users' tools do not change.
    locked: bool = Field(False, exclude_if=lambda locked: not locked)
    workflow_type: str | None = Field(None, exclude_if=lambda name: not name)
    positional: bool = Field(False, exclude_if=lambda positional: not positional)  # As its workflow takes arguments.
    parallel: bool | None = Field(None, exclude_if=lambda parallel: parallel is None)  # None: as `idempotent`.
    background: bool = Field(False, exclude_if=lambda background: not background)
    timeout_seconds: float | None = Field(None, exclude_if=lambda seconds: not seconds)  # For a late result.
    traits: list[Trait] = Field(default_factory=list, exclude_if=lambda traits: not traits)
    # Of a built-in tool, for a small model: when to call it, and what it is not offered, since it fills in all it sees.
    occasion: Occasion | None = Field(None, exclude_if=lambda occasion: not occasion)
    advanced_arguments: list[str] = Field(default_factory=list, exclude_if=lambda names: not names)

    @property
    def revision(self) -> str:
        return digest(self)[:24]

    @property
    def runs_beside_others(self) -> bool:
        return self.idempotent if self.parallel is None else self.parallel

    def replacing(self, old: "Tool") -> tuple["Tool", list[str]]:
        """Takes the place of a tool of the same name. Says what that loosens, or refuses if that one is locked."""
        loosened = {
            "it no longer needs approval": old.requires_approval and not self.requires_approval,
            "its `client` reaches further": self.client.within(old.client) is not self.client,
            f"its calls go to {self.task_queue or 'the sandbox'}, and went to {old.task_queue or 'the sandbox'}": (
                self.task_queue != old.task_queue
            ),
            f"it starts {self.workflow_type}, and started {old.workflow_type}": self.workflow_type != old.workflow_type,
        }
        changes = [change for change, happens in loosened.items() if happens]
        if old.locked and changes:
            raise Conflict(f"{old.name} is locked, and with this {' and '.join(changes)}. Change it by its id instead.")
        return self.but(id=old.id, locked=self.locked or old.locked), [f"{old.name}: {each}." for each in changes]


class PinnedTool(Record):
    """The revision of a tool that a run uses from its start to its end."""

    name: str
    kind: ToolKind
    revision: str = ""  # A client's tool has none: its schema comes with the run.
    requires_approval: bool = False
    parallel: bool = False
    background: bool = False


def names_with(trait: Trait, tools: Iterable[Tool]) -> set[str]:
    return {tool.name for tool in tools if trait in tool.traits}


def worker_activity(tool: str) -> str:
    """The name of a tool's activity in a user's worker.

    Prefixed, so that registering a tool cannot reach a worker's other activities.
    """
    return f"perdure.tool.{tool}"


def clipped(text: str, limit: int, length: int | None = None) -> str:
    """Cuts a text to a limit, with a note. `length` is that of the whole, if the text has been cut before."""
    if len(kept := text[:limit]) == (length or len(text)):
        return text
    return f"{kept}\n[Clipped: this is the first {len(kept)} of {length or len(text)} characters.]"
