"""One call, as its activity finds it in Postgres, and the one way in which it gets its result."""

from dataclasses import dataclass
from typing import Any

from structlog.contextvars import bind_contextvars

from perdure.control import deliveries, joining
from perdure.domain.base import Json, now
from perdure.domain.errors import BadArguments, Invalid, NotFound, Parked
from perdure.domain.memory.blocks import Author
from perdure.domain.rules.rules import compared_values, matched_labels
from perdure.domain.runs.calls import Call, Consent, Objection, Outcome, Progress
from perdure.domain.runs.messages import Message, ToolCall
from perdure.domain.runs.protocol import CallRequest
from perdure.domain.runs.requesters import Audience
from perdure.domain.runs.waits import Blocks, LateCall, StartedCall, WaitKind, late_call_id, place_of, wait_id
from perdure.domain.text import to_json_text
from perdure.domain.tools.tools import RETURN_CHARS, SEND_MESSAGE, Tool
from perdure.memory.context import prompt_texts, rendering
from perdure.memory.erasure import erase
from perdure.settings import Settings
from perdure.store.agents import tools
from perdure.store.runs import approvals, conversations, refusals, started_calls, steps, waits
from perdure.store.runs.refusals import Refused
from perdure.store.runs.run_lifecycle import LockedRun, result_message
from perdure.store.runs.steps import StoredCall
from perdure.tools.builtin.base import EditScope
from perdure.tools.results import Result, result_of, with_uploads
from perdure.tools.toolbox import Invocation

_NO_OWNER = "-"  # On a call that passes no fence, once something is stored for it.
_BROKEN_ARGUMENTS = "The arguments were not a complete JSON object, so nothing was run. Make the call again."


