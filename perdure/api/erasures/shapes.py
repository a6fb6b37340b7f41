"""The shapes of long erasures."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from perdure.api.shapes import Input, UtcMoment
from perdure.store.agents.erasure_jobs import Job


class EraseRequest(Input):
    before: UtcMoment = Field(description="A date or a time, in UTC unless it has a zone. A later one means now.")
    keep_learned: bool = Field(False, description="Keep the facts and passages from before that time.")


class ErasureResponse(BaseModel):
    id: str
    agent_id: str
    status: Literal["running", "completed"]
    waits_for: str | None
    before: datetime | None
    removed: dict[str, int]
    removed_ids: dict[str, list[str]]
    kept_ids: dict[str, list[str]] = Field(description="What may still hold some of it, and is yours to deal with.")
    not_reached: list[str]
    created_at: datetime
    completed_at: datetime | None

    @classmethod
    def of(cls, job: Job) -> "ErasureResponse":
        return cls(**dict(job), **dict(job.receipt), status="completed" if job.completed_at else "running")
