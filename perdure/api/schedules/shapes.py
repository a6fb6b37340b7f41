"""Letta's shapes for schedules."""

from datetime import UTC, datetime, timedelta
from typing import Literal, Self

from pydantic import BaseModel, Field, StrictBool, field_validator, model_validator

from perdure.api.messages.inputs import MAX_MESSAGES, CallbackUrl, MessageInput
from perdure.api.messages.shapes import MessageType, shown_content
from perdure.api.shapes import Input
from perdure.domain.base import Json, now
from perdure.domain.runs.busy import IfBusy, MergeSeconds, check_sending
from perdure.domain.runs.limits import MaxSteps
from perdure.domain.runs.requesters import Audience
from perdure.domain.runs.schedules import Schedule

_EPOCH = datetime.fromtimestamp(0, UTC)
_MILLISECOND = timedelta(milliseconds=1)
_ON_ITS_WAY = timedelta(seconds=2)  # A request for the present moment takes time to arrive.
_PLAUSIBLE_MILLISECONDS = (10**11, 10**14)  # The years 1973 to 5138. Seconds and microseconds fall outside.


class Timing(Input):
    type: Literal["one-time", "recurring"] = "one-time"
    scheduled_at: float | None = Field(None, description="Unix time in milliseconds. It must not be past.")
    cron_expression: str | None = Field(None, max_length=256, description="In the agent's time zone.")

    @field_validator("scheduled_at")
    @classmethod
    def _is_a_time_to_come(cls, value: float) -> float:
        if not _PLAUSIBLE_MILLISECONDS[0] <= value <= _PLAUSIBLE_MILLISECONDS[1]:
            raise ValueError("must be a Unix time in milliseconds, such as 1798761600000")
        if (moment := _EPOCH + value * _MILLISECOND) < now() - _ON_ITS_WAY:
            raise ValueError(f"{moment:%F %T} UTC is in the past. It is now {now():%F %T} UTC")
        return value

    @model_validator(mode="after")
    def _fits_its_type(self) -> Self:
        wanted = "cron_expression" if self.type == "recurring" else "scheduled_at"
        if list(self.given("cron_expression", "scheduled_at")) != [wanted]:
            raise ValueError(f"a schedule of type {self.type} needs `{wanted}`, and nothing else")
        return self

    def moment(self) -> datetime:
        return _EPOCH + (self.scheduled_at or 0) * _MILLISECOND


class ScheduleCreate(Input):
    messages: list[MessageInput] = Field(min_length=1, max_length=MAX_MESSAGES)
    schedule: Timing
    callback_url: CallbackUrl | None = None
    include_return_message_types: list[MessageType] | None = None
    audience: Audience = Field(Audience.INTERNAL, description="Ours. `customer` shows its turns to talk keys.")
    max_steps: MaxSteps | None = Field(None, description="By default, the agent's.")
    if_busy: IfBusy | None = Field(None, description="Ours. By default, the agent's.")
    merge_seconds: MergeSeconds | None = Field(None, description="Ours.")
    respond: StrictBool = Field(True, description="Ours. False only stores the messages, and calls no model.")

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        check_sending(self.if_busy, self.merge_seconds, respond=self.respond)
        return self


class ScheduleCreated(BaseModel):
    id: str
    next_scheduled_at: str


class ScheduleResponse(BaseModel):
    id: str
    agent_id: str
    message: Json
    schedule: Json
    next_scheduled_time: str
    by_agent: bool = Field(description="Ours. The agent set it, as a wake-up.")
    last_run_id: str | None = Field(description="Ours.")
    audience: Audience = Field(description="Ours.")

    @classmethod
    def of(cls, schedule: Schedule) -> "ScheduleResponse":
        said = [
            {**each.model_dump(include={"role", "name", "otid", "sender_id"}), "content": shown_content(each)}
            for each in schedule.messages
        ]
        options = {
            "callback_url": schedule.callback_url,
            **schedule.options.model_dump(include={"max_steps", "if_busy", "merge_seconds", "respond"}),
            **schedule.options.view,
        }
        once = {"type": "one-time", "scheduled_at": (schedule.due_at - _EPOCH) / _MILLISECOND}
        return cls(
            **schedule.model_dump(include={"id", "agent_id", "by_agent", "last_run_id"}),
            audience=schedule.options.audience,
            message={"messages": said, **options},
            schedule={"type": "recurring", "cron_expression": schedule.cron} if schedule.cron else once,
            next_scheduled_time=schedule.due_at.isoformat(),
        )


class SchedulePage(BaseModel):
    scheduled_messages: list[ScheduleResponse]
    has_next_page: bool
