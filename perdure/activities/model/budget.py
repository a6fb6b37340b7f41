"""An agent's daily limit of tokens. It is checked before each reply, so the last one can go past it."""

from perdure.domain.runs import Failure
from perdure.domain.steps import Usage
from perdure.settings import Settings
from perdure.store import token_usage
from perdure.store.run_lifecycle import LockedRun


def _limit(held: LockedRun, settings: Settings) -> int | None:
    return min(filter(None, [held.agent.tokens_per_day, settings.agent_tokens_per_day]), default=None)


async def exhausted(held: LockedRun, settings: Settings) -> Failure | None:
    if (limit := _limit(held, settings)) and (spent := await token_usage.today(held.conn, held.agent.id)) >= limit:
        said = f"The agent has used {spent} tokens today, and its limit is {limit}. The count restarts at 00:00 UTC."
        return Failure(type="token_limit", message=said)
    return None


async def charge(held: LockedRun, settings: Settings, usage: Usage, estimate: int = 0) -> None:
    """`estimate` is for servers that report no usage."""
    if _limit(held, settings) and (tokens := usage.total_tokens or estimate):
        await token_usage.add(held.conn, held.agent.id, tokens)
