"""Tells a run's listeners how it went. They follow it across its pauses."""

from collections.abc import Sequence
from contextlib import suppress

from sqlalchemy import update

from perdure import tracing
from perdure.domain.base import Json
from perdure.domain.errors import NotFound
from perdure.domain.ids import digest
from perdure.domain.runs.approvals import Approval
from perdure.domain.runs.messages import Role, last_said
from perdure.domain.runs.reports import Asker, Listener, ReplyTo, Report, ReportStatus, WaitingCall, Webhook
from perdure.domain.runs.runs import OUT_OF_STEPS, Run
from perdure.domain.runs.stop_reasons import StopReason
from perdure.domain.tools.tools import CROSSING_BYTES, clipped
from perdure.store.db import notifications, schema
from perdure.store.db.database import Connection, load
from perdure.store.runs import conversations, messages, outbox, runs, turns, waits
from perdure.store.runs.outbox import Delivery
from perdure.store.runs.runs import RUNS

_MOST_FILES = 100  # In a signal.


def foremost(in_order: Sequence[Run]) -> Run:
    """Of a run and those of its verdicts, the one that says how it all stands: the first that goes on, or the last."""
    going_on = (run for run in in_order if run.stop_reason in (None, StopReason.REQUIRES_APPROVAL))
    return next(going_on, in_order[-1])


async def report_on(conn: Connection, run: Run) -> Report:
    if not run.status.finished:
        return Report(run_id=run.id, status=ReportStatus.RUNNING)
    if run.merged_into:
        with suppress(NotFound):  # Retention may have taken it.
            return (await report_on(conn, await runs.get(conn, run.tenant_id, run.merged_into))).but(run_id=run.id)
    written = [message for run_id in run.chain for message in await messages.of_run(conn, run_id)]
    if run.options.answered_by:
        written = await messages.of_answered(conn, run)
    files = [link for message in written if message.role is not Role.USER for link in message.file_links]
    report = Report(run_id=run.id, status=ReportStatus(run.status), text=last_said(written), files=files or None)
    if run.stop_reason is StopReason.REQUIRES_APPROVAL:
        asked = await waits.find(conn, Approval, waits.IS_APPROVAL, waits.PAUSES, run_id=run.id)
        return report.but(status=ReportStatus.AWAITING_APPROVAL, approvals=[*map(_waiting_call, asked)])
    if run.id != run.turn_id or (run.plan and any(rule.deferred for rule in run.plan.rules)):
        still_open = [each for each in (await turns.of_run(conn, run.id)).approvals if each.is_open]
        report = report.but(approvals=[*map(_waiting_call, still_open)] or None)
    if run.stop_reason is StopReason.MAX_STEPS:
        return report.but(status=ReportStatus.FAILED, error=f"max_steps: {OUT_OF_STEPS.message}")
    if run.failure and run.failure.is_from_check:
        return report.but(error=f"{run.failure.type}: {run.failure.message}")
    if report.status is ReportStatus.FAILED:
        return report.but(error=f"{run.stop_reason}: The run failed. GET /v1/runs/{run.id} has the cause.")
    return report


def _waiting_call(approval: Approval) -> WaitingCall:
    return WaitingCall(tool_call_id=approval.key, name=approval.tool, arguments=approval.arguments)


async def listen(conn: Connection, run: Run, listener: Listener) -> None:
    """Joins a run that was accepted earlier. If it has ended or paused, the listener hears of that now."""
    await conversations.get(conn, run.conversation_id, lock=True)
    turn = await turns.of_run(conn, run.id)
    run = turn.latest(run.id)
    joined = [run, *turn.verdict_runs(run)]
    handing_on = [each for each in turn.runs if each.id == run.merged_into and each.status.finished]
    for each in (*joined, *handing_on):
        if listener not in each.listeners:
            await runs.change(conn, each.id, listeners=[*each.listeners, listener])
    if (run := foremost(joined)).status.finished:
        await tell(conn, run, [listener])


