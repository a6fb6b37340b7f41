"""Routes for a tool in a user's own worker, while its call is in progress. They carry what must not cross Temporal."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from perdure.api import routing
from perdure.api.dependencies import Caller, Scope
from perdure.api.shapes import Input, RunId
from perdure.domain.errors import NotFound, RunOver
from perdure.domain.runs.attachments import SentFile
from perdure.domain.runs.messages import Message, Role
from perdure.domain.runs.waits import LateCall, WaitKind, WorkerCall
from perdure.memory.attachments import returned_by_a_tool
from perdure.store.runs import run_lifecycle, waits
from perdure.store.runs.run_lifecycle import LockedRun

routes = routing.router("worker tools")


class CallInProgress(Input):
    idempotency_key: str


class ReturnedFiles(CallInProgress):
    files: list[SentFile]


@asynccontextmanager
async def _during(scope: Scope, run_id: str, call: CallInProgress) -> AsyncIterator[tuple[LockedRun, WorkerCall]]:
    run = await scope.run(run_id)
    with suppress(RunOver):
        async with run_lifecycle.lock_run(scope.database, run.id, even_if_over=True) as locked:
            found = await waits.find(
                locked.conn, WorkerCall, kind=WaitKind.WORKER, run_id=run.id, call_key=call.idempotency_key
            )
            for late in await waits.find(
                locked.conn, LateCall, waits.IS_LATE, run_id=run.id, call_key=call.idempotency_key
            ):
                locked.run = locked.run.but(requester=late.requester)
            if found and not scope.tool:
                yield locked, found[0]
                return
    raise NotFound(f"{run.id} has no such call in progress in a worker.")


@routes.post("/runs/{run_id}/secrets")
async def retrieve_call_secrets(caller: Caller, run_id: RunId, body: CallInProgress) -> dict[str, str]:
    """The secrets that came with the turn's request."""
    async with _during(caller, run_id, body) as (locked, _):
        return caller.services.runtime.vault.secrets_of(locked.run.requester)


@routes.put("/runs/{run_id}/files")
async def keep_call_files(caller: Caller, run_id: RunId, body: ReturnedFiles) -> dict[str, int]:
    """Keeps files until the call returns, and then attaches them to its result."""
    files = await asyncio.to_thread(returned_by_a_tool, body.files)
    parts, data = [file for file, _ in files], [data for _, data in files]
    async with _during(caller, run_id, body) as (locked, call):
        await waits.save(locked.conn, call.but(result=Message(role=Role.TOOL, parts=[*parts], file_data=data)))
    return {"files": len(files)}
