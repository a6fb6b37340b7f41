"""Routes with which a backend makes and revokes narrow API keys. Only `perdure keys create` makes a full one."""

from datetime import datetime, timedelta
from typing import Annotated, Literal, Self

from fastapi import Path
from pydantic import BaseModel, Field, model_validator

from perdure.api import routing
from perdure.api.dependencies import Caller
from perdure.api.shapes import Input, Name
from perdure.control import budgets
from perdure.domain.base import now
from perdure.domain.errors import Conflict, Forbidden
from perdure.domain.ids import id_pattern
from perdure.domain.key_scopes import KeyScope
from perdure.domain.runs.limits import Budget
from perdure.domain.runs.requesters import RequestContext, RequestSecrets
from perdure.store.agents import agents, keys
from perdure.store.agents.keys import KeyAccess
from perdure.store.runs import holds

routes = routing.router("keys")
KeyId = Annotated[str, Path(pattern=id_pattern("key"))]


class KeyCreate(Input):
    access: Literal["talk"] | KeyScope | None = Field(None, description="`talk`, or the one scope that it has.")
    scopes: list[KeyScope] | None = Field(None, min_length=1, description="In place of `access`, for several.")
    name: Name | None = None
    expires_in_seconds: float = Field(keys.DEFAULT_SECONDS, gt=0, le=keys.LONGEST_SECONDS)
    agent_id: str | None = Field(None, description="The one agent that a talk key reaches.")
    sender: Name | None = Field(None, description="This, `context` and `secrets` go with each turn of a talk key.")
    context: RequestContext | None = None
    secrets: RequestSecrets | None = None
    tokens_per_day: int | None = Field(None, ge=0, le=10**15, description="Of a talk key. 0 takes its limit off.")
    budget: Budget | None = Field(None, description="Of a talk key.")

    @model_validator(mode="after")
    def _fits_its_access(self) -> Self:
        if bool(self.access) == bool(self.scopes):
            raise ValueError("give either `access` or `scopes`")
        if self.access == "talk" and not self.agent_id:
            raise ValueError("a talk key needs an `agent_id`")
        if self.access != "talk" and (
            given := self.given("agent_id", "sender", "context", "secrets", "tokens_per_day", "budget")
        ):
            raise ValueError(f"only a talk key has `{min(given)}`")
        return self


class KeyResponse(BaseModel):
    id: str
    key: str = Field(description="It cannot be shown again.")
    access: KeyAccess
    scopes: list[KeyScope]
    name: str | None
    agent_id: str | None
    expires_at: datetime
    tokens_per_day: int | None
    budget: Budget | None


class KeyUpdate(Input):
    budget: Budget = Field(description="`{}`: none.")


class CurrentKey(BaseModel):
    tenant: str
    access: KeyAccess
    actor: str = Field(description="What verdicts and the audit log call it.")
    scopes: list[KeyScope]
    groups: list[str]


@routes.get("/keys/current")
async def retrieve_current_key(caller: Caller) -> CurrentKey:
    """Whose key this request has."""
    narrow = caller.identity.narrow_key
    return CurrentKey(
        tenant=caller.tenant_id,
        access=narrow.access if narrow else KeyAccess.FULL,
        actor=caller.actor.id,
        scopes=[scope for scope in KeyScope if caller.may(scope)],
        groups=caller.actor.groups,
    )


@routes.post("/keys/")
async def create_key(caller: Caller, body: KeyCreate) -> KeyResponse:
    """Makes a key with some scopes, or one that can only talk to one agent and is safe to hand to a browser."""
    if caller.tool:
        raise Forbidden("A tool's `client` cannot make keys.")
    if not await caller.services.access.needs_key():
        raise Conflict(
            "This server lets anyone in, so a narrow key would limit nobody. Run `perdure keys create` first."
        )
    agent = await caller.agent(body.agent_id, metadata=False) if body.agent_id else None
    if agent and body.budget:
        budgets.require_prices(caller.prices, agent.model_handles)
    scopes = [scope for scope in KeyScope if scope == body.access or scope in (body.scopes or ())]
    access = KeyAccess.of(scopes) if scopes else KeyAccess.TALK
    limits = {
        "scopes": scopes,
        "agent_id": agent.id if agent else None,
        "budget": body.budget or None,
        "expires_at": now() + timedelta(seconds=body.expires_in_seconds),
        "requester": caller.services.runtime.vault.requester(body.sender, body.context, body.secrets),
        **body.given("tokens_per_day"),
    }
    async with caller.database.transaction() as conn:
        made, secret = await keys.create(conn, caller.tenant_id, body.name, access, **limits)
    return KeyResponse(**made.shown(), key=secret)


@routes.patch("/keys/{key_id}")
async def update_key(caller: Caller, key_id: KeyId, body: KeyUpdate) -> dict[str, Budget | None]:
    """Changes a talk key's budget. Runs that wait for it go on if it now has room."""
    async with caller.database.transaction() as conn:
        key = await keys.set_budget(conn, caller.tenant_id, key_id, body.budget or None)
        if key.budget:
            budgets.require_prices(
                caller.prices, (await agents.get(conn, key.tenant_id, key.agent_id or "")).model_handles
            )
        await holds.release_budgets(conn, caller.tenant_id)
    return {"budget": key.budget}


@routes.delete("/keys/{key_id}")
async def revoke_key(caller: Caller, key_id: KeyId) -> dict[str, str]:
    """Refuses a narrow key from now on. Turns that it has asked for go on."""
    async with caller.database.transaction() as conn:
        await keys.revoke(conn, key_id, narrow_of_tenant=caller.tenant_id)
    return {"message": f"Key {key_id} was revoked."}
