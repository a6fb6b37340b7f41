"""Routes that erase an agent's past, and that show the receipts of long erasures."""

from typing import Annotated

from fastapi import Path, Query, Response

from perdure.api import routing
from perdure.api.dependencies import Caller
from perdure.api.erasures import forgetting
from perdure.api.erasures.shapes import EraseRequest, ErasureResponse
from perdure.api.shapes import AgentId
from perdure.domain.ids import id_pattern

routes = routing.router("agents")


@routes.post("/agents/{agent_id}/erase")
async def erase_before(caller: Caller, agent_id: AgentId, body: EraseRequest, response: Response) -> ErasureResponse:
    """For good. If that takes long, this answers 202 and the work goes on."""
    job = await forgetting.erase_before(caller, await caller.agent(agent_id), body)
    return await forgetting.receipt(caller, job.id, response)


@routes.get("/erasures/{erasure_id}")
async def retrieve_erasure(
    caller: Caller,
    erasure_id: Annotated[str, Path(pattern=id_pattern("erasure"))],
    wait_seconds: Annotated[float, Query(ge=0, le=60)] = 0,
) -> ErasureResponse:
    """The receipt of an `erase` or a purge. It is kept for 90 days."""
    return await forgetting.receipt(caller, erasure_id, Response(), wait_seconds)
