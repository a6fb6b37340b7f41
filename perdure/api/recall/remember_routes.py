"""Routes for agents that are built elsewhere, and keep only their memory here."""

import asyncio
import time
from typing import Annotated, Literal

from fastapi import Query
from pydantic import BaseModel, Field

from perdure.api import routing
from perdure.api.agents.passes import Pass, shown_pass
from perdure.api.dependencies import Caller
from perdure.api.recall import transcripts
from perdure.api.recall.shapes import ImportRequest
from perdure.api.shapes import AgentId, Input, Name
from perdure.domain.agents import Agent
from perdure.domain.errors import Invalid
from perdure.domain.runs.messages import Message
from perdure.memory import recall, sleeptime
from perdure.memory.briefing import Item, briefing
from perdure.store.db.database import Connection
from perdure.store.runs import messages

routes = routing.router("memory")
_POLL_SECONDS = 0.25


class RememberRequest(ImportRequest):
    key: Name | None = Field(None, description="As Idempotency-Key: with it, the same messages again only wait.")
    wait_seconds: float = Field(0, ge=0, le=600, description="How long to wait for what is learned.")


class Remembered(BaseModel):
    message_ids: list[str]
    status: Literal["learning", "learned"]
    error: str | None = Field(description="Why the latest pass failed. It will be tried again.")
    passes: list[Pass] = Field(description="Those that have read these messages, with what each wrote.")


class RecallQuery(Input):
    query: str = Field("", max_length=10_000, description="Without one, the latest.")
    max_tokens: int = Field(2_000, ge=1, le=100_000)


class Recalled(BaseModel):
    text: str
    items: list[Item]
    tokens: int = Field(description="Of `text`, in OpenAI's o200k encoding.")


@routes.post("/agents/{agent_id}/remember")
async def remember(caller: Caller, agent_id: AgentId, body: RememberRequest) -> Remembered:
    """Stores a transcript, and has facts and blocks learned from it, once."""
    if (agent := await caller.agent(agent_id)).serves_id:
        raise Invalid(f"That is a sleep-time agent. Name {agent.serves_id}, whose memory it keeps.")
    if not (new := await transcripts.messages_of(caller, agent, body, "remember", body.key)):
        raise Invalid("`messages` is empty, so there is nothing to remember.")
    async with caller.database.transaction() as conn:
        await sleeptime.remember(conn, agent, new)
    async with caller.database.transaction() as conn:
        await sleeptime.start_pass(conn, recall.remembered_id(agent.id))  # A sweep would, a moment later.
    deadline = time.monotonic() + body.wait_seconds
    while True:
        async with caller.database.snapshot() as conn:
            standing = await _standing(conn, agent, new)
        if standing.status == "learned" or standing.error or time.monotonic() >= deadline or caller.services.closing:
            return standing
        await asyncio.sleep(_POLL_SECONDS)


async def _standing(conn: Connection, agent: Agent, new: list[Message]) -> Remembered:
    positions = [each.position for each in await messages.with_ids(conn, [new[0].id, new[-1].id])] or [0]
    is_read, runs = await sleeptime.progress(conn, agent, min(positions), max(positions))
    failure = None if is_read or not runs else runs[-1].failure
    return Remembered(
        message_ids=[message.id for message in new],
        status="learned" if is_read else "learning",
        error=failure.message if failure else None,
        passes=[await shown_pass(conn, run) for run in runs if run.status.finished],
    )


@routes.get("/agents/{agent_id}/recall")
async def recall_for_a_prompt(caller: Caller, agent_id: AgentId, query: Annotated[RecallQuery, Query()]) -> Recalled:
    """Blocks, the facts that hold, and the best messages and passages, as text within `max_tokens`."""
    agent = await caller.agent(agent_id)
    return Recalled(**dict(await briefing(caller.services.runtime.indexer, agent, query.query, query.max_tokens)))
