"""The notice that closes a request which was never finished, so that no later turn takes it up."""

from collections import Counter

from perdure.domain.runs.approvals import Approval
from perdure.domain.runs.calls import WAS_MADE
from perdure.domain.runs.conversations import Conversation
from perdure.domain.runs.messages import Closing, Message, Role, Text
from perdure.domain.runs.runs import Run
from perdure.domain.runs.stop_reasons import StopReason
from perdure.domain.runs.waits import LateCall
from perdure.store.db.database import Connection
from perdure.store.runs import deferred_calls, inner_calls, messages, steps, waits

_ENDINGS = {StopReason.CANCELLED: "was cancelled", StopReason.MAX_STEPS: "ran out of steps", None: "goes on elsewhere"}
_MOST_TOOLS = 20
_FRAME_TOKENS = 45  # With the apology that a prompt shows after it.
_CHARS_IN_A_TOKEN = 3


async def notice(conn: Connection, run: Run, conversation: Conversation, reason: StopReason | None) -> Message:
    """With no reason, it is for a fork of a turn in progress.

    Names tools and never their arguments, since other callers' turns are shown it too.
    """
    calls = await calls_in_words(conn, run)
    text = (
        f"That request {_ENDINGS.get(reason, 'failed')}, and is closed. {calls} "
        "Do not carry it out or go on with it, unless a later message asks you to."
    )
    first = (
        await messages.first_position(conn, run.chain[run.plan.closed_runs if run.plan else 0 :])
        or conversation.next_position
    )
    return Message(
        role=Role.NOTICE,
        parts=[Text(text=text)],
        tokens=_FRAME_TOKENS + len(text) // _CHARS_IN_A_TOKEN,
        closing=Closing(first=first, caller=run.caller),
    )


async def left_behind(conn: Connection, conversation_id: str, last: int) -> Message | None:
    """For a copy up to the position `last`, in which the model would wait for results that go to the original."""
    here = {"conversation_id": conversation_id}
    calls = [(late.message_id, late.key) for late in await waits.find(conn, LateCall, waits.IS_LATE, **here)]
    asked = await waits.find(conn, Approval, waits.IS_APPROVAL, **here)
    calls += [(each.message_id, each.tool) for each in asked if each.is_open]
    replies = await messages.with_ids(conn, [message_id for message_id, _ in calls])
    copied = {reply.id for reply in replies if reply.position <= last}
    if not (tools := [tool for message_id, tool in calls if message_id in copied]):
        return None
    text = (
        f"This is a copy of the conversation, and no result will come here for your open calls to {_listed(tools)}. "
        "They may still take effect, so do not make them again unasked."
    )
    return Message(role=Role.NOTICE, parts=[Text(text=text)], tokens=_FRAME_TOKENS + len(text) // _CHARS_IN_A_TOKEN)


def _listed(tools: list[str]) -> str:
    counts = Counter(tools).most_common(_MOST_TOOLS)
    return ", ".join(tool if count == 1 else f"{tool} ({count} times)" for tool, count in counts)


async def calls_in_words(conn: Connection, run: Run) -> str:
    listed = _listed(await _tools_run(conn, run))
    return f"These of its calls have already run: {listed}." if listed else "None of its calls ran."


async def _tools_run(conn: Connection, run: Run) -> list[str]:
    """One for each call that has run, or has begun to."""
    calls = await steps.calls_of(conn, run.chain)
    if deferred := await deferred_calls.of_verdict(conn, run):
        calls.append(deferred)
    made = [each.call for each in calls if each.started_by or each.call.outcome in WAS_MADE]
    in_scripts = await inner_calls.tools_run(conn, run.chain) if any(call.script for call in made) else []
    return [*(call.tool for call in made if call.tool), *in_scripts]
