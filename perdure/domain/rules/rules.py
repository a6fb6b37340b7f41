"""Tool rules and named states, as users set them. `rule_machine` runs them."""

from collections.abc import Iterable
from contextlib import suppress
from enum import StrEnum
from operator import not_
from typing import Any, Literal

from pydantic import Field

from perdure.domain.base import Json, Record
from perdure.domain.ids import digest
from perdure.domain.runs.calls import Call, Outcome
from perdure.domain.text import parse_json


class RuleType(StrEnum):
    """The kinds of tool rule, by Letta's names."""

    RUN_FIRST = "run_first"
    CHILDREN = "constrain_child_tools"
    PARENT = "parent_last_tool"
    CONDITIONAL = "conditional"
    MAX_COUNT = "max_count_per_step"
    EXIT = "exit_loop"
    CONTINUE = "continue_loop"
    REQUIRED = "required_before_exit"
    APPROVAL = "requires_approval"


def label(value: str) -> str:
    """Stands for a value that rules compare results with, where text may not go."""
    return digest(value)[:10]


class Rule(Record):
    """A constraint on when one tool is called."""

    type: RuleType
    tool_name: str
    children: list[str] = Field(default_factory=list)
    prefills: dict[str, Json] = Field(default_factory=dict)  # Arguments that override the model's, by tool.
    branches: dict[str, str] = Field(default_factory=dict)  # The next tool, by return value.
    default_child: str | None = None
    strict: bool = False  # With no matching branch, nothing is allowed.
    limit: int = 0
    deferred: bool = False
    when: Json | None = None  # A JSON Schema. Only arguments that fit it need approval.
    # Who may give the verdict. Left out where unset, so that a rule from before these is still the same text.
    group: str | None = Field(default=None, exclude_if=not_)
    other_than_asker: bool = Field(default=False, exclude_if=not_)
    refuse_signals: bool = Field(default=False, exclude_if=not_)

    @property
    def limits_approvers(self) -> bool:
        return bool(self.group or self.other_than_asker or self.refuse_signals)

    def without_text(self) -> "Rule":
        branches = {label(value): child for value, child in self.branches.items()}
        prefills: Json = {tool: {} for tool in self.prefills}
        return self.but(prefills=prefills, branches=branches, when=None, group=None)

    def branch_for(self, call: Call) -> str | None:
        """The rule must be `without_text`."""
        otherwise = None if self.strict else self.default_child
        return next((child for value, child in self.branches.items() if value in call.matched), otherwise)

    def tools(self) -> set[str]:
        return {self.tool_name, *self.children, *self.branches.values(), *filter(None, [self.default_child])}


class ToolChoice(Record):
    """What one request asks about its client's tools. The agent's own stay free."""

    one_of: list[str] = Field(default_factory=list)  # The run cannot end but by calling one.
    barred: list[str] = Field(default_factory=list)


class Transition(Record):
    """The call and outcome that lead from one state to another."""

    tool: str
    outcome: Literal["success", "error"] = "success"
    value: str | None = None
    to: str

    def follows(self, call: Call) -> bool:
        return call.tool == self.tool and call.outcome == self.outcome and self.value in (None, *call.matched)


class State(Record):
    """A stage of a task, with its own instruction and tools."""

    name: str
    instruction: str = ""
    tools: list[str] = Field(default_factory=list)
    transitions: list[Transition] = Field(default_factory=list)
    must_call: bool = False  # The agent cannot end its turn here.
    final: bool = False

    def without_text(self) -> "State":
        transitions = [t if t.value is None else t.but(value=label(t.value)) for t in self.transitions]
        return self.but(instruction=self.instruction and label(self.instruction), transitions=transitions)


class Flow(Record):
    """An agent's named states."""

    initial: str
    states: list[State]
    persist: bool = False  # A run starts where the last one stopped, unless that was a final state.

    def state(self, name: str | None) -> State:
        """The initial one, for a name that the flow does not have."""
        by_name = {state.name: state for state in self.states}
        return by_name.get(name or "") or by_name[self.initial]

    def start(self, last: str | None) -> str:
        return self.state(last).name if self.persist and not self.state(last).final else self.initial

    def after(self, name: str | None, call: Call) -> str:
        """A transition on a value wins over one without. The flow must be `without_text`."""
        state = self.state(name)
        ordered = sorted(state.transitions, key=lambda transition: transition.value is None)
        return next((transition.to for transition in ordered if transition.follows(call)), state.name)

    def without_text(self) -> "Flow":
        return self.but(states=[state.without_text() for state in self.states])


def compared_values(tool: str, rules: Iterable[Rule], flow: Flow | None) -> list[str]:
    values = [value for rule in rules if rule.tool_name == tool for value in rule.branches]
    transitions = [t for state in (flow.states if flow else ()) for t in state.transitions if t.tool == tool]
    return list(dict.fromkeys([*values, *(t.value for t in transitions if t.value is not None)]))


def matched_labels(returned: Any, outcome: Outcome, values: Iterable[str]) -> list[str]:
    """Hashes of the rules' values that a result matches, which is all that a workflow learns of it."""
    return [label(value) for value in values if outcome is Outcome.SUCCESS and _equals(returned, value)]


def _equals(returned: Any, value: str) -> bool:
    if isinstance(returned, str):
        if returned.strip() == value:
            return True
        with suppress(ValueError):  # Client and MCP tools can only return text.
            if not isinstance(parsed := parse_json(returned), str):
                return _equals(parsed, value)
        return returned.strip().lower() == value.lower() in ("true", "false")
    if isinstance(returned, dict):
        return "message" in returned and _equals(returned["message"], value)
    if returned is None or isinstance(returned, bool):
        return value.lower() in (str(returned).lower(), "null" if returned is None else None)
    with suppress(ValueError):
        number = parse_json(value)
        return isinstance(returned, int | float) and not isinstance(number, bool) and returned == number
    return False
