"""What a built-in tool is: a model of its arguments, with its description as the docstring."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from perdure.domain.agents import Agent, AgentType
from perdure.domain.base import Json, given
from perdure.domain.errors import BadArguments, describe_violations
from perdure.domain.ids import derived_id
from perdure.domain.memory.blocks import Author
from perdure.domain.models.prompts import Snapshot
from perdure.domain.runs.conversations import Conversation
from perdure.domain.runs.messages import File
from perdure.domain.runs.requesters import Audience
from perdure.domain.runs.runs import Run
from perdure.domain.runs.waits import Question
from perdure.domain.tools.tools import ADDED_ARGUMENTS, Occasion, Tool, ToolKind, Trait
from perdure.memory.search.indexer import Indexer
from perdure.settings import Settings
from perdure.store.db.database import Connection, Database
from perdure.tools.results import Result


@dataclass(frozen=True)
class EditScope:
    """What an edit works with: an open transaction, and the run that it belongs to."""

    conn: Connection
    agent: Agent
    conversation: Conversation | None  # None outside a run, where no model has seen anything.
    snapshot: Snapshot
    author: Author
    run: Run | None
    settings: Settings
    allowed: Sequence[str] = ()  # For a call that delegates: the tools that the rules allow at this point.


@dataclass(frozen=True)
class LookupScope:
    """What a lookup works with."""

    database: Database
    indexer: Indexer
    agent: Agent
    run_id: str | None
    audience: Audience
    result_tokens: int  # A longer result would be clipped.
    settings: Settings
    conversation_id: str | None
    run_python: Callable[[str, dict[str, bytes]], Awaitable[Result]]  # Code, in the sandbox, beside those files.


class Builtin(BaseModel, ABC):
    """A built-in tool. Its fields are its arguments, and a subclass's docstring is what the model reads of it."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    name: ClassVar[str]
    kind: ClassVar[ToolKind]
    traits: ClassVar[tuple[Trait, ...]] = ()
    default_for: ClassVar[tuple[AgentType, ...]] = ()  # The types of agent that get it when they are created.
    default_with_sleeptime: ClassVar[bool] = False  # An agent gets it when it gets a sleep-time agent.
    occasion: ClassVar[Occasion | None] = None
    advanced_arguments: ClassVar[tuple[str, ...]] = ()
    parallel: ClassVar[bool | None] = False

    @classmethod
    def as_tool(cls, tenant_id: str) -> Tool:
        schema = cls.model_json_schema()
        parameters = _object(schema, schema.get("$defs", {}))
        description = " ".join(inspect.cleandoc(cls.__doc__ or "").split())
        return Tool(
            id=derived_id("tool", tenant_id, cls.name),
            name=cls.name,
            kind=cls.kind,
            description=description,
            parameters=parameters,
            idempotent=True,
            parallel=cls.parallel,
            traits=list(cls.traits),
            occasion=cls.occasion,
            advanced_arguments=list(cls.advanced_arguments),
        )

    @classmethod
    def parse(cls, arguments: Json) -> Self:
        """Checks a call's arguments.

        Models often fill an optional argument with null, which means the same as leaving it out.
        """
        own = {k: v for k, v in arguments.items() if k not in ADDED_ARGUMENTS and v is not None}
        try:
            return cls.model_validate(own)
        except ValidationError as error:
            names = ", ".join(field.alias or name for name, field in cls.model_fields.items())
            again = f"Call it again. Its arguments are: {names or 'none'}."
            raise BadArguments(
                f"Wrong arguments for {cls.name}. {describe_violations(error.errors())}. {again}"
            ) from None


class Edit(Builtin):
    """A tool whose effect is in Postgres, and commits with its result."""

    kind = ToolKind.EDIT

    @abstractmethod
    async def apply(self, scope: EditScope) -> str | Result:
        """Makes the edit, in the transaction that stores its result."""


class Lookup(Builtin):
    """A tool that only reads, outside any transaction."""

    kind = ToolKind.LOOKUP
    parallel: ClassVar[bool | None] = None

    @abstractmethod
    async def find(self, scope: LookupScope) -> str | Result:
        """Does the lookup. It writes nothing, so it may run more than once."""


class Ask(Builtin):
    """A tool whose call stays open, with nothing running, until other runs have answered."""

    kind = ToolKind.ASK
    ends_at_news: ClassVar[bool] = False  # A steer or a late result ends the call, in place of setting it aside.

    @abstractmethod
    async def send(self, scope: EditScope, call_key: str) -> None:
        """Stores its questions, and the runs that will answer them."""

    @classmethod
    @abstractmethod
    def result(cls, asked: Sequence[Question]) -> Result: ...

    @classmethod
    async def files(cls, conn: Connection, asked: Sequence[Question]) -> list[tuple[File, str]]:
        """Those that come back with the answers."""
        return []


def _object(schema: Json, definitions: Json) -> Json:
    properties = {name: _compact(field, definitions) for name, field in schema["properties"].items()}
    return {"type": "object", "properties": properties, "required": schema.get("required", [])}


def _compact(field: Json, definitions: Json) -> Json:
    """Reduces a field's schema to what helps a model, since it is in every prompt."""
    inner = next((option for option in field.get("anyOf", ()) if option.get("type") != "null"), field)
    if "$ref" in inner:
        inner = definitions[inner["$ref"].rpartition("/")[2]]
    if "properties" in inner:
        return _object(inner, definitions) | given(description=field.get("description"))
    kept = {key: value for key, value in {**inner, **field}.items() if key in ("type", "enum", "description")}
    return {**kept, "items": _compact(inner["items"], definitions)} if "items" in inner else kept
