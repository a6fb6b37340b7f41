"""Finds an agent or a conversation by its key, and creates it if it is missing: once, however many ask together."""

from sqlalchemy import func, select

from perdure.domain.errors import Invalid
from perdure.domain.ids import KEY_PREFIX, derived_id, new_id
from perdure.domain.runs.conversations import Conversation
from perdure.domain.runs.protocol import ConversationRef
from perdure.domain.text import clean_text
from perdure.setup import new_agents
from perdure.store.agents import agents, templates
from perdure.store.db import schema
from perdure.store.db.database import Connection
from perdure.store.runs import conversations, outbox

MAX_KEY_CHARS = 256


async def agent_id(conn: Connection, tenant_id: str, named: str, template: str | None) -> str:
    """The id of the agent that is `named`. One that exists is left as it is, whatever the template."""
    if not (template and named.startswith(KEY_PREFIX)):
        return await agents.id_of(conn, tenant_id, named)
    if not 0 < len(key := clean_text(named.removeprefix(KEY_PREFIX))) <= MAX_KEY_CHARS:
        raise Invalid(f"An agent's key has 1 to {MAX_KEY_CHARS} characters.")
    if found := await agents.with_key(conn, tenant_id, key):
        return found.id
    new = new_id("agent")
    number = (await templates.get(conn, tenant_id, template)).version_for(new)
    definition = (await templates.version(conn, tenant_id, template, number)).definition
    agent = definition.agent.but(key=key, template=template, template_version=number).overriding()
    await new_agents.store(conn, definition.but(agent=agent), new)
    await outbox.wake(conn, tenant_id, [ConversationRef.main(new)])
    return new


def conversation_id(agent_id: str, key: str, holder: str | None = None) -> str:
    """Each customer's keys are their own."""
    return derived_id("conv", agent_id, holder or "key", key)


async def conversation(
    conn: Connection, agent_id: str, key: str, holder: str | None = None, title: str | None = None
) -> Conversation:
    main, own_id = await conversations.get(conn, agent_id), conversation_id(agent_id, key, holder)
    await conn.execute(select(func.pg_advisory_xact_lock(func.hashtext(own_id))))
    if not await conn.scalar(select(schema.conversations.c.id).filter_by(id=own_id)):
        new = Conversation(id=own_id, tenant_id=main.tenant_id, agent_id=agent_id, title=title or key, holder=holder)
        await conversations.create(conn, new)
    return await conversations.get(conn, own_id)
