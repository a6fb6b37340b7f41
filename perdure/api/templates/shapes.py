"""The shapes of templates."""

from datetime import datetime
from typing import Annotated

from fastapi import Path
from pydantic import BaseModel, Field, field_validator

from perdure.api.agents.shapes import AgentCreate
from perdure.api.blocks.shapes import Version as Number
from perdure.api.shapes import Input
from perdure.domain.base import Json
from perdure.domain.templates import TEMPLATE_NAME, Version

NameInPath = Annotated[str, Path(pattern=TEMPLATE_NAME)]
Share = Annotated[float, Field(ge=0, le=1, description="The share of the agents that get the version.")]


class TemplateAgent(AgentCreate):
    @field_validator("key", "template", "secrets", "tool_exec_environment_variables")
    @classmethod
    def _is_for_one_agent(cls, value: object) -> object:
        if value:
            raise ValueError("cannot be in a template. Give it when you create each agent")
        return value


class TemplatePut(Input):
    agent: TemplateAgent
    rollout: Share = 1

    def source(self) -> Json:
        return self.agent.model_dump(mode="json", exclude_unset=True)


class PromoteRequest(Input):
    rollout: Share = 1


class RollbackRequest(Input):
    version: Number | None = Field(None, description="By default, end the canary, or else undo the last rollout.")


class Applied(BaseModel):
    name: str
    version: int


class VersionResponse(BaseModel):
    version: int
    agent: Json
    created_at: datetime

    @classmethod
    def of(cls, version: Version) -> "VersionResponse":
        return cls(version=version.number, agent=version.source, created_at=version.created_at)


class Checked(Applied):
    is_new: bool
    agent: Json = Field(description="As it would be stored.")
    current: VersionResponse | None = Field(description="The version that the agents are on, but for any canary.")
    notes: list[str]


class TemplateResponse(BaseModel):
    name: str
    version: int = Field(description="What its agents are on, but for the canary's share.")
    canary: int | None
    rollout: float = Field(description="The canary's share. 1 if there is none.")
    latest: int
    agents: int
    paused: bool
    changed_at: datetime


class VersionFigures(BaseModel):
    version: int
    runs: int
    failed_runs: int
    checks_passed: int
    checks_retried: int
    checks_blocked: int
    checks_failed: int
    steps: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    cost: float | None
    seconds: float = Field(description="The sum, from each run's start to its end.")
    waiting_runs: int = Field(description="Those that are held up now. The other figures do not have them yet.")
    waiting_for: list[str]
