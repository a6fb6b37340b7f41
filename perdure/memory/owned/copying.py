"""Export, import and fork: agents as a bundle of plain records."""

from collections.abc import Callable
from itertools import chain

from perdure.domain.agents import Agent
from perdure.domain.base import Json
from perdure.domain.memory.bundles import AgentCopy, Bundle
from perdure.domain.models.prompts import Snapshot
from perdure.domain.runs.protocol import ConversationRef
from perdure.domain.runs.runs import Run
from perdure.domain.runs.steps import Step
from perdure.memory.context import snapshots
from perdure.memory.owned.base import Moment, each_agent
from perdure.memory.owned.ids import NewIds
from perdure.memory.owned.registry import OWNED
from perdure.store.agents import agents
from perdure.store.db.database import Connection
from perdure.store.runs import conversations, outbox


async def pack(conn: Connection, agent: Agent, *, with_files: bool = True) -> Bundle:
    """An agent and its sleep-time agent go together, whichever is asked for. `conn` must see one moment."""
    main, copies = await agents.get(conn, agent.tenant_id, agent.memory_id), []
    for agent_id in main.with_helper:
        each = await agents.get(conn, main.tenant_id, agent_id)
        fields: Json = {}
        for owned in OWNED:
            fields |= await owned.pack(conn, each)
        copies.append(AgentCopy(agent=each, **fields))
    shared: Json = {}
    for owned in OWNED:
        shared |= await owned.pack_shared(conn, copies, with_files=with_files)
    return Bundle(agents=copies, **shared)


async def pack_at(conn: Connection, step: Step, run: Run) -> Bundle:
    """An agent as it was when a step's prompt was sent."""
    agent = await agents.get(conn, step.tenant_id, step.agent_id)
    today, snapshot = (
        await pack(conn, agent, with_files=False),
        await conversations.get_snapshot(conn, step.snapshot_id),
    )
    copy = next(each for each in today.agents if each.agent.id == agent.id)
    fork = today.but(agents=[copy.but(agent=_settings_at(agent, run, snapshot))])
    for owned in OWNED:
        fork = await owned.at_step(conn, fork, Moment(step, run, snapshot, today))
    return fork


def _settings_at(agent: Agent, run: Run, snapshot: Snapshot) -> Agent:
    assert run.plan, "a run with a step has been claimed"
    gates = sum(tool.requires_approval for tool in run.plan.tools)
    rules = run.plan.rules[: len(run.plan.rules) - gates]  # A plan adds one for each gated tool.
    is_overridden = run.options.instructions or run.options.client_instructions
    return agent.but(
        model=snapshot.model,
        context_window_limit=snapshot.context_window,
        instructions=agent.instructions if is_overridden else snapshots.own_instructions(agent, snapshot),
        response_format=agent.response_format if agent.type.heartbeats else snapshot.response_format,
        timezone=snapshot.timezone,
        rules=rules,
        flow=run.plan.flow,
        key=None,
        tags=[],  # Or the original's broadcasts would reach it.
        sleeptime=None,
        serves_id=None,
        template=None,  # Or its first run would bring it up to today's version.
        template_version=None,
        overrides=None,
        ancestors=[*dict.fromkeys([*agent.ancestors, agent.memory_id])],
    )


def renumbered(bundle: Bundle, keeps: Callable[[str], bool] | None = None) -> Bundle:
    """Gives everything a new id, but for what it `keeps`. It passes over every record, so call it in a thread."""
    agent_ids, kept = [copy.agent.id for copy in bundle.agents], set()
    if keeps:
        held = chain((("agent", each) for each in agent_ids), *(owned.ids(bundle) for owned in OWNED))
        kept = {old for kind, old in held if old.startswith(f"{kind}-") and keeps(old)}
    new = NewIds(agent_ids, kept)
    bundle = each_agent(bundle, lambda copy: {"agent": _with_new_ids(copy.agent, new)})
    for owned in OWNED:
        bundle = owned.renumbered(bundle, new)
    return bundle


def _with_new_ids(agent: Agent, new: NewIds) -> Agent:
    sleeptime = agent.sleeptime and agent.sleeptime.but(helper_id=new(agent.sleeptime.helper_id, "agent"))
    return agent.but(id=new(agent.id, "agent"), serves_id=new(agent.serves_id, "agent"), sleeptime=sleeptime)


async def unpack(conn: Connection, tenant_id: str, bundle: Bundle, notes: list[str]) -> list[Agent]:
    """Stores a bundle. Its tools must be there already. Adds to `notes` whatever it has to change."""
    for owned in OWNED:
        await owned.unpack_shared(conn, tenant_id, bundle, notes)
    made = [await _unpack_agent(conn, tenant_id, copy, notes) for copy in bundle.agents]
    # Paired only now, so that each has first been given its own blocks and no others.
    paired = [agent.but(serves_id=copy.agent.serves_id) for agent, copy in zip(made, bundle.agents, strict=True)]
    for helper in (agent for agent in paired if agent.serves_id):
        await agents.save(conn, helper)
    await outbox.wake(conn, tenant_id, [ConversationRef.main(agent.id) for agent in paired])
    return paired


async def _unpack_agent(conn: Connection, tenant_id: str, copy: AgentCopy, notes: list[str]) -> Agent:
    agent = copy.agent.but(tenant_id=tenant_id, serves_id=None)
    if agent.key and await agents.with_key(conn, tenant_id, agent.key):
        notes.append(f"{agent.name}: its key was left out, since another agent has it.")
        agent = agent.but(key=None)
    await agents.create(conn, agent)
    for owned in OWNED:
        await owned.unpack(conn, agent, copy)
    return agent
