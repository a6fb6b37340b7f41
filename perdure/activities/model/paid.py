"""Stores what came of a paid model call. Whatever becomes of the reply, its tokens are counted, once."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from perdure.activities.keeping import until_stored
from perdure.activities.model import budget
from perdure.control import budgets
from perdure.control.budgets import Limit
from perdure.domain.runs.runs import Run
from perdure.domain.runs.steps import Step, Usage
from perdure.llm.prices import Prices
from perdure.settings import Settings
from perdure.store.db.database import Connection, Database
from perdure.store.runs import messages, steps, token_usage, usage
from perdure.store.runs.run_lifecycle import LockedRun, lock_run
from perdure.store.runs.token_usage import DailyLimit
from perdure.store.runs.usage import Totals

T = TypeVar("T")


@dataclass(frozen=True)
class Payer:
    """The run and the agent that a call is counted for."""

    run: Run
    agent_id: str
    daily_limits: list[DailyLimit]
    prices: Prices
    dollar_limits: list[Limit]
    webhook_url: str | None

    @classmethod
    def of(cls, locked: LockedRun, settings: Settings, prices: Prices) -> "Payer":
        return cls(
            locked.run,
            locked.agent.memory_id,
            budget.limits_of(locked, settings),
            prices,
            budgets.limits_of(locked),
            settings.budget_webhook_url,
        )


@dataclass(frozen=True)
class Bill:
    """What one call has cost."""

    payer: Payer
    step: Step
    usage: Usage
    estimate: Usage = Usage()  # For servers that report no usage.  # noqa: RUF009
    message_id: str | None = None  # Under which the reply is stored.

    async def settle(self, database: Database, store: Callable[[LockedRun], Awaitable[T]]) -> T:
        """Runs `store`, which must `count` the call, until it commits. If it never will, only counts."""

        async def in_full() -> T:
            async with lock_run(database, self.step.run_id) as locked:
                return await store(locked)

        async def count_alone() -> None:
            async with database.transaction() as conn:
                await self.count(conn)

        try:
            return await until_stored(database, self.step.run_id, in_full)
        except Exception:
            await until_stored(database, self.step.run_id, count_alone)
            raise

    def totals(self, *, is_reply: bool = False) -> Totals:
        used = self.usage if self.usage.total_tokens else self.estimate
        cost = self.payer.prices.cost(self.step.model, used, self.step.created_at)
        return Totals.of_call(used, cost, is_reply=is_reply)

    async def count(self, conn: Connection) -> None:
        """Adds the tokens to the step's, the run's, and the agent's for the day."""
        if self.message_id and await messages.with_ids(conn, [self.message_id]):
            return  # It was stored and counted, by a commit whose confirmation was lost.
        if await steps.add_usage(conn, self.step.id, self.usage):
            await self.count_for_the_day(conn)
        await self.count_for_the_run(conn)

    async def count_for_the_run(self, conn: Connection, *, is_reply: bool = False) -> None:
        await usage.add(conn, self.payer.run, self.payer.agent_id, self.step.model, self.totals(is_reply=is_reply))
        await self.warn_of_budgets(conn)

    async def warn_of_budgets(self, conn: Connection) -> None:
        await budgets.warn(conn, self.payer.run, self.payer.dollar_limits, self.payer.webhook_url)

    async def count_for_the_day(self, conn: Connection) -> None:
        if tokens := self.usage.total_tokens or self.estimate.total_tokens:
            for limit in self.payer.daily_limits:
                await token_usage.add(conn, limit, tokens)
