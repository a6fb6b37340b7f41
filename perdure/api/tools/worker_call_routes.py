"""Routes for a tool in a user's own worker, while its call is in progress. They carry what must not cross Temporal."""

import asyncio
from contextlib import suppress

from perdure.api import routing
from perdure.api.dependencies import Caller, Scope
from perdure.api.shapes import Input, RunId
from perdure.control import deliveries
from perdure.domain.errors import NotFound
from perdure.domain.runs.attachments import SentFile
from perdure.domain.runs.messages import Message, Role
from perdure.domain.runs.requesters import Requester
from perdure.domain.runs.waits import StartedCall
from perdure.memory.attachments import returned_by_a_tool
from perdure.store.db.database import Connection
from perdure.store.runs import waits

routes = routing.router("worker tools")


class CallInProgress(Input):
    idempotency_key: str


class ReturnedFiles(CallInProgress):
    files: list[SentFile]


async def _during(
    conn: Connection, scope: Scope, run_id: str, call: CallInProgress
) -> tuple[StartedCall, Requester | None]:
    with suppress(NotFound):
        started, requester = await deliveries.lock(conn, call.idempotency_key, tenant_id=scope.tenant_id, run_id=run_id)
        if started.in_worker and not scope.tool:
            return started, requester
    raise NotFound(f"{run_id} has no such call in progress in a worker.")


@routes.post("/runs/{run_id}/secrets")
async def retrieve_call_secrets(caller: Caller, run_id: RunId, body: CallInProgress) -> dict[str, str]:
    """The secrets that came with the turn's request."""
    async with caller.database.transaction() as conn:
        _, requester = await _during(conn, caller, run_id, body)
    return caller.services.runtime.vault.secrets_of(requester)


@routes.put("/runs/{run_id}/files")
async def keep_call_files(caller: Caller, run_id: RunId, body: ReturnedFiles) -> dict[str, int]:
    """Keeps files until the call returns, and then attaches them to its result."""
    files = await asyncio.to_thread(returned_by_a_tool, body.files)
    parts, data = [file for file, _ in files], [data for _, data in files]
    async with caller.database.transaction() as conn:
        call, _ = await _during(conn, caller, run_id, body)
        await waits.save(conn, call.but(uploads=Message(role=Role.TOOL, parts=[*parts], file_data=data)))
    return {"files": len(files)}
