"""One transaction's share of erasing an agent's past."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from perdure.domain.agents import Agent, Retention
from perdure.domain.base import now
from perdure.memory.erasure.cascade import Erasure
from perdure.store.db.database import Connection

BATCH = 200

Counts = dict[str, int]


@dataclass(frozen=True)
class Cutoffs:
    """The moment before which each kind of record goes. None: it stays."""

    messages: datetime | None
    block_revisions: datetime | None
    runs: datetime | None
    learned: datetime | None = None
    is_retention: bool = False

    @classmethod
    def of(cls, retention: Retention) -> "Cutoffs":
        moments = {name: days and now() - timedelta(days=days) for name, days in retention}
        return cls(**moments, is_retention=True)

    @classmethod
    def at(cls, cut: datetime, keep_learned: bool) -> "Cutoffs":
        return cls(cut, cut, cut, None if keep_learned else cut)

    @property
    def summary_from(self) -> datetime | None:
        """Under a retention, a new summary covers its younger half, or it would have to be written again every day."""
        return self.messages + (now() - self.messages) / 2 if self.is_retention and self.messages else None


@dataclass(frozen=True)
class Batch:
    """What each kind's erasers are given."""

    conn: Connection
    agent: Agent
    cutoffs: Cutoffs
    erasure: Erasure
    free: list[str]  # The conversations that are not held.

    async def spread(self, ids: list[str]) -> None:
        """Scrubs the copies, and drops the prompts that held any. Our own summaries are left for their eraser."""
        erasure = self.erasure
        await erasure.spread(ids, errors_until=self.cutoffs.messages if self.cutoffs.is_retention else None)
        for conversation in (erasure.locked[each] for each in [*erasure.rewritten]):
            if conversation.agent_id not in self.agent.with_helper:
                await erasure.rebuild(conversation)
            elif await erasure.scrub_prompts(conversation):
                await erasure.drop_prompt(conversation)
