"""A question that is answered beside its conversation, and leaves no trace in the agent's later prompts."""

from perdure.domain.errors import Invalid
from perdure.domain.ids import derived_id, new_id
from perdure.domain.runs.conversations import Conversation, Side
from perdure.domain.runs.protocol import ConversationRef
from perdure.domain.runs.requesters import Audience
from perdure.domain.runs.runs import Run, RunPlan
from perdure.domain.runs.submissions import Submission
from perdure.memory.context import prompt_texts, rendering
from perdure.setup.templates import catch_up
from perdure.store.agents import agents, tools
from perdure.store.db.database import Connection
from perdure.store.runs import conversations, forks, inbox


async def submit(conn: Connection, asked: Submission, *, wake: bool) -> Run:
    """Queues it as a task with a copy of the window, or returns the one that already has its key."""
    if asked.options.audience is Audience.CUSTOMER:
        raise Invalid("The customer is never shown an `aside`, so its `audience` cannot be `customer`.")
    await agents.get(conn, asked.tenant_id, asked.to.agent_id, metadata=False)  # Lock nothing of another tenant's.
    source, key = await conversations.get(conn, asked.to.conversation_id, lock=True), asked.idempotency_key
    own = Conversation(
        **source.model_dump(include={"tenant_id", "agent_id", "model", "context_window_limit"}),
        id=derived_id("conv", source.id, key) if key else new_id("conv"),
        title="Aside",
        hidden=True,
        side=Side(parent_id=source.id, depth=1),
    )
    if key and (first := await inbox.with_key(conn, own.id, key)):
        return await inbox.join(conn, first, asked)
    agent = source.applied_to(await catch_up(conn, await agents.get(conn, source.tenant_id, source.agent_id)))
    plan = RunPlan.of(agent, await tools.pins(conn, agent.id), asked.options, source.state)
    allowed = plan.machine(agent.type.heartbeats).allowed()
    task = asked.but(
        to=ConversationRef.of(own),
        preamble=[rendering.notice(prompt_texts.ASIDE), *asked.preamble],
        options=asked.options.but(is_task=True),
        plan=plan.for_a_task(plan.start_state, allowed, may_delegate=False),
    )
    await conversations.create(conn, own)
    await forks.fork(conn, source, own, through=None)
    return await inbox.submit(conn, task, wake=wake)
