"""Letta's shapes for tools."""

import asyncio
import re
import textwrap
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, Field, field_validator

from perdure import schema_checks
from perdure.api.shapes import Document, Input, Name, PageQuery, Tags
from perdure.domain.base import Json, given
from perdure.domain.errors import Invalid
from perdure.domain.ids import new_id
from perdure.domain.json_schema import object_schema
from perdure.domain.runs.attachments import SentFile
from perdure.domain.tools.tools import (
    LONGEST_WAIT_SECONDS,
    TOOL_NAME,
    ClientReach,
    Requirement,
    Tool,
    ToolKind,
    ToolSchema,
)
from perdure.store.agents.tools import ToolFilter
from perdure.tools.python import signature
from perdure.tools.results import Result

MAX_RETURN_CHARS = 16_000_000
_TOOL_TYPES = {
    ToolKind.EDIT: "letta_memory_core",
    ToolKind.LOOKUP: "letta_core",
    ToolKind.ASK: "letta_multi_agent_core",
    ToolKind.PYTHON: "custom",
    ToolKind.SCRIPT: "letta_core",
    ToolKind.WORKER: "custom",
    ToolKind.WORKFLOW: "custom",
    ToolKind.MCP: "external_mcp",
}
_FIELDS_OF_SOME_KINDS = {
    "source_code": [ToolKind.PYTHON],
    "pip_requirements": [ToolKind.PYTHON],
    "task_queue": [ToolKind.WORKER, ToolKind.WORKFLOW],
    "workflow_type": [ToolKind.WORKFLOW],
    "positional": [ToolKind.WORKFLOW],
}


class PipRequirement(Input):
    # No URL, path or option: only what an index can be asked for.
    name: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._,\[\]<>=!~* -]*$", max_length=200)
    version: str | None = Field(None, pattern=r"^[A-Za-z0-9._,+<>=!~* -]*$", max_length=100)


