"""A person answers a queued message in the agent's place."""

from perdure import schema_checks
from perdure.control import joining
from perdure.domain.errors import Conflict, Invalid
from perdure.domain.ids import derived_id
from perdure.domain.rules.checks import Stage
from perdure.domain.runs.busy import IfBusy
from perdure.domain.runs.messages import Message, Role, Text, last_said
from perdure.domain.runs.protocol import ConversationRef
from perdure.domain.runs.runs import Run, RunKind, RunOptions, RunStatus
from perdure.domain.runs.stop_reasons import StopReason
from perdure.domain.runs.submissions import Submission
from perdure.memory.context import prompt_texts
from perdure.memory.context.rendering import notice
from perdure.store.agents import agents
from perdure.store.db.database import Connection, Database
from perdure.store.runs import approvals, conversations, inbox, messages, outbox, run_lifecycle, runs


async def answer(database: Database, run: Run, text: str, name: str) -> Run:
    """Ends the run with that reply. The same answer again changes nothing."""
    text = await _in_format(database, run, text)
    async with database.transaction() as conn:
        await conversations.get(conn, run.conversation_id, lock=True)
        run = await runs.get(conn, run.tenant_id, run.id)
        if run.options.answered_by == name and last_said(await messages.of_answered(conn, run)) == text:
            return run
        if run.status is not RunStatus.CREATED:
            raise Conflict(f"Only a queued run can be answered, and {run.id} is {run.status}.")
        options = run.options
        if (
            run.kind is not RunKind.TURN
            or options.verdict
            or options.reflection
            or options.late_result_of
            or run.plan
            or not options.respond
        ):
            raise Conflict(f"{run.id} is not a new message that waits for a reply.")
        return await _store(conn, run, text, name)


async def _in_format(database: Database, run: Run, text: str) -> str:
    """A caller that asked for JSON will parse whatever comes."""
    async with database.connection() as conn:
        agent = await agents.get(conn, run.tenant_id, run.agent_id, metadata=False)
    if not (wanted := run.options.format.wanted if run.options.format else agent.response_format):
        return text
    text, violation = await schema_checks.unwrapped(text, wanted)
    if violation:
        raise Invalid(f"`text` does not fit the response_format that the message asks for: {violation}")
    return text


async def _store(conn: Connection, run: Run, text: str, name: str) -> Run:
    locked, here = await run_lifecycle.lock(conn, run.id), run.conversation_id
    reply = Message(role=Role.ASSISTANT, parts=[Text(text=text)], name=name, step_id=derived_id("step", run.id))
    said = [*await runs.input_of(conn, run.id), notice(prompt_texts.ANSWERED_BY.format(name=name)), reply]
    ref = ConversationRef.of(locked.conversation)
    is_unchecked = locked.checks_on(Stage.INPUT) and not run.options.is_checked
    if is_unchecked or await runs.at_work(conn, here) or await approvals.paused_run_id(conn, here):
        # A worker must check it first, or else it would come between a turn's calls and their results.
        note = Submission(
            tenant_id=run.tenant_id,
            to=ref,
            said=said,
            kind=RunKind.NOTE,
            if_busy=IfBusy.INTERRUPT,
            options=RunOptions(audience=run.shown_to, respond=False, is_checked=run.options.is_checked),
            idempotency_key=run.note_key,
            turn_id=run.id,
            traceparent=run.traceparent,
        )
        await inbox.submit(conn, note, wake=False)
    else:
        await locked.append(await joining.as_input(locked, said))
    await locked.change_run(options=run.options.but(answered_by=name))
    await locked.stop_waiting()
    await locked.finish(StopReason.END_TURN)
    await outbox.wake(conn, run.tenant_id, [ref])
    return locked.run
