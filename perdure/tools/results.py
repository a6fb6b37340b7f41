"""What came of running a tool."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import TypeAdapter, ValidationError

from perdure.domain.base import Json
from perdure.domain.errors import BadArguments, Invalid, Refusal, describe_violations
from perdure.domain.memory.blocks import Block
from perdure.domain.runs import attachments
from perdure.domain.runs.attachments import SentFile
from perdure.domain.runs.messages import File
from perdure.domain.runs.protocol import Returned
from perdure.domain.runs.waits import McpTask, StartedCall
from perdure.domain.text import clean_json, to_json_text
from perdure.domain.tools.masking import redacted
from perdure.domain.tools.tools import clipped
from perdure.memory.attachments import returned_by_a_tool
from perdure.memory.context import prompt_texts
from perdure.store.runs.scratch import Changes

_A_FILE = "A file is {type, name, data, media_type?}, and a Python tool can give its `data` as bytes."
OUTCOME_UNKNOWN = (
    "The outcome is unknown: the tool was started, but {cause} before its result came back. "
    "It was not run again. Check whether it took effect before you repeat it."
)


@dataclass(frozen=True)
class Result:
    """What a tool returned, with what it printed and changed."""

    value: Any  # JSON.
    ok: bool = True
    stdout: str = ""
    stderr: str = ""
    block_changes: list[tuple[Block, str]] = field(
        default_factory=list
    )  # Each block as it was read, and its new value.
    length: int | None = None  # Of the whole text, if only its start is here.
    ran: bool = True
    note: str = ""  # For the model. Rules do not see it.
    for_customer: str | None = None  # Words that the customer is shown, whoever the turn is for.
    cites: list[str] = field(default_factory=list)
    unmasked: Any = field(default=None, repr=False)  # The value with its secrets, for rules to compare. Never stored.
    files: list[tuple[File, str]] = field(default_factory=list, repr=False)  # Each with its data.
    scratch: Changes | None = field(default=None, repr=False)
    is_pending: bool = False  # The real one will come later.
    mcp_task: McpTask | None = None  # Which will bring it.

    def as_json(self) -> Json:
        """To be kept until its turn comes. Its changes must have been made."""
        kept: Json = _ADAPTER.dump_python(self, mode="json", exclude={"unmasked", "block_changes", "scratch"})
        return kept

    @classmethod
    def from_json(cls, kept: Json) -> "Result":
        return _ADAPTER.validate_python(kept)

    @property
    def text(self) -> str:
        return self.value if isinstance(self.value, str) else to_json_text(self.value)

    def shown(self, limit: int) -> str:
        return clipped(self.text, limit, self.length)

    def told(self, limit: int) -> str:
        """As the model reads it."""
        attached = prompt_texts.FILES_ATTACHED.format(names=", ".join(file.name for file, _ in self.files))
        return "\n".join(filter(None, [self.shown(limit), self.note, attached if self.files else ""]))

    def cites_after(self, reply_id: str, lines: Sequence[str]) -> list[str]:
        """For a notice that quotes a call and then these lines. An erasure finds what each quotes, line for line."""
        return [reply_id, *(self.cites * len(lines) if len(self.cites) == 1 else self.cites)]

    def with_files_out(self) -> "Result":
        """Moves the files in its value to `files`. Do it before secrets are masked, which could damage them."""
        value, found = attachments.taken_out(self.value)
        try:
            return replace(self, value=value, files=returned_by_a_tool([*map(SentFile.model_validate, found)]))
        except (ValidationError, Invalid) as error:
            cause = describe_violations(error.errors()) if isinstance(error, ValidationError) else error
            return replace(self, value=f"The tool ran, but its files could not be kept. {cause} {_A_FILE}", ok=False)

    def without(self, secrets: Mapping[str, str]) -> "Result":
        # What a block held before is not the tool's to hide, even if it happens to equal a secret.
        changes = [
            (block, redacted(value, {name: secret for name, secret in secrets.items() if secret not in block.value}))
            for block, value in self.block_changes
        ]
        return replace(self, value=redacted(self.value, secrets), unmasked=self.value, block_changes=changes)


_ADAPTER = TypeAdapter(Result)
PENDING = Result("The result is pending, and only a run can wait for one.", ok=False, is_pending=True)


def as_result(said: str | Result) -> Result:
    return Result(said) if isinstance(said, str) else said


def failure(cause: str) -> Result:
    return Result(cause, ok=False)


def refused(refusal: Refusal) -> Result:
    return Result(str(refusal), ok=False, ran=not isinstance(refusal, BadArguments))


def from_worker(returned: Returned, task_queue: str | None) -> Result:
    if returned.pending:
        return PENDING
    if returned.failure == "no_worker":
        return failure(f"The tool was not run: no worker on the task queue {task_queue} took it.")
    if returned.failure:
        return failure(OUTCOME_UNKNOWN.format(cause="its worker was lost"))
    return Result(clean_json(returned.value), returned.ok, length=returned.length).with_files_out()


def result_of(started: StartedCall) -> Result:
    """Of a call whose wait is resolved."""
    if started.result is None:
        ending = "so it was cancelled" if started.is_followed or started.mcp_task else "and none will be taken now"
        late = f"No result came within {started.timeout_seconds:,.0f} seconds, {ending}."
        return failure(f"{late} Check whether it took effect before you repeat it.")
    return with_uploads(Result.from_json(started.result), started)


def with_uploads(result: Result, started: StartedCall) -> Result:
    if not (sent := started.uploads):
        return result
    return replace(result, files=[*result.files, *zip(sent.files, sent.file_data or (), strict=True)])
