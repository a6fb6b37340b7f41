"""A call that a script makes. It passes the same rules and fence as any other, but its result goes to the script."""

from dataclasses import dataclass, replace

from perdure.activities.open_call import OpenCall
from perdure.control import progress
from perdure.domain.base import now
from perdure.domain.rules.rule_machine import RuleMachine
from perdure.domain.runs.calls import Call, Outcome
from perdure.domain.runs.messages import ToolCall
from perdure.domain.runs.protocol import CallRequest
from perdure.domain.tools.tools import RETURN_CHARS, ToolKind, clipped
from perdure.store.agents import tools
from perdure.store.runs import conversations, inner_calls
from perdure.store.runs.inner_calls import EXCERPT_CHARS, InnerCallRow
from perdure.tools.results import Result


@dataclass(frozen=True)
class InnerCall(OpenCall):
    """Its result, its receipt and the rules' new state commit together."""

    script: OpenCall
    row: InnerCallRow

    @classmethod
    async def of(cls, script: OpenCall, request: CallRequest) -> "InnerCall":
        locked = script.locked
        row = await inner_calls.get(locked.conn, script.stored, request.part)
        found = await tools.pinned(locked.conn, [pin for pin in locked.plan.tools if pin.name == row.tool])
        stored = replace(script.stored, call=row.call, started_by=row.started_by, part=row.part)
        return cls(locked, request, stored, script.reply, found[0] if found else None, script, row)

    @property
    def written(self) -> ToolCall:
        return as_written(self.row).but(prefilled=self.locked.plan.prefilled(self.row.tool, self.request.prefills))

    async def must_give_way(self) -> bool:
        """A steer stops the script between two calls instead, or sets a slow one aside."""
        return False

    async def settle(self, result: Result, limit: int = RETURN_CHARS, outcome: Outcome | None = None) -> Call:
        locked, call = self.locked, self._judged(result, outcome)
        if len(result.text) > limit or result.length:
            result = replace(result, value=result.shown(limit), length=None)
        kept = replace(result, stdout="", stderr="").as_json()
        excerpt = None if result.cites else clipped(result.text, EXCERPT_CHARS)
        await self._change(outcome=call.outcome, matched=call.matched, result=kept, excerpt=excerpt, completed_at=now())
        after = machine_in(self.script).after_inner_call(call)
        await self.script.note_progress(after.progress())
        if locked.plan.flow:
            await conversations.change(locked.conn, locked.conversation, state=after.state_name)
        if self.pinned and self.pinned.kind is ToolKind.EDIT:  # The model will read no result that tells of the edit.
            await conversations.change(locked.conn, locked.conversation, snapshot_id=None)
        return call


def as_written(row: InnerCallRow) -> ToolCall:
    return ToolCall(id=row.key, name=row.tool, arguments=row.arguments)


def machine_in(script: OpenCall) -> RuleMachine:
    """The rules, as they stand for a script's next call."""
    start = replace(
        progress.machine_of(script.locked), parallel_calls=True, choice=script.locked.run.options.tool_choice
    )
    return start.resumed(script.stored.call.script or script.request.script_start)
