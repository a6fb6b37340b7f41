"""Accepts a turn from a client of OpenAI's APIs, which sends its whole transcript each time."""

from dataclasses import dataclass
from datetime import timedelta
from itertools import takewhile

from pydantic import ValidationError

from perdure.api.approvals.shapes import AnswerInput, CallAnswer
from perdure.api.dependencies import Scope, Target
from perdure.api.messages import messaging
from perdure.api.messages.image_links import check_image_links
from perdure.api.messages.inputs import client_schemas
from perdure.api.openai.completion_shapes import ChatMessage, CompletionRequest
from perdure.api.runs import turns
from perdure.api.server.model_shapes import model_with
from perdure.domain.base import now
from perdure.domain.errors import Invalid, NotFound, describe_violations
from perdure.domain.ids import new_id
from perdure.domain.rules.rules import ToolChoice
from perdure.domain.runs.conversations import Conversation, Side
from perdure.domain.runs.messages import Message, Role, Text
from perdure.domain.runs.protocol import ConversationRef
from perdure.domain.runs.runs import Run, RunOptions, RunPlan, RunStatus
from perdure.domain.runs.submissions import Submission
from perdure.memory.attachments import with_files
from perdure.store.runs import approvals, conversations, deletion, messages, runs

ASIDE = "aside:"
IGNORED_HEADER, ASIDE_HEADER = "perdure-ignored-settings", "perdure-aside"
CLIENT_IS_BUSY_FOR = timedelta(minutes=2)  # After this, a client that has not returned a result has moved on.


@dataclass(frozen=True)
class ChatTurn:
    """An accepted run, with what its caller should know."""

    run: Run
    ignored: list[str]  # Sampling settings that its provider does not take.

    @property
    def is_aside(self) -> bool:
        return self.run.options.is_task

    @property
    def headers(self) -> dict[str, str]:
        headers = {}
        if self.ignored:
            headers[IGNORED_HEADER] = ", ".join(self.ignored)
        if self.is_aside:
            headers[ASIDE_HEADER] = "true"
        return headers


async def target_of(scope: Scope, model: str) -> Target:
    named = await scope.agent_id(model.removeprefix(ASIDE))
    if not named.startswith(("agent-", "conv-")):
        raise NotFound(f"The model {model[:100]!r} was not found. Give an agent's id, as `GET /v1/models` lists them.")
    return await (scope.conversation(named) if named.startswith("conv-") else scope.main(named))


async def accept(scope: Scope, target: Target, body: CompletionRequest) -> ChatTurn:
    model, ignored = await model_with(scope.models.catalog, target.agent.model, body.settings())
    asked = body.response_format
    options = RunOptions(
        audience=body.audience,
        max_steps=body.max_steps,
        if_busy=body.if_busy,
        model=model,
        client_instructions=body.instructions,
        client_tools=await client_schemas([each.function for each in body.tools]),
        tool_choice=body.choice(),
        # Clients send `text` by default, so here it leaves the agent's own format in force.
        format=await asked.turn_format() if asked and asked.unchecked() else None,
        stream_steps=body.stream,
        stream_tokens=body.stream,
    )
    return ChatTurn(await _accept(scope, target, body, options), ignored)


async def tidy_up(scope: Scope, turn: ChatTurn) -> None:
    """Deletes an aside, once its caller has had the answer or has left."""
    if turn.is_aside:
        async with scope.database.transaction() as conn:
            await deletion.remove_conversation(conn, scope.tenant_id, turn.run.conversation_id)


async def _accept(scope: Scope, target: Target, body: CompletionRequest, options: RunOptions) -> Run:
    is_aside = body.model.startswith(ASIDE)
    if is_aside and body.tools:
        raise Invalid(f"A request to `{ASIDE}` cannot have `tools`.")
    results = [CallAnswer(tool_call_id=m.tool_call_id, tool_return=m.text) for m in body.news if m.role == "tool"]
    if len(results) == len(body.news) and not is_aside:
        requester = turns.requester_of(scope, [], body.context, body.secrets)
        if body.tool_choice == "none":  # The turn keeps its tools even if this request leaves them out.
            options = options.but(tool_choice=ToolChoice(barred=await _client_tools(scope, target)))
        return await turns.accept_answer(scope, target, AnswerInput(tool_returns=results), options, None, requester)
    try:
        said = [await _message(target, each) for each in body.news]
    except ValidationError as error:
        raise Invalid(f"messages: {describe_violations(error.errors())}") from None
    check_image_links(scope, options.model or target.agent.model, said)
    if is_aside or not await _make_way(scope, target, body):
        return await _accept_aside(scope, target, options, [*_transcript(body), *said])
    requester = turns.requester_of(scope, said, body.context, body.secrets)
    said = await _less_those_stored(scope, target, said)
    async with scope.database.connection() as conn:
        is_new = (await conversations.get(conn, target.conversation_id)).next_position == 1
    preamble = _transcript(body) if is_new else []
    asked = Submission(tenant_id=scope.tenant_id, to=target.ref, said=said, options=options, requester=requester)
    return await turns.submit(scope, asked.but(preamble=preamble))


