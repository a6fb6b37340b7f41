"""What keeps a run from its next paid call: a daily limit of tokens, or a budget in dollars."""

from perdure.activities.model import outages
from perdure.control import budgets
from perdure.domain.errors import Invalid, Parked, RunOver
from perdure.domain.runs.runs import Failure
from perdure.domain.runs.stop_reasons import StopReason
from perdure.domain.runs.waits import Hold, WaitKind
from perdure.llm.prices import Prices
from perdure.settings import Settings
from perdure.store.runs import token_usage, waits
from perdure.store.runs.run_lifecycle import LockedRun
from perdure.store.runs.token_usage import DailyLimit


def limits_of(locked: LockedRun, settings: Settings) -> list[DailyLimit]:
    """Its agent's, and that of the talk key which caused it."""
    limits = []
    if tokens := min(filter(None, [locked.agent.tokens_per_day, settings.agent_tokens_per_day]), default=None):
        limits.append(DailyLimit.of_agent(locked.agent.id, tokens))
    if (allowance := locked.run.options.allowance) and allowance.tokens_per_day:
        limits.append(DailyLimit.of_talk_key(allowance))
    return limits


async def exhausted(locked: LockedRun, settings: Settings) -> Failure | None:
    for limit in limits_of(locked, settings):
        if cause := await token_usage.exhausted(locked.conn, limit):
            return Failure(type="token_limit", message=cause)
    return None


async def stop_if_spent(locked: LockedRun, model: str, prices: Prices, settings: Settings) -> Parked | RunOver | None:
    """Parks or fails a run whose budget does not allow another call of that model."""
    if not budgets.limits_of(locked):
        return None
    if not prices.knows(model):
        if locked.run.plan and locked.plan.stand_in and locked.plan.stand_in.handle == model:
            return await outages.leave_the_fallback(locked, Invalid(budgets.no_price(model)), settings)
        return await outages.fail(locked, StopReason.ERROR, "no_price", budgets.no_price(model))
    if not (limit := await budgets.reached(locked)):
        return None
    if not limit.waits:
        return await outages.fail(
            locked, StopReason.INSUFFICIENT_CREDITS, "budget", f"The run has reached {limit.in_words()}."
        )
    await waits.put(locked.conn, Hold.of(locked.run, WaitKind.BUDGET, f"room in {limit.in_words()}", limit.restarts_at))
    return Parked()