class ToolUpdate(Input):
    unsupported: ClassVar[tuple[str, ...]] = ("npm_requirements",)

    source_code: str | None = Field(None, max_length=signature.MAX_SOURCE_CHARS)
    source_type: Literal["python", "json"] | None = None
    description: str | None = Field(None, max_length=10_000)
    json_schema: Document | None = Field(
        None, description="`{name, description, parameters}`. By default, read from the source."
    )
    args_json_schema: Document | None = Field(None, description="The parameters alone.")
    pip_requirements: list[PipRequirement] | None = Field(None, max_length=100)
    return_char_limit: int | None = Field(None, ge=1, le=MAX_RETURN_CHARS)
    default_requires_approval: bool | None = None
    tags: Tags | None = None
    metadata_: Document | None = None
    idempotent: bool | None = Field(None, description="Ours. The tool may be run again after a crash.")
    locked: bool | None = Field(None, description="Ours. Registering its name again cannot loosen it.")
    client: ClientReach | None = Field(None, description="Ours. What the source's `client` can act on.")
    task_queue: Name | None = Field(None, description="Ours. The tool is an activity in your own worker, not source.")
    workflow_type: Name | None = Field(None, description="Ours. With `task_queue`: each call starts this workflow.")
    positional: bool | None = Field(None, description="Ours. The workflow takes an argument for each parameter.")
    parallel: bool | None = Field(
        None, description="Ours. Its calls may run side by side. By default, as `idempotent`."
    )
    enable_parallel_execution: bool | None = Field(None, description="If true, the same as `parallel`.")
    background: bool | None = Field(None, description="Ours. The turn goes on, and the result comes as a message.")
    timeout_seconds: float | None = Field(
        None, gt=0, le=LONGEST_WAIT_SECONDS, description="Ours. How long a late result, or its workflow, may take."
    )

    @field_validator("source_code")
    @classmethod
    def _as_a_module(cls, source: str) -> str:
        """Takes the source as editors save it, and as `inspect.getsource` gives a nested function's."""
        source = source.removeprefix("\ufeff").replace("\r\n", "\n")
        return textwrap.dedent(source) if source.lstrip("\n")[:1] in " \t" else source

    async def new_tool(self) -> Tool:
        if (self.source_code is None) == (self.task_queue is None):
            raise Invalid("A tool needs either `source_code` or a `task_queue`.")
        if self.task_queue and not (self.json_schema or {}).get("name"):
            raise Invalid("A tool in your own worker needs a `json_schema` with its name.")
        if self.workflow_type and not self.task_queue:
            raise Invalid("`workflow_type` needs the `task_queue` of the worker that has the workflow.")
        kind = ToolKind.WORKFLOW if self.workflow_type else ToolKind.WORKER if self.task_queue else ToolKind.PYTHON
        return await self.applied_to(Tool(id=new_id("tool"), kind=kind, name="", description="", parameters={}))

    async def applied_to(self, tool: Tool) -> Tool:
        if tool.kind.built_in:
            raise Invalid(f"{tool.name} is built in, and cannot be changed or deleted.")
        for field, kinds in _FIELDS_OF_SOME_KINDS.items():
            if getattr(self, field) and tool.kind not in kinds:
                raise Invalid(f"`{field}` does not apply to a tool of the kind {tool.kind}.")
        requirements = [Requirement(**dict(each)) for each in self.pip_requirements or ()]
        tool = tool.but(
            **self.given("tags", "idempotent", "task_queue", "locked", "client"),
            **self.given("workflow_type", "positional", "background", "timeout_seconds"),
            **given(parallel=self.enable_parallel_execution or None if self.parallel is None else self.parallel),
            **given(source=self.source_code, metadata=self.metadata_),
            requirements=tool.requirements if self.pip_requirements is None else requirements,
            **given(return_chars=self.return_char_limit, requires_approval=self.default_requires_approval),
        )
        schema = await asyncio.to_thread(self._schema, tool)
        await schema_checks.check({"json_schema.parameters": schema.parameters})
        if not re.fullmatch(TOOL_NAME, schema.name):
            raise Invalid(f"{schema.name!r} cannot name a tool: use up to 64 ASCII letters, digits, _ and -.")
        return tool.but(
            **dict(schema),
            schema_given=tool.schema_given or bool((self.json_schema or {}).get("parameters") or self.args_json_schema),
        )

    @field_validator("json_schema")
    @classmethod
    def _is_named_with_text(cls, schema: Json) -> Json:
        if not all(isinstance(schema.get(key) or "", str) for key in ("name", "description")):
            raise ValueError("its `name` and `description` must be strings")
        return schema

    def _schema(self, tool: Tool) -> ToolSchema:
        sent, source = self.json_schema or {}, self.source_code
        parameters = sent.get("parameters", self.args_json_schema)
        if source is not None and parameters is None and not tool.schema_given:
            derived = signature.schema_of(
                source, sent.get("name") or tool.name, self.description or sent.get("description")
            )
            return derived.but(name=str(sent.get("name") or derived.name))
        name = str(sent.get("name") or tool.name) or signature.entry_of(source or "").function
        documented = signature.description_of(source, name) if source is not None else ""
        if parameters is not None and not isinstance(parameters, dict):
            raise Invalid("`json_schema.parameters` must be a JSON Schema.")
        return ToolSchema(
            name=name,
            description=self.description or str(sent.get("description") or tool.description or documented),
            parameters=object_schema(tool.parameters if parameters is None else parameters, "json_schema.parameters"),
        )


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
            if name in (self.tool_types or [name])
            and name not in self.exclude_tool_types
            and (kind.built_in or not self.return_only_letta_tools)
        ]
        names = [*self.names, *filter(None, [self.name])]
        return ToolFilter(names=names, ids=self.tool_ids, kinds=kinds, containing=self.search)


class ToolResponse(BaseModel):
    id: str
    name: str
    description: str
    tool_type: str
    json_schema: Json
    source_code: str | None
    source_type: str = "python"
    pip_requirements: list[Requirement]
    return_char_limit: int
    default_requires_approval: bool
    idempotent: bool
    task_queue: str | None
    workflow_type: str | None
    positional: bool
    parallel: bool | None = Field(description="Null: as `idempotent`.")
    background: bool
    timeout_seconds: float | None
    locked: bool
    client: ClientReach
    tags: list[str]
    metadata_: Json | None

    @classmethod
    def of(cls, tool: Tool) -> "ToolResponse":
        return cls(
            **dict(tool),
            tool_type=_TOOL_TYPES[tool.kind],
            json_schema=tool.model_dump(include=set(ToolSchema.model_fields)),
            source_code=tool.source,
            pip_requirements=tool.requirements,
            return_char_limit=tool.return_chars,
            default_requires_approval=tool.requires_approval,
            metadata_=tool.metadata,
        )


class Upserted(ToolResponse):
    warnings: list[str] = Field(description="Ours. The safeguards of the tool that it replaced which no longer hold.")


class RunRequest(Input):
    args: Json = {}


class ExecutionResult(BaseModel):
    status: Literal["success", "error"]
    func_return: Any
    stdout: list[str]
    stderr: list[str]
    files: list[SentFile]

    @classmethod
    def of(cls, result: Result, tool: Tool) -> "ExecutionResult":
        shown = result.shown(tool.return_chars)
        return cls(
            status="success" if result.ok else "error",
            func_return=result.value if shown == result.text else shown,
            stdout=result.stdout.splitlines(),
            stderr=result.stderr.splitlines(),
            files=[SentFile(name=file.name, media_type=file.media_type, data=data) for file, data in result.files],
        )
