"""Runs tool calls. A call's result, its receipt and its effect on memory commit together."""

from dataclasses import dataclass

from temporalio import activity

from perdure.domain.errors import Invalid, Refusal
from perdure.domain.messages import ToolCall
from perdure.domain.prompts import Snapshot
from perdure.domain.protocol import Activity, CallRequest
from perdure.domain.rules import Call, Objection, Outcome
from perdure.domain.steps import StepKind, StepStatus
from perdure.logs import log_defect
from perdure.memory import window, wording
from perdure.memory.formats import format_violation
from perdure.memory.indexer import Indexer
from perdure.store import conversations, messages, steps
from perdure.store.database import Database, is_passing
from perdure.store.work import Work, result_message, working_on
from perdure.tools.builtin import Builtin, Edit, EditScope, Lookup, LookupScope
from perdure.tools.registry import BUILTINS

MAX_RESULT_TOKENS = 4_000  # Of one page of a search.


@dataclass(frozen=True)
class _Pending:
    step_id: str
    snapshot_id: str
    call: Call
    written: ToolCall


class ToolCalls:
    def __init__(self, database: Database, indexer: Indexer) -> None:
        self._database = database
        self._indexer = indexer

    @activity.defn(name=Activity.SETTLE_CALL.value)
    async def settle_call(self, request: CallRequest) -> Call:
        """Refuses a call, or makes an edit, in one transaction."""
        async with working_on(self._database, request.run_id) as held:
            pending = await _find(held, request)
            if pending.call.outcome:
                return pending.call
            if request.objection:
                return await _settle(held, request, pending, Outcome.REFUSED, _explain(held, request, pending.written))
            scope = EditScope(held, pending.step_id, await conversations.get_snapshot(held.conn, pending.snapshot_id))
            try:
                async with held.conn.begin_nested():
                    tool = _parse(pending.written)
                    assert isinstance(tool, Edit)
                    outcome, text = Outcome.SUCCESS, await tool.apply(scope)
            except Exception as error:  # noqa: BLE001
                outcome, text = _as_result(error, request)
            return await _settle(held, request, pending, outcome, text)

    @activity.defn(name=Activity.RUN_TOOL.value)
    async def run_tool(self, request: CallRequest) -> Call:
        """Runs a tool that may take a while, with no lock held."""
        async with working_on(self._database, request.run_id) as held:
            pending = await _find(held, request)
            snapshot = await conversations.get_snapshot(held.conn, pending.snapshot_id)
        if pending.call.outcome:
            return pending.call
        scope = LookupScope(self._database, self._indexer, held.agent, held.run.id, _result_tokens(snapshot))
        try:
            tool = _parse(pending.written)
            assert isinstance(tool, Lookup)
            outcome, text = Outcome.SUCCESS, await tool.find(scope)
        except Exception as error:  # noqa: BLE001
            outcome, text = _as_result(error, request)
        async with working_on(self._database, request.run_id) as held:
            pending = await _find(held, request)
            return pending.call if pending.call.outcome else await _settle(held, request, pending, outcome, text)


async def _find(held: Work, request: CallRequest) -> _Pending:
    attempts = await steps.attempts(held.conn, held.run.id, StepKind.REPLY, request.step)
    (step,) = (step for step in attempts if step.status is StepStatus.SUCCESS)
    call = (await steps.reply(held.conn, step)).calls[request.index]
    written = (await messages.reply_of(held.conn, held.run.id, step.id)).calls[request.index]
    return _Pending(step.id, step.snapshot_id, call, written)


async def _settle(held: Work, request: CallRequest, pending: _Pending, outcome: Outcome, text: str) -> Call:
    result = result_message(pending.step_id, request.index, pending.written, text, ok=outcome is Outcome.SUCCESS)
    await held.append([window.measured(result)])
    await steps.settle_call(held.conn, pending.step_id, request.index, outcome)
    return pending.call.but(outcome=outcome)


def _parse(written: ToolCall) -> Builtin:
    if written.unparsed is not None:
        raise Invalid("The arguments were not a complete JSON object, so nothing was run. Make the call again.")
    return BUILTINS[written.name].parse(written.parsed())


def _as_result(error: Exception, request: CallRequest) -> tuple[Outcome, str]:
    if is_passing(error):
        raise error
    if isinstance(error, Refusal):
        return Outcome.ERROR, str(error)
    log_defect("a tool failed", error, run=request.run_id, step=request.step)
    return Outcome.ERROR, f"The tool failed unexpectedly ({type(error).__name__})."


def _explain(held: Work, request: CallRequest, written: ToolCall) -> str:
    if request.objection is Objection.ONE_CALL_ONLY:
        return "This call was not run: make one call at a time."
    if request.objection is Objection.WRONG_FORMAT:
        wanted = held.agent.response_format
        violation = wanted and format_violation(written.speech() or "", wanted)
        return wording.WRONG_FORMAT.format(violation=violation or "another message in it did not")
    allowed = ", ".join(request.allowed) or "none"
    return f"[ToolConstraintError] You cannot call {written.name} now. The tools that you may call are: {allowed}."


def _result_tokens(snapshot: Snapshot) -> int:
    return min(snapshot.clip_tokens - 20, MAX_RESULT_TOKENS)
