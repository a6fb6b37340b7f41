"""What routes are given."""

import asyncio
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import httpx2
from fastapi import Depends, HTTPException, Request
from starlette.types import ASGIApp, Receive, Send
from temporalio.service import RPCError

from perdure.api.auth import Access, Identity
from perdure.domain.actors import Actor
from perdure.domain.agents import Agent
from perdure.domain.base import Json
from perdure.domain.errors import Invalid, NotFound
from perdure.domain.ids import KEY_PREFIX
from perdure.domain.key_scopes import KeyScope
from perdure.domain.runs.conversations import Conversation
from perdure.domain.runs.protocol import ConversationRef
from perdure.domain.runs.requesters import Audience
from perdure.domain.runs.runs import Run
from perdure.domain.runs.submissions import stored_key
from perdure.domain.tools.tools import ToolCaller
from perdure.llm.prices import Prices
from perdure.logs import log
from perdure.memory import recall
from perdure.runtime import Runtime
from perdure.setup.templates import catch_up
from perdure.setup.tenant_models import Models
from perdure.starter.temporal_client import AgentWorkflows
from perdure.store.agents import agents, templates
from perdure.store.agents.keys import ApiKey, KeyAccess
from perdure.store.db.database import Connection, Database
from perdure.store.runs import conversations, outbox, runs

START_SECONDS = 5
IDENTITY_KEY = "perdure.identity"  # In the ASGI scope, once the gate knows it, or if this process made the request.
TOOL_KEY = "perdure.tool"  # Beside it, if a Python tool's `client` made the request.
MISSING_KEY = "perdure.missing"  # The `key:` in its path, if no agent has it.


class Waker:
    """Wakes workflows without keeping the caller waiting. A wake that is lost is made up by a sweep."""

    def __init__(self, workflows: AgentWorkflows, database: Database) -> None:
        self._database = database
        self._workflows = workflows
        self._wanted: dict[ConversationRef, bool] = {}
        self._sending: dict[ConversationRef, asyncio.Task[None]] = {}

    def wake(self, ref: ConversationRef, *, only_input: bool = False) -> None:
        self._wanted[ref] = only_input and self._wanted.get(ref, True)
        if ref not in self._sending:
            self._sending[ref] = asyncio.create_task(self._send(ref))

    async def start(self, tenant_id: str, ref: ConversationRef) -> None:
        """Waits for a new agent's workflow, since other services may signal it as soon as they know its id."""
        try:
            async with asyncio.timeout(START_SECONDS):
                await self._workflows.wake(ref)
        except (RPCError, TimeoutError):
            async with self._database.connection() as conn:
                await outbox.wake(conn, tenant_id, [ref])

    async def flush(self) -> None:
        if self._sending:
            await asyncio.wait(self._sending.values(), timeout=1)

    async def _send(self, ref: ConversationRef) -> None:
        try:
            while ref in self._wanted:  # All that were asked for during one signal become one more.
                try:
                    await self._workflows.wake(ref, only_input=self._wanted.pop(ref))
                except RPCError as error:
                    log.warning("could not wake an agent", agent=ref.agent_id, status=error.status.name)
        finally:
            del self._sending[ref]


@dataclass
class Services:
    """What all of a process's requests share."""

    runtime: Runtime
    access: Access = field(init=False)
    waker: Waker = field(init=False)
    app: ASGIApp = field(init=False)
    accepting: bool = True
    closing: bool = False  # The drain is over, so whoever still waits is sent away.

    def __post_init__(self) -> None:
        self.access = Access(self.runtime.settings, self.runtime.database)
        self.waker = Waker(self.runtime.workflows, self.runtime.database)

    async def call_api(self, tool: ToolCaller, method: str, target: str, body: str) -> Json:
        """A request from a Python tool's `client`. It passes through no socket, and can act for no other tenant."""

        async def as_tenant(scope: MutableMapping[str, Any], receive: Receive, send: Send) -> None:
            identity = Identity(tool.tenant_id, Actor.of_tool(tool.agent_id))
            await self.app({**scope, IDENTITY_KEY: identity, TOOL_KEY: tool}, receive, send)

        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(as_tenant, raise_app_exceptions=False)) as http:
            url = f"http://localhost/{target.lstrip('/')}"
            answer = await http.request(method, url, content=body, headers={"content-type": "application/json"})
        return {"status": answer.status_code, "headers": dict(answer.headers), "body": answer.text}


@dataclass(frozen=True)
class Target:
    """A conversation, and the agent as it is there, without its metadata."""

    agent: Agent
    conversation_id: str

    @property
    def ref(self) -> ConversationRef:
        return ConversationRef(agent_id=self.agent.id, conversation_id=self.conversation_id)


