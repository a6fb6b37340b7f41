"""Copies of agents: exported, imported, and forked from the past."""

import asyncio
from typing import Annotated

from fastapi import Form, Header, Query, Response, UploadFile
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field, Json

from perdure.api import routing
from perdure.api.agent_files import importing, long_json, writing
from perdure.api.agents.agent_states import state_of
from perdure.api.agents.shapes import AgentState, Secrets
from perdure.api.dependencies import Caller
from perdure.api.server.model_shapes import Handle, resolve_model
from perdure.api.shapes import AgentId, Input, Name, Small, StepId
from perdure.domain.base import given, now
from perdure.domain.errors import Invalid
from perdure.domain.memory.bundles import AgentCopy, ConversationCopy
from perdure.domain.runs.conversations import Window
from perdure.domain.runs.protocol import ConversationRef
from perdure.domain.runs.runs import RunKind, RunOptions
from perdure.domain.runs.steps import StepKind
from perdure.domain.runs.submissions import Submission
from perdure.domain.text import clean_text
from perdure.memory.owned.copying import pack, pack_at, renumbered, unpack
from perdure.store.agents import secrets
from perdure.store.runs import conversations, inbox, runs, steps

routes = routing.router("agents")


class ExportQuery(Input):
    unsupported = ("use_legacy_format",)
    without_effect = ("max_steps",)

    conversation_id: str | None = Field(None, description="Export only this conversation, as the main one.")
    scrub_messages: bool = False


class ImportForm(Input):
    unsupported = ("project_id",)

    file: UploadFile
    model: Handle | None = None
    embedding: Handle | None = None
    name: Name | None = Field(None, description="For the first agent in the file.")
    secrets: Json[Secrets] | None = None
    append_copy_suffix: bool = True
    strip_messages: bool = False
    override_existing_tools: bool = False
    keep_ids: bool = Field(False, description="Ours. Blocks, archives and folders that are already here are shared.")
    override_model_handle: Handle | None = None
    override_embedding_handle: Handle | None = None
    override_name: Name | None = None
    env_vars_json: Json[Secrets] | None = None


class Imported(BaseModel):
    agent_ids: list[str]
    notes: list[str] = Field(description="Ours. Whatever was changed or left out.")


class ForkRequest(Input):
    name: Name | None = None
    model: Handle | None = None
    system: Small[str] | None = None
    secrets: Secrets = Field({}, description="It gets none of the original's.")
    run: bool = Field(False, description="Have it take the step again at once. Its tools really run.")


@routes.get("/agents/{agent_id}/export")
async def export_agent(caller: Caller, agent_id: AgentId, query: Annotated[ExportQuery, Query()]) -> Response:
    """An agent file, with all of recall, archival memory and facts. It holds no secrets."""
    target = await caller.conversation(query.conversation_id, agent_id)
    async with caller.database.large_transaction(caller.tenant_id, snapshot=True) as conn:
        bundle = await pack(conn, target.agent)
    copies = [
        _narrowed(copy, target.conversation_id if query.conversation_id else None, query.scrub_messages)
        for copy in bundle.agents
    ]
    document = await asyncio.to_thread(writing.write, bundle.but(agents=copies))
    return StreamingResponse(long_json.write(document), media_type="application/json")


def _narrowed(copy: AgentCopy, conversation_id: str | None, without_messages: bool) -> AgentCopy:
    chosen = [each for each in copy.conversations if each.conversation.id == conversation_id] or copy.conversations
    if without_messages:
        empty = chosen[0].conversation.model_copy(update={"window": Window(), "summary_id": None})
        chosen = [ConversationCopy(conversation=empty, messages=[])]
    return copy.but(conversations=chosen)


@routes.post("/agents/import")
async def import_agents(
    caller: Caller,
    form: Annotated[ImportForm, Form(media_type="multipart/form-data")],
    x_override_embedding_model: Annotated[str | None, Header()] = None,
) -> Imported:
    """All or nothing. It runs none of the file's code, and adopts none of its endpoints."""
    options = importing.Options(
        model=form.model or form.override_model_handle,
        embedding=form.embedding or form.override_embedding_handle or x_override_embedding_model,
        name=clean_text(form.name or form.override_name or ""),
        copy_suffix=form.append_copy_suffix,
        secrets={**(form.env_vars_json or {}), **(form.secrets or {})},
        strip_messages=form.strip_messages,
        replace_tools=form.override_existing_tools,
        keep_ids=form.keep_ids,
    )
    made, notes = await importing.import_file(caller, form.file.file, options)
    return Imported(agent_ids=[agent.id for agent in made], notes=notes)


@routes.post("/steps/{step_id}/fork")
async def fork_at_step(caller: Caller, step_id: StepId, body: ForkRequest | None = None) -> AgentState:
    """A new agent with the blocks, facts, passages and window that the step's prompt was made from."""
    body, vault = body or ForkRequest(), caller.services.runtime.vault
    async with caller.database.large_transaction(caller.tenant_id, snapshot=True) as conn:
        step = await steps.get(conn, caller.tenant_id, step_id)
        run = await runs.get(conn, caller.tenant_id, step.run_id)
        if step.kind is not StepKind.REPLY or run.kind is not RunKind.TURN:
            raise Invalid("That step belongs to a compaction. Fork at a step of a turn.")
        if (await conversations.get(conn, run.conversation_id)).side:
            raise Invalid("That step belongs to a delegated task, or to learning. Fork at a step of a turn.")
        bundle = await pack_at(conn, step, run)
    (copy,) = bundle.agents
    changes = {
        "name": body.name or f"{copy.agent.name}-fork",
        "metadata": {**(copy.agent.metadata or {}), "forked_from": step.id},
        **given(instructions=body.system),
    }
    if body.model:
        model = await resolve_model(caller.models.catalog, body.model, {}, copy.agent.model)
        changes |= {"model": model, "context_window_limit": (await caller.agent(step.agent_id)).context_window_limit}
    shared_files = {view.file_id for view in copy.open_files}
    bundle = await asyncio.to_thread(
        renumbered,
        bundle.but(agents=[copy.but(agent=copy.agent.but(**changes, created_at=now(), updated_at=now()))]),
        shared_files.__contains__,
    )
    async with caller.database.large_transaction(caller.tenant_id) as conn:
        (agent,) = await unpack(conn, caller.tenant_id, bundle, [])
        await secrets.replace(conn, vault, agent.id, body.secrets)
        if body.run:
            options = RunOptions(
                background=True,
                stream_steps=True,
                max_steps=run.options.max_steps,
                client_tools=run.options.client_tools,
                instructions=None if body.system else run.options.instructions,
                include_memory=bool(body.system) or run.options.include_memory,
            )
            again = Submission(tenant_id=agent.tenant_id, to=ConversationRef.main(agent.id), options=options)
            await inbox.submit(conn, again, wake=False)
    await caller.services.waker.start(agent.tenant_id, ConversationRef.main(agent.id))
    return await state_of(caller, agent)
