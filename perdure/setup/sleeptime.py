"""Gives an agent a sleep-time agent, or takes it away. The tools that edit blocks go to whichever keeps the memory."""

from perdure.domain.agents import PASS_RULES, Agent, AgentType, Sleeptime
from perdure.domain.base import Json
from perdure.domain.errors import Invalid
from perdure.domain.ids import new_id
from perdure.domain.models.models import Model
from perdure.domain.runs.conversations import Conversation
from perdure.domain.runs.protocol import ConversationRef
from perdure.memory import blocks, recall
from perdure.memory.context import memory_versions, prompt_texts
from perdure.memory.owned import deleting
from perdure.store.agents import agents, tools
from perdure.store.db.database import Connection
from perdure.store.runs import conversations, outbox
from perdure.tools.builtin.registry import default_tools


async def configure(conn: Connection, agent: Agent, pace: Json, model: Model | None) -> Agent:
    """Turns it on if it is off. Without a `model`, a new one gets the agent's."""
    if agent.serves_id:
        raise Invalid("A sleep-time agent cannot have one of its own.")
    settings = agent.sleeptime or await _create_helper(conn, agent, model)
    if model and agent.sleeptime:
        helper = await agents.get(conn, agent.tenant_id, settings.helper_id, lock=True)
        await agents.save(
            conn, helper.revised(model=model, context_window_limit=None).overriding(["model", "context_window_limit"])
        )
    agent = agent.but(sleeptime=settings.but(**pace))
    await agents.save(conn, agent)
    return agent


async def _create_helper(conn: Connection, agent: Agent, model: Model | None) -> Sleeptime:
    helper = Agent(
        **agent.model_dump(include={"tenant_id", "timezone", "embedding", "template", "template_version"}),
        **agent.for_helper(model),
        id=new_id("agent"),
        name=f"{agent.name}-sleeptime",
        type=AgentType.SLEEPTIME,
        instructions=prompt_texts.SLEEPTIME_INSTRUCTIONS,
        rules=PASS_RULES,
        autoclear=True,  # All that a pass needs is in the memory and the transcript.
        serves_id=agent.id,
    )
    await agents.create(conn, helper)
    await recall.create(conn, helper)
    await conversations.create(conn, Conversation(id=helper.id, tenant_id=helper.tenant_id, agent_id=helper.id))
    await tools.attach(conn, helper.id, await tools.resolve(conn, agent.tenant_id, default_tools(helper.type)))
    restricted = {stamp.id: stamp.restricted for stamp in await memory_versions.of_agent(conn, agent)}
    for block in await blocks.of_agent(conn, agent.id):
        await blocks.attach(conn, helper.id, block, restricted.get(block.id))
    await outbox.wake(conn, helper.tenant_id, [ConversationRef.main(helper.id)])
    return Sleeptime(helper_id=helper.id)


def _defaults_only(agent: Agent, *, with_sleeptime: bool) -> list[str]:
    """The default tools that an agent has only with a sleep-time agent, or only without one."""
    otherwise = default_tools(agent.type, with_sleeptime=not with_sleeptime)
    return [name for name in default_tools(agent.type, with_sleeptime=with_sleeptime) if name not in otherwise]


async def hand_over_editing(conn: Connection, agent: Agent) -> None:
    for tool in await tools.resolve(conn, agent.tenant_id, _defaults_only(agent, with_sleeptime=False)):
        await tools.detach(conn, agent.id, tool)
    await tools.attach(
        conn, agent.id, await tools.resolve(conn, agent.tenant_id, _defaults_only(agent, with_sleeptime=True))
    )


async def turn_off(conn: Connection, agent: Agent) -> Agent:
    if agent.sleeptime:
        await deleting.remove_helper(conn, agent)
        await tools.attach(
            conn, agent.id, await tools.resolve(conn, agent.tenant_id, _defaults_only(agent, with_sleeptime=False))
        )
        await agents.save(conn, agent := agent.but(sleeptime=None))
    return agent
