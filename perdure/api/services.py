"""What routes are given."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Request
from temporalio.service import RPCError

from perdure.domain.agents import Agent
from perdure.domain.ids import DEFAULT_TENANT
from perdure.domain.protocol import Thread
from perdure.llm.catalog import Catalog
from perdure.logs import log
from perdure.runtime import Runtime
from perdure.starter.workflows import AgentWorkflows
from perdure.store import agents
from perdure.store.database import Database
from perdure.store.events import RunEvents


class Waker:
    """Wakes workflows without keeping the caller waiting. A wake that is lost is made up by a sweep."""

    def __init__(self, workflows: AgentWorkflows) -> None:
        self._workflows = workflows
        self._wanted: set[Thread] = set()
        self._sending: dict[Thread, asyncio.Task[None]] = {}

    def wake(self, thread: Thread) -> None:
        self._wanted.add(thread)
        if thread not in self._sending:
            self._sending[thread] = asyncio.create_task(self._send(thread))

    async def flush(self) -> None:
        if self._sending:
            await asyncio.wait(self._sending.values(), timeout=1)

    async def _send(self, thread: Thread) -> None:
        try:
            while thread in self._wanted:  # All that were asked for during one signal become one more.
                self._wanted.remove(thread)
                try:
                    await self._workflows.wake(thread)
                except RPCError as error:
                    log.warning("could not wake an agent", agent=thread.agent_id, status=error.status.name)
        finally:
            del self._sending[thread]


@dataclass
class Services:
    runtime: Runtime
    catalog: Catalog = field(init=False)
    events: RunEvents = field(init=False)
    waker: Waker = field(init=False)
    closes_at: float = float("inf")

    def __post_init__(self) -> None:
        self.catalog = Catalog(self.runtime.providers, self.runtime.settings.model)
        self.events = RunEvents(self.runtime.database)
        self.waker = Waker(self.runtime.workflows)

    @property
    def closing(self) -> bool:
        return time.monotonic() > self.closes_at


@dataclass(frozen=True)
class Scope:
    """One request, and the tenant on whose behalf it is made."""

    request: Request
    services: Services
    tenant_id: str

    @property
    def database(self) -> Database:
        return self.services.runtime.database

    async def agent(self, agent_id: str) -> Agent:
        async with self.database.connection() as conn:
            return await agents.get(conn, self.tenant_id, agent_id)


async def _scope(request: Request) -> Scope:
    return Scope(request, request.app.state.services, DEFAULT_TENANT)


Caller = Annotated[Scope, Depends(_scope)]
