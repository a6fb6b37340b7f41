"""What a caller can ask of a conversation, whether it is an agent's main one or a further one."""

from datetime import timedelta

import httpx2
from fastapi import BackgroundTasks, Response

from perdure.api.approvals.shapes import AnswerInput
from perdure.api.conversations.shapes import CompactResponse
from perdure.api.dependencies import MISSING_KEY, Scope, Target
from perdure.api.errors import RunFailed
from perdure.api.messages import customers, streaming
from perdure.api.messages.image_links import check_image_links, has_image_links
from perdure.api.messages.inputs import SendRequest, SentMessage, StreamableRequest, client_schemas
from perdure.api.messages.shapes import View, is_output, show
from perdure.api.runs import turns
from perdure.api.runs.shapes import StopReasonMessage, TurnResponse, UsageStatistics
from perdure.api.server.model_shapes import CompactionInput, model_with, resolve_model
from perdure.control import regeneration
from perdure.domain.errors import Conflict, Forbidden, Invalid
from perdure.domain.models.models import Compaction, Model
from perdure.domain.runs.messages import Message, Role, Text
from perdure.domain.runs.protocol import ConversationRef
from perdure.domain.runs.reports import Webhook
from perdure.domain.runs.requesters import Audience, Requester
from perdure.domain.runs.runs import Run, RunKind, RunOptions, RunPlan, RunStatus
from perdure.domain.runs.steps import Step
from perdure.domain.runs.stop_reasons import StopReason
from perdure.domain.runs.submissions import Submission
from perdure.memory.attachments import with_files
from perdure.memory.context import assembly, pressure, prompt_texts
from perdure.memory.context.assembly import Context
from perdure.memory.context.snapshots import Setup
from perdure.setup import first_contact
from perdure.store.agents import audit, tools
from perdure.store.db.database import Connection
from perdure.store.runs import approvals, conversations, inbox, messages, run_lifecycle
from perdure.store.runs.turns import runs_of
from perdure.tools.network import checked_route

SAVING_STEPS = 4


async def checked_webhook(scope: Scope, url: str | None) -> Webhook | None:
    """Each attempt checks the address again. This is so that the caller hears of a refusal."""
    if not url:
        return None
    try:
        await checked_route(httpx2.URL(url), scope.services.runtime.settings.private_hosts)
    except (Invalid, httpx2.InvalidURL, UnicodeError) as error:
        raise Invalid(f"`callback_url` cannot be used. {error}") from None
    return Webhook(url=url)


async def addressee(
    scope: Scope, conversation_id: str | None, agent_id: str | None, body: SendRequest
) -> ConversationRef:
    """Where a message goes. An agent or a conversation that is named by a key is created if it is missing."""
    if missing := scope.request.scope.get(MISSING_KEY):
        async with scope.database.transaction() as conn:
            agent_id = await first_contact.agent_id(conn, scope.tenant_id, missing, body.template)
            audit.note(agent_id)
    if not body.conversation_key:
        return await scope.inbox(conversation_id, agent_id)
    if conversation_id not in (None, "default"):
        raise Invalid("Give either a conversation's id or `conversation_key`.")
    agent = (await scope.conversation(None, agent_id)).agent
    async with scope.database.transaction() as conn:
        return ConversationRef.of(await first_contact.conversation(conn, agent.id, body.conversation_key))


async def accept(scope: Scope, to: ConversationRef, body: SendRequest, **delivery: bool) -> Run:
    return (await _accept_each(scope, to, body, **delivery))[-1]