@dataclass(frozen=True)
class OpenCall:
    """A tool call that has no result yet. It can be used only while `locked` is held."""

    locked: LockedRun
    request: CallRequest
    stored: StoredCall
    reply: Message
    pinned: Tool | None  # None if it has been deleted.

    @classmethod
    async def find(cls, locked: LockedRun, request: CallRequest) -> "OpenCall":
        stored, reply, tool = await steps.find_call(locked.conn, locked.run, request.step, request.index)
        bind_contextvars(step=stored.step_id)
        return cls(locked, request, stored, reply, tool)

    @property
    def written(self) -> ToolCall:
        return self.reply.calls[self.stored.index]

    @property
    def tool(self) -> Tool:
        if self.pinned is None:
            raise NotFound(f"The tool {self.written.name} has been deleted.")
        return self.pinned

    async def invocation(self) -> Invocation:
        locked, written = self.locked, self.written
        if written.unparsed is not None:
            raise BadArguments(_BROKEN_ARGUMENTS)
        if self.stored.run_id != locked.run.id and not self.stored.started_by:  # It may have waited for days.
            await self._check_still_attached()
        edited = await self._edited_arguments()
        arguments = self._model_arguments() if edited is None else edited | (written.prefilled or {})
        if (effects := locked.run.options.effects) and effects.would_repeat(written.name, arguments):
            raise Invalid(prompt_texts.ALREADY_DONE.format(tool=written.name))
        return Invocation.in_run(locked.run, self.tool, arguments, locked.agent, self.stored.idempotency_key)

    def _model_arguments(self) -> Json:
        return self.written.parsed() | self.locked.plan.prefilled(self.written.name, self.request.prefills)

    async def _edited_arguments(self) -> Json | None:
        if self.stored.call.consent is not Consent.APPROVED:
            return None
        decision = await approvals.decision_on(self.locked.conn, self.stored)
        return decision.arguments if decision else None

    async def _check_still_attached(self) -> None:
        name = self.tool.name
        if all(pin.name != name for pin in await tools.pins(self.locked.conn, self.locked.agent.id)):
            raise BadArguments(f"{name} was taken away from you while this call waited, so it was not run.")

    async def edit_scope(self, settings: Settings) -> EditScope:
        locked = self.locked
        snapshot = await conversations.get_snapshot(locked.conn, self.stored.snapshot_id)
        author = Author(name=locked.agent.id, step_id=self.stored.step_id)
        return EditScope(locked.conn, locked.agent, locked.conversation, snapshot, author, locked.run, settings)

    async def journal(self, reason: str) -> None:
        call = self.written
        refused = Refused(
            agent_id=self.locked.agent.id,
            what=f"tool {call.name}",
            reason=reason,
            content=call.unparsed or call.arguments,
            step_id=self.stored.step_id,
        )
        await refusals.record(self.locked.conn, refused)

    async def must_give_way(self) -> bool:
        """Whether a steer has come before it began. What someone has approved, and what is said to the user, stands."""
        call = self.stored.call
        if self.stored.started_by or call.tool == SEND_MESSAGE or call.consent in (Consent.APPROVED, Consent.RETURNED):
            return False
        return await joining.is_steered(self.locked)

    async def outcome_so_far(self) -> Call | None:
        """The call, unless it is to be run. It may have its result, get it now, or be skipped. Raises Parked."""
        if self.stored.call.outcome:
            return self.stored.call
        if (started := await self.started()) and started.is_let_go:
            return await self.collect(started)
        # A lookup passes no fence, so whoever sets it aside takes it to have begun.
        is_lookup_ahead = self.request.only_start and self.pinned and self.pinned.kind.built_in
        if is_lookup_ahead or not await self.must_give_way():
            return None
        return self.stored.call if self.request.only_start else await self.skip()

    async def started(self) -> StartedCall | None:
        return (
            await started_calls.get(self.locked.conn, self.stored.idempotency_key) if self.stored.started_by else None
        )

    async def take(self, result: Result, limit: int, settings: Settings) -> Call:
        """Deals with what the tool itself has answered. A result that was delivered before it stands."""
        conn, started = self.locked.conn, await self.started()
        if started and started.is_let_go:
            return await self.collect(started)
        if started and result.is_pending:
            return await self.collect(await deliveries.expect(conn, started, result.mcp_task, settings))
        if not self.must_keep_result:
            if started:
                await started_calls.close(conn, started)
            return await self.settle(with_uploads(result, started) if started else result, limit)
        if not started:
            key = self.stored.idempotency_key
            place = {"id": wait_id(key), "call_key": key, **place_of(self.locked.run)}
            started = StartedCall(**place, key=self.written.name, kind=WaitKind.TOOL)
            await self._change(started_by=_NO_OWNER)
        await waits.put(conn, started.but(result=result.as_json(), return_chars=limit, resolved_at=now()))
        return self.stored.call

    @property
    def must_keep_result(self) -> bool:
        """Results enter the conversation in the order of their calls."""
        return self.request.only_start

    async def collect(self, started: StartedCall) -> Call:
        """Gives a call that nothing holds its result, or else sets it aside for a steer, or else parks the run."""
        if self.must_keep_result:
            return self.stored.call
        if started.resolved_at:
            await started_calls.close(self.locked.conn, started)
            return await self.settle(result_of(started), started.return_chars)
        return await self._wait_for(started)

    async def _wait_for(self, started: StartedCall) -> Call:
        if self.request.may_set_aside and await joining.is_steered(self.locked, look_again=True):
            return await self.set_aside()
        await waits.put(self.locked.conn, started.but(blocks=Blocks.RUN))
        raise Parked

    async def skip(self) -> Call:
        return await self.settle(Result(prompt_texts.SKIPPED, ok=False, ran=False))

    async def set_aside(self) -> Call:
        """Answers the call at once, and leaves it to run on."""
        run, request, key = self.locked.run, self.request, self.stored.idempotency_key
        late = LateCall(
            **request.model_dump(include={"step", "index", "part", "prefills"}),
            **place_of(run),
            id=late_call_id(run.id, request.step, request.index, request.part),
            call_key=key,
            key=self.written.name,
            tool_kind=next(pin.kind for pin in self.locked.plan.tools if pin.name == self.written.name),
            message_id=self.reply.id,
            requester=run.requester,
            due_at=now(),
        )
        # This also waits for whoever is resolving one of them, and could not see the new row.
        await waits.set_blocks(self.locked.conn, run.id, key, Blocks.NOTHING)
        await waits.add(self.locked.conn, [late])
        return await self.settle(Result(prompt_texts.SET_ASIDE), outcome=Outcome.SET_ASIDE)

    async def stop_if_paused(self) -> None:
        """A paused agent begins nothing that reaches outside it."""
        if not self.stored.started_by and await self.locked.hold_if_paused():
            raise Parked

    async def pass_fence(self, tool: Tool, owner: str) -> bool:
        """Whether the caller may run the tool. The run's lock makes this and a cancel take turns."""
        if self.stored.started_by not in (None, owner) and not tool.idempotent:
            return False
        await self._change(started_by=owner)
        return True

    async def note_progress(self, script: Progress) -> None:
        """Of a script: where its calls have left the rules."""
        await self._change(script=script, started_by=_NO_OWNER)

    async def _change(self, **changes: Any) -> None:
        await steps.change_call(self.locked.conn, self.stored.step_id, self.stored.index, self.stored.part, **changes)

    async def settle(self, result: Result, limit: int = RETURN_CHARS, outcome: Outcome | None = None) -> Call:
        """The result, the receipt and the move to another state commit together."""
        locked, plan, call = self.locked, self.locked.plan, self._judged(result, outcome)
        message = self._result_message(result, await self._told(result, limit))
        parts, file_data = [*message.parts, *(file for file, _ in result.files)], [data for _, data in result.files]
        message = await erase.without_erased(locked.conn, message.but(parts=parts, file_data=file_data or None))
        state = locked.conversation.state
        if plan.flow:
            state = plan.flow.without_text().after(state, call)
        await locked.append([rendering.measured(message)], state=state)
        await self._change(outcome=call.outcome, matched=call.matched)
        return call

    def _judged(self, result: Result, outcome: Outcome | None) -> Call:
        """The call as rules see it, once it has this result."""
        plan = self.locked.plan
        outcome = outcome or (Outcome.REFUSED if not result.ran else Outcome.SUCCESS if result.ok else Outcome.ERROR)
        value = result.value if result.unmasked is None else result.unmasked
        matched = matched_labels(value, outcome, compared_values(self.written.name, plan.rules, plan.flow))
        return self.stored.call.but(outcome=outcome, matched=matched)

    async def _told(self, result: Result, limit: int) -> str:
        if (edited := await self._edited_arguments()) is None:
            return result.told(limit)
        return f"{result.told(limit)}\n{prompt_texts.ARGUMENTS_EDITED.format(arguments=to_json_text(edited))}"

    def _result_message(self, result: Result, text: str) -> Message:
        speech = self.written.speech() if result.ok and self.written.in_doubt else result.for_customer
        printed = {"stdout": result.stdout.splitlines() or None, "stderr": result.stderr.splitlines() or None}
        message = result_message(self.reply, self.stored.index, text=text, ok=result.ok, speech=speech, **printed)
        return message.but(cites=result.cites, audience=Audience.CUSTOMER if result.for_customer else None)

    async def defer(self, policy: approvals.Policy) -> Call:
        """Asks for approval, and answers the call at once."""
        try:
            await approvals.defer(self.locked, self.reply, self.stored, policy)
        except BadArguments as refusal:
            return await self.settle(Result(str(refusal), ok=False), outcome=Outcome.DEFERRED)
        return await self.settle(Result(prompt_texts.WAITING_FOR_APPROVAL), outcome=Outcome.DEFERRED)

    async def refuse(self) -> Call:
        if (
            self.request.objection is Objection.NO_CONSENT
            and not self.stored.call.consent
            and await self.must_give_way()
        ):
            return await self.skip()
        return await self.settle(Result(await self._objection(), ok=False, ran=False))

    async def client_result(self) -> Result:
        decision = await approvals.decision_on(self.locked.conn, self.stored)
        assert decision, "the machine lets a client's call through only once it is answered"
        return Result(decision.result, decision.ok, "\n".join(decision.stdout or ()), "\n".join(decision.stderr or ()))

    async def _objection(self) -> str:
        match self.request.objection:
            case Objection.ONE_CALL_ONLY:
                return "This call was not run. Make it again, on its own."
            case Objection.TURN_OVER:
                return "[ToolConstraintError] This call was not run, because an earlier one ended the turn."
            case Objection.NO_CONSENT:
                decision = await approvals.decision_on(self.locked.conn, self.stored)
                if decision is None:
                    return (
                        _BROKEN_ARGUMENTS
                        if self.written.unparsed is not None
                        else "This call was not run. Make it again, on its own."
                    )
                if decision.consent is Consent.EXPIRED:
                    return "This call was denied, because nobody answered the request for approval in time."
                return f"This call was denied. Reason: {decision.reason or 'none was given.'}"
        allowed = ", ".join(self.request.allowed) or "none"
        return f"[ToolConstraintError] You cannot call {self.written.name} now. You may call: {allowed}."
