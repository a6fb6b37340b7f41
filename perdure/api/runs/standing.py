"""Why a run has not ended."""

from perdure.domain.runs.runs import Run, RunStatus
from perdure.store.db.database import Connection
from perdure.store.runs import approvals, mail, run_lifecycle, steps


async def waits_for(conn: Connection, run: Run) -> str | None:
    asked = await approvals.pending(conn, [run.conversation_id])
    if asked and (asked[0].run_id == run.id or not run.status.finished):
        return f"an answer about {', '.join(each.tool for each in asked)}"
    if run.status.finished:
        return None
    if run.waiting and run.waiting.faults:
        return f"its provider, which has failed {run.waiting.faults} times: {run.waiting.message}"
    if run.waiting:
        return run.waiting.message
    if run.status is RunStatus.CREATED:
        return (
            "a worker"
            if (await run_lifecycle.upcoming(conn, run.conversation_id)).run_id == run.id
            else "the runs before it"
        )
    if silent := [each.recipient_name for each in await mail.questions_of(conn, run.id) if not each.report]:
        return f"a reply from {', '.join(silent)}"
    return next((f"the tool {each.call.tool}" for each in await steps.open_calls(conn, run.chain)), "the model")
