"""Keeps a paid reply safe while its checks run, so that a crash or an outage meanwhile does not cost it."""

from dataclasses import dataclass

from perdure.activities.checks import subjects
from perdure.activities.checks.checker import Case
from perdure.activities.model.paid import Bill
from perdure.domain.runs.protocol import StepRequest
from perdure.domain.runs.steps import Step
from perdure.domain.runs.waits import HeldReply, PaidReply, held_reply_id, place_of
from perdure.store.runs import steps, waits
from perdure.store.runs.run_lifecycle import LockedRun


@dataclass(frozen=True)
class Held:
    """A reply that waits for its checks. It has been counted."""

    step: Step
    case: Case


def case_of(locked: LockedRun, request: StepRequest, paid: PaidReply) -> Case | None:
    """None if no check has anything to say about it."""
    message = paid.message
    if not locked.checks or (paid.violation and not message.calls):  # That is sent back unseen anyway.
        return None
    case = Case(locked.run, locked.agent, subjects.of_reply(message, request, locked.plan), message.id, message.step_id)
    return case if case.questions else None


async def hold(locked: LockedRun, request: StepRequest, bill: Bill, paid: PaidReply) -> Held:
    """If another attempt's reply is held already, that one stands."""
    first = await find(locked, request)
    if not (first and first.case.key == paid.message.id):  # Or only the confirmation of its commit was lost.
        await bill.count(locked.conn)
    if not first:
        await waits.put(locked.conn, HeldReply(id=held_reply_id(locked.run.id), **place_of(locked.run), reply=paid))
        await locked.end_delay()
    return first or await _held(locked, request, paid)


async def find(locked: LockedRun, request: StepRequest) -> Held | None:
    stored = await waits.get(locked.conn, HeldReply, held_reply_id(locked.run.id))
    return await _held(locked, request, stored.reply) if stored else None


async def _held(locked: LockedRun, request: StepRequest, paid: PaidReply) -> Held:
    step = await steps.get(locked.conn, locked.run.tenant_id, paid.message.step_id or "")
    return Held(step, case_of(locked, request, paid) or Case(locked.run, locked.agent, [], paid.message.id))


async def take(locked: LockedRun, held: Held) -> PaidReply | None:
    """Ends the wait. None if an erasure or another attempt has done so."""
    stored = await waits.get(locked.conn, HeldReply, held_reply_id(locked.run.id))
    if not (stored and stored.reply.message.id == held.case.key):
        return None
    await waits.drop(locked.conn, stored.id)
    return stored.reply
