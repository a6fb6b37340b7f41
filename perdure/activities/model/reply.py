"""Stores a model's reply, and reduces it to what the workflow may know."""

from collections.abc import Sequence

from perdure import schema_checks
from perdure.activities.model.paid import Bill
from perdure.control import joining
from perdure.domain.base import now
from perdure.domain.models.models import ResponseFormat
from perdure.domain.rules.checks import CheckVerdict, Ruling
from perdure.domain.runs.calls import Call, Consent, Flaw, Outcome, Reply
from perdure.domain.runs.messages import Message, Text, ToolCall
from perdure.domain.runs.protocol import StepRequest, StepResult
from perdure.domain.runs.runs import Failure, Run, RunPlan
from perdure.domain.runs.steps import StepStatus
from perdure.domain.runs.waits import PaidReply
from perdure.domain.text import to_json_text
from perdure.domain.tools.tools import REQUEST_HEARTBEAT, ToolKind
from perdure.memory.context import prompt_texts, rendering
from perdure.store.runs import steps
from perdure.store.runs.run_lifecycle import LockedRun, result_message


async def store_reply(locked: LockedRun, request: StepRequest, bill: Bill, paid: PaidReply) -> StepResult:
    step, message, violation, consents = bill.step, paid.message, paid.violation, paid.consents
    await bill.count_for_the_day(locked.conn)
    steers = await joining.steers(locked)
    if any(not steer.options.late_result_of for steer in steers):  # Nobody is asked about a call that will be skipped.
        consents = [None if consent in (Consent.PENDING, Consent.DEFERRED) else consent for consent in consents]
    marked = iter(
        [_marked(call, index, consents[index], request, locked.plan) for index, call in enumerate(message.calls)]
    )
    message = message.but(parts=[next(marked) if isinstance(part, ToolCall) else part for part in message.parts])
    calls = [_reduced(call, consent, locked.plan) for call, consent in zip(message.calls, consents, strict=True)]
    flaws = {
        Flaw.UNFINISHED: is_unfinished(message, locked.run, request.step),
        Flaw.WRONG_FORMAT: bool(violation),
        Flaw.CUT_OFF: paid.is_cut_off,
    }
    reply = Reply(calls=calls, flaw=next((flaw for flaw, applies in flaws.items() if applies), None))
    new = [message.but(rejected=bool(violation))]
    if violation and not calls:
        new.append(rendering.notice(prompt_texts.WRONG_FORMAT.format(violation=violation)))
    await _append(locked, bill, paid, new, reply)
    if (reason := request.plain_reply_ends) and reply == Reply() and not steers:
        await locked.finish(reason, Failure.behind(reason), last_call=(step.model, bill.totals(is_reply=True)))
        await bill.warn_of_budgets(locked.conn)
        return StepResult(reply=reply, run_ended=True)
    await bill.count_for_the_run(locked.conn, is_reply=True)
    await locked.end_delay()
    return StepResult(reply=reply)


async def store_refused(locked: LockedRun, bill: Bill, paid: PaidReply, verdict: CheckVerdict) -> StepResult:
    """Stores a reply that a check has refused, for the model alone to see. Each of its calls has its result at once."""
    parts = [part.but(blocked=True) if isinstance(part, ToolCall) else part for part in paid.message.parts]
    message, told = paid.message.but(parts=parts), prompt_texts.refused_by(verdict)
    results = [result_message(message, index, text=told, ok=False) for index in range(len(message.calls))]
    new = [message, *([*map(rendering.measured, results)] or [rendering.notice(told)])]
    calls = [_reduced(call, None, locked.plan).but(outcome=Outcome.REFUSED) for call in message.calls]
    reply = Reply(calls=calls, flaw=Flaw.SENT_BACK)
    await _append(locked, bill, paid, [each.but(rejected=True) for each in new], reply)
    await bill.count_for_the_run(locked.conn, is_reply=True)
    await locked.end_delay()
    if has_ended := verdict.verdict is not Ruling.RETRY:
        await locked.block(verdict)
    return StepResult(reply=reply, run_ended=has_ended)


async def _append(locked: LockedRun, bill: Bill, paid: PaidReply, new: Sequence[Message], reply: Reply) -> None:
    await locked.append(new, token_ratio=paid.token_ratio, last_reply_at=now())
    usage = bill.step.usage + bill.usage
    await steps.end(locked.conn, bill.step.id, StepStatus.SUCCESS, usage=usage, flaw=reply.flaw, error=None)
    await steps.add_calls(locked.conn, bill.step.id, reply.calls)


def is_unfinished(message: Message, run: Run, step: int) -> bool:
    """Whether it answers the warning of the last step with a report on work that is left."""
    return run.is_last_step(step) and message.spoken.lstrip("*#_ \n").lower().startswith(
        prompt_texts.UNFINISHED.lower()
    )


def _marked(call: ToolCall, index: int, consent: Consent | None, request: StepRequest, plan: RunPlan) -> ToolCall:
    """Notes on a call whether it must wait for consent, and which arguments the rules fill in.

    Under rules of order, only of the first call is it known yet whether it may run.

    A person can be asked about a later one all the same, since rules check it again. A client would just run it.
    """
    foreseeable = index == 0 or not request.order_matters
    certain = foreseeable and call.name in request.allowed
    for_client = any(tool.name == call.name and tool.kind is ToolKind.CLIENT for tool in plan.tools)
    worth_asking = certain or (not foreseeable and plan.parallel_calls and not for_client)
    waits = worth_asking and consent is Consent.PENDING
    arguments = plan.prefilled(call.name, request.prefills.get(call.name, ())) if index == 0 else None
    return call.but(waits=waits, in_doubt=waits or not certain, prefilled=arguments or None)


def _reduced(call: ToolCall, consent: Consent | None, plan: RunPlan) -> Call:
    return Call(
        tool=call.name if any(tool.name == call.name for tool in plan.tools) else None,
        heartbeat=str(call.parsed().get(REQUEST_HEARTBEAT)).lower() == "true",
        consent=None if consent is Consent.PENDING and not call.waits else consent,
    )


async def in_format(message: Message, wanted: ResponseFormat | None) -> tuple[Message, str | None]:
    """The reply with its JSON unwrapped, or else the reply as it was and how it fails the response format."""
    if wanted is None:
        return message, None
    parts = list(message.parts)
    if not (message.calls or message.monologue):
        answer, violation = await schema_checks.unwrapped(message.text, wanted)
        if violation or answer == message.text:
            return message, violation
        parts = [*(part for part in parts if not isinstance(part, Text)), Text(text=answer)]
    for place, part in enumerate(parts):
        if isinstance(part, ToolCall) and (speech := part.speech()) is not None:
            answer, violation = await schema_checks.unwrapped(speech, wanted)
            if violation:
                return message, violation
            if answer != speech:
                parts[place] = part.but(arguments=to_json_text(part.parsed() | {"message": answer}))
    return message if parts == message.parts else rendering.measured(message.but(parts=parts)), None