async def _accept_each(scope: Scope, to: ConversationRef, body: SendRequest, **delivery: bool) -> list[Run]:
    """An answer and the messages after it are a run each, in that order."""
    webhook, model = await checked_webhook(scope, body.callback_url), await _model_for(scope, to, body)
    options = RunOptions(
        max_steps=body.max_steps,
        audience=body.audience or Audience.INTERNAL,
        aside_of=to.conversation_id if body.aside else None,
        model=model,
        instructions=body.override_system,
        include_memory=body.include_memory,
        view=body.model_dump(include=set(View.model_fields), exclude_defaults=True),
        client_tools=await client_schemas(body.client_tools),
        format=body.response_format and await body.response_format.turn_format(),
        **delivery,
    )
    said = [
        await with_files(to.agent_id, sent.message(), sent.files)
        for sent in body.messages
        if isinstance(sent, SentMessage)
    ]
    accepted = []
    if isinstance(answer := body.messages[0], AnswerInput):
        if body.audience and not said:
            raise Invalid("An answer cannot have an `audience`: its turn keeps the one that it began with.")
        renewed = turns.requester_of(scope, [], body.context, body.secrets)  # Its sender stays whoever asked.
        accepted.append(await turns.accept_answer(scope, await scope.target(to), answer, options, webhook, renewed))
    if said:
        requester = turns.requester_of(scope, said, body.context, body.secrets)
        if has_image_links(said):
            check_image_links(scope, model or (await scope.target(to)).agent.model, said)
        options = options.but(**body.given("if_busy", "merge_seconds", "respond"))
        if scope.talk_key:
            options = options.but(client_tools=customers.browser_tools((await scope.target(to)).agent))
        asked = Submission(tenant_id=scope.tenant_id, to=to, said=said, options=options, requester=requester)
        accepted.append(await turns.submit(scope, asked.but(listeners=[webhook] if webhook else [])))
    return accepted


async def _model_for(scope: Scope, to: ConversationRef, body: SendRequest) -> Model | None:
    """The model that a request asks for in place of its agent's."""
    if body.enable_thinking and not body.override_model:
        return None
    model = (await scope.target(to)).agent.model
    if body.override_model:
        model = await resolve_model(scope.models.catalog, body.override_model, {}, model)
    if not body.enable_thinking:
        return (await model_with(scope.models.catalog, model, {"reasoning": False}))[0]
    return model


async def send(
    scope: Scope, to: ConversationRef, body: StreamableRequest, afterwards: BackgroundTasks
) -> TurnResponse | Response:
    if body.streaming:
        return await stream(scope, to, body)
    if body.background:
        raise Invalid("`background` needs `streaming`. To send without waiting, use /messages/async.")
    made, taken = list[Message](), list[Step]()
    for accepted in (in_turn := await _accept_each(scope, to, body)):
        try:
            run, written, its_steps = await turns.finished(scope, accepted)
        except RunFailed as failed:
            if accepted is in_turn[-1]:
                raise
            told = f"{failed.failure.message} The messages after the answer are stored, and go on as {in_turn[-1].id}."
            raise RunFailed(failed.run_id, failed.failure.but(message=told)) from None
        made += filter(is_output, written)
        taken += its_steps
        afterwards.add_task(turns.note_delivery, scope, run, await scope.request.is_disconnected())
        if run.stop_reason is StopReason.REQUIRES_APPROVAL:
            break  # The messages wait behind this new pause.
    usage = UsageStatistics.of(taken)
    view = await customers.view_for(scope, body)
    shown = [item for group in messages.grouped(made) for item in show(group, view)]
    files = [link for message in made for link in message.file_links]
    return TurnResponse(messages=shown, files=files, stop_reason=StopReasonMessage.of(run), usage=usage)


async def stream(scope: Scope, to: ConversationRef, body: StreamableRequest) -> Response:
    if body.background and isinstance(body.messages[0], AnswerInput) and body.messages[1:]:
        raise Invalid("A `background` stream is of one run. Send the answer first, and then the messages.")
    accepted = await _accept_each(
        scope, to, body, stream_steps=True, stream_tokens=body.stream_tokens, background=body.background
    )
    if body.background:
        return streaming.resumable(scope, accepted[0], after=0, pings=body.include_pings)
    return streaming.live(scope, accepted, body, pings=body.include_pings, tokens=body.stream_tokens)


async def cancel(scope: Scope, target: Target, run_ids: list[str] | None) -> dict[str, RunStatus]:
    async with scope.database.transaction() as conn:
        if scope.talk_key:
            await conversations.get(conn, target.conversation_id, lock=True)
            own = await customers.own_work(conn, scope, target.conversation_id)
            if not (run_ids := [each for each in own if each in (run_ids or own)]):
                return {}
        cancelled = await approvals.cancel_runs_and_pause(conn, target.conversation_id, run_ids)
    if cancelled:
        scope.services.waker.wake(target.ref)
    return dict.fromkeys(cancelled, RunStatus.CANCELLED)


