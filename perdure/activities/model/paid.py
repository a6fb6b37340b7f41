"""Stores what came of a paid model call. Whatever becomes of the reply, its tokens are counted, once."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from perdure.activities.keeping import until_stored
from perdure.domain.steps import Step, Usage
from perdure.store import messages, steps, token_usage
from perdure.store.database import Connection, Database
from perdure.store.run_lifecycle import LockedRun, lock_run

T = TypeVar("T")


@dataclass(frozen=True)
class Bill:
    """What one call has cost."""

    step: Step
    usage: Usage
    daily_limit: int | None
    estimate: int = 0  # For servers that report no usage.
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

    async def count(self, conn: Connection) -> None:
        """Adds the tokens to the step's, and to the agent's for the day."""
        if self.message_id and await messages.with_ids(conn, [self.message_id]):
            return  # It was stored and counted, by a commit whose confirmation was lost.
        if await steps.add_usage(conn, self.step.id, self.usage):
            await self.count_for_the_day(conn)

    async def count_for_the_day(self, conn: Connection) -> None:
        if self.daily_limit and (tokens := self.usage.total_tokens or self.estimate):
            await token_usage.add(conn, self.step.agent_id, tokens)
