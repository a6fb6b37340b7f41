"""Answers to calls that wait: approvals, denials, and the results of clients' own tools."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from perdure.api.shapes import Document, Input, Name
from perdure.domain.base import Json
from perdure.domain.memory.blocks import API_AUTHOR
from perdure.domain.runs.approvals import Approval
from perdure.domain.runs.calls import Consent
from perdure.domain.runs.messages import Decision
from perdure.domain.runs.requesters import Requester
from perdure.domain.text import parse_json


def _as_text(returned: Any) -> Any:
    if not isinstance(returned, list):
        return returned
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in returned):
        raise ValueError("Perdure supports only text in a tool's result")
    return "\n".join(part["text"] for part in returned)


def _as_object(arguments: Any) -> Any:
    """An approval shows its arguments as JSON text, so they may come back so."""
    return parse_json(arguments) if isinstance(arguments, str) else arguments


class Verdict(Input):
    approve: bool | None = None
    reason: str | None = Field(None, max_length=10_000)
    approver: Name = Field(API_AUTHOR, description="Ours. Who decided, as the caller states it.")
    arguments: Annotated[Document, BeforeValidator(_as_object)] | None = Field(
        None, description="Ours. The call runs with these, in place of all the model's."
    )

    @model_validator(mode="after")
    def _only_an_approval_edits(self) -> Self:
        if self.arguments is not None and not self.approve:
            raise ValueError("`arguments` needs `approve` to be true")
        return self

    def decision(self, call_id: str) -> Decision:
        consent = Consent.APPROVED if self.approve else Consent.DENIED
        return Decision(call_id=call_id, consent=consent, decided_by=self.approver, **self.given("reason", "arguments"))


class CallAnswer(Verdict):
    type: Literal["approval", "tool"] | None = None
    tool_call_id: str
    tool_return: Annotated[str, BeforeValidator(_as_text)] | None = None
    status: Literal["success", "error"] = "success"
    stdout: list[str] | None = None
    stderr: list[str] | None = None

    @model_validator(mode="after")
    def _is_one_or_the_other(self) -> Self:
        if (self.approve is None) == (self.tool_return is None):
            raise ValueError("an answer needs either `approve` or `tool_return`")
        return self

    def answer(self) -> Decision:
        if self.tool_return is None:
            return self.decision(self.tool_call_id)
        result = {
            "result": self.tool_return,
            "ok": self.status == "success",
            "stdout": self.stdout,
            "stderr": self.stderr,
        }
        return self.decision(self.tool_call_id).but(consent=Consent.RETURNED, **result)


class AnswerInput(Verdict):
    """Answers call by call or, in the older form, gives one verdict on a whole request."""

    unsupported = ("group_id",)
    without_effect = ("otid",)  # The same answer twice is one run anyway.

    type: Literal["approval", "tool_return"] = "approval"
    approvals: list[CallAnswer] = Field([], max_length=1000)
    tool_returns: list[CallAnswer] = Field([], max_length=1000)
    approval_request_id: str | None = None

    @model_validator(mode="after")
    def _answers_something(self) -> Self:
        if bool(self.approvals or self.tool_returns) == (self.approve is not None):
            raise ValueError("give either `approvals`, `tool_returns`, or `approve` with `approval_request_id`")
        if self.approve is not None and not self.approval_request_id:
            raise ValueError("`approve` needs `approval_request_id`")
        return self


class ApprovalResponse(BaseModel):
    id: str
    agent_id: str
    conversation_id: str = Field(description="An agent's main conversation has the agent's id.")
    run_id: str
    tool_call_id: str
    tool: str
    arguments: str
    for_client: bool = Field(description="It waits for a client's result, and can only be denied here.")
    deferred: bool
    sender: str | None = Field(description="This and `context` say who is asking, while it waits.")
    context: Json | None
    status: Consent
    edited_arguments: Json | None
    reason: str | None
    decided_by: str | None = Field(description="The name that the caller gave, which proves nothing.")
    actor: str | None = Field(description="The key or the person that really gave the verdict.")
    next_run_id: str | None = Field(description="The run that went on, once all of its step's calls were answered.")
    created_at: datetime
    expires_at: datetime
    decided_at: datetime | None

    @classmethod
    def of(cls, approval: Approval, requester: Requester | None) -> "ApprovalResponse":
        decision = approval.result
        reason, decided_by = (decision.reason, decision.decided_by) if decision else (None, None)
        return cls(
            **dict(approval),
            **(requester or Requester()).model_dump(include={"sender", "context"}),
            tool_call_id=approval.key,
            for_client=approval.for_client,
            status=approval.status,
            expires_at=approval.due_at,
            decided_at=approval.resolved_at,
            deferred=approval.deferral is not None,
            edited_arguments=decision.arguments if decision else None,
            reason=reason,
            decided_by=decided_by,
            actor=decision.actor if decision else None,
        )
