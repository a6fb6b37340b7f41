"""Finds the calls by which a turn has acted outside its agent."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import select

from perdure.domain.base import Json
from perdure.domain.runs.calls import Call, Consent, Outcome
from perdure.domain.runs.messages import Message, Role, ToolCall
from perdure.domain.runs.runs import Effects
from perdure.domain.runs.turns import Turn
from perdure.domain.text import to_json_text
from perdure.domain.tools.tools import DELEGATE, SCHEDULE_WAKEUP, SEND_MESSAGE, SPEECH_ARGUMENTS, TELL_CUSTOMER, clipped
from perdure.store.agents import tools
from perdure.store.db import schema
from perdure.store.db.database import Connection, columns, load
from perdure.store.runs.inner_calls import InnerCallRow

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
    deferred = {(each.step_id, each.call_index): each.deferral for each in turn.approvals if each.deferral}
    edited = {
        (each.step_id, each.call_index, each.part): each.result.arguments for each in turn.approvals if each.result
    }
    found = []
    for row in await conn.execute(select(schema.calls).where(schema.calls.c.step_id.in_(replies))):
        place = (row.step_id, index := row._mapping["index"])
        later = deferred.get(place)
        has_run = _has_run(later.call, later.started_by) if later else _has_run(Call(**row._mapping), row.started_by)
        if has_run and row.tool not in safe and place in results:
            reply, result = replies[row.step_id], results[place]
            arguments = _as_run(reply.calls[index], edited.get((row.step_id, index, 0)))
            found.append(Effect(row.tool, arguments, result.text, reply.id, result.id))
    inner = schema.inner_calls.c
    for row in await conn.execute(
        select(*columns(schema.inner_calls, InnerCallRow)).where(inner.step_id.in_(replies)).order_by(inner.part)
    ):
        call = load(InnerCallRow, row)
        if call.tool not in safe and _has_run(call.call, call.started_by):
            reply_id, written_as = (
                replies[call.step_id].id,
                ToolCall(id=call.key, name=call.tool, arguments=call.arguments),
            )
            arguments = _as_run(written_as, edited.get((call.step_id, call.index, call.part)))
            found.append(Effect(call.tool, arguments, call.excerpt or "", reply_id, reply_id))
    order = {message.id: message.position for message in written}
    return sorted(found, key=lambda effect: order[effect.result_id])


def _as_run(call: ToolCall, by_approver: Json | None) -> str:
    return (call if by_approver is None else call.but(arguments=to_json_text(by_approver))).effective_arguments


def _has_run(call: Call, started_by: str | None) -> bool:
    """Neither a client's tool nor a built-in edit passes the fence."""
    return (
        bool(started_by)
        or call.consent is Consent.RETURNED
        or (call.tool in _BUILT_IN and call.outcome is Outcome.SUCCESS)
    )
