"""The format of a suite. docs/evals.md describes it."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator
from pydantic_core import to_jsonable_python
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from perdure.domain.base import Json
from perdure.domain.errors import SetupError, describe_violations

SHIPPED = {"memory": Path(__file__).with_name("memory.yaml")}


def _written_as_text(value: Any) -> Any:
    if not isinstance(value, str):
        raise ValueError(f"YAML read this as {value!r}, not as text. Put it in quotes")
    return value


def _pattern(value: Any) -> "re.Pattern[str]":
    try:
        return re.compile(_written_as_text(value), re.IGNORECASE | re.DOTALL)
    except re.error as error:
        raise ValueError(f"it is not a regular expression: {error}") from None


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


Text = Annotated[str, BeforeValidator(_written_as_text)]
Texts = Annotated[list[Text], BeforeValidator(_listed)]
Patterns = Annotated[list[Annotated[re.Pattern[str], BeforeValidator(_pattern)]], BeforeValidator(_listed)]
Data = Annotated[Json, BeforeValidator(to_jsonable_python)]
# A text is a regular expression. Any other value must be equal.
Argument = Annotated[Any, BeforeValidator(lambda v: _pattern(v) if isinstance(v, str) else to_jsonable_python(v))]


class Expectations(BaseModel, extra="forbid"):
    """What must hold after a step."""

    called: Texts = []
    not_called: Texts = []
    called_any: Texts = []
    called_with: dict[str, dict[str, Argument]] = {}
    no_calls: bool = False
    reply_matches: Patterns = []
    reply_lacks: Patterns = []
    rubric: Texts = []  # Its words, or the name of one of the agent's checks.
    block_contains: dict[str, Texts] = {}
    block_lacks: dict[str, Texts] = {}
    facts_contain: Texts = []
    facts_lack: Texts = []
    stop_reason: str | None = None


class Step(BaseModel, extra="forbid"):
    """One thing that is done to the agent."""

    say: Text | None = None
    approve: bool | None = None
    compact: bool = False
    reset: bool = False
    history: list[Data] = []
    passages: Texts = []
    expect: Expectations = Expectations()

    @model_validator(mode="after")
    def _does_one_thing(self) -> Self:
        if len(self.model_fields_set - {"expect"}) != 1:
            raise ValueError("a step has exactly one of say, approve, compact, reset, history and passages")
        return self


class Stub(BaseModel, extra="forbid"):
    """Stands in for a tool. One that the agent lacks is described here."""

    returns: Annotated[Any, BeforeValidator(to_jsonable_python)] = None
    fails: Text | None = None
    description: Text | None = None
    parameters: Data | None = None

    @model_validator(mode="after")
    def _has_one_result(self) -> Self:
        if len(self.model_fields_set & {"returns", "fails"}) != 1:
            raise ValueError("a stub has either `returns` or `fails`")
        return self


class Start(BaseModel, extra="forbid"):
    """Where the throwaway agent comes from."""

    agent: Text | Data | None = Field(None, description="The fields of a new agent, or the name or id of one to copy.")
    agent_file: Path | None = None
    stubs: dict[str, Stub] = {}

    @model_validator(mode="after")
    def _one_start(self) -> Self:
        if self.agent is not None and self.agent_file:
            raise ValueError("give either `agent` or `agent_file`")
        return self


class Case(Start):
    """One dialogue."""

    name: Text
    steps: list[Step] = Field(min_length=1)

    @model_validator(mode="after")
    def _can_fail(self) -> Self:
        if all(step.expect == Expectations() for step in self.steps):
            raise ValueError(f"the case {self.name!r} expects nothing")
        return self


class Suite(Start):
    """The cases of one YAML file."""

    template: Path | None = None
    cases: list[Case] = Field(min_length=1)


def load(path: Path) -> Suite:
    """Reads a suite. Its paths count from its folder."""
    try:
        suite = Suite.model_validate(YAML(typ="safe", pure=True).load(path.read_bytes()))
    except OSError as error:
        raise SetupError(
            f"Cannot read {path}: {error.strerror}. The suite that ships with Perdure is named `memory`."
        ) from None
    except (YAMLError, RecursionError) as error:
        raise SetupError(f"{path} is not valid YAML: {error}") from None
    except ValidationError as error:
        raise SetupError(f"{path}: {describe_violations(error.errors())}") from None
    suite.template = suite.template and path.parent / suite.template
    for start in (suite, *suite.cases):
        if start.agent_file and not (found := path.parent / start.agent_file).is_file():
            raise SetupError(f"{path}: there is no agent file {found}.")
        start.agent_file = start.agent_file and path.parent / start.agent_file
    return suite


def cases_of(suite: Suite, template: Json | None) -> list[Case]:
    """Each case with its own start, or else the suite's. A template replaces the suite's, and a case's goes on top."""
    for case in suite.cases:
        case.stubs = suite.stubs | case.stubs
        if template is not None:
            if case.agent_file or isinstance(case.agent, str):
                raise SetupError(
                    f"The case {case.name!r} starts from another agent, so it would not test the template."
                )
            own = case.agent or {}
            blocks: dict[str, Json] = {}
            for block in (*template.get("memory_blocks", ()), *own.get("memory_blocks", ())):
                blocks[block.get("label")] = blocks.get(block.get("label"), {}) | block
            case.agent = template | own | {"memory_blocks": [*blocks.values()]}
        elif case.agent is None and not case.agent_file:
            case.agent, case.agent_file = suite.agent, suite.agent_file
    return suite.cases
