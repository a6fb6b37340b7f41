"""For your own workflows: ask an agent, and wait durably for what it says."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.exceptions import FailureError

from perdure.starter.types import Reply, WaitingCall


async def ask_agent(
    agent_id: str,
    text: str,
    *,
    key: str | None = None,
    sender: str | None = None,
    conversation_id: str | None = None,
    on_approval: Callable[[list[WaitingCall]], Awaitable[None]] | None = None,
    timeout: float | timedelta | None = None,  # noqa: ASYNC109
) -> Reply:
    """Returns a reply that is completed, failed or cancelled, however many approvals come between.

    Asking again with the same `key`, after continue-as-new for instance, gets the first answer. `on_approval` runs
    whenever the agent pauses, and is cancelled if the pause ends without it. After `timeout` this raises TimeoutError,
    and the agent carries on.
    """
    signal, replies = f"perdure-reply-{workflow.uuid4()}", list[Reply]()
    deciding: list[asyncio.Future[None]] = []  # At most one.
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    deadline = None if seconds is None else workflow.time() + seconds

    def receive(sent: dict[str, Any]) -> None:
        calls = [
            WaitingCall(call["tool_call_id"], call["name"], call["arguments"]) for call in sent.get("approvals", ())
        ]
        replies.append(Reply(sent["status"], sent["text"], sent["run_id"], sent.get("error"), calls))

    reply_to = {"workflow_id": workflow.info().workflow_id, "signal": signal}
    message = {"text": text, "key": key, "sender": sender, "conversation_id": conversation_id, "reply_to": reply_to}
    workflow.set_signal_handler(signal, receive)
    try:
        try:
            await workflow.get_external_workflow_handle(agent_id).signal("message", message)
        except FailureError as error:
            if getattr(error, "type", None) != "ExternalWorkflowExecutionNotFound":
                raise
            return Reply("failed", error=f"refused: There is no agent {agent_id} in this namespace.")
        while True:
            seconds_left = None if deadline is None else max(deadline - workflow.time(), 0.001)
            await workflow.wait_condition(
                lambda: bool(replies) or any(t.done() for t in deciding), timeout=seconds_left
            )
            if deciding and deciding[0].done():
                await deciding.pop()
            elif deciding:
                deciding.pop().cancel()
            if not replies:
                continue
            if (reply := replies.pop(0)).status != "awaiting_approval":
                return reply
            if on_approval and not replies:
                deciding.append(asyncio.ensure_future(on_approval(reply.approvals)))
    except TimeoutError:
        raise TimeoutError(
            f"{agent_id} has not answered after {seconds} s. It may be waiting for an approval."
        ) from None
    finally:
        workflow.set_signal_handler(signal, None)
        for task in deciding:
            task.cancel()


async def answer_approval(
    agent_id: str, tool_call_id: str, *, approve: bool, reason: str | None = None, approver: str | None = None
) -> None:
    answer = {"tool_call_id": tool_call_id, "approve": approve, "reason": reason, "approver": approver}
    await workflow.get_external_workflow_handle(agent_id).signal("approval", answer)
