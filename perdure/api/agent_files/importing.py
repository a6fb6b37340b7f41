"""Imports an agent file, all of it or none."""

import asyncio
import re
from dataclasses import dataclass, field
from typing import BinaryIO

from sqlalchemy.exc import DataError, IntegrityError

from perdure.api.agent_files import tools as file_tools
from perdure.api.agent_files.format import AgentFile, StoredAgent, parse
from perdure.api.agent_files.reading import Reader
from perdure.api.dependencies import Scope, Target
from perdure.api.messages.messaging import next_context
from perdure.domain.agents import Agent
from perdure.domain.base import now
from perdure.domain.errors import Conflict, Invalid
from perdure.domain.ids import id_pattern
from perdure.domain.memory.bundles import AgentCopy, Bundle, ConversationCopy
from perdure.domain.runs.conversations import Window
from perdure.domain.runs.protocol import ConversationRef
from perdure.memory.owned.copying import renumbered, unpack
from perdure.setup import sleeptime as sleeptime_setup
from perdure.store.agents import agents, secrets, tools
from perdure.store.db.database import Connection, violated_constraint

LEAST_ROOM = 2_000  # Tokens that an imported agent's blocks must leave for its conversation.


@dataclass(frozen=True)
class Options:
    """What the caller of an import may override."""

    model: str | None = None
    embedding: str | None = None
    name: str | None = None
    copy_suffix: bool = True
    secrets: dict[str, str] = field(default_factory=dict)
    strip_messages: bool = False
    replace_tools: bool = False
    keep_ids: bool = False


async def import_file(scope: Scope, data: BinaryIO, options: Options) -> tuple[list[Agent], list[str]]:
    """Returns the agents in the file's order, and what was changed or left out."""
    file = await asyncio.to_thread(parse, data)
    if options.embedding:
        await scope.models.embedder.check(options.embedding)
    reader = Reader(scope, file, options.model, options.embedding)
    bundle, notes = await reader.bundle(), reader.notes
    pairs = enumerate(zip(bundle.agents, file.agents, strict=True))
    bundle = bundle.but(agents=[_as_asked(copy, stored, index == 0, options) for index, (copy, stored) in pairs])
    bundle = bundle.but(agents=[_with_schedules(scope, copy, options, notes) for copy in bundle.agents])
    bundle = await asyncio.to_thread(renumbered, bundle, _is_ours if options.keep_ids else None)
    try:
        async with scope.database.large_transaction(scope.tenant_id) as conn:
            bundle = await _with_tools(conn, scope.tenant_id, file, bundle, options, notes)
            made = await unpack(conn, scope.tenant_id, bundle, notes)
            for agent, copy, stored in zip(made, bundle.agents, file.agents, strict=True):
                await secrets.replace(conn, scope.services.runtime.vault, agent.id, options.secrets)
                if unset := [name for name in copy.secret_names if name not in options.secrets]:
                    notes.append(f"{agent.name}: its secrets must be set again ({', '.join(unset)}).")
                agent = await _with_room(conn, scope, agent, notes)
                if stored.rest.get("enable_sleeptime") and not agent.sleeptime and not agent.serves_id:
                    await sleeptime_setup.configure(conn, agent, {}, None)
                    notes.append(f"{agent.name}: the file lacks its sleep-time agent, so it has a new one.")
    except IntegrityError as error:
        raise Conflict(
            f"An id in the file is already in use, here or in the file itself ({violated_constraint(error)})."
        ) from None
    except DataError as error:
        raise Invalid(f"The agent file is damaged: {error.orig}") from None
    for agent in made:
        await scope.services.waker.start(agent.tenant_id, ConversationRef.main(agent.id))
    return made, [*dict.fromkeys(notes)]


def _is_ours(old_id: str) -> bool:
    return bool(re.match(id_pattern(r"\w+"), old_id))


def _as_asked(copy: AgentCopy, stored: StoredAgent, is_first: bool, options: Options) -> AgentCopy:
    name = copy.agent.name
    if options.name and is_first:
        name = options.name
    elif options.copy_suffix:
        name += "_copy"
    if options.strip_messages:
        empty = copy.conversations[0].conversation.model_copy(update={"window": Window(), "summary_id": None})
        schedules = [each.but(conversation_id=empty.id) for each in copy.schedules]
        copy = copy.but(conversations=[ConversationCopy(conversation=empty, messages=[])], schedules=schedules)
    since = stored.perdure.created_at if options.keep_ids else None
    return copy.but(agent=copy.agent.but(name=name, created_at=since or copy.agent.created_at))


def _with_schedules(scope: Scope, copy: AgentCopy, options: Options, notes: list[str]) -> AgentCopy:
    """An agent that is moved still owes what fell due on the way. A copy would only do it a second time."""
    kept = [each for each in copy.schedules if options.keep_ids or each.cron or each.due_at > now()]
    if past := len(copy.schedules) - len(kept):
        notes.append(f"{copy.agent.name}: {past} one-time schedules were left out, since their time is past.")
    if kept:
        notes.append(f"{copy.agent.name}: its {len(kept)} schedules will fire here too.")
    return copy.but(schedules=[each.but(options=each.options.asked_by(scope.actor.id)) for each in kept])


async def _with_tools(
    conn: Connection, tenant_id: str, file: AgentFile, bundle: Bundle, options: Options, notes: list[str]
) -> Bundle:
    await tools.lock_names(conn, tenant_id)
    missing = {
        each.name
        for each in file.tools
        if not await file_tools.install(conn, tenant_id, each, options.replace_tools, notes)
    }
    for agent in (copy.agent for copy in bundle.agents):
        if ruled := sorted(missing & {tool for rule in agent.rules for tool in (rule.tool_name, *rule.tools())}):
            notes.append(f"{agent.name}: its rules name {', '.join(ruled)}. A turn that must call one ends there.")
    return bundle.but(
        agents=[
            copy.but(tools={name: gated for name, gated in copy.tools.items() if name not in missing})
            for copy in bundle.agents
        ]
    )


async def _with_room(conn: Connection, scope: Scope, agent: Agent, notes: list[str]) -> Agent:
    """Widens a window that the agent's blocks already overfill.

    Letta sends a prompt that overfills the window that it was told of. Perdure would refuse to.
    """
    snapshot = (await next_context(conn, scope, Target(agent, agent.id), 0)).snapshot
    if snapshot.room >= min(LEAST_ROOM, agent.context_window // 5):
        return agent
    agent = agent.but(context_window_limit=(snapshot.fixed_tokens + 4 * LEAST_ROOM) * 5 // 4)
    notes.append(f"{agent.name}: its context_window_limit was raised to {agent.context_window}, to hold its blocks.")
    await agents.save(conn, agent)
    return agent
