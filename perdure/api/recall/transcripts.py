"""Turns a transcript into messages, whose ids are the same whenever it is sent again."""

import asyncio

from perdure.api.dependencies import Scope
from perdure.api.recall.shapes import ImportRequest
from perdure.domain.agents import Agent
from perdure.domain.base import now
from perdure.domain.dates import in_zone
from perdure.domain.ids import derived_id, new_id
from perdure.domain.runs.messages import Message
from perdure.memory.context import rendering


async def messages_of(
    scope: Scope, agent: Agent, body: ImportRequest, purpose: str, key: str | None = None
) -> list[Message]:
    # The same messages with the same times are the same transcript, so that a client's second try adds nothing.
    timed = all(each.created_at for each in body.messages)
    key = key or scope.request.headers.get("idempotency-key") or ("" if timed else new_id("import"))
    return await asyncio.to_thread(_messages, body, agent, purpose, key)


def _messages(body: ImportRequest, agent: Agent, purpose: str, key: str) -> list[Message]:
    batch_id, moment, new = derived_id(purpose, agent.id, key, body.model_dump_json(include={"messages"})), now(), []
    for number, each in enumerate(body.messages):
        moment = in_zone(each.created_at, agent.timezone) if each.created_at else moment
        new.append(
            rendering.measured(each.message().but(id=derived_id("message", batch_id, number), created_at=moment))
        )
    return new
