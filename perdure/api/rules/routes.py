"""Routes that show an agent's rules and where they stand."""

from pydantic import BaseModel, Field

from perdure.api import routing
from perdure.api.dependencies import Caller
from perdure.api.rules.shapes import show_rule
from perdure.api.shapes import AgentId
from perdure.domain.base import Json
from perdure.domain.rules.rule_diagram import Graph, graph
from perdure.domain.rules.rules import Flow
from perdure.domain.runs.calls import Outcome
from perdure.domain.runs.runs import RunOptions, RunPlan, RunStatus
from perdure.store.agents import tools
from perdure.store.runs import approvals, conversations, deferred_calls, run_lifecycle, runs, steps

routes = routing.router("agents")


class RuleState(BaseModel):
    run_id: str | None = Field(description="The running or paused run. Without one, the rest is about the next run.")
    state: str | None = Field(description="The named state that the agent is in, or that its last run ended in.")
    start_state: str | None = Field(description="The one in which that run began, or the next one will.")
    allowed_tools: list[str]
    must_call: bool
    required_before_exit: list[str]
    calls: dict[str, int] = Field(description="How often each tool has run in this run.")
    tool_rules: list[Json]
    flow: Flow | None
    graph: Graph
    mermaid: str


@routes.get("/agents/{agent_id}/rules")
async def retrieve_rule_state(caller: Caller, agent_id: AgentId, conversation_id: str | None = None) -> RuleState:
    """Where the rule machine stands, folded from the stored outcomes just as the workflow folds them."""
    target = await caller.conversation(conversation_id, agent_id)
    agent, here = target.agent, target.conversation_id
    async with caller.database.connection() as conn:
        conversation = await conversations.get(conn, here)
        run_id = await approvals.paused_run_id(conn, here) or (await run_lifecycle.upcoming(conn, here)).run_id
        run = await runs.get(conn, caller.tenant_id, run_id) if run_id else None
        deferred = await deferred_calls.of_verdict(conn, run) if run else None
        if run and run.plan and run.status is not RunStatus.CREATED:
            plan, replies = run.plan, await steps.replies(conn, run.chain)
        else:
            run_id, replies = None, []
            plan = RunPlan.of(agent, await tools.pins(conn, agent.id), RunOptions(), conversation.state)
    machine = plan.machine(agent.type.heartbeats)
    machine = (machine.after_verdict(deferred.call) if deferred and deferred.call.outcome else machine).after_all(
        replies
    )
    state = plan.flow.state(conversation.state).name if plan.flow else None
    ran = [call.tool for reply in replies for call in reply.calls if call.outcome in (Outcome.SUCCESS, Outcome.ERROR)]
    drawn = graph(plan.rules, plan.flow, state, ran[-1] if ran else None)
    return RuleState(
        run_id=run_id,
        state=state,
        start_state=plan.start_state,
        allowed_tools=machine.allowed(),
        must_call=machine.must_call(),
        required_before_exit=machine.outstanding(),
        calls=dict(machine.counts),
        tool_rules=[*map(show_rule, plan.rules)],
        flow=plan.flow,
        graph=drawn,
        mermaid=drawn.mermaid(),
    )
