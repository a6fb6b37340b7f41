"""Letta's shapes for steps."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from perdure.api.shapes import PageQuery, UtcMoment
from perdure.domain.base import Json
from perdure.domain.rules.checks import CheckVerdict
from perdure.domain.runs.calls import Call, Outcome, call_key
from perdure.domain.runs.steps import Step, StepKind, StepStatus
from perdure.llm.prices import Prices
from perdure.store.runs.inner_calls import InnerCallRow
from perdure.store.runs.steps import StepFilter

Feedback = Literal["positive", "negative"]


class StepQuery(PageQuery):
    unsupported = ("project_id", "trace_ids")

    agent_id: str | None = None
    model: str | None = None
    feedback: Feedback | None = None
    has_feedback: bool | None = None
    tags: list[str] = []
    start_date: UtcMoment | None = None
    end_date: UtcMoment | None = None

    def filter(self) -> StepFilter:
        since, until = self.start_date, self.end_date
        return StepFilter(self.agent_id, None, self.model, self.feedback, self.has_feedback, self.tags, since, until)


class StepResponse(BaseModel):
    id: str
    agent_id: str
    run_id: str
    kind: StepKind
    number: int = Field(description="Ours. Its place among its turn's steps of its kind, from 0.")
    status: StepStatus
    model: str
    model_handle: str
    provider_name: str
    context_window_limit: int
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    cached_input_tokens: int
    cache_write_tokens: int
    reasoning_tokens: int
    error_data: Json | None
    feedback: Feedback | None
    tags: list[str]
    cost: float | None = Field(description="Ours. US dollars, where the model's price is known.")
    created_at: datetime
    completed_at: datetime | None

    @classmethod
    def of(cls, step: Step, prices: Prices) -> "StepResponse":
        provider, _, model_id = step.model.partition("/")
        return cls(
            **step.model_dump(exclude={"model"}),
            **dict(step.usage),
            cost=prices.cost(step.model, step.usage, step.created_at),
            model=model_id,
            model_handle=step.model,
            provider_name=provider,
            context_window_limit=step.context_window,
            total_tokens=step.usage.total_tokens,
            cached_input_tokens=step.usage.cached_tokens,
            error_data={"message": step.error} if step.error else None,
        )


class InnerCallResponse(BaseModel):
    idempotency_key: str
    tool: str
    arguments: str = Field(description="Their first 1,000 characters.")
    outcome: Outcome | None
    result: str | None = Field(description="Its first 1,000 characters, unless it quotes memory.")
    created_at: datetime
    completed_at: datetime | None

    @classmethod
    def of(cls, row: InnerCallRow) -> "InnerCallResponse":
        return cls(**row.model_dump(exclude={"result"}), idempotency_key=row.key, result=row.excerpt)


class CallResponse(BaseModel):
    idempotency_key: str
    tool: str | None
    outcome: Outcome | None
    calls: list[InnerCallResponse] = Field(description="Those that it has made, if it is a script.")

    @classmethod
    def of(cls, step: Step, index: int, call: Call, inner: list[InnerCallRow]) -> "CallResponse":
        own = [InnerCallResponse.of(row) for row in inner if row.index == index]
        return cls(idempotency_key=call_key(step.id, index), tool=call.tool, outcome=call.outcome, calls=own)


class StepWithCalls(StepResponse):
    calls: list[CallResponse] = Field(description="Ours.")
    verdicts: list[CheckVerdict] = Field(description="Ours. A turn's first step also has those on its input.")