async def tell_operator(conn: Connection, url: str, run: Run, agent_key: str | None, asked: Sequence[Approval]) -> None:
    """Posts new requests for approval to the server's own webhook."""
    calls = [
        {"id": each.id, "tool_call_id": each.key, "name": each.tool, "arguments": each.arguments}
        | {"deferred": each.deferral is not None, "expires_at": each.due_at.isoformat()}
        for each in asked
    ]
    about = {"tenant": run.tenant_id, "agent_id": run.agent_id, "agent_key": agent_key, "run_id": run.id}
    body = {"type": "approval_requested", **about, "conversation_id": run.further_conversation_id, "approvals": calls}
    hook = Delivery(
        tenant_id=run.tenant_id, agent_id=run.agent_id, lane=asked[0].id, target=Webhook(url=url), body=body
    )
    await outbox.post(conn, [hook])


async def end_joined(conn: Connection, run: Run) -> None:
    """Gives the runs that joined one its outcome. It takes over their listeners, to hand on to any that goes on."""
    table, ending = (
        schema.runs.c,
        {name: getattr(run, name) for name in ("status", "stop_reason", "failure", "completed_at")},
    )
    await conn.execute(update(schema.runs).where(table.merged_into == run.id).values(ending))
    report, listeners = await report_on(conn, run), [*run.listeners]
    for row in await conn.execute(RUNS.where(table.merged_into == run.id).order_by(table.ordinal)):
        joined = load(Run, row)
        notifications.announce(conn, joined.id)
        tracing.record_run(joined, served_by=run)
        await _tell(conn, joined, joined.listeners, report.but(run_id=joined.id))
        listeners += [each for each in joined.listeners if each not in listeners]
    await runs.change(conn, run.id, listeners=listeners)


async def tell(conn: Connection, run: Run, listeners: Sequence[Listener]) -> None:
    await _tell(conn, run, listeners, await report_on(conn, run))


async def _tell(conn: Connection, run: Run, listeners: Sequence[Listener], report: Report) -> None:
    for listener in listeners:
        match listener:
            case ReplyTo():
                await reply(conn, run.tenant_id, run.agent_id, listener, report)
            case Webhook():
                lane, body = digest(run.turn_id, listener.url), _webhook_body(run, report)
                hook = Delivery(tenant_id=run.tenant_id, agent_id=run.agent_id, lane=lane, target=listener, body=body)
                await outbox.post(conn, [hook])
            case Asker() if report.status is not ReportStatus.AWAITING_APPROVAL:
                if asker := await waits.resolve(conn, listener.question_id, report):
                    await outbox.wake(conn, run.tenant_id, [asker])


async def reply(conn: Connection, tenant_id: str, agent_id: str, to: ReplyTo, report: Report) -> None:
    calls = report.approvals or []
    share = CROSSING_BYTES // (len(calls) + 1)
    fitting = [call.but(arguments=_fitted(call.arguments, share)) for call in calls]
    said = report.but(
        text=_fitted(report.text, share), approvals=fitting or None, files=report.files and report.files[:_MOST_FILES]
    )
    body = {"key": to.key, "run_id": report.run_id, **said.model_dump(mode="json", exclude_none=True)}
    await outbox.post(
        conn, [Delivery(tenant_id=tenant_id, agent_id=agent_id, lane=digest(to.workflow_id), target=to, body=body)]
    )


def _fitted(text: str, size: int) -> str:
    return clipped(text, len(text.encode()[:size].decode(errors="ignore")))


def _webhook_body(run: Run, report: Report) -> Json:
    # `status` is the run's, as Letta's receivers expect: a pause is `completed`, and `stop_reason` tells it apart.
    about = run.model_dump(mode="json", include={"agent_id", "status", "stop_reason", "completed_at"})
    error = run.error.message if run.error else report.error
    about |= {"verdict_on": run.options.verdict.approval_id} if run.options.verdict else {}
    return {**report.model_dump(mode="json"), **about, "conversation_id": run.further_conversation_id, "error": error}
