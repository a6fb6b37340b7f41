"""For your own workflows: ask an agent, and wait durably for what it says."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Any, TypedDict, Unpack, overload

from temporalio import workflow
from temporalio.exceptions import ApplicationError, FailureError

from perdure.starter.types import SENT_AS_GIVEN, Audience, File, IfBusy, PerdureError, Reply, WaitingCall

with workflow.unsafe.imports_passed_through():
    from pydantic import BaseModel
    from pydantic_core import to_jsonable_python

    from perdure.domain.base import Json, given
    from perdure.domain.ids import DEFAULT_TENANT, KEY_PREFIX

from perdure.starter import typed_answers
from perdure.starter.typed_answers import M

_SERVICE = "perdure"


class Route(TypedDict, total=False):
    """How an agent is reached. By default it is signalled, in this workflow's own namespace."""

    endpoint: str | None  # A Nexus endpoint, through which to reach it in another namespace.
    tenant: str  # Without an endpoint, this and Perdure's task queue are where a `key:` is looked up.
    task_queue: str


class AskOptions(Route, total=False):
    """What can go with a message, and how its reply is waited for."""

    key: str | None
    sender: str | None
    conversation_id: str | None
    audience: Audience | None
    aside: bool | None
    context: Mapping[str, Any] | None
    response_format: Json | None
    files: Sequence[File]
    max_steps: int | None
    if_busy: IfBusy | None
    merge_seconds: float | None
    respond: bool | None
    template: str | None  # From which a `key:` agent is created, if it is missing.
    conversation_key: str | None
    on_approval: Callable[[list[WaitingCall]], Awaitable[None]] | None
    through_deferred: bool
    timeout: float | timedelta | None


@overload
async def ask_agent(agent_id: str, text: str, *, output: type[M], **options: Unpack[AskOptions]) -> M: ...
@overload
async def ask_agent(agent_id: str, text: str, *, output: None = None, **options: Unpack[AskOptions]) -> Reply: ...
async def ask_agent(
    agent_id: str, text: str, *, output: type[BaseModel] | None = None, **options: Unpack[AskOptions]
) -> Any:
    """Returns a reply that is completed, failed or cancelled, however many pauses come between.

    Asking again with the same `key`, after continue-as-new for instance, gets the first answer. `on_approval` runs
    whenever the agent pauses, and is cancelled if the pause ends without it. With `through_deferred`, deferred calls
    are treated alike, and the reply is the one to the last verdict. After `timeout` this raises TimeoutError, and the
    agent carries on. With `output` it returns that model, or raises ApplicationError.
    """
    _check_names(options, AskOptions)
    timeout = options.get("timeout")
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    deadline = None if seconds is None else workflow.time() + seconds
    listening = _through_nexus if options.get("endpoint") else _by_signal
    try:
        async with listening(agent_id, _message(text, output, options), options) as replies:
            reply = await _last_reply(replies, options, deadline)
        return typed_answers.parsed(reply, output) if output else reply
    except TimeoutError:
        raise TimeoutError(f"{agent_id} has not answered after {seconds} s. {replies.standing}") from None
    except PerdureError as error:  # Temporal would retry the workflow's task for ever.
        raise ApplicationError(str(error), type="PerdureError", non_retryable=True) from None


async def answer_approval(
    agent_id: str,
    tool_call_id: str,
    *,
    approve: bool,
    reason: str | None = None,
    approver: str | None = None,
    arguments: Mapping[str, Any] | None = None,
    **route: Unpack[Route],
) -> None:
    """Answers a call that waits. `arguments` replace all the model's."""
    _check_names(route, Route)
    answer = {"tool_call_id": tool_call_id, "approve": approve, "reason": reason, "approver": approver}
    answer |= given(arguments=to_jsonable_python(arguments))
    await _tell(agent_id, answer, route, signal="approval", operation="answer_approval")


async def pause_agent(agent_id: str, **route: Unpack[Route]) -> None:
    """Its turns stop before their next step, and its messages queue."""
    _check_names(route, Route)
    await _tell(agent_id, {}, route, signal="pause", operation="pause")


async def resume_agent(agent_id: str, **route: Unpack[Route]) -> None:
    _check_names(route, Route)
    await _tell(agent_id, {}, route, signal="resume", operation="resume")


async def _tell(agent_id: str, body: Json, route: Route, *, signal: str, operation: str) -> None:
    if endpoint := route.get("endpoint"):
        service = workflow.create_nexus_client(service=_SERVICE, endpoint=endpoint)
        await service.execute_operation(operation, {**body, "agent_id": agent_id})
    else:
        await workflow.get_external_workflow_handle(await _id_of(agent_id, route)).signal(signal, body)


def _check_names(options: Mapping[str, Any], known: type) -> None:
    if "secrets" in options:
        cause = "`secrets` would stay in this workflow's history. Send them over REST, from an activity."
        raise ApplicationError(cause, type="PerdureError", non_retryable=True)
    if unknown := set(options) - set(known.__annotations__):
        raise TypeError(f"There is no argument `{min(unknown)}`.")


