"""`{{ NAME }}`, `{{ context.user.id }}` and `{{ NAME | default }}`, in what an MCP server is sent."""

import json
import re
from collections.abc import Mapping
from typing import Any

from perdure.domain.base import Json
from perdure.domain.errors import BadArguments

_PLACEHOLDER = re.compile(r"\{\{ ?([\w.-]+) ?(?:\|([^{}]*))?\}\}")


def are_in(text: str) -> bool:
    return _PLACEHOLDER.search(text) is not None


def with_defaults(text: str) -> str:
    """The text with the defaults of its secrets, which are secrets too, and with nothing of the context."""
    return _PLACEHOLDER.sub(lambda found: "" if found[1].startswith("context") else (found[2] or "").strip(), text)


def fill(text: str, secrets: Mapping[str, str], context: Json) -> str:
    """A value that is no string goes in as JSON. Raises BadArguments for one that is missing, or unfit for a header."""

    def value_of(found: re.Match[str]) -> str:
        name, default = found.groups()
        root, *path = name.split(".")
        value: Any = context if root == "context" else secrets.get(name)
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        if value is None and default is None:
            raise BadArguments(f"The tool was not run, because this request did not bring `{name}`.")
        written = default.strip() if value is None else value if isinstance(value, str) else json.dumps(value)
        if not (written.isascii() and written.isprintable()):
            raise BadArguments(f"The tool was not run, because `{name}` has characters that a header cannot hold.")
        return written.strip()

    return _PLACEHOLDER.sub(value_of, text)
