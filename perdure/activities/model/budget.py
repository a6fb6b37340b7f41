"""An agent's daily limit of tokens. It is checked before each reply, so the last one can go past it."""

from perdure.domain.runs import Failure
from perdure.settings import Settings
from perdure.store import token_usage
from perdure.store.run_lifecycle import LockedRun


def limit_of(locked: LockedRun, settings: Settings) -> int | None:
    return min(filter(None, [locked.agent.tokens_per_day, settings.agent_tokens_per_day]), default=None)


async def exhausted(locked: LockedRun, settings: Settings) -> Failure | None:
    if (limit := limit_of(locked, settings)) and (
        spent := await token_usage.today(locked.conn, locked.agent.id)
    ) >= limit:
        said = f"The agent has used {spent} tokens today, and its limit is {limit}. The count restarts at 00:00 UTC."
        return Failure(type="token_limit", message=said)
    return None
