"""Reads a template's file, and finds the line of a field that the server has refused."""

import re
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode
from ruamel.yaml.scalarstring import walk_tree

from perdure.cli.client import Client
from perdure.domain.base import Json
from perdure.domain.errors import SetupError
from perdure.domain.templates import TEMPLATE_NAME
from perdure.starter.operations import path as route
from perdure.starter.types import PerdureError

_PLACE = r"(?:body\.)?agent((?:\.[^:;]+)?): "


@dataclass(frozen=True)
class TemplateFile:
    """A file with `agent` and perhaps `name`, or with an agent's fields at its top."""

    path: Path
    name: str
    agent: Json
    root: Node
    prefix: list[str]  # The way from the root to the agent's fields.

    def check(self, client: Client, rollout: float = 1) -> Json:
        """Asks the server what applying it would do. Raises SetupError with the line of each fault."""
        try:
            return dict(client.post(route("templates", self.name, "check"), agent=self.agent, rollout=rollout))
        except PerdureError as error:
            if error.status not in (400, 422):
                raise
            faults = re.split(r"; (?=body\.)", str(error))
            raise SetupError("\n".join(map(self._placed, faults))) from None

    def _placed(self, fault: str) -> str:
        if not (found := re.match(_PLACE, fault)):
            return f"{self.path}: {fault}"
        steps, node, line = found[1].split(".")[1:], self.root, 0
        for step in [*self.prefix, *steps]:
            for key, child in _children(node):
                if key[0] == step:
                    node, line = child, key[1]
                    break
        cause = fault[found.end() :].replace("Extra inputs are not permitted", "There is no such field.")
        return f"{self.path}:{line + 1}: {'.'.join(steps) or 'agent'}: {cause}"


def _children(node: Node) -> list[tuple[tuple[str, int], Node]]:
    """Each child, after its key or index and that one's line."""
    if isinstance(node, MappingNode):
        return [((str(key.value), key.start_mark.line), child) for key, child in node.value]
    items = node.value if isinstance(node, SequenceNode) else []
    return [((str(number), child.start_mark.line), child) for number, child in enumerate(items)]


def _refuse_empty_fields(path: Path, node: Node) -> None:
    """The API takes null for absent, and so would not notice a misspelt field, or a text that a comma has split."""
    for (key, line), child in _children(node):
        if str(child.tag).endswith(":null") and not child.value:
            raise SetupError(
                f"{path}:{line + 1}: {key}: It has no value. Within braces, a text with a comma needs quotes."
            )
        _refuse_empty_fields(path, child)


def load(path: Path) -> TemplateFile:
    """Without a `name`, the template is named after the file."""
    try:
        content = path.read_bytes()
        root, document = YAML(typ="safe", pure=True).compose(content), YAML(typ="safe", pure=True).load(content)
        document = to_jsonable_python(document)
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except (YAMLError, RecursionError, ValueError) as error:
        raise SetupError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(document, dict):
        raise SetupError(f"{path} must hold a mapping, with `agent` and its fields.")
    name = str(document.pop("name", None) or path.stem)
    if not re.fullmatch(TEMPLATE_NAME, name):
        raise SetupError(f"{path}: the name {name!r} must be up to 100 of A-Z, a-z, 0-9, `.`, `_` and `-`.")
    _refuse_empty_fields(path, root)
    if "agent" not in document:
        return TemplateFile(path, name, document, root, [])
    if stray := [(key, line) for (key, line), _ in _children(root) if key not in ("name", "agent")]:
        raise SetupError(f"{path}:{stray[0][1] + 1}: {stray[0][0]}: Only `name` and `agent` go at the top. Indent it?")
    return TemplateFile(path, name, document["agent"], root, ["agent"])


def as_yaml(document: Any) -> str:
    """With texts of several lines as blocks, so that a difference shows line by line."""
    writer, written, document = YAML(), StringIO(), to_jsonable_python(document)
    writer.width = 10_000
    walk_tree(document)
    writer.dump(document, written)
    return written.getvalue()
