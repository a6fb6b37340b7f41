"""A deferred call, in the run that its verdict starts. It passes the same fence as any other.

Its result is a notice, and not a second call in the model's mouth: providers check the signatures of a model's calls.
"""

from typing import Any

from perdure.activities.open_call import OpenCall
from perdure.domain.base import Json
from perdure.domain.runs.calls import Objection
from perdure.domain.runs.messages import OUTCOME_NOTICE, Message, Role, Text
from perdure.domain.runs.protocol import CallRequest
from perdure.memory.context import prompt_texts
from perdure.store.agents import tools
from perdure.store.runs import deferred_calls, messages
from perdure.store.runs.run_lifecycle import LockedRun
from perdure.tools.results import Result


async def find_call(locked: LockedRun, request: CallRequest) -> OpenCall:
    if not request.of_verdict:
        return await OpenCall.find(locked, request)
    stored = await deferred_calls.of_verdict(locked.conn, locked.run)
    assert stored, "the claim said that there is one"
    reply = await messages.reply_of(locked.conn, stored.run_id, stored.step_id)
    found = await tools.pinned(locked.conn, [pin for pin in locked.plan.tools if pin.name == stored.call.tool])
    return VerdictCall(locked, request, stored, reply, found[0] if found else None)


class VerdictCall(OpenCall):
    """The model was told long ago that the call waits, so its result comes as a notice."""

    def _model_arguments(self) -> Json:
        return self.written.parsed() | (self.written.prefilled or {})

    async def _change(self, **changes: Any) -> None:
        await deferred_calls.change(self.locked.conn, self.locked.run, **changes)

    def _result_message(self, result: Result, text: str) -> Message:
        lines = text.split("\n")
        told = prompt_texts.verdict(self.written, lines, ran=result.ran, ok=result.ok)
        # An erasure finds the call's arguments by the first, and a search's hits by the rest, line for line.
        cites = [self.reply.id, *(result.cites * len(lines) if len(result.cites) == 1 else result.cites)]
        return Message(role=Role.NOTICE, name=OUTCOME_NOTICE, parts=[Text(text=told)], cites=cites)

    async def _objection(self) -> str:
        if self.request.objection is Objection.NOT_ALLOWED:
            return f"It was approved, but you may no longer call {self.written.name}."
        return await super()._objection()
