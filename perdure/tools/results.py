"""What came of running a tool."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from perdure.domain.blocks import Block
from perdure.domain.protocol import Returned
from perdure.domain.text import clean_json, to_json_text
from perdure.domain.tools import Tool, clipped

SHORTEST_SECRET = 4  # Hiding every "1" or "on" would shred a result, and protect nothing.
OUTCOME_UNKNOWN = (
    "The outcome is unknown: the tool was started, but {cause} before its result came back. "
    "It was not run again. Check whether it took effect before you repeat it."
)


@dataclass(frozen=True)
class Result:
    value: Any  # JSON.
    ok: bool = True
    stdout: str = ""
    stderr: str = ""
    block_changes: list[tuple[Block, str]] = field(
        default_factory=list
    )  # Each block as it was read, and its new value.
    length: int | None = None  # Of the whole text, if only its start is here.

    @property
    def text(self) -> str:
        return self.value if isinstance(self.value, str) else to_json_text(self.value)

    def shown(self, limit: int) -> str:
        return clipped(self.text, limit, self.length)

    def without(self, secrets: Mapping[str, str]) -> "Result":
        return replace(
            self,
            value=redacted(self.value, secrets),
            stdout=redacted(self.stdout, secrets),
            stderr=redacted(self.stderr, secrets),
            block_changes=[(block, redacted(value, secrets)) for block, value in self.block_changes],
        )


def failure(cause: str) -> Result:
    return Result(cause, ok=False)


def from_worker(returned: Returned, tool: Tool) -> Result:
    if returned.failure == "no_worker":
        return failure(f"The tool was not run: no worker on the task queue {tool.task_queue} took it.")
    if returned.failure:
        return failure(OUTCOME_UNKNOWN.format(cause="its worker was lost"))
    return Result(clean_json(returned.value), returned.ok, length=returned.length)


def redacted(value: Any, secrets: Mapping[str, str]) -> Any:
    if not secrets:
        return value
    if isinstance(value, dict):
        return {redacted(key, secrets): redacted(item, secrets) for key, item in value.items()}
    if isinstance(value, list):
        return [redacted(item, secrets) for item in value]
    text = str(value)
    for name, secret in sorted(secrets.items(), key=lambda item: -len(item[1])):
        # Also as it looks inside JSON and inside a Python repr.
        for spelling in (
            (secret, json.dumps(secret)[1:-1], repr(secret)[1:-1]) if len(secret) >= SHORTEST_SECRET else ()
        ):
            text = text.replace(spelling, f"[secret {name}]")
    return value if text == str(value) else text
