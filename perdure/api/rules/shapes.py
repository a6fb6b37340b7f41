"""Letta's shapes for tool rules."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from perdure.api.shapes import MAX_INT, Document, Input, Name, Small
from perdure.domain.base import Json, given
from perdure.domain.rules.rules import Flow, Rule, RuleType
from perdure.domain.text import to_json_text
from perdure.domain.tools.tools import SEND_MESSAGE, TOOL_NAME

MAX_STATES = 100

ToolName = Annotated[str, Field(pattern=TOOL_NAME)]
Value = Annotated[
    Small[str], BeforeValidator(lambda value: to_json_text(value) if isinstance(value, int | float) else value)
]

# For each type, the field that it needs, and the others that it may have.
_FIELDS: dict[RuleType, tuple[str | None, ...]] = {
    RuleType.RUN_FIRST: (None, "args"),
    RuleType.CHILDREN: ("children", "child_arg_nodes"),
    RuleType.PARENT: ("children",),
    RuleType.CONDITIONAL: ("child_output_mapping", "default_child", "require_output_mapping"),
    RuleType.MAX_COUNT: ("max_count_limit",),
    RuleType.APPROVAL: (None, "deferred", "when", "group", "other_than_asker", "refuse_signals"),
}


class ChildArguments(Input):
    name: ToolName
    args: Document = {}


class ToolRule(Input):
    without_effect = ("prompt_template",)

    type: RuleType
    tool_name: ToolName
    args: Document | None = None
    children: list[ToolName] | None = Field(None, min_length=1, max_length=1000)
    child_arg_nodes: list[ChildArguments] | None = None
    child_output_mapping: dict[str, ToolName] | None = Field(None, min_length=1, max_length=100)
    default_child: ToolName | None = None
    require_output_mapping: bool | None = None
    max_count_limit: int | None = Field(None, ge=1, le=MAX_INT)
    deferred: bool | None = Field(None, description="Ours. The conversation goes on while the call waits.")
    when: Document | None = Field(None, description="Ours. A JSON Schema: only arguments that fit it need approval.")
    group: Name | None = Field(None, description="Ours. Only a key or a person in this group gives the verdict.")
    other_than_asker: bool | None = Field(None, description="Ours. Whoever sent the message cannot approve.")
    refuse_signals: bool | None = Field(None, description="Ours. No verdict is taken by signal or Nexus.")

    @model_validator(mode="after")
    def _has_the_fields_of_its_type(self) -> Self:
        needed, *optional = _FIELDS.get(self.type, (None,))
        if needed and needed not in self.model_fields_set:
            raise ValueError(f"a {self.type} rule needs `{needed}`")
        if stray := self.model_fields_set - {"type", "tool_name", needed, *optional}:
            raise ValueError(f"a {self.type} rule has no `{min(stray)}`")
        if stray := {node.name for node in self.child_arg_nodes or ()} - set(self.children or ()):
            raise ValueError(f"`child_arg_nodes` names {min(stray)}, which is not one of the `children`")
        if self.deferred and self.tool_name == SEND_MESSAGE:
            raise ValueError(f"{SEND_MESSAGE} cannot be `deferred`, since the turn cannot go on without it")
        return self

    def rule(self) -> Rule:
        prefills = {node.name: node.args for node in self.child_arg_nodes or ()} or {self.tool_name: self.args or {}}
        return Rule(
            type=self.type,
            tool_name=self.tool_name,
            children=self.children or [],
            prefills={tool: arguments for tool, arguments in prefills.items() if arguments},
            branches=self.child_output_mapping or {},
            default_child=self.default_child,
            strict=bool(self.require_output_mapping),
            limit=self.max_count_limit or 0,
            deferred=bool(self.deferred),
            when=self.when,
            group=self.group,
            other_than_asker=bool(self.other_than_asker),
            refuse_signals=bool(self.refuse_signals),
        )


def show_rule(rule: Rule) -> Json:
    fields = {
        "args": rule.prefills.get(rule.tool_name),
        "children": rule.children,
        "child_arg_nodes": [{"name": tool, "args": arguments} for tool, arguments in rule.prefills.items()] or None,
        "child_output_mapping": rule.branches,
        "default_child": rule.default_child,
        "require_output_mapping": rule.strict,
        "max_count_limit": rule.limit,
    }
    return {
        "type": rule.type,
        "tool_name": rule.tool_name,
        **{name: fields[name] for name in _FIELDS.get(rule.type, ()) if name and name in fields},
        **given(deferred=rule.deferred or None, when=rule.when),
        **rule.model_dump(include={"group", "other_than_asker", "refuse_signals"}),
    }


class TransitionInput(Input):
    tool: ToolName
    outcome: Literal["success", "error"] = "success"
    value: Value | None = None
    to: ToolName

    @model_validator(mode="after")
    def _errors_have_no_value(self) -> Self:
        if self.outcome == "error" and self.value is not None:
            raise ValueError("only a tool that succeeds has a `value`")
        return self


class StateInput(Input):
    name: ToolName
    instruction: str = Field("", max_length=20_000)
    tools: list[ToolName] = Field([], max_length=1000)
    transitions: list[TransitionInput] = Field([], max_length=100)
    must_call: bool = False
    final: bool = False


class FlowInput(Input):
    initial: ToolName | None = Field(None, description="By default, the first state.")
    states: list[StateInput] = Field(max_length=MAX_STATES, description="An empty list removes the flow.")
    persist: bool = False

    def flow(self) -> Flow | None:
        return (
            Flow.model_validate({**self.model_dump(), "initial": self.initial or self.states[0].name})
            if self.states
            else None
        )
