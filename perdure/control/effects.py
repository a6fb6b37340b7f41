"""Finds the calls by which a turn has acted outside its agent."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import select

from perdure.domain.runs.calls import Outcome
from perdure.domain.runs.messages import Message, Role
from perdure.domain.runs.runs import Effects
from perdure.domain.runs.turns import Turn
from perdure.domain.text import to_json_text
from perdure.domain.tools.tools import DELEGATE, SCHEDULE_WAKEUP, SEND_MESSAGE, SPEECH_ARGUMENTS, TELL_CUSTOMER, clipped
from perdure.store.agents import tools
from perdure.store.db import schema
from perdure.store.db.database import Connection

_LINE_CHARS = 1_000
_BUILT_IN = {*SPEECH_ARGUMENTS, DELEGATE, SCHEDULE_WAKEUP} - {SEND_MESSAGE, TELL_CUSTOMER}


class Effect(NamedTuple):
    """A call that must not be made twice."""

    tool: str
    arguments: str
    result: str
    reply_id: str
    result_id: str

    @property
    def entry(self) -> tuple[str, str]:
        return Effects.entry(self.tool, json.loads(self.arguments))

    @property
    def lines(self) -> list[tuple[str, str]]:
        """Each with the message that it quotes."""
        called = f"You called {self.tool} with {to_json_text(clipped(self.arguments, _LINE_CHARS))}."
        return [
            (called, self.reply_id),
            (f"Its result: {to_json_text(clipped(self.result, _LINE_CHARS))}", self.result_id),
        ]


async def of_turn(conn: Connection, turn: Turn, written: Sequence[Message]) -> list[Effect]:
    """A tool that is `idempotent` may run again, so it has none."""
    replies = {m.step_id: m for m in written if m.role is Role.ASSISTANT and not m.copy_of}
    results = {(m.step_id, m.call_index): m for m in written if m.role is Role.TOOL}
    pins = {pin for run in turn.runs if run.plan for pin in run.plan.tools}
    safe = {t.name for t in await tools.pinned(conn, [*pins]) if t.idempotent or t.kind.built_in} - _BUILT_IN
    approved = {
        (each.step_id, each.call_index)
        for each in turn.approvals
        if each.deferral and _has_run(each.deferral.started_by, each.deferral.call.outcome, each.tool)
    }
    found = []
    for row in await conn.execute(select(schema.calls).where(schema.calls.c.step_id.in_(replies))):
        place = (row.step_id, index := row._mapping["index"])
        if (
            row.tool not in safe
            and place in results
            and (place in approved or _has_run(row.started_by, row.outcome, row.tool))
        ):
            reply, result = replies[row.step_id], results[place]
            found.append(Effect(row.tool, reply.calls[index].effective_arguments, result.text, reply.id, result.id))
    inner = schema.inner_calls.c
    for row in await conn.execute(select(schema.inner_calls).where(inner.step_id.in_(replies)).order_by(inner.part)):
        if row.tool not in safe and _has_run(row.started_by, row.outcome, row.tool):
            reply_id = replies[row.step_id].id
            found.append(Effect(row.tool, row.arguments, row.excerpt or "", reply_id, reply_id))
    order = {message.id: message.position for message in written}
    return sorted(found, key=lambda effect: order[effect.result_id])


def _has_run(started_by: str | None, outcome: str | None, tool: str) -> bool:
    """A built-in edit passes no fence."""
    return bool(started_by) or (tool in _BUILT_IN and outcome == Outcome.SUCCESS)
