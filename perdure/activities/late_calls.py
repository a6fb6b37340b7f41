"""Calls whose results come after the model was answered: a deferred one, and one that was set aside.

They pass the same fence as any other. Such a result is a notice, and not a second call in the model's mouth: providers
check the signatures of a model's calls.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

from perdure.activities.inner_call import InnerCall
from perdure.activities.open_call import OpenCall
from perdure.control import late_results
from perdure.domain.base import Json
from perdure.domain.errors import RunOver
from perdure.domain.runs.calls import Call, Objection, Outcome
from perdure.domain.runs.messages import OUTCOME_NOTICE, Message, Role, Text, ToolCall
from perdure.domain.runs.protocol import CallRequest
from perdure.domain.runs.waits import LateCall, StartedCall, late_call_id
from perdure.domain.tools.tools import RETURN_CHARS
from perdure.memory.context import prompt_texts
from perdure.store.agents import tools
from perdure.store.db.database import Database
from perdure.store.runs import deferred_calls, messages, waits
from perdure.store.runs.run_lifecycle import LockedRun, lock_run
from perdure.tools.results import Result


@asynccontextmanager
async def lock_call(database: Database, request: CallRequest) -> AsyncIterator[OpenCall]:
    """As `lock_run`, for one call of any kind."""
    async with lock_run(database, request.run_id, even_if_over=True) as locked:
        found = None
        if not locked.run.status.finished:
            found = await _find(locked, request)
        if found is None or found.stored.call.outcome is Outcome.SET_ASIDE:
            found = await _set_aside(locked, request) or found
        if found is None:
            raise RunOver
        yield found


async def _find(locked: LockedRun, request: CallRequest) -> OpenCall:
    found = await (_of_verdict(locked, request) if request.of_verdict else OpenCall.find(locked, request))
    return await InnerCall.of(found, request) if request.part else found


async def _set_aside(locked: LockedRun, request: CallRequest) -> OpenCall | None:
    late_id = late_call_id(request.run_id, request.step, request.index, request.part)
    for late in await waits.find(locked.conn, LateCall, id=late_id):
        locked.run = locked.run.but(requester=late.requester)
        found = await _find(locked, request)
        stored = replace(found.stored, call=found.stored.call.but(outcome=None))
        return SetAsideCall(locked, request, stored, found.reply, found.pinned, late, found.written)
    return None


async def _of_verdict(locked: LockedRun, request: CallRequest) -> OpenCall:
    stored = await deferred_calls.of_verdict(locked.conn, locked.run)
    assert stored, "the claim said that there is one"
    reply = await messages.reply_of(locked.conn, stored.run_id, stored.step_id)
    found = await tools.pinned(locked.conn, [pin for pin in locked.plan.tools if pin.name == stored.call.tool])
    return VerdictCall(locked, request, stored, reply, found[0] if found else None)


class VerdictCall(OpenCall):
    """The model was told long ago that the call waits, so its result comes as a notice."""

    async def must_give_way(self) -> bool:
        return False

    def _model_arguments(self) -> Json:
        return self.written.parsed() | (self.written.prefilled or {})

    async def _change(self, **changes: Any) -> None:
        await deferred_calls.change(self.locked.conn, self.locked.run, **changes)

    def _result_message(self, result: Result, text: str) -> Message:
        lines = text.split("\n")
        told = prompt_texts.verdict(self.written, lines, ran=result.ran, ok=result.ok)
        cites = result.cites_after(self.reply.id, lines)
        return Message(role=Role.NOTICE, name=OUTCOME_NOTICE, parts=[Text(text=told)], cites=cites)

    async def _objection(self) -> str:
        if self.request.objection is Objection.NOT_ALLOWED:
            return f"It was approved, but you may no longer call {self.written.name}."
        return await super()._objection()


@dataclass(frozen=True)
class SetAsideCall(OpenCall):
    """Its run has gone on without it, and may be over."""

    late: LateCall
    as_made: ToolCall  # By the model or by a script.

    @property
    def written(self) -> ToolCall:
        return self.as_made

    async def must_give_way(self) -> bool:
        return False

    async def stop_if_paused(self) -> None:
        """It has begun, as far as its run knows."""

    @property
    def must_keep_result(self) -> bool:
        return False

    async def _wait_for(self, started: StartedCall) -> Call:
        return await self.set_aside()

    async def set_aside(self) -> Call:
        return self.stored.call.but(outcome=Outcome.SET_ASIDE)

    async def settle(self, result: Result, limit: int = RETURN_CHARS, outcome: Outcome | None = None) -> Call:
        await late_results.deliver(self.locked, self.late, result, limit)
        return await self.set_aside()
