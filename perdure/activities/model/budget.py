"""A run's daily limits of tokens. They are checked before each reply, so the last one can go past them."""

from perdure.domain.runs.runs import Failure
from perdure.settings import Settings
from perdure.store.runs import token_usage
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
