"""The parts of an agent file that Perdure reads. Files come from many versions of Letta, so all else is let pass."""

import codecs
import json
from collections.abc import Iterator
from functools import partial
from io import BytesIO
from typing import Annotated, Any, BinaryIO, TypeVar, cast

from pydantic import BaseModel, Field, ValidationError, model_validator

from perdure.api.agent_files import long_json
from perdure.api.shapes import FROM_FILE, Moment, UtcMoment
from perdure.domain.base import Json, Record
from perdure.domain.errors import Invalid, describe_violations
from perdure.domain.memory.blocks import Revision
from perdure.domain.memory.bundles import ConversationCopy, Many
from perdure.domain.memory.facts import FactClaim
from perdure.domain.memory.passages import Passage
from perdure.domain.runs.messages import Message
from perdure.domain.runs.schedules import Schedule
from perdure.domain.tools.tools import TOOL_NAME
from perdure.memory.owned.spool import Spool

FORMAT = 1  # Of the keys named `perdure`.
# Letta refuses a tool with any unknown field.
OURS_OF_A_TOOL = {
    *("idempotent", "task_queue", "locked", "client"),
    *("workflow_type", "positional", "parallel", "background", "timeout_seconds"),
}
MAX_AGENTS = 100
M = TypeVar("M", bound=BaseModel)


