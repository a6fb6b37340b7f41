"""Tells a run's listeners how it went. They follow it across its pauses."""

from collections.abc import Sequence

from sqlalchemy import select, update

from perdure.domain.base import Json
from perdure.domain.calls import Consent
from perdure.domain.ids import digest
from perdure.domain.messages import last_said
from perdure.domain.protocol import ConversationRef
from perdure.domain.reports import Asker, Listener, ReplyTo, Report, ReportStatus, WaitingCall, Webhook
from perdure.domain.runs import Run
from perdure.domain.stop_reasons import StopReason
from perdure.domain.tools import CROSSING_BYTES, clipped
from perdure.store import conversations, messages, outbox, runs
from perdure.store.database import Connection, load
from perdure.store.outbox import Delivery
from perdure.store.schema import approvals, questions


async def latest_id(conn: Connection, run_id: str) -> str:
    """The last of the runs that continue this one, or else itself."""
    while next_id := await conn.scalar(select(approvals.c.next_run_id).filter_by(run_id=run_id).limit(1)):
        run_id = next_id
    return run_id


async def latest(conn: Connection, run: Run) -> Run:
    return await runs.get(conn, run.tenant_id, await latest_id(conn, run.id))


async def report_on(conn: Connection, run: Run) -> Report:
    if not run.status.finished:
        return Report(run_id=run.id, status=ReportStatus.RUNNING)
    written = [message for run_id in run.chain for message in await messages.of_run(conn, run_id)]
    report = Report(run_id=run.id, status=ReportStatus(run.status), text=last_said(written))
    if run.stop_reason is StopReason.REQUIRES_APPROVAL:
        calls = select(approvals.c.call_id, approvals.c.tool, approvals.c.arguments).order_by(approvals.c.ordinal)
        waiting = calls.filter_by(conversation_id=run.conversation_id, run_id=run.id, status=Consent.PENDING)
        asked = [load(WaitingCall, row) for row in await conn.execute(waiting)]
        return report.but(status=ReportStatus.AWAITING_APPROVAL, approvals=asked)
    if run.stop_reason is StopReason.MAX_STEPS:
        return report.but(error="max_steps: The agent used all its steps, and may not have finished.")
    if report.status is ReportStatus.FAILED:
        return report.but(error=f"{run.stop_reason}: The run failed. GET /v1/runs/{run.id} has the cause.")
    return report


async def listen(conn: Connection, run: Run, listener: Listener) -> None:
    """Joins a run that was accepted earlier. If it has ended or paused, the listener hears of that now."""
    await conversations.get(conn, run.conversation_id, lock=True)
    run = await latest(conn, run)
    if listener not in run.listeners:
        await runs.change(conn, run.id, listeners=[*run.listeners, listener])
    if run.status.finished:
        await tell(conn, run, [listener])


async def tell(conn: Connection, run: Run, listeners: Sequence[Listener]) -> None:
    report = await report_on(conn, run)
    for listener in listeners:
        match listener:
            case ReplyTo():
                await reply(conn, run.tenant_id, run.agent_id, listener, report)
            case Webhook():
                lane, body = digest(run.chain[0], listener.url), _webhook_body(run, report)
                hook = Delivery(tenant_id=run.tenant_id, agent_id=run.agent_id, lane=lane, target=listener, body=body)
                await outbox.post(conn, [hook])
            case Asker() if report.status is not ReportStatus.AWAITING_APPROVAL:
                answered = update(questions).filter_by(id=listener.question_id).values(report=report)
                askers = await conn.execute(answered.returning(questions.c.agent_id, questions.c.conversation_id))
                await outbox.wake(conn, run.tenant_id, [load(ConversationRef, row) for row in askers])


async def reply(conn: Connection, tenant_id: str, agent_id: str, to: ReplyTo, report: Report) -> None:
    calls = report.approvals or []
    share = CROSSING_BYTES // (len(calls) + 1)
    fitting = [call.but(arguments=_fitted(call.arguments, share)) for call in calls]
    said = report.but(text=_fitted(report.text, share), approvals=fitting or None)
    body = {"key": to.key, "run_id": report.run_id, **said.model_dump(mode="json", exclude_none=True)}
    await outbox.post(
        conn, [Delivery(tenant_id=tenant_id, agent_id=agent_id, lane=digest(to.workflow_id), target=to, body=body)]
    )


def _fitted(text: str, size: int) -> str:
    return clipped(text, len(text.encode()[:size].decode(errors="ignore")))


def _webhook_body(run: Run, report: Report) -> Json:
    # `status` is the run's, as Letta's receivers expect: a pause is `completed`, and `stop_reason` tells it apart.
    about = run.model_dump(mode="json", include={"agent_id", "status", "stop_reason", "completed_at"})
    error = run.failure.message if run.failure else report.error
    return {**report.model_dump(mode="json"), **about, "conversation_id": run.further_conversation_id, "error": error}
