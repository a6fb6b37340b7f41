"""Takes a failed or cancelled request up again, as a run that goes on from its last step."""

from itertools import dropwhile

from perdure.control import progress
from perdure.domain.base import now
from perdure.domain.errors import Conflict
from perdure.domain.ids import derived_id
from perdure.domain.runs.messages import RETRY_NOTICE, Message, Reasoning, Role, ToolCall
from perdure.domain.runs.protocol import ConversationRef
from perdure.domain.runs.reports import Asker, Listener, ReplyTo
from perdure.domain.runs.requesters import Audience, Requester
from perdure.domain.runs.runs import Run, RunKind, RunStatus
from perdure.domain.runs.submissions import OF_THE_TURN, Submission
from perdure.memory.context import prompt_texts
from perdure.memory.context.rendering import notice
from perdure.store.agents import keys
from perdure.store.db.database import Connection
from perdure.store.runs import closing, conversations, inbox, messages, runs, steps, turns
from perdure.store.runs.run_lifecycle import LockedRun

_CAN_BE_RETRIED = (RunStatus.FAILED, RunStatus.CANCELLED)
_SHOWN_AGAIN = 40  # Of the messages of a turn that has left the window.


async def retry(
    conn: Connection, failed: Run, given: Requester | None, *, limit: int, max_steps: int | None = None
) -> Run:
    """Returns the run that goes on. If there is one already, it returns that, unless it has failed too."""
    await conversations.get(conn, failed.conversation_id, lock=True)
    failed = await runs.get(conn, failed.tenant_id, failed.served_by)
    if first := await inbox.with_key(conn, failed.conversation_id, runs.RETRY_KEY + failed.id):
        latest = (await turns.of_run(conn, failed.id)).latest(failed.id)
        if latest.status in _CAN_BE_RETRIED:
            raise Conflict(f"{failed.id} has been retried, and {latest.id} is {latest.status} too. Retry that one.")
        return first
    requester = await requester_for(conn, failed, given)
    assert failed.plan
    earlier = {
        "earlier_runs": failed.chain,
        "closed_runs": len(failed.chain),
        "earlier_steps": await steps.count_replies(conn, failed.chain),
    }
    unwatched = {"background": True, "stream_steps": False, "stream_tokens": False}
    again = Submission(
        **failed.model_dump(include=OF_THE_TURN),
        to=ConversationRef(agent_id=failed.agent_id, conversation_id=failed.conversation_id),
        plan=failed.plan.but(**earlier, is_shared=False),
        options=failed.options.but(**unwatched, retry_of=failed.id, max_steps=max_steps or failed.options.max_steps),
        requester=requester,
        listeners=[_if_still_listening(each) for each in failed.listeners if not isinstance(each, Asker)],
        idempotency_key=runs.RETRY_KEY + failed.id,
    )
    await runs.change(conn, failed.id, requester=None)
    return await inbox.submit(conn, again, limit=limit)


def _if_still_listening(listener: Listener) -> Listener:
    return listener.but(may_be_gone=True) if isinstance(listener, ReplyTo) else listener


async def requester_for(conn: Connection, failed: Run, given: Requester | None) -> Requester | None:
    """Who a retry would act for. Raises Conflict, with the reason, if there can be none."""
    if failed.status not in _CAN_BE_RETRIED:
        raise Conflict(f"Only a failed or cancelled run can be retried, and {failed.id} is {failed.status}.")
    if failed.kind is not RunKind.TURN or failed.options.is_task or failed.options.reflection:
        raise Conflict(f"{failed.id} is a task, an aside or upkeep, and cannot be retried by itself.")
    if any(
        run.options.regenerates and run.created_at > failed.created_at and (run.started_at or not run.status.finished)
        for run in await turns.runs_of(conn, [failed.id])
    ):
        raise Conflict(f"{failed.id} has been regenerated.")
    said = await messages.inputs_of(conn, failed.chain)
    if not ((failed.started_at or failed.options.retry_of) and said):
        raise Conflict(f"{failed.id} ended before it began, so its message was not kept. Send it again.")
    if any(message.is_erased for message in said):
        raise Conflict(f"The message of {failed.id} has been erased.")
    kept, closed = failed.requester, said[-1].closing
    if kept is None:
        if closed and closed.caller != failed.caller and not given:
            raise Conflict(f"The `context` and `secrets` of {failed.id} were not kept. Give them again.")
        return given
    if given and given.context not in (None, kept.context):
        raise Conflict(f"A retry has the `context` of {failed.id}, and cannot be given another.")
    renewed = kept.renewed_by(given or await _of_its_key(conn, failed))
    if renewed.secrets_digest and not renewed.sealed_secrets:
        raise Conflict(f"The `secrets` of {failed.id} are gone. Give them again.")
    return renewed


async def _of_its_key(conn: Connection, failed: Run) -> Requester | None:
    """A talk key holds the secrets of its turns for as long as it lasts."""
    allowance = failed.options.allowance
    key = await keys.with_id(conn, allowance.key_id) if allowance and not failed.origin_id else None
    is_valid = key and (key.expires_at is None or key.expires_at > now())
    return key.requester if key and is_valid else None


async def begin(locked: LockedRun) -> None:
    """Tells the model of a retry that has just started, and has none of the old replies end it again."""
    await progress.fold(locked)
    state = locked.plan.start_state
    if stood := locked.plan.progress:
        state = locked.plan.flow.state(stood.state_name).name if locked.plan.flow else None
        afresh = stood.but(state_name=state, flaw=None, wrong_formats=0, replies_without_calls=0)
        await locked.change_run(plan=locked.plan.but(progress=afresh))
    told = notice(prompt_texts.RETRY.format(calls=await closing.calls_in_words(locked.conn, locked.run)))
    copies = [_copy(message, locked.run.id) for message in await _to_show_again(locked)]
    await locked.append([*copies, told.but(name=RETRY_NOTICE)], state=state)


async def _to_show_again(locked: LockedRun) -> list[Message]:
    """Unless the conversation ends with the request: what was asked and, if they have left, its last steps."""
    window, found = locked.conversation.window, await messages.inputs_of(locked.conn, locked.run_ids)
    asked = [message for message in found if not message.closing]
    if found and window.holds(found[-1].position):
        return [] if found[-1].position == locked.conversation.next_position - 1 else asked
    written = [message for run_id in locked.run_ids for message in await messages.of_run(locked.conn, run_id)]
    in_steps = [m for m in written if m.role in (Role.ASSISTANT, Role.TOOL) and not m.copy_of][-_SHOWN_AGAIN:]
    return [*asked, *dropwhile(lambda message: message.role is Role.TOOL, in_steps)]


def _copy(message: Message, run_id: str) -> Message:
    """Recall and the customer are shown only the original. Signatures hold only where they were made."""
    unthinking = (part for part in message.parts if not isinstance(part, Reasoning))
    parts = [part.but(opaque=None) if isinstance(part, ToolCall) else part for part in unthinking]
    return message.but(
        id=derived_id("message", run_id, message.id),
        parts=parts,
        reasoning_tokens=0,
        step_id=message.step_id and derived_id("step", run_id, message.step_id),
        copy_of=message.id,
        audience=Audience.INTERNAL,
    )