def _message(text: str, output: type[BaseModel] | None, options: AskOptions) -> Json:
    return {"text": text, **{name: options.get(name) for name in ("key", "sender", "conversation_id")}} | given(
        **{name: options.get(name) for name in SENT_AS_GIVEN},
        context=to_jsonable_python(options.get("context")),
        response_format=typed_answers.format_for(output, options.get("response_format")),
        files=[file.as_json() for file in options.get("files", ())] or None,
    )


async def _id_of(agent_id: str, route: Route, template: str | None = None) -> str:
    if not agent_id.startswith(KEY_PREFIX):
        return agent_id
    found: str = await workflow.execute_activity(
        "find_agent",
        {"tenant_id": route.get("tenant", DEFAULT_TENANT), "named": agent_id, **given(template=template)},
        task_queue=route.get("task_queue", "perdure"),
        start_to_close_timeout=timedelta(seconds=10),
    )
    return found or agent_id  # No workflow has such an id, so the signal fails as for any unknown agent.


class _Replies:
    """What has come so far and, with Nexus, the task that fetches more."""

    def __init__(self) -> None:
        self.unread: list[Reply] = []
        self.fetching: asyncio.Future[None] | None = None
        self.asked: list[WaitingCall] = []  # What the latest reply that has been read waits for.

    @property
    def standing(self) -> str:
        if self.asked:
            return f"It has asked for approval of {', '.join(call.name for call in self.asked)}."
        return "Its run is still queued or at work, and goes on."

    @property
    def have_failed(self) -> bool:
        return bool(self.fetching and self.fetching.done() and not self.unread)


@asynccontextmanager
async def _by_signal(agent_id: str, message: Json, options: AskOptions) -> AsyncIterator[_Replies]:
    signal, replies = f"perdure-reply-{workflow.uuid4()}", _Replies()
    reply_to = {"workflow_id": workflow.info().workflow_id, "signal": signal}

    def receive(sent: dict[str, Any]) -> None:
        replies.unread.append(Reply.from_json(sent))

    workflow.set_signal_handler(signal, receive)
    try:
        try:
            if (found := await _id_of(agent_id, options, options.get("template"))).startswith("refused: "):
                replies.unread.append(Reply("failed", error=found))
            else:
                await workflow.get_external_workflow_handle(found).signal("message", {**message, "reply_to": reply_to})
        except FailureError as error:
            if getattr(error, "type", None) != "ExternalWorkflowExecutionNotFound":
                raise
            replies.unread.append(Reply("failed", error=f"refused: There is no agent {agent_id} in this namespace."))
        yield replies
    finally:
        workflow.set_signal_handler(signal, None)


@asynccontextmanager
async def _through_nexus(agent_id: str, message: Json, options: AskOptions) -> AsyncIterator[_Replies]:
    """An operation ends at each new request for approval. Asking again with the same key takes the wait up again."""
    service, replies = workflow.create_nexus_client(service=_SERVICE, endpoint=options["endpoint"] or ""), _Replies()
    message = {**message, "agent_id": agent_id, "key": message["key"] or str(workflow.uuid4())}
    message |= given(template=options.get("template"))

    async def fetch() -> None:
        known: list[str] = []
        while True:
            reply = Reply.from_json(await service.execute_operation("ask", {**message, "known_calls": known}))
            replies.unread.append(reply)
            if _is_last(reply, options):
                return
            known = [*known, *(call.tool_call_id for call in reply.approvals)]

    replies.fetching = asyncio.ensure_future(fetch())
    try:
        yield replies
    except asyncio.CancelledError:
        replies.fetching.cancel()
        await asyncio.gather(replies.fetching, return_exceptions=True)  # Until the turn has been cancelled too.
        raise


def _is_last(reply: Reply, options: AskOptions) -> bool:
    has_deferred = reply.status == "completed" and bool(reply.approvals) and options.get("through_deferred", False)
    return reply.status != "awaiting_approval" and not has_deferred


async def _last_reply(replies: _Replies, options: AskOptions, deadline: float | None) -> Reply:
    deciding: list[asyncio.Future[None]] = []  # At most one.
    try:
        while True:
            seconds_left = None if deadline is None else max(deadline - workflow.time(), 0.001)
            await workflow.wait_condition(
                lambda: bool(replies.unread) or replies.have_failed or any(t.done() for t in deciding),
                timeout=seconds_left,
            )
            if deciding and deciding[0].done():
                await deciding.pop()
            elif deciding:
                deciding.pop().cancel()
            if replies.fetching and replies.have_failed:
                await replies.fetching
            if not replies.unread:
                continue
            if _is_last(reply := replies.unread.pop(0), options):
                return reply
            replies.asked = reply.approvals
            if (on_approval := options.get("on_approval")) and not replies.unread:
                deciding.append(asyncio.ensure_future(on_approval(reply.approvals)))
    finally:
        for task in deciding:
            task.cancel()
