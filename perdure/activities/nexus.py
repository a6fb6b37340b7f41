"""The Nexus service `perdure`, for workflows in other namespaces. An endpoint reaches only its own tenant."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, TypeVar

import nexusrpc
from nexusrpc.handler import StartOperationContext, service_handler, sync_operation
from pydantic import BaseModel
from temporalio import nexus
from temporalio.service import RPCError

from perdure import tracing
from perdure.activities import intake
from perdure.activities.definition import implements
from perdure.activities.interceptor import TryAgain
from perdure.control import answers, deliveries, retries
from perdure.domain.actors import Actor
from perdure.domain.base import Json
from perdure.domain.errors import NotFound, Refusal
from perdure.domain.ids import derived_id
from perdure.domain.runs import activities
from perdure.domain.runs.protocol import (
    NEXUS_SERVICE,
    NEXUS_WORKFLOW,
    AgentByKey,
    ConversationRef,
    NexusAsk,
    Returned,
    Taken,
)
from perdure.domain.runs.reports import ReplyTo
from perdure.domain.runs.signals import (
    REPLY_SIGNAL,
    AnswerBody,
    NexusApproval,
    NexusMessage,
    Pausable,
    ResultBody,
    RetryBody,
    Signal,
)
from perdure.domain.text import clean_text, to_json_text
from perdure.runtime import Runtime
from perdure.setup import first_contact
from perdure.starter.temporal_client import WORKFLOW_TASK_TIMEOUT
from perdure.store.agents import agents, audit, leftovers, templates
from perdure.store.agents.audit import Entry
from perdure.store.agents.leftovers import Leftover
from perdure.store.db.database import is_transient
from perdure.store.runs import approvals, conversations, holds, outbox, runs

Body = TypeVar("Body", bound=BaseModel)


@service_handler(name=NEXUS_SERVICE)
class NexusService:
    """The operations, and the activities of the workflow that stands behind `ask`."""

    def __init__(self, runtime: Runtime) -> None:
        self._database = runtime.database
        self._workflows = runtime.workflows
        self._settings = runtime.settings
        self._vault = runtime.vault

    @nexus.workflow_run_operation
    async def ask(self, context: nexus.WorkflowRunOperationContext, body: Any) -> nexus.WorkflowHandle[Json]:
        """Sends a message, and ends with the reply."""
        tenant_id = self._tenant()
        workflow_id = derived_id("ask", tenant_id, context.request_id)
        signal = _as_signal(workflow_id, body)
        if isinstance(body, dict) and body.get("secrets"):  # It will be refused. They must not enter our history too.
            signal = _as_signal(workflow_id, {"secrets": True})
        signal = signal.but(traceparent=context.headers.get("traceparent"))
        return await context.start_workflow(
            NEXUS_WORKFLOW,
            NexusAsk(tenant_id=tenant_id, message=signal, endpoint=nexus.info().endpoint),
            id=workflow_id,
            task_timeout=WORKFLOW_TASK_TIMEOUT,
        )

    @sync_operation
    async def answer_approval(self, _: StartOperationContext, body: Any) -> Json:
        """Ends once the answer is stored. As with each of these, asking again changes nothing."""
        async with self._operation("answer_approval", body) as tenant_id:
            answer = _read(NexusApproval, body)
            conversation, decision = await intake.decision_for(
                self._database, await self._find(tenant_id, answer.agent_id), answer
            )
            async with self._database.transaction() as conn:
                run = await approvals.decide(conn, Actor.of_nexus(nexus.info().endpoint), conversation.id, [decision])
                await outbox.wake(conn, tenant_id, [ConversationRef.of(conversation)])
        return {"run_id": run and run.id}

    @sync_operation
    async def pause(self, _: StartOperationContext, body: Any) -> Json:
        return await self._set_paused(body, paused=True)

    @sync_operation
    async def resume(self, _: StartOperationContext, body: Any) -> Json:
        return await self._set_paused(body, paused=False)

    async def _set_paused(self, body: Any, *, paused: bool) -> Json:
        async with self._operation("pause" if paused else "resume", body) as tenant_id:
            named = _read(Pausable, body)
            async with self._database.transaction() as conn:
                if named.template:
                    await templates.get(conn, tenant_id, named.template)
                    await holds.pause_template(conn, tenant_id, named.template, paused=paused)
                    audit.note_name("template", named.template)
                else:
                    agent = await agents.get(conn, tenant_id, await agents.id_of(conn, tenant_id, named.agent_id or ""))
                    await holds.pause_agent(conn, agent, paused=paused)
                    audit.note(agent.id)
        return {}

    @sync_operation
    async def answer(self, _: StartOperationContext, body: Any) -> Json:
        """A person's reply to a queued message."""
        async with self._operation("answer", body) as tenant_id:
            given = _read(AnswerBody, body)
            async with self._database.connection() as conn:
                run = await runs.get(conn, tenant_id, given.run_id)
            await answers.answer(self._database, run, given.text, given.name)
        return {"run_id": run.id}

    @sync_operation
    async def retry(self, _: StartOperationContext, body: Any) -> Json:
        """Ends with the id of the run that goes on."""
        async with self._operation("retry", body) as tenant_id:
            asked = _read(RetryBody, body)
            async with self._database.transaction() as conn:
                failed = await runs.get(conn, tenant_id, asked.run_id)
                run = await retries.retry(conn, failed, None, limit=self._settings.max_inbox, max_steps=asked.max_steps)
        return {"run_id": run.id}

    @sync_operation
    async def result(self, _: StartOperationContext, body: Any) -> Json:
        """Delivers a call's late result."""
        async with self._operation("result", body) as tenant_id:
            sent = _read(ResultBody, body)
            returned = Returned(ok=sent.ok, value=sent.value)
            async with self._database.transaction() as conn:
                status = await deliveries.deliver(
                    conn, self._vault, sent.idempotency_key, returned, tenant_id=tenant_id
                )
        return {"status": status}

    @implements(activities.TAKE_ASK)
    async def take_ask(self, ask: NexusAsk) -> Taken:
        tracing.follow(ask.message.traceparent)
        entry = Entry(
            id=derived_id("audit", ask.message.id),
            tenant_id=ask.tenant_id,
            actor=Actor.of_nexus(ask.endpoint).id,
            action="nexus ask",
        )
        try:
            async with audit.recording(self._database, entry):
                return await self._take_ask(ask)
        except Exception as error:
            if is_transient(error):
                raise
            return Taken(refusal=intake.cause_of(error))

    async def _take_ask(self, ask: NexusAsk) -> Taken:
        try:
            body = NexusMessage.model_validate(ask.message.checked())
            ref = await self._find(ask.tenant_id, body.agent_id, body.template)
        finally:
            await self._note_history(ask)
        key = body.key or ask.message.id
        listener = ReplyTo(workflow_id=ask.message.id, signal=REPLY_SIGNAL, key=key, may_be_gone=True)
        submission = await intake.submission_for(self._database, ref, body, key, [listener])
        async with self._database.transaction() as conn:  # As with a signal, the key alone names the message.
            first = await intake.submit(conn, submission, self._settings.max_inbox, wake=True)
        ref = ref.but(conversation_id=first.conversation_id)
        return Taken(run_id=first.id, thread=ref, **body.model_dump(include={"through_approvals", "known_calls"}))

    @implements(activities.CANCEL_ASK)
    async def cancel_ask(self, taken: Taken) -> bool:
        assert taken.thread
        assert taken.run_id
        with suppress(NotFound):
            async with self._database.transaction() as conn:
                here = await conversations.get(conn, taken.thread.conversation_id)
                await approvals.withdraw(conn, here.id, taken.run_id)
                await outbox.wake(conn, here.tenant_id, [taken.thread])
        return True

    @implements(activities.FIND_AGENT)
    async def find_agent(self, wanted: AgentByKey) -> str:
        """For `ask_agent` in our own namespace, which signals an agent by its id.

        Empty if there is none, or `refused: ` and the cause if none could be created.
        """
        try:
            async with self._database.transaction() as conn:
                agent_id = await first_contact.agent_id(conn, wanted.tenant_id, wanted.named, wanted.template)
        except Refusal as refusal:
            return f"refused: {refusal}" if wanted.template else ""
        if wanted.template:  # It may be so new that it has no workflow to signal.
            try:
                await self._workflows.wake(ConversationRef.main(agent_id))
            except RPCError:
                raise TryAgain(1) from None
        return agent_id

    async def _note_history(self, ask: NexusAsk) -> None:
        """So that purging the agent finds this workflow, which holds the message even if that is refused."""
        with suppress(Refusal):
            named = clean_text(str(ask.message.parsed().get("agent_id")))
            async with self._database.connection() as conn:
                agent_id = await agents.id_of(conn, ask.tenant_id, named)
                agent = await agents.get(conn, ask.tenant_id, agent_id, metadata=False)
                await leftovers.note(conn, ask.tenant_id, agent.memory_id, Leftover.WORKFLOW, [ask.message.id])

    @asynccontextmanager
    async def _operation(self, name: str, body: Any) -> AsyncIterator[str]:
        """Gives the endpoint's tenant, and sees to the audit log and to errors."""
        tenant_id, actor = self._tenant(), Actor.of_nexus(nexus.info().endpoint)
        with _refusing():
            async with audit.recording(
                self._database, Entry(tenant_id=tenant_id, actor=actor.id, action=f"nexus {name}")
            ):
                if isinstance(body, dict):
                    audit.note(body.get("agent_id"), body.get("run_id"), body.get("idempotency_key"))
                yield tenant_id

    def _tenant(self) -> str:
        if tenant_id := self._settings.nexus_endpoints.get(endpoint := nexus.info().endpoint):
            return tenant_id
        raise nexusrpc.HandlerError(
            f"The endpoint {endpoint!r} is bound to no tenant. Add it to PERDURE_NEXUS_ENDPOINTS.",
            type=nexusrpc.HandlerErrorType.UNAUTHORIZED,
        )

    async def _find(self, tenant_id: str, named: str, template: str | None = None) -> ConversationRef:
        async with self._database.transaction() as conn:
            audit.note(agent_id := await first_contact.agent_id(conn, tenant_id, named, template))
            return ConversationRef.main((await agents.get(conn, tenant_id, agent_id, metadata=False)).id)


def _as_signal(signal_id: str, body: Any) -> Signal:
    """So that the same limits and cleaning apply."""
    return Signal.received(signal_id, "nexus", [to_json_text(body).encode(errors="replace")])


def _read(shape: type[Body], body: Any) -> Body:
    return shape.model_validate(_as_signal("", body).checked())


@contextmanager
def _refusing() -> Iterator[None]:
    """Turns an error into one that tells the caller whether to try again."""
    try:
        yield
    except Exception as error:  # noqa: BLE001
        if is_transient(error):
            unavailable = nexusrpc.HandlerErrorType.UNAVAILABLE
            raise nexusrpc.HandlerError("The database is not available.", type=unavailable) from None
        raise nexusrpc.OperationError(intake.cause_of(error), state=nexusrpc.OperationErrorState.FAILED) from None
