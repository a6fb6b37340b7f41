"""What a token's claims allow, as the API key that would allow the same."""

from typing import Any

from fastapi import HTTPException

from perdure.domain.base import Json, now
from perdure.domain.errors import NotFound
from perdure.domain.ids import DEFAULT_TENANT, KEY_PREFIX
from perdure.domain.key_scopes import KeyScope
from perdure.domain.runs.requesters import Requester
from perdure.settings import Settings
from perdure.setup import first_contact
from perdure.store.agents import agents, audit, keys
from perdure.store.agents.audit import Entry
from perdure.store.agents.keys import ApiKey, KeyAccess
from perdure.store.db.database import Database

ROLE_PREFIX = "perdure:"
ADMIN_ROLE = f"{ROLE_PREFIX}admin"
MAX_SUBJECT_CHARS = 255


async def key_for(claims: Json, settings: Settings, database: Database, *, may_create: bool) -> ApiKey:
    subject, roles = _subject(claims, settings), _names(claims, settings.oidc_roles_claim)
    person = ApiKey(
        id=f"oidc:{subject}",
        tenant_id=await _tenant(claims, settings, database),
        name=None,
        hint="",
        created_at=now(),
        groups=_names(claims, settings.oidc_groups_claim, is_split=False),
    )
    if ADMIN_ROLE in roles:
        return person
    if scopes := [scope for scope in KeyScope if ROLE_PREFIX + scope in roles]:
        return person.but(access=KeyAccess.of(scopes), scopes=scopes)
    if not settings.oidc_customer_key:
        wanted = ", ".join([ADMIN_ROLE, *(ROLE_PREFIX + scope for scope in KeyScope)])
        raise HTTPException(403, f"This token's claim `{settings.oidc_roles_claim}` has none of {wanted}.")
    agent_key = settings.oidc_customer_key.replace("{subject}", subject)
    try:
        async with database.transaction() as conn:
            is_new = may_create and not await agents.with_key(conn, person.tenant_id, agent_key)
            template = settings.oidc_customer_template if is_new else None
            agent_id = await first_contact.agent_id(conn, person.tenant_id, KEY_PREFIX + agent_key, template)
            if is_new:
                await audit.add(
                    conn, Entry(tenant_id=person.tenant_id, actor=person.id, action="first contact", ids=[agent_id])
                )
    except NotFound:
        raise HTTPException(403, "There is no agent for this token's holder.") from None
    return person.but(access=KeyAccess.TALK, agent_id=agent_id, requester=Requester(sender=subject), groups=[])


def _subject(claims: Json, settings: Settings) -> str:
    subject = _claim(claims, name := settings.oidc_subject_claim)
    if not (isinstance(subject, str) and 0 < len(subject) <= MAX_SUBJECT_CHARS and subject.isprintable()):
        raise HTTPException(403, f"This token's claim `{name}` must be a text of 1 to {MAX_SUBJECT_CHARS} characters.")
    if name == "email" and claims.get("email_verified") not in (True, "true"):
        raise HTTPException(403, "This token's `email` is not verified, so it may be someone else's.")
    return subject


async def _tenant(claims: Json, settings: Settings, database: Database) -> str:
    if not (name := settings.oidc_tenant_claim):
        return DEFAULT_TENANT
    named = _names(claims, name, is_split=False)
    async with database.connection() as conn:
        if len(named) == 1 and await keys.is_tenant(conn, named[0]):
            return named[0]
    raise HTTPException(403, f"This token's claim `{name}` must name one of this server's tenants.")


def _names(claims: Json, name: str, *, is_split: bool = True) -> list[str]:
    """A claim may be a list, or a text, which for OAuth's `scope` has spaces between the names."""
    value = _claim(claims, name)
    if isinstance(value, str):
        return value.split() if is_split else [value]
    return [each for each in value if isinstance(each, str)] if isinstance(value, list) else []


def _claim(claims: Json, name: str) -> Any:
    """A name with dots is a claim's own, as a URL is, or else a path, as in `realm_access.roles`."""
    if name in claims:
        return claims[name]
    outer, _, inner = name.partition(".")
    return _claim(claims[outer], inner) if isinstance(claims.get(outer), dict) else None
