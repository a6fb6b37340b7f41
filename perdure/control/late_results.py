"""A call that is set aside is answered at once, and its real result comes later as a message.

That message joins a running turn of the same caller, or else has its own, with the call's context and secrets.
"""

from perdure.domain.base import Json
from perdure.domain.runs.busy import IfBusy
from perdure.domain.runs.calls import Outcome
from perdure.domain.runs.messages import OUTCOME_NOTICE, Message, Role, Text
from perdure.domain.runs.protocol import ConversationRef
from perdure.domain.runs.reports import Webhook
from perdure.domain.runs.submissions import OF_THE_TURN, Submission
from perdure.domain.runs.waits import LateCall, Question, StartedCall, late_result_id
from perdure.domain.tools.tools import ToolKind
from perdure.memory.context import prompt_texts
from perdure.store.db import notifications, schema
from perdure.store.db.database import Connection
from perdure.store.runs import events, inbox, messages, run_lifecycle, started_calls, waits
from perdure.store.runs.run_lifecycle import LockedRun
from perdure.tools.builtin.registry import answer_to
from perdure.tools.results import Result, result_of


async def deliver(asking: LockedRun, late: LateCall, result: Result, limit: int) -> None:
    """Ends the call's waits, and queues its result."""
    conn, run = asking.conn, asking.run
    await asking.stop_waiting(call_key=late.call_key)
    await events.add_ending(conn, late, Outcome.SUCCESS if result.ok else Outcome.ERROR)
    replies = await messages.with_ids(conn, [late.message_id])
    call = replies[0].calls[late.index] if replies and not late.part else None
    lines = result.told(limit).split("\n")
    notice = Message(
        id=late_result_id(late.call_key),
        role=Role.NOTICE,
        name=OUTCOME_NOTICE,
        parts=[
            Text(text=prompt_texts.late_result(late.key, call, lines, ok=result.ok)),
            *(file for file, _ in result.files),
        ],
        file_data=[data for _, data in result.files] or None,
        cites=result.cites_after(late.message_id, lines),
    )
    own: Json = {"late_result_of": run.turn_id, "max_steps": None, "verdict": None, "client_tools": []}
    submission = Submission(
        **run.model_dump(include=OF_THE_TURN),
        to=ConversationRef.of(asking.conversation),
        said=[notice],
        if_busy=IfBusy.STEER,
        listeners=[listener for listener in run.listeners if isinstance(listener, Webhook)],
        options=run.options.continued_by(None).but(**own),
        requester=late.requester,
    )
    await inbox.submit(conn, submission)
    await waits.end_sleep(conn, late.conversation_id)
    notifications.announce(conn, run.id)


async def collect(conn: Connection, conversation_id: str) -> None:
    """Delivers the results of a locked conversation's late calls whose own waits have all been resolved."""
    due = waits.WAITS.filter_by(conversation_id=conversation_id).where(
        waits.PENDING, waits.IS_LATE, schema.waits.c.due_at.is_not(None)
    )
    for row in await conn.execute(due.order_by(schema.waits.c.ordinal).with_for_update()):
        late = waits.load_wait(LateCall, row)
        if found := await _result(conn, late):
            await deliver(await run_lifecycle.lock(conn, late.run_id, even_if_over=True), late, *found)
        else:
            await waits.save(conn, late.but(due_at=None))


async def _result(conn: Connection, late: LateCall) -> tuple[Result, int] | None:
    """With the most characters of it that the model is shown."""
    if late.tool_kind is not ToolKind.ASK:
        started = await started_calls.get(conn, late.call_key)
        return (result_of(started), started.return_chars) if started and started.resolved_at else None
    asked = await waits.find(conn, Question, waits.IS_ASKED, run_id=late.run_id, call_key=late.call_key)
    if not all(question.resolved_at for question in asked):
        return None
    result = await answer_to(conn, late.key, asked)
    return result, len(result.text)


async def held(conn: Connection, conversation_id: str) -> list[LateCall]:
    """Those that only an activity of the workflow's can bring to their end."""
    here = {"conversation_id": conversation_id}
    let_go = {each.call_key for each in await waits.find(conn, StartedCall, waits.PENDING, waits.IS_DELIVERED, **here)}
    found = await waits.find(conn, LateCall, waits.PENDING, waits.IS_LATE, **here)
    return [late for late in found if late.tool_kind is not ToolKind.ASK and late.call_key not in let_go]
