"""Turns a step's records into the request that its provider gets, whether now or years later."""

from collections.abc import Sequence

from perdure.domain.base import Json
from perdure.domain.ids import digest
from perdure.domain.models.profiles import first_profile
from perdure.domain.models.prompts import Snapshot
from perdure.domain.runs.messages import Message
from perdure.domain.runs.steps import Recipe, Step, StepKind
from perdure.llm.dialects.requests import request_for
from perdure.memory.context import closed_requests, rendering, rubrics, summaries
from perdure.store.db.database import Connection
from perdure.store.runs import conversations, messages


def request_body(
    kind: StepKind,
    snapshot: Snapshot,
    shown: Sequence[Message],
    recipe: Recipe,
    conversation_id: str,
    rendered: dict[str, Message],
) -> Json:
    if recipe.renderer == 1:
        snapshot = snapshot.but(profile=first_profile(snapshot.model))
    match kind:
        case StepKind.REPLY:
            return request_for(rendering.render(snapshot, shown, recipe, conversation_id, rendered))
        case StepKind.SUMMARY:
            return request_for(summaries.render(snapshot, shown, recipe, conversation_id))
        case StepKind.CHECK:
            return request_for(rubrics.render(snapshot, recipe, conversation_id))


async def past_request(conn: Connection, step: Step, conversation_id: str) -> tuple[Json, bool]:
    """The request, and whether it hashes to what was sent."""
    snapshot = await conversations.get_snapshot(conn, step.snapshot_id)
    last = 0 if step.kind is StepKind.CHECK else step.recipe.last_position
    shown = await messages.in_window(conn, conversation_id, snapshot.window, last, as_of=step.created_at)
    shown = closed_requests.without(shown, snapshot.left_out)
    body = request_body(step.kind, snapshot, shown, step.recipe, conversation_id, {})
    return body, digest(body) == step.request_hash
