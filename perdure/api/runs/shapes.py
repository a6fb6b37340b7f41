"""Letta's shapes for runs."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from perdure.api.messages.shapes import LettaMessage
from perdure.api.shapes import MAX_INT, LongPageQuery, Period
from perdure.domain.base import Json, Record, now
from perdure.domain.ids import new_id
from perdure.domain.rules.checks import CheckVerdict
from perdure.domain.runs.attachments import FileLink
from perdure.domain.runs.reports import Webhook
from perdure.domain.runs.requesters import Audience
from perdure.domain.runs.runs import Failure, Run, RunStatus, Waiting
from perdure.domain.runs.steps import Step, StepKind, StepStatus, Usage
from perdure.domain.runs.stop_reasons import StopReason
from perdure.domain.runs.waits import WaitKind
from perdure.store.runs.runs import RunFilter


def nanoseconds(start: datetime | None, end: datetime | None) -> int | None:
    return int((end - start).total_seconds() * 1e9) if start and end else None


def total_usage(steps: Sequence[Step]) -> Usage:
    return sum((step.usage for step in steps), Usage())


class StopReasonMessage(BaseModel):
    message_type: Literal["stop_reason"] = "stop_reason"
    stop_reason: StopReason

    @classmethod
    def of(cls, run: Run) -> "StopReasonMessage":
        assert run.stop_reason, "a constraint gives every finished run one"
        return cls(stop_reason=run.stop_reason)


class UsageStatistics(BaseModel):
    message_type: Literal["usage_statistics"] = "usage_statistics"
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    cached_input_tokens: int
    cache_write_tokens: int
    reasoning_tokens: int
    step_count: int
    context_tokens: int | None

    @classmethod
    def of(cls, steps: Sequence[Step]) -> "UsageStatistics":
        usage = total_usage(steps)
        replies = [step for step in steps if step.kind is StepKind.REPLY and step.status is StepStatus.SUCCESS]
        return cls(
            **usage.model_dump(exclude={"cached_tokens"}),
            total_tokens=usage.total_tokens,
            cached_input_tokens=usage.cached_tokens,
            step_count=len(replies),
            context_tokens=replies[-1].usage.total_tokens if replies else None,
        )


class TurnResponse(BaseModel):
    messages: list[LettaMessage]
    stop_reason: StopReasonMessage
    usage: UsageStatistics
    files: list[FileLink] = Field(description="Ours. Those that its tools returned.")


class Ping(BaseModel):
    message_type: Literal["ping"] = "ping"
    id: str = Field(default_factory=lambda: new_id("ping"))
    date: datetime = Field(default_factory=now)
    run_id: str
    status: RunStatus
    waiting: Waiting | None

    @classmethod
    def of(cls, run: Run) -> "Ping":
        return cls(run_id=run.id, status=run.status, waiting=run.waiting)


class ErrorMessage(BaseModel):
    message_type: Literal["error_message"] = "error_message"
    run_id: str
    error_type: str
    message: str
    detail: str


class RunMetadata(BaseModel):
    waiting: Waiting | None = Field(description="Set while the provider is failing and the run keeps trying.")
    error: Failure | None


class RunWait(Record):
    kind: WaitKind | Literal["queue", "model", "tool"]
    id: str | None = Field(None, description="Of an approval, the id by which to answer it.")
    description: str
    since: datetime
    due_at: datetime | None = Field(None, description="When it is tried again, or given up.")
    deferred: bool = Field(False, description="The turn goes on without it.")


class RunResponse(BaseModel):
    id: str
    agent_id: str
    conversation_id: str | None
    status: RunStatus
    stop_reason: StopReason | None
    background: bool
    created_at: datetime
    completed_at: datetime | None
    total_duration_ns: int | None
    callback_url: str | None
    callback_sent_at: datetime | None
    callback_status_code: int | None
    callback_error: str | None
    request_config: Json
    turn_id: str = Field(description="Ours. The first run of its turn. Pauses, retries and late results add more.")
    merged_into: str | None = Field(description="Ours. The run whose turn it has joined, and whose outcome it gets.")
    retry_of: str | None = Field(description="Ours.")
    regenerates: str | None = Field(description="Ours.")
    answered_by: str | None = Field(description="Ours. The person who replied in the agent's place.")
    audience: Audience = Field(description="Ours. Who it was made for.")
    template: str | None = Field(description="Ours. With the next, what it ran under, once it has begun.")
    template_version: int | None
    cost: float | None = Field(None, description="Ours. US dollars, with its tasks and passes. Null if unknown.")
    metadata: RunMetadata
    waits: list[RunWait] | None = Field(None, description="Ours. What it waits for. Only when one run is retrieved.")
    verdicts: list[CheckVerdict] | None = Field(None, description="Ours. Its checks' last 100. Likewise.")

    @classmethod
    def of(cls, run: Run) -> "RunResponse":
        attempt = run.webhook_attempt
        return cls(
            **{**dict(run), "conversation_id": run.further_conversation_id},
            callback_url=next((each.url for each in run.listeners if isinstance(each, Webhook)), None),
            callback_sent_at=attempt.sent_at if attempt else None,
            callback_status_code=attempt.status_code if attempt else None,
            callback_error=attempt.error if attempt else None,
            background=run.options.background,
            retry_of=run.options.retry_of,
            regenerates=run.options.regenerates,
            answered_by=run.options.answered_by,
            audience=run.shown_to,
            total_duration_ns=nanoseconds(run.created_at, run.completed_at),
            request_config=run.options.view,
            metadata=RunMetadata(waiting=run.waiting, error=run.failure),
        )


class RunQuery(LongPageQuery, Period):
    conversation_id: str | None = None
    agent_id: str | None = None
    agent_ids: list[str] = []
    statuses: list[str] = []
    active: bool = False
    background: bool | None = None
    stop_reason: str | None = None
    ascending: bool = False
    ids: list[str] = Field([], max_length=100, description="Ours. Only these runs.")
    tag: str | None = Field(None, description="Ours. One that its agent has.")
    template: str | None = Field(None, description="Ours.")
    template_version: int | None = Field(None, ge=1, le=MAX_INT, description="Ours.")
    failed_tool: str | None = Field(None, description="Ours. A tool that failed in it, or `*` for any.")

    def filter(self) -> RunFilter:
        agent_ids = [*self.agent_ids, *filter(None, [self.agent_id])]
        conversation_id = self.agent_id if self.conversation_id == "default" else self.conversation_id
        return RunFilter(
            agent_ids,
            self.statuses,
            self.active,
            self.background,
            self.stop_reason,
            conversation_id,
            **self.given("since", "until", "tag", "template", "template_version", "failed_tool"),
            ids=self.ids,
        )
