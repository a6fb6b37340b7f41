"""Routes that deliver a call's late result, or tell of its progress."""

from hmac import compare_digest
from typing import Annotated, Any

from fastapi import Path, Request
from pydantic import BaseModel, Field, StrictBool

from perdure.api import routing
from perdure.api.dependencies import Caller
from perdure.api.shapes import Input
from perdure.control import deliveries
from perdure.control.deliveries import Delivered
from perdure.domain.base import Json
from perdure.domain.ids import digest, id_pattern
from perdure.domain.runs.events import MAX_PROGRESS_CHARS
from perdure.domain.runs.protocol import Returned
from perdure.domain.tools.masking import redacted
from perdure.runtime import Runtime
from perdure.store.agents import audit, secrets
from perdure.store.runs import events, started_calls

routes = routing.router("late results")
CallKey = Annotated[str, Path(pattern=id_pattern("call"))]


class ResultRequest(Input):
    ok: StrictBool = True
    value: Any = None


class ProgressRequest(Input):
    text: str = Field(pattern=r"\S", max_length=MAX_PROGRESS_CHARS)


class Receipt(BaseModel):
    status: Delivered


@routes.post("/calls/{idempotency_key}/result")
async def deliver_result(caller: Caller, idempotency_key: CallKey, body: ResultRequest) -> Receipt:
    """Another result than the first is a 409. One for a call that is overdue or cancelled is a 410."""
    return await _deliver(caller.services.runtime, caller.tenant_id, idempotency_key, body)


@routes.post("/calls/{idempotency_key}/progress")
async def report_progress(caller: Caller, idempotency_key: CallKey, body: ProgressRequest) -> Json:
    """Adds an event to the agent's feed. The model is not told."""
    return await _report(caller.services.runtime, caller.tenant_id, idempotency_key, body)


@routes.post("/callbacks/{idempotency_key}/{token}")
async def deliver_result_by_callback(
    request: Request, idempotency_key: CallKey, token: str, body: ResultRequest
) -> Receipt:
    """A call's `callback_url`. It needs no key."""
    runtime = request.app.state.services.runtime
    return await _deliver(runtime, await _tenant_of(runtime, idempotency_key, token), idempotency_key, body)


@routes.post("/callbacks/{idempotency_key}/{token}/progress")
async def report_progress_by_callback(
    request: Request, idempotency_key: CallKey, token: str, body: ProgressRequest
) -> Json:
    runtime = request.app.state.services.runtime
    return await _report(runtime, await _tenant_of(runtime, idempotency_key, token), idempotency_key, body)


async def _tenant_of(runtime: Runtime, call_key: str, token: str) -> str:
    async with runtime.database.connection() as conn:
        started = await started_calls.get(conn, call_key)
    valid = [started.token_digest, *map(digest, runtime.vault.callback_tokens(call_key))] if started else []
    if not (started and started.token_digest and any(compare_digest(each, digest(token)) for each in valid)):
        raise deliveries.not_found(call_key)
    audit.note(started.agent_id, tenant_id=started.tenant_id)
    return started.tenant_id


async def _deliver(runtime: Runtime, tenant_id: str, call_key: str, body: ResultRequest) -> Receipt:
    async with runtime.database.transaction() as conn:
        status = await deliveries.deliver(conn, runtime.vault, call_key, Returned(**dict(body)), tenant_id=tenant_id)
    return Receipt(status=status)


async def _report(runtime: Runtime, tenant_id: str, call_key: str, body: ProgressRequest) -> Json:
    async with runtime.database.transaction() as conn:
        started, requester = await deliveries.lock(conn, call_key, tenant_id=tenant_id)
        if not started.in_worker:  # An early result may overtake what its tool has reported.
            deliveries.require_waiting(started)
        hidden = await secrets.of_call(conn, runtime.vault, started.agent_id, requester)
        await events.add_progress(conn, started, redacted(body.text, hidden))
    return {}
