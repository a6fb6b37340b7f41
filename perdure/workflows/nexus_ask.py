"""Stands behind one Nexus `ask`: stores its message, and ends with the reply."""

import asyncio
from typing import Any

from temporalio import workflow

from perdure.workflows.activity_calls import locally

with workflow.unsafe.imports_passed_through():
    from perdure.domain.runs import activities
    from perdure.domain.runs.protocol import NEXUS_WORKFLOW, NexusAsk, Taken
    from perdure.domain.runs.signals import REPLY_SIGNAL


@workflow.defn(name=NEXUS_WORKFLOW)
class NexusAskWorkflow:
    """Listens to the run as another service's workflow would. Cancelling it cancels the run."""

    def __init__(self) -> None:
        self._replies: list[dict[str, Any]] = []

    @workflow.signal(name=REPLY_SIGNAL)
    def reply(self, reply: dict[str, Any]) -> None:
        self._replies.append(reply)

    @workflow.run
    async def run(self, ask: NexusAsk) -> dict[str, Any]:
        taking = asyncio.create_task(locally(activities.TAKE_ASK, ask))
        try:
            if (taken := await asyncio.shield(taking)).refusal:
                return {
                    "key": None,
                    "run_id": None,
                    "status": "failed",
                    "text": "",
                    "error": f"refused: {taken.refusal}",
                }
            while True:
                await workflow.wait_condition(lambda: bool(self._replies))
                if _ends_the_wait(reply := self._replies.pop(0), taken):
                    return reply
        except asyncio.CancelledError:
            if (taken := await taking).run_id:
                await locally(activities.CANCEL_ASK, taken)
            raise


def _ends_the_wait(reply: dict[str, Any], taken: Taken) -> bool:
    waiting = {call["tool_call_id"] for call in reply.get("approvals", ())}
    if reply["status"] in ("failed", "cancelled") or (reply["status"] == "completed" and not waiting):
        return True
    return not taken.through_approvals and not waiting.issubset(taken.known_calls or ())
