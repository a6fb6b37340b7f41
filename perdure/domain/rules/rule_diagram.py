"""Rules and states as a graph, and that as a Mermaid flowchart."""

import re
from collections.abc import Sequence
from typing import Literal

from perdure.domain.base import Record
from perdure.domain.rules.rules import Flow, Rule, RuleType


class Node(Record):
    """A tool or a state."""

    id: str
    lines: list[str]
    shape: Literal["box", "start", "end"] = "box"
    current: bool = False


class Edge(Record):
    """What may follow what."""

    source: str
    target: str
    label: str = ""
    style: Literal["plain", "only", "otherwise"] = "plain"


class Graph(Record):
    """An agent's rules and states, ready to be drawn."""

    nodes: list[Node]
    edges: list[Edge]

    def mermaid(self) -> str:
        shapes, arrows = (
            {"box": "[{}]", "start": "(({}))", "end": "((({})))"},
            {"plain": "-->", "only": "==>", "otherwise": "-.->"},
        )
        lines = [node.id + shapes[node.shape].format(_quoted(*node.lines)) for node in self.nodes]
        lines += [
            f"{e.source} {arrows[e.style]}{f'|{_quoted(e.label)}|' if e.label else ''} {e.target}" for e in self.edges
        ]
        lines += [f"style {node.id} stroke-width:4px" for node in self.nodes if node.current]
        return "\n".join(["flowchart TD", *(f"    {line}" for line in lines)])


def _quoted(*lines: str) -> str:
    """Quotes a label for Mermaid. Users' names and values stay text: all but plain characters become entities."""
    return '"' + "<br>".join(re.sub(r"[^\w ,.=-]", lambda match: f"#{ord(match[0])};", line) for line in lines) + '"'


def graph(rules: Sequence[Rule], flow: Flow | None, state: str | None, last_tool: str | None) -> Graph:
    parts = [*([_states(flow, state)] if flow else []), *([_rules(rules, last_tool)] if rules else [])]
    nodes = [node for part in parts for node in part.nodes] or [Node(id="any", lines=["any tool, in any order"])]
    return Graph(nodes=nodes, edges=[edge for part in parts for edge in part.edges])


def _states(flow: Flow, current: str | None) -> Graph:
    ids = {state.name: f"s{number}" for number, state in enumerate(flow.states)}
    nodes, edges = [Node(id="begin", lines=["start"], shape="start")], [Edge(source="begin", target=ids[flow.initial])]
    for state in flow.states:
        lines = [state.name, *filter(None, [", ".join(state.tools)])]
        nodes.append(
            Node(
                id=ids[state.name],
                lines=lines,
                shape="end" if state.final else "box",
                current=state.name == flow.state(current).name,
            )
        )
        for transition in state.transitions:
            when = transition.outcome if transition.value is None else f"= {transition.value}"
            edges.append(Edge(source=ids[state.name], target=ids[transition.to], label=f"{transition.tool} {when}"))
    return Graph(nodes=nodes, edges=edges)


def _rules(rules: Sequence[Rule], last_tool: str | None) -> Graph:
    ids = {name: f"t{number}" for number, name in enumerate(sorted({tool for rule in rules for tool in rule.tools()}))}
    notes: dict[str, list[str]] = {name: [] for name in ids}
    edges = []
    for rule in rules:
        source = ids[rule.tool_name]
        match rule.type:
            case RuleType.RUN_FIRST:
                edges.append(Edge(source="first", target=source))
            case RuleType.CHILDREN:
                edges += [Edge(source=source, target=ids[child]) for child in rule.children]
            case RuleType.PARENT:
                edges += [
                    Edge(source=source, target=ids[child], label="only after", style="only") for child in rule.children
                ]
            case RuleType.CONDITIONAL:
                edges += [
                    Edge(source=source, target=ids[child], label=f"= {value}") for value, child in rule.branches.items()
                ]
                if rule.default_child and not rule.strict:
                    edges.append(
                        Edge(source=source, target=ids[rule.default_child], label="otherwise", style="otherwise")
                    )
            case RuleType.EXIT:
                edges.append(Edge(source=source, target="done"))
            case RuleType.MAX_COUNT:
                notes[rule.tool_name].append(f"at most {rule.limit}")
            case _:
                notes[rule.tool_name].append(rule.type.replace("_", " "))
    ends = [
        Node(id="first", lines=["start"], shape="start", current=last_tool is None),
        Node(id="done", lines=["stop"], shape="end"),
    ]
    used = [node for node in ends if any(node.id in (edge.source, edge.target) for edge in edges)]
    return Graph(
        nodes=[*used, *(Node(id=ids[name], lines=[name, *notes[name]], current=name == last_tool) for name in ids)],
        edges=edges,
    )
