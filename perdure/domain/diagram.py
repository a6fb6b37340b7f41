"""Rules and states as a Mermaid flowchart."""

import re
from collections.abc import Sequence

from perdure.domain.rules import Flow, Rule, RuleType


def mermaid(rules: Sequence[Rule], flow: Flow | None, current: str | None) -> str:
    lines = _states(flow, current) if flow else []
    if rules or not flow:
        lines += _rules(rules)
    return "\n".join(["flowchart TD", *(f"    {line}" for line in lines)])


def _quoted(*lines: str) -> str:
    """Users' names and values stay text: all but plain characters become entities."""
    return '"' + "<br>".join(re.sub(r"[^\w ,.=-]", lambda match: f"#{ord(match[0])};", line) for line in lines) + '"'


def _states(flow: Flow, current: str | None) -> list[str]:
    node = {state.name: f"s{number}" for number, state in enumerate(flow.states)}
    lines = [f"begin((start)) --> {node[flow.initial]}"]
    for state in flow.states:
        text = _quoted(state.name, *filter(None, [", ".join(state.tools)]))
        lines.append(f"{node[state.name]}((({text})))" if state.final else f"{node[state.name]}[{text}]")
        for transition in state.transitions:
            when = transition.outcome if transition.value is None else f"= {transition.value}"
            lines.append(f"{node[state.name]} -->|{_quoted(f'{transition.tool} {when}')}| {node[transition.to]}")
    return [*lines, f"style {node[flow.state(current).name]} stroke-width:4px"]


def _rules(rules: Sequence[Rule]) -> list[str]:
    names = sorted({tool for rule in rules for tool in rule.tools()})
    node = {name: f"t{number}" for number, name in enumerate(names)}
    notes: dict[str, list[str]] = {name: [] for name in names}
    edges = []
    for rule in rules:
        source = node[rule.tool_name]
        match rule.type:
            case RuleType.RUN_FIRST:
                edges.append(f"first((start)) --> {source}")
            case RuleType.CHILDREN:
                edges += [f"{source} --> {node[child]}" for child in rule.children]
            case RuleType.PARENT:
                edges += [f'{source} ==>|"only after"| {node[child]}' for child in rule.children]
            case RuleType.CONDITIONAL:
                edges += [
                    f"{source} -->|{_quoted(f'= {value}')}| {node[child]}" for value, child in rule.branches.items()
                ]
                if rule.default_child and not rule.strict:
                    edges.append(f'{source} -.->|"otherwise"| {node[rule.default_child]}')
            case RuleType.EXIT:
                edges.append(f"{source} --> done(((stop)))")
            case RuleType.MAX_COUNT:
                notes[rule.tool_name].append(f"at most {rule.limit}")
            case _:
                notes[rule.tool_name].append(rule.type.replace("_", " "))
    return [f"{node[name]}[{_quoted(name, *notes[name])}]" for name in names] + edges or [
        'any["any tool, in any order"]'
    ]
