"""Routes that show what an agent's model would be sent now, and pin messages there."""

from pydantic import BaseModel, Field

from perdure.api import routing
from perdure.api.dependencies import Caller
from perdure.api.messages import messaging
from perdure.api.shapes import AgentId, MessageId
from perdure.domain.base import Json
from perdure.memory import archival, archives, blocks
from perdure.memory.context import pins, rendering
from perdure.store.runs import messages

routes = routing.router("agents")


class ShownMessage(BaseModel):
    id: str
    role: str
    content: str
    num_tokens: int
    pinned: bool


class ContextWindow(BaseModel):
    context_window_size_max: int
    context_window_size_current: int
    functions_definitions: list[Json]
    num_tokens_functions_definitions: int
    system_prompt: str
    num_tokens_system: int
    core_memory: str
    num_tokens_core_memory: int
    edited_blocks: list[str] = Field(
        description="Labels of blocks that the agent has edited since `core_memory` was written. "
        "It sees those edits in its tool results."
    )
    facts: str
    num_tokens_facts: int
    files: str
    num_tokens_files: int
    skills: str
    num_tokens_skills: int
    external_memory_summary: str
    num_tokens_external_memory_summary: int
    summary_memory: str | None
    num_tokens_summary_memory: int
    messages: list[ShownMessage]
    num_tokens_messages: int
    num_messages: int
    num_recall_memory: int
    num_archival_memory: int


@routes.get("/agents/{agent_id}/context")
async def retrieve_context(caller: Caller, agent_id: AgentId, conversation_id: str | None = None) -> ContextWindow:
    """What the model would be sent if a run began now, section by section."""
    target = await caller.conversation(conversation_id, agent_id)
    agent = target.agent
    async with caller.database.connection() as conn:
        compiled = await messaging.next_context(
            conn, caller, target, caller.services.runtime.settings.prompt_cache_seconds
        )
        attached = await blocks.of_agent(conn, agent.id)
        recalled, archived = (
            await messages.count(conn, agent.id),
            await archival.count(conn, await archives.ids_of_agent(conn, agent)),
        )
    snapshot = compiled.snapshot
    shown = [
        ShownMessage(
            id=message.id,
            role=message.role,
            content=rendering.as_shown(message, snapshot).written,
            num_tokens=rendering.shown_tokens([message], snapshot.window, snapshot.clip_tokens),
            pinned=message.position in snapshot.window.pinned,
        )
        for message in compiled.messages
    ]
    return ContextWindow(
        context_window_size_max=snapshot.context_window,
        context_window_size_current=compiled.tokens,
        functions_definitions=[{"type": "function", "function": tool.model_dump()} for tool in snapshot.tools],
        num_tokens_functions_definitions=snapshot.tool_tokens,
        system_prompt=snapshot.instructions.text,
        num_tokens_system=snapshot.instructions.tokens,
        core_memory=snapshot.core_memory.text,
        num_tokens_core_memory=snapshot.core_memory.tokens,
        edited_blocks=[block.label for block in attached if block.version != snapshot.block_versions.get(block.id)],
        facts=snapshot.facts.text,
        num_tokens_facts=snapshot.facts.tokens,
        files=snapshot.files.text,
        num_tokens_files=snapshot.files.tokens,
        skills=snapshot.skills.text,
        num_tokens_skills=snapshot.skills.tokens,
        external_memory_summary=snapshot.external_memory.text,
        num_tokens_external_memory_summary=snapshot.external_memory.tokens,
        summary_memory=snapshot.summary.text or None,
        num_tokens_summary_memory=snapshot.summary.tokens,
        messages=shown,
        num_tokens_messages=compiled.message_tokens,
        num_messages=len(shown),
        num_recall_memory=recalled,
        num_archival_memory=archived,
    )


@routes.post("/agents/{agent_id}/recompile")
async def recompile_context(
    caller: Caller, agent_id: AgentId, dry_run: bool = False, update_timestamp: bool = False
) -> str:
    """Has the next run rebuild its system prompt, and returns that. It holds no timestamp to update."""
    return await messaging.recompile(caller, await caller.main(agent_id), dry_run)


@routes.put("/agents/{agent_id}/messages/{message_id}/pin")
async def pin_message(caller: Caller, agent_id: AgentId, message_id: MessageId) -> dict[str, bool]:
    """Keeps a message in view through every compaction and reset. `context` shows which are pinned."""
    agent = await caller.agent(agent_id)
    async with caller.database.transaction() as conn:
        await pins.pin(conn, agent, message_id)
    return {"pinned": True}


@routes.delete("/agents/{agent_id}/messages/{message_id}/pin")
async def unpin_message(caller: Caller, agent_id: AgentId, message_id: MessageId) -> dict[str, bool]:
    agent = await caller.agent(agent_id)
    async with caller.database.transaction() as conn:
        await pins.unpin(conn, agent, message_id)
    return {"pinned": False}
