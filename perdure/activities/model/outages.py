"""How a run waits out a provider's outage, and turns to its fallback model, whatever the call was for."""

import random
from datetime import timedelta

from perdure.activities.interceptor import TryAgain
from perdure.domain.backoff import backoff
from perdure.domain.base import now
from perdure.domain.errors import Parked, Refusal, RunOver
from perdure.domain.models.models import Model
from perdure.domain.runs.runs import Failure, RunKind, Waiting
from perdure.domain.runs.steps import Step, StepStatus
from perdure.domain.runs.stop_reasons import StopReason
from perdure.domain.runs.waits import Blocks, WaitKind
from perdure.llm.catalog import Catalog
from perdure.llm.faults import BadKey, BrokenOff, FaultKind, ProviderFault, Silence
from perdure.logs import log
from perdure.settings import Settings
from perdure.store.runs import refusals, steps
from perdure.store.runs.refusals import Refused
from perdure.store.runs.run_lifecycle import LockedRun

BROKEN_REPLIES = 8  # For one prompt. Each may be billed, so they are not waited out like an outage.
# A reset must not wait a day for the chance to save. With the usual backoff, these allow about half a minute.
SAVING_ATTEMPTS = 6
SAVING_RETRY_AFTER_SECONDS = 10
_NO_SLOT = "Background runs hold all of the worker's slots that they may, so it goes on at `retry_at`."
_NOT_SAVED = "Its model failed, so it saved nothing before a compaction or a reset. The messages are still in recall."


async def fallback_for(model: Model, named: str | None, catalog: Catalog, settings: Settings) -> Model | None:
    """The model that stands in for `model`: the one that the agent has `named`, or else the server's."""
    if not (handle := settings.fallback_model if named is None else named):
        return None
    try:
        return await catalog.resolve(handle, model.settings.portable())
    except Refusal:
        log.warning("the fallback model cannot be used", model=handle)
        return None


async def wait_out(
    locked: LockedRun, fault: ProviderFault, step: Step, settings: Settings, fallback: Model | None
) -> TryAgain | Parked | RunOver:
    """Deals with a fault that will pass, or with any fault of the fallback."""
    if locked.plan.stand_in:
        await steps.end(locked.conn, step.id, StepStatus.FAILED, error=str(fault))
        return await leave_the_fallback(locked, fault, settings)
    if fallback and fallback.handle != step.model and _is_outage(locked, fault, settings):
        waiting = _waiting(locked, fault).but(retry_at=now() + timedelta(seconds=fault.retry_after or 0))
        await locked.change_run(plan=locked.plan.but(stand_in=fallback))
        await locked.delay(WaitKind.PROVIDER, waiting, Blocks.NOTHING)
        await steps.end(locked.conn, step.id, StepStatus.FAILED, error=str(fault), wasted_replies=0)
        return TryAgain(0.01)
    if isinstance(fault, BrokenOff):
        if step.wasted_replies + 1 >= BROKEN_REPLIES:
            return await fail(locked, StopReason.LLM_API_ERROR, "llm_error", f"{fault} ({BROKEN_REPLIES} attempts)")
        await steps.change(locked.conn, step.id, wasted_replies=step.wasted_replies + 1, error=str(fault))
    return await wait(locked, fault, settings)


async def leave_the_fallback(locked: LockedRun, cause: Exception, settings: Settings) -> Parked | RunOver:
    """Goes back to waiting for the run's own model, so that a fallback's fault never fails a run."""
    await locked.change_run(plan=locked.plan.but(stand_in=None))
    still_asked = (locked.run.waiting.retry_at - now()).total_seconds() if locked.run.waiting else 0
    fault = ProviderFault(FaultKind.PASSING, f"The fallback failed too. {cause}", retry_after=max(still_asked, 0))
    return await wait(locked, fault, settings)


async def wait_for_a_slot(locked: LockedRun, settings: Settings) -> Parked:
    """Puts off a run that nobody awaits, when such runs hold all the slots that they may."""
    retry_at = now() + timedelta(seconds=settings.retry_longest_seconds * random.uniform(0.5, 1.5))
    if outage := _outage(locked):
        await locked.delay(WaitKind.PROVIDER, outage.but(retry_at=retry_at))
    else:
        since = locked.run.waiting.since if locked.run.waiting else now()
        await locked.delay(WaitKind.SHARE, Waiting(faults=0, since=since, retry_at=retry_at, message=_NO_SLOT))
    return Parked()


async def fail(locked: LockedRun, reason: StopReason, kind: str, message: str) -> RunOver:
    if locked.run.kind is RunKind.SAVE:  # Nobody waits for this run, and no list shows it.
        await refusals.record(locked.conn, Refused(agent_id=locked.agent.id, what="saving", reason=_NOT_SAVED))
    await locked.finish(reason, Failure(type=kind, message=message))
    return RunOver()


async def fail_for_the_operator(locked: LockedRun, fault: ProviderFault) -> RunOver:
    """Ends a run whose account is out of credit, or whose key, URL, model or setting is wrong."""
    if fault.kind is FaultKind.QUOTA:
        return await fail(locked, StopReason.INSUFFICIENT_CREDITS, "llm_insufficient_credits", str(fault))
    kind = "llm_authentication" if isinstance(fault, BadKey) else "llm_bad_request"
    return await fail(locked, StopReason.LLM_API_ERROR, kind, str(fault))


def _outage(locked: LockedRun) -> Waiting | None:
    waiting = locked.run.waiting
    return waiting if waiting and waiting.faults else None


def _waiting(locked: LockedRun, fault: ProviderFault) -> Waiting:
    so_far = _outage(locked) or Waiting(faults=0, since=now(), retry_at=now(), message="")
    return so_far.but(faults=so_far.faults + 1, retry_at=now(), message=str(fault))


def _is_outage(locked: LockedRun, fault: ProviderFault, settings: Settings) -> bool:
    waited = (now() - _waiting(locked, fault).since).total_seconds()
    return isinstance(fault, Silence) or waited + (fault.retry_after or 0) >= settings.fallback_after_seconds


async def wait(locked: LockedRun, fault: ProviderFault, settings: Settings) -> Parked | RunOver:
    """Parks the run until it is time to ask again, or fails it if the outage has lasted too long."""
    waiting = _waiting(locked, fault)
    faults, patience = waiting.faults, settings.retry_for_seconds - (now() - waiting.since).total_seconds()
    is_long = faults >= SAVING_ATTEMPTS or (fault.retry_after or 0) > SAVING_RETRY_AFTER_SECONDS
    in_a_hurry = locked.run.kind is RunKind.SAVE and is_long
    if in_a_hurry or patience <= max(fault.retry_after or 0, 0):
        kind = "llm_rate_limit" if fault.status == 429 else "llm_error"
        return await fail(locked, StopReason.LLM_API_ERROR, kind, f"{fault} Gave up after {faults} attempts.")
    pause = backoff(faults, settings.retry_first_seconds, settings.retry_longest_seconds)
    # Jitter, so that runs which failed together do not come back together.
    seconds = max(min(pause * random.uniform(0.8, 1), patience), fault.retry_after or 0)
    await locked.delay(WaitKind.PROVIDER, waiting.but(retry_at=now() + timedelta(seconds=seconds)))
    return Parked()
