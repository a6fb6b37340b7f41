"""Routes for memory blocks and their revisions."""

from typing import Annotated

from fastapi import Query

from perdure.api import routing
from perdure.api.agents.agent_states import state_of, states_of
from perdure.api.agents.shapes import AgentPageQuery, AgentState
from perdure.api.blocks.shapes import BlockCreate, BlockQuery, BlockResponse, BlockUpdate, RestoreRequest
from perdure.api.dependencies import Caller
from perdure.api.shapes import MAX_INT, MAX_PAGE, AgentId, BlockId, LongPageQuery
from perdure.domain.memory.blocks import Author, Revision
from perdure.memory import blocks
from perdure.store.agents import agents
from perdure.store.agents.agents import AgentFilter

routes = routing.router("blocks")

_ATTACHED = "/agents/{agent_id}/core-memory/blocks"


@routes.post("/blocks/")
async def create_block(caller: Caller, body: BlockCreate) -> BlockResponse:
    block = body.block()
    async with caller.database.transaction() as conn:
        await blocks.create(conn, caller.tenant_id, block)
    return BlockResponse.of(block)


@routes.get("/blocks/")
async def list_blocks(caller: Caller, query: Annotated[BlockQuery, Query()]) -> list[BlockResponse]:
    async with caller.database.connection() as conn:
        return [
            *map(
                BlockResponse.of,
                await blocks.search(conn, caller.tenant_id, query.filter(), query.page(caller.tenant_id, "asc")),
            )
        ]


@routes.get("/blocks/{block_id}")
async def retrieve_block(caller: Caller, block_id: BlockId) -> BlockResponse:
    async with caller.database.connection() as conn:
        return BlockResponse.of(await blocks.get(conn, caller.tenant_id, block_id))


@routes.patch("/blocks/{block_id}")
async def update_block(caller: Caller, block_id: BlockId, body: BlockUpdate) -> BlockResponse:
    async with caller.database.transaction() as conn:
        block = await blocks.get(conn, caller.tenant_id, block_id, lock=True)
        blocks.check_version(block, body.if_version)
        return BlockResponse.of(await blocks.revise(conn, block, Author(), **body.changes()))


@routes.delete("/blocks/{block_id}")
async def delete_block(caller: Caller, block_id: BlockId) -> None:
    async with caller.database.transaction() as conn:
        await blocks.remove(conn, await blocks.get(conn, caller.tenant_id, block_id))


@routes.get("/blocks/{block_id}/revisions")
async def list_block_revisions(
    caller: Caller,
    block_id: BlockId,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 50,
    before: Annotated[int | None, Query(ge=1, le=MAX_INT, description="A version.")] = None,
) -> list[Revision]:
    """Every change, newest first, with who made it, when, and in which step."""
    async with caller.database.connection() as conn:
        return await blocks.revisions(conn, (await blocks.get(conn, caller.tenant_id, block_id)).id, limit, before)


@routes.get("/blocks/{block_id}/diff")
async def diff_block(
    caller: Caller,
    block_id: BlockId,
    since: Annotated[int | None, Query(ge=0, lt=MAX_INT)] = None,
    version: Annotated[int | None, Query(ge=1, lt=MAX_INT)] = None,
) -> dict[str, str]:
    """A unified diff of its text. By default, of its last change."""
    async with caller.database.connection() as conn:
        block = await blocks.get(conn, caller.tenant_id, block_id)
        return {"diff": await blocks.diff(conn, await blocks.revision(conn, block.id, version or block.version), since)}


@routes.post("/blocks/{block_id}/restore")
async def restore_block(caller: Caller, block_id: BlockId, body: RestoreRequest) -> BlockResponse:
    """Brings back a version's text, as a new version."""
    async with caller.database.transaction() as conn:
        block = await blocks.get(conn, caller.tenant_id, block_id, lock=True)
        blocks.check_version(block, body.if_version)
        old = await blocks.revision(conn, block.id, body.version)
        return BlockResponse.of(await blocks.revise(conn, block, Author(), value=old.value))


@routes.get("/blocks/{block_id}/agents")
async def list_block_agents(
    caller: Caller, block_id: BlockId, query: Annotated[AgentPageQuery, Query()]
) -> list[AgentState]:
    async with caller.database.connection() as conn:
        users = AgentFilter(block_id=(await blocks.get(conn, caller.tenant_id, block_id)).id)
        return await states_of(
            conn, await agents.search(conn, caller.tenant_id, users, query.page(caller.tenant_id, "desc"))
        )


@routes.get(_ATTACHED)
async def list_agent_blocks(
    caller: Caller, agent_id: AgentId, query: Annotated[LongPageQuery, Query()]
) -> list[BlockResponse]:
    agent = await caller.agent(agent_id)
    async with caller.database.connection() as conn:
        return [
            *map(BlockResponse.of, await blocks.page_of_agent(conn, agent.id, query.page(caller.tenant_id, "desc")))
        ]


@routes.patch(_ATTACHED + "/attach/{block_id}")
async def attach_block(
    caller: Caller, agent_id: AgentId, block_id: BlockId, read_only: bool | None = None
) -> AgentState:
    """With `read_only=true`, this agent cannot edit the block, whoever else can."""
    agent = await caller.agent(agent_id)
    async with caller.database.transaction() as conn:
        block = await blocks.get(conn, caller.tenant_id, block_id, lock=True)
        await blocks.attach(conn, agent.id, block, read_only)
        if read_only is False:
            await blocks.restrict(conn, agent.id, block, read_only)
    return await state_of(caller, agent)


@routes.patch(_ATTACHED + "/detach/{block_id}")
async def detach_block(caller: Caller, agent_id: AgentId, block_id: BlockId) -> AgentState:
    agent = await caller.agent(agent_id)
    async with caller.database.connection() as conn:
        await blocks.detach(conn, agent.id, (await blocks.get(conn, caller.tenant_id, block_id)).id)
    return await state_of(caller, agent)


@routes.get(_ATTACHED + "/{label:path}")
async def retrieve_agent_block(caller: Caller, agent_id: AgentId, label: str) -> BlockResponse:
    agent = await caller.agent(agent_id)
    async with caller.database.connection() as conn:
        return BlockResponse.of(await blocks.labelled(conn, agent.id, label))


@routes.patch(_ATTACHED + "/{label:path}")
async def update_agent_block(caller: Caller, agent_id: AgentId, label: str, body: BlockUpdate) -> BlockResponse:
    """Here, `read_only` concerns this agent alone. Every other field changes the block for all who share it."""
    agent, changes = await caller.agent(agent_id), body.changes()
    read_only = changes.pop("read_only", None)
    async with caller.database.transaction() as conn:
        block = await blocks.labelled(conn, agent.id, label, lock=True)
        blocks.check_version(block, body.if_version)
        block = await blocks.revise(conn, await blocks.get(conn, caller.tenant_id, block.id), Author(), **changes)
        if read_only is not None:
            await blocks.restrict(conn, agent.id, block, read_only)
        return BlockResponse.of(await blocks.labelled(conn, agent.id, block.label))