async def regenerate(
    scope: Scope, old: Run, edited: list[Message], options: RunOptions, requester: Requester | None
) -> Run:
    limit, options = scope.services.runtime.settings.max_inbox, options.asked_by(scope.actor.id)
    if has_image_links(edited):
        check_image_links(scope, (await scope.agent(old.agent_id, metadata=False)).model, edited)
    if scope.talk_key:
        options, limit = options.but(allowance=scope.talk_key.allowance), turns.TALK_INBOX
    async with scope.database.transaction() as conn:
        await conversations.get(conn, old.conversation_id, lock=True)
        if not all(map(scope.owns, await runs_of(conn, [old.id]))):
            raise Forbidden("This API key can regenerate only a turn that is its own alone.")
        await turns.require_tokens_left(conn, options.allowance)
        return await regeneration.regenerate(conn, old, edited, options, requester, limit=limit)


def something_cancelled(cancelled: dict[str, RunStatus]) -> dict[str, RunStatus]:
    if not cancelled:
        raise Conflict("There is no such unfinished run.")
    return cancelled


async def queue_save_run(scope: Scope, target: Target, settings: Compaction) -> Run | None:
    """Queues a few steps with the tools that write memory. Whatever comes of them, the run behind them follows."""
    agent = target.agent.but(compaction=settings)
    async with scope.database.connection() as conn:
        conversation = await conversations.get(conn, target.conversation_id)
        plan = RunPlan.of(agent, await tools.pins(conn, agent.id), RunOptions(), conversation.state)
        plan = plan.for_saving(await tools.pinned(conn, plan.tools))
        has_news = await messages.has_input_from(conn, conversation.id, conversation.window.start)
        has_news = has_news or (await run_lifecycle.upcoming(conn, conversation.id)).run_id is not None
        if (
            not (plan.tools and has_news and pressure.saves_for_itself(agent))
            or await approvals.pending(conn, [conversation.id])
            or scope.is_resent
        ):
            return None
        warning = Message(
            role=Role.NOTICE,
            parts=[Text(text=prompt_texts.SAVE_NOW.format(tools=", ".join(tool.name for tool in plan.tools)))],
        )
        options = RunOptions(max_steps=SAVING_STEPS)
        save = Submission(tenant_id=agent.tenant_id, to=target.ref, said=[warning], kind=RunKind.SAVE, options=options)
        return await inbox.submit(conn, save, limit=scope.services.runtime.settings.max_inbox, wake=False)


async def compact(scope: Scope, target: Target, wanted: CompactionInput | None) -> CompactResponse:
    agent = target.agent
    settings = await wanted.applied_to(agent.compaction, agent.model, scope.models.catalog) if wanted else None
    async with scope.database.connection() as conn:
        before = set(await messages.ids_in_view(conn, await conversations.get(conn, target.conversation_id)))
    saving = await queue_save_run(scope, target, settings or agent.compaction)
    await turns.perform(scope, target, RunKind.COMPACT, RunOptions(compaction=settings))
    async with scope.database.connection() as conn:
        conversation = await conversations.get(conn, target.conversation_id)
        before.update(message.id for message in (await messages.of_run(conn, saving.id) if saving else ()))
        summary = await messages.summary_of(conn, conversation)
        after = await messages.ids_in_view(conn, conversation)
    return CompactResponse(summary=summary, num_messages_before=len(before), num_messages_after=len(after))


async def next_context(conn: Connection, scope: Scope, target: Target, cache_seconds: float) -> Context:
    setup = Setup.of(target.agent, await tools.pins(conn, target.agent.id), RunOptions(), scope.models.providers)
    conversation = await conversations.get(conn, target.conversation_id)
    return await assembly.assemble(conn, setup, conversation, cache_lifetime=timedelta(seconds=cache_seconds))


async def recompile(scope: Scope, target: Target, dry_run: bool) -> str:
    async with scope.database.transaction() as conn:
        if not dry_run:
            conversation = await conversations.get(conn, target.conversation_id, lock=True)
            await conversations.change(conn, conversation, outdated=True)
        return (await next_context(conn, scope, target, cache_seconds=0)).snapshot.system
