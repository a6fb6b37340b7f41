"""What each kind of thing that an agent owns must say of itself."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import ClassVar

from sqlalchemy import Table

from perdure.domain.agents import Agent
from perdure.domain.base import Json
from perdure.domain.memory.bundles import AgentCopy, Bundle
from perdure.domain.models.prompts import Snapshot
from perdure.domain.runs.runs import Run
from perdure.domain.runs.steps import Step
from perdure.memory.erasure.batch import Batch, Counts, Cutoffs
from perdure.memory.owned.ids import NewIds
from perdure.store.agents.leftovers import Leftover
from perdure.store.db.database import Connection

Eraser = Callable[[Batch], Awaitable[Counts | None]]


@dataclass(frozen=True)
class Moment:
    """A step at which an agent is forked."""

    step: Step
    run: Run
    snapshot: Snapshot
    today: Bundle  # With the agent that holds the memory first.


class Owned:
    """One kind. It overrides what applies to it: by default it is not copied, and no erasure of the past reaches it."""

    # Between them, these three name each table that has an `agent_id`.
    tables: ClassVar[tuple[Table, ...]] = ()  # Their rows are few, and go with the agent at once.
    large_tables: ClassVar[tuple[Table, ...]] = ()  # A large agent's rows go in batches, in this order.
    outliving_tables: ClassVar[tuple[Table, ...]] = ()

    # Each erases a little of the past, under its name on the receipt, or returns None if it has nothing left.
    erasers: ClassVar[Mapping[str, Eraser]] = MappingProxyType({})

    async def pack(self, conn: Connection, agent: Agent) -> Json:
        """Its fields of an `AgentCopy`."""
        return {}

    async def pack_shared(self, conn: Connection, copies: list[AgentCopy], *, with_files: bool) -> Json:
        """Its fields of a `Bundle`, for what several agents can have."""
        return {}

    async def unpack_shared(self, conn: Connection, tenant_id: str, bundle: Bundle, notes: list[str]) -> None:
        """Stores what `pack_shared` read, before any agent."""

    async def unpack(self, conn: Connection, agent: Agent, copy: AgentCopy) -> None:
        """Stores what `pack` read."""

    def ids(self, bundle: Bundle) -> Iterator[tuple[str, str]]:
        """The kinds and ids that an import may keep: those of rows that it stores, since a key refuses another's."""
        return iter(())

    def renumbered(self, bundle: Bundle, new: NewIds) -> Bundle:
        return bundle

    async def at_step(self, conn: Connection, fork: Bundle, moment: Moment) -> Bundle:
        """A bundle of one agent, with this kind as it was then."""
        return fork

    async def kept(self, conn: Connection, agent: Agent, cutoffs: Cutoffs) -> dict[str, list[str]]:
        """The ids of what an erasure of the past leaves, and may hold some of it, by their names on the receipt."""
        return {}

    async def delete(self, conn: Connection, agent: Agent) -> None:
        """Deletes what was made for the agent alone, and is not in its tables."""

    async def purge(self, conn: Connection, purge: "Purge") -> None:
        """Removes what a delete leaves, and adds to the receipt."""


@dataclass
class Purge:
    """A purge of agents that have been deleted, with its receipt so far."""

    tenant_id: str
    agent_ids: list[str]
    left: Mapping[Leftover, set[str]]
    named_by_templates: set[str]
    removed_ids: dict[str, list[str]] = field(default_factory=dict)
    kept_ids: dict[str, list[str]] = field(default_factory=dict)


def each_agent(bundle: Bundle, changes: Callable[[AgentCopy], Json]) -> Bundle:
    return bundle.but(agents=[copy.but(**changes(copy)) for copy in bundle.agents])


def owner_of(bundle: Bundle, item_id: str) -> str | None:
    """The agent that a block or an archive in a bundle counts as made for."""
    users = (copy for copy in bundle.agents if item_id in copy.blocks or item_id in copy.archive_ids)
    return next((copy.agent.memory_id for copy in users), None)
