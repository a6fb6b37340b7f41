"""A question that is answered beside its conversation, and leaves no trace in the agent's later prompts."""

from collections.abc import Sequence

from perdure.domain.errors import Invalid
from perdure.domain.ids import derived_id
from perdure.domain.runs.conversations import Conversation, Side
from perdure.domain.runs.messages import Message
from perdure.domain.runs.requesters import Audience
from perdure.domain.runs.runs import Run, RunPlan
from perdure.memory.context import prompt_texts, rendering
from perdure.setup.templates import catch_up
from perdure.store.agents import agents, tools
from perdure.store.db.database import Connection
from perdure.store.runs import conversations, forks, runs


async def accept(conn: Connection, run: Run, said: Sequence[Message]) -> Run:
    """Stores the run as a task with a copy of the window, or returns the one that already has its key."""
    if run.options.audience is Audience.CUSTOMER:
        raise Invalid("The customer is never shown an `aside`, so its `audience` cannot be `customer`.")
    source = await conversations.get(conn, run.conversation_id, lock=True)
    own = Conversation(
        **source.model_dump(include={"tenant_id", "agent_id", "model", "context_window_limit"}),
        id=derived_id("conv", source.id, run.idempotency_key or run.id),
        title="Aside",
        hidden=True,
        side=Side(parent_id=source.id, depth=1),
    )
    if run.idempotency_key and (first := await runs.with_key(conn, own.id, run.idempotency_key)):
        return first
    agent = source.applied_to(await catch_up(conn, await agents.get(conn, run.tenant_id, run.agent_id)))
    plan = RunPlan.of(agent, await tools.pins(conn, agent.id), run.options, source.state)
    allowed = plan.machine(agent.type.heartbeats).allowed()
    task = run.but(
        conversation_id=own.id,
        options=run.options.but(is_task=True),
        plan=plan.for_a_task(plan.start_state, allowed, may_delegate=False),
    )
    await conversations.create(conn, own)
    await forks.fork(conn, source, own, through=None)
    return await runs.accept(conn, task, [rendering.notice(prompt_texts.ASIDE), *said])