@dataclass(frozen=True)
class Scope:
    """One request, and the tenant on whose behalf it is made."""

    request: Request
    services: Services
    identity: Identity

    @property
    def tenant_id(self) -> str:
        return self.identity.tenant_id

    @property
    def actor(self) -> Actor:
        return self.identity.actor

    def may(self, scope: KeyScope) -> bool:
        return not self.identity.narrow_key or self.identity.narrow_key.allows(scope)

    @property
    def database(self) -> Database:
        return self.services.runtime.database

    @property
    def prices(self) -> Prices:
        return self.services.runtime.prices

    @property
    def models(self) -> Models:
        return self.services.runtime.models.of(self.tenant_id)

    @property
    def tool(self) -> ToolCaller | None:
        return self.request.scope.get(TOOL_KEY)

    @property
    def talk_key(self) -> ApiKey | None:
        """The request's key, if it can only talk to one agent."""
        key = self.identity.narrow_key
        return key if key and key.access is KeyAccess.TALK else None

    def reaches(self, agent_id: str) -> bool:
        return not self.talk_key or self.talk_key.agent_id == agent_id

    @property
    def audience(self) -> Audience | None:
        """The only audience whose turns and messages this request may see. None: it sees all."""
        return Audience.CUSTOMER if self.talk_key else None

    def sees(self, agent_id: str, audience: Audience | None) -> bool:
        return self.reaches(agent_id) and self.audience in (None, audience)

    @property
    def customer(self) -> str | None:
        return self.talk_key.customer if self.talk_key else None

    def may_enter(self, conversation: Conversation) -> bool:
        """One that a customer has started is closed to other customers."""
        return not self.talk_key or conversation.holder in (None, self.customer)

    def owns(self, run: Run) -> bool:
        """Whether this request may stop a run, regenerate it or answer for its client."""
        allowance = run.options.allowance
        is_own = self.talk_key and allowance and allowance.customer == self.customer and self.reaches(run.agent_id)
        return not self.talk_key or bool(is_own and run.shown_to is Audience.CUSTOMER)

    async def is_still_admitted(self) -> bool:
        """For an answer that has no end: its key may since have expired, or been revoked."""
        try:
            await self.services.access.identify(self.request, may_create=False)
        except HTTPException:
            return False
        return True

    def message_key(self, keys: Sequence[str]) -> str:
        """A message's key as it is stored. A talk key's stand apart, so it can join or forestall nobody else's."""
        return stored_key([self.talk_key.allowance.holder, "", *keys] if self.talk_key else keys)

    @property
    def is_resent(self) -> bool:
        """Whether this request is a client's retry.

        `letta-client` sends a request again when it times out, with no key but with this header.
        """
        return self.request.headers.get("x-stainless-retry-count", "0") != "0"

    async def agent_id(self, id_or_key: str) -> str:
        if not id_or_key.startswith(KEY_PREFIX):
            return id_or_key
        async with self.database.connection() as conn:
            agent_id = await agents.id_of(conn, self.tenant_id, id_or_key)
        if not self.reaches(agent_id):
            raise agents.no_such_key(id_or_key)
        return agent_id

    async def agent(self, agent_id: str, *, metadata: bool = True) -> Agent:
        """Reads an agent. One that is idle and behind its template is first brought up to it."""
        if not self.reaches(agent_id):
            raise NotFound(f"Agent {agent_id} was not found.")
        async with self.database.connection() as conn:
            agent = await agents.get(conn, self.tenant_id, agent_id, metadata=metadata)
            if not await templates.version_due(conn, agent):
                return agent
        async with self.database.transaction() as conn:
            await conversations.get(conn, agent_id, lock=True)
            return agent if await conversations.busy(conn, agent_id) else await catch_up(conn, agent)

    async def run(self, run_id: str) -> Run:
        async with self.database.connection() as conn:
            run = await runs.get(conn, self.tenant_id, run_id)
            is_closed = self.talk_key and not self.may_enter(await conversations.get(conn, run.conversation_id))
        if is_closed or not self.sees(run.agent_id, run.shown_to):
            raise NotFound(f"Run {run_id} was not found.")
        return run

    async def locked_agent(self, conn: Connection, agent_id: str) -> Agent:
        """Reads an agent, and keeps it from being changed or deleted until the transaction ends."""
        await agents.get(conn, self.tenant_id, agent_id)
        await conversations.get(conn, agent_id, lock=True)
        return await agents.get(conn, self.tenant_id, agent_id)

    async def conversation(self, conversation_id: str | None, agent_id: str | None = None) -> Target:
        """Finds one of the tenant's conversations. None and `default` mean the agent's main conversation."""
        if conversation_id is None or conversation_id == "default":
            if not agent_id:
                raise Invalid("The conversation `default` needs an `agent_id`.")
            return Target(await self.agent(agent_id, metadata=False), agent_id)
        async with self.database.connection() as conn:
            conversation = await conversations.get(conn, conversation_id)
        is_ours = (
            conversation.tenant_id == self.tenant_id
            and self.reaches(conversation.agent_id)
            and self.may_enter(conversation)
        )
        is_inner = bool(conversation.side) or conversation.id == recall.remembered_id(conversation.agent_id)
        is_private = is_inner or conversation.id == recall.imports_id(conversation.agent_id)
        if not is_ours or agent_id not in (None, conversation.agent_id) or (is_private and self.talk_key):
            raise NotFound(f"Conversation {conversation_id} was not found.")
        if is_inner and self.request.method == "POST" and not self.request.url.path.endswith(("/cancel", "/stream")):
            raise Invalid(f"{conversation_id} is one that the agent keeps for itself. It can be read or cancelled.")
        return Target(conversation.applied_to(await self.agent(conversation.agent_id, metadata=False)), conversation.id)

    async def inbox(self, conversation_id: str | None, agent_id: str | None) -> ConversationRef:
        """Where to send. An agent's main conversation is not read here, since storing a run checks whose it is."""
        if agent_id and conversation_id in (None, "default") and self.reaches(agent_id):
            return ConversationRef.main(agent_id)
        return (await self.conversation(conversation_id, agent_id)).ref

    async def target(self, ref: ConversationRef) -> Target:
        return await self.conversation(
            None if ref.conversation_id == ref.agent_id else ref.conversation_id, ref.agent_id
        )

    async def main(self, agent_id: str) -> Target:
        return await self.conversation(None, agent_id)


def scope_of(request: Request) -> Scope:
    return Scope(request, request.app.state.services, request.scope[IDENTITY_KEY])


async def _scope(request: Request) -> Scope:
    return scope_of(request)  # FastAPI would run a plain function in a thread.


Caller = Annotated[Scope, Depends(_scope)]