class Entity(BaseModel, extra="allow"):
    """Null means the same as absent. Fields that are not declared are in `rest`."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {name: value for name, value in data.items() if value is not None} if isinstance(data, dict) else data

    @property
    def rest(self) -> Json:
        return self.model_extra or {}


class Function(Entity):
    name: str = ""
    arguments: Any = "{}"


class StoredCall(Entity):
    id: str = ""
    function: Function = Function()


class StoredReturn(Entity):
    tool_call_id: str = ""
    status: str = "success"
    func_response: Any = None
    stdout: list[str] | None = None
    stderr: list[str] | None = None


class StoredMessage(Entity):
    id: str = ""
    role: str
    content: str | list[Json] = []
    name: str | None = None
    tool_calls: list[StoredCall] = []
    tool_call_id: str = ""
    tool_returns: list[StoredReturn] = []
    created_at: Moment | None = None


class AgentExtras(Entity):
    key: str | None = None
    flow: Json | None = None
    fallback_model: str | None = None
    tokens_per_day: int | None = None
    job_settings: Json = {}
    retention: Json | None = None
    follows_model_window: bool = False
    memory_instructions: bool = True
    read_only_blocks: list[str] = []
    approvals: dict[str, bool] = {}
    archive_ids: list[str] = []
    created_at: UtcMoment | None = None  # Of an agent that is moved, and not copied.
    conversations: list[ConversationCopy] = []
    claims: list[FactClaim] = []
    many_valued: list[str] = []
    single_valued: list[str] = []
    kept_gates: list[Annotated[str, Field(pattern=TOOL_NAME)]] = []
    schedules: list[Schedule] = []
    secret_names: list[str] = []


class FileView(Entity):
    file_id: str
    is_open: bool = False
    start_line: int = Field(1, ge=0, lt=2**31)
    end_line: int | None = Field(None, ge=0, lt=2**31)


class StoredAgent(Entity):
    id: str
    name: str = "agent"
    agent_type: str = "memgpt_agent"
    llm_config: Json = {}
    embedding_config: Json = {}
    block_ids: list[str] = []
    tool_ids: list[str] = []
    source_ids: list[str] = []
    folder_ids: list[str] = []
    tool_rules: list[Json] = []
    files_agents: list[FileView] = []
    messages: list[StoredMessage] = []
    in_context_message_ids: list[str] | None = None
    perdure: AgentExtras = AgentExtras()


class BlockExtras(Entity):
    revisions: Many[Revision] = []


class StoredBlock(Entity):
    id: str
    value: str = ""
    perdure: BlockExtras = BlockExtras()


class StoredTool(Entity):
    id: str
    name: str
    tool_type: str = "custom"
    perdure: Json = {}  # Where earlier exports have what is now in `Extras.tools`.


class StoredSource(Entity):
    id: str
    name: str = "files"
    embedding_config: Json = {}


class StoredArchive(StoredSource):
    passages: Many[Passage] = []


class FileExtras(Entity):
    page_lines: list[int] = []


class StoredFile(Entity):
    id: str
    source_id: str = ""
    file_name: str = "file"
    file_type: str = "text/plain"
    content: str = ""
    perdure: FileExtras = FileExtras()


class ManagerConfig(Entity):
    manager_type: str = ""
    manager_agent_id: str = ""
    sleeptime_agent_frequency: int = Field(5, ge=1, le=100_000)
    idle_seconds: float = Field(600, gt=0, le=10**8)


class StoredGroup(Entity):
    agent_ids: list[str] = []
    manager_config: ManagerConfig = ManagerConfig()


class Extras(Entity):
    format: int = FORMAT
    archives: list[StoredArchive] = []
    tools: dict[str, Json] = {}  # By id.


class AgentFile(Entity):
    agents: list[StoredAgent] = Field(min_length=1, max_length=MAX_AGENTS)
    blocks: list[StoredBlock] = []
    tools: list[StoredTool] = []
    sources: list[StoredSource] = []
    files: list[StoredFile] = []
    groups: list[StoredGroup] = []
    mcp_servers: list[Json] = []
    skills: list[Json] = []
    perdure: Extras = Extras()


_LONG_LISTS: dict[long_json.Path, type[Record]] = {
    ("agents", "*", "perdure", "conversations", "*", "messages"): Message,
    ("blocks", "*", "perdure", "revisions"): Revision,
    ("perdure", "archives", "*", "passages"): Passage,
}


def _spooled(model: type[Record], where: str, flaws: list[str], items: Iterator[Any]) -> Spool[Record]:
    """Only notes a flaw, since the file may turn out to be of a newer format."""
    spool = Spool(model)
    for number, item in enumerate(items):
        try:
            spool.append(model.model_validate(item))
        except ValidationError as error:
            flaws[:] = flaws or [f"{where}.{number}.{describe_violations(error.errors())}"]
    return spool


def parse(data: BinaryIO) -> AgentFile:
    flaws: list[str] = []
    collectors = {path: partial(_spooled, model, path[-1], flaws) for path, model in _LONG_LISTS.items()}
    encoding = json.detect_encoding(data.read(4))
    data.seek(0)
    try:
        content = long_json.read(cast(BinaryIO, codecs.EncodedFile(data, "utf-8", encoding)), collectors)
        if isinstance(content, str):  # Letta's client hands exports over so.
            content = long_json.read(BytesIO(content.encode()), collectors)
    except ValueError as error:
        raise Invalid(f"The agent file is not usable JSON: {error}") from None
    if not isinstance(content, dict) or "agents" not in content:
        old = isinstance(content, dict) and "core_memory" in content
        raise Invalid(
            "This is Letta's old single-agent layout. Export it again."
            if old
            else "This is not an agent file: it has no `agents`."
        )
    if isinstance(extras := content.get("perdure"), dict) and extras.get("format", FORMAT) != FORMAT:
        raise Invalid(f"The agent file has the format {extras['format']}, from a newer Perdure. Upgrade Perdure.")
    if flaws:
        raise Invalid(f"The agent file is damaged. {flaws[0]}")
    try:
        file = AgentFile.model_validate(content)
    except ValidationError as error:
        raise Invalid(f"The agent file is damaged. {describe_violations(error.errors())}") from None
    for tool in file.tools:
        tool.perdure = file.perdure.tools.get(tool.id, tool.perdure)
    for kind in (file.agents, file.blocks, file.tools, [*file.sources, *file.perdure.archives], file.files):
        if len(ids := [each.id for each in kind]) > len(set(ids)):
            raise Invalid(f"The agent file is damaged. It has the id {max(ids, key=ids.count)} twice.")
    return file


def as_far_as_valid(model: type[M], fields: Json, notes: list[str], where: str) -> M:
    """Leaves out each field that the API would refuse, and notes why."""
    fields = {name: value for name, value in fields.items() if value is not None}
    while True:
        try:
            return model.model_validate(fields, context=FROM_FILE)
        except ValidationError as error:
            if not (
                faults := {
                    str(each["loc"][0]): each for each in error.errors() if each["loc"] and each["loc"][0] in fields
                }
            ):
                raise Invalid(f"{where}: {describe_violations(error.errors())}") from None
            notes += [f"{where}: left out {describe_violations([fault])}." for fault in faults.values()]
            fields = {name: value for name, value in fields.items() if name not in faults}


def some(fields: Json, *names: str) -> Json:
    return {name: fields[name] for name in names if fields.get(name) is not None}
