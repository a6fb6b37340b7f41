"""Routes that list and answer calls that wait for approval."""

from typing import Annotated, Literal

from fastapi import Path, Query

from perdure.api import routing
from perdure.api.approvals.shapes import ApprovalResponse, Verdict
from perdure.api.dependencies import Caller
from perdure.api.shapes import PageQuery
from perdure.domain.ids import id_pattern
from perdure.domain.runs.calls import Consent
from perdure.domain.runs.protocol import ConversationRef
from perdure.store.runs import approvals
from perdure.tools import edited_arguments

routes = routing.router("approvals")

ApprovalId = Annotated[str, Path(pattern=id_pattern("approval"))]


class ApprovalQuery(PageQuery):
    agent_id: str | None = None
    run_id: str | None = None
    status: Consent | Literal["any"] = Consent.PENDING


class ApprovalVerdict(Verdict):
    approve: bool


@routes.get("/approvals/")
async def list_approvals(caller: Caller, query: Annotated[ApprovalQuery, Query()]) -> list[ApprovalResponse]:
    """The calls that wait, oldest first. With `status=any`, also those that were decided, and by whom."""
    page, status = query.page(caller.tenant_id, "asc"), None if query.status == "any" else query.status
    async with caller.database.connection() as conn:
        found = await approvals.search(conn, caller.tenant_id, page, status, **query.given("agent_id", "run_id"))
        return [*map(ApprovalResponse.of, found, await approvals.requesters(conn, found))]


@routes.get("/approvals/{approval_id}")
async def retrieve_approval(caller: Caller, approval_id: ApprovalId) -> ApprovalResponse:
    async with caller.database.connection() as conn:
        approval = await approvals.get(conn, caller.tenant_id, approval_id)
        return ApprovalResponse.of(approval, *await approvals.requesters(conn, [approval]))


@routes.post("/approvals/{approval_id}")
async def decide_approval(caller: Caller, approval_id: ApprovalId, body: ApprovalVerdict) -> ApprovalResponse:
    """Answers one call, without waiting for the run that goes on."""
    async with caller.database.connection() as conn:
        approval = await approvals.get(conn, caller.tenant_id, approval_id)
    answer = approval.conversation_id, [body.decision(approval.key)], approval.message_id
    await edited_arguments.check(caller.database, *answer)
    async with caller.database.transaction() as conn:
        await approvals.decide(conn, caller.actor, *answer)
        approval = await approvals.get(conn, caller.tenant_id, approval_id)
    caller.services.waker.wake(ConversationRef(agent_id=approval.agent_id, conversation_id=approval.conversation_id))
    return ApprovalResponse.of(approval, None)
