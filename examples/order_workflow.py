"""An order service's workflow asks an agent about a complaint, and waits while a person approves the refund.

python examples/order_workflow.py MODEL TEMPORAL_ADDRESS [PERDURE_URL]

Stop it while it asks you, and start it again: the workflow is where it was.
"""

import asyncio
import sys

from temporalio import workflow
from temporalio.client import Client
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    from perdure.starter import AsyncPerdure, WaitingCall, WorkerTools, answer_approval, ask_agent, tool

QUEUE = "complaints"


@tool(requires_approval=True)
def refund(order_id: str) -> str:
    """Refund an order in full."""
    print(f"[payments] refunded {order_id}", flush=True)
    return "Refunded."


@workflow.defn
class Complaint:
    def __init__(self) -> None:
        self._question: str | None = None
        self._verdict: bool | None = None

    @workflow.run
    async def run(self, agent_id: str, complaint: str) -> str:
        async def ask_a_person(calls: list[WaitingCall]) -> None:
            for call in calls:
                self._question, self._verdict = f"{call.name}({call.arguments})", None
                await workflow.wait_condition(lambda: self._verdict is not None)  # For minutes, or for days.
                await answer_approval(agent_id, call.tool_call_id, approve=bool(self._verdict), approver="duty manager")

        reply = await ask_agent(agent_id, complaint, sender="order service", on_approval=ask_a_person)
        return f"{reply.status}: {reply.text or reply.error}"

    @workflow.query
    def question(self) -> str | None:
        return self._question

    @workflow.signal
    def decide(self, verdict: bool) -> None:
        self._question, self._verdict = None, verdict


async def main(model: str, temporal_address: str, perdure_url: str = "http://127.0.0.1:8283") -> None:
    tools = WorkerTools(QUEUE, [refund])
    await tools.register(perdure_url)
    async with AsyncPerdure(perdure_url) as perdure:
        agent = await perdure.create_agent(
            key="customer-4711",  # One agent for each customer, however often this runs.
            model=model,
            blocks={"persona": "You settle complaints. Refund orders that arrived damaged."},
            tools=["refund"],
        )
    temporal = await Client.connect(temporal_address)
    async with Worker(temporal, task_queue=QUEUE, workflows=[Complaint], activities=tools.activities):
        handle = await temporal.start_workflow(
            Complaint.run,
            args=[agent.id, "Order A-17 arrived broken. Please refund it."],
            id="complaint-A-17",
            task_queue=QUEUE,
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
        )
        result = asyncio.create_task(handle.result())
        while not result.done():
            if question := await handle.query(Complaint.question):
                typed = await asyncio.to_thread(input, f"Allow {question}? [y/n] ")
                await handle.signal(Complaint.decide, typed.strip().lower() == "y")
            await asyncio.wait([result], timeout=0.5)
        print(result.result())
    await asyncio.sleep(0.2)  # Temporal's SDK can abort a process that exits just as one of its calls returns.


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