async def _client_tools(scope: Scope, target: Target) -> list[str]:
    async with scope.database.connection() as conn:
        if not (waiting := await approvals.pending(conn, [target.conversation_id])):
            return []
        paused = await runs.get(conn, scope.tenant_id, waiting[0].run_id)
    return [tool.name for tool in paused.options.client_tools]


async def _message(target: Target, sent: ChatMessage) -> Message:
    if sent.role == "tool":  # It has come too late to be its call's result.
        return Message(role=Role.SYSTEM, parts=[Text(text=f"The call {sent.tool_call_id} returned: {sent.text}")])
    checked = sent.as_input()
    return await with_files(target.agent.id, checked.message(), checked.files)


def _transcript(body: CompletionRequest) -> list[Message]:
    """What was said before the news."""
    new = {*map(id, body.news)}
    earlier = (each for each in body.messages if each.role in ("user", "assistant") and id(each) not in new)
    return [Message(role=Role(m.role), parts=[Text(text=m.text)], name=m.name) for m in earlier if m.text.strip()]


async def _make_way(scope: Scope, target: Target, body: CompletionRequest) -> bool:
    """Cancels any call of the client's tools that waits, since a chat client can only cancel by talking on.

    Returns False, and leaves the call, for what seems a chore beside it, such as a request for a title.
    """
    async with scope.database.connection() as conn:
        waiting = await approvals.pending(conn, [target.conversation_id])
        if not waiting or not all(each.for_client for each in waiting) or scope.is_resent:
            return True
        paused = await runs.get(conn, scope.tenant_id, waiting[0].run_id)
    # In the Responses API, a real message comes alone too.
    is_from_a_chat_app = scope.request.url.path.endswith("/completions")
    is_fresh_chat = not body.tools and all(each.role in ("user", "system", "developer") for each in body.messages)
    # A forced call is how clients get typed output, and they never answer it.
    may_be_answered = not paused.options.tool_choice.one_of and now() - waiting[0].created_at < CLIENT_IS_BUSY_FOR
    if is_from_a_chat_app and is_fresh_chat and may_be_answered:
        return False
    await messaging.cancel(scope, target, [paused.id])
    return True


async def _accept_aside(scope: Scope, target: Target, options: RunOptions, said: list[Message]) -> Run:
    """In a conversation that recall never sees, with the agent's memory in view and no tools."""
    agent = target.agent
    own = Conversation(
        id=new_id("conv"),
        tenant_id=agent.tenant_id,
        agent_id=agent.id,
        title="Aside",
        hidden=True,
        side=Side(parent_id=target.conversation_id),
    )
    async with scope.database.transaction() as conn:
        await conversations.create(conn, own)
    plan = RunPlan(rules=[], tools=[], parallel_calls=True)
    aside = Submission(tenant_id=own.tenant_id, to=ConversationRef.of(own), said=said, plan=plan)
    return await turns.submit(scope, aside.but(options=options.but(is_task=True)))


async def _less_those_stored(scope: Scope, target: Target, said: list[Message]) -> list[Message]:
    """After a turn that failed, a client sends its message again, and the agent still has it.

    That request is closed, so if nothing new has come, its last message is asked anew.
    """
    async with scope.database.connection() as conn:
        last = await runs.current(conn, target.conversation_id)
        if not last or last.status not in (RunStatus.FAILED, RunStatus.CANCELLED):
            return said
        here = await conversations.get(conn, target.conversation_id)
        shown = await messages.in_window(conn, here.id, here.window, here.next_position)
    since_reply = takewhile(lambda m: not (m.voice is Role.ASSISTANT and m.spoken), reversed(shown))
    unanswered = [m.parts for m in since_reply if m.role is Role.USER][::-1]
    for start in range(len(unanswered)):
        if (known := unanswered[start:]) == [message.parts for message in said[: len(known)]]:
            return said[len(known) :] or said[-1:]
    return said
