"""The notice that closes a request which was never finished, so that no later turn takes it up."""

from collections import Counter

from perdure.domain.runs.calls import Outcome
from perdure.domain.runs.conversations import Conversation
from perdure.domain.runs.messages import Closing, Message, Role, Text
from perdure.domain.runs.runs import Run
from perdure.domain.runs.stop_reasons import StopReason
from perdure.store.db.database import Connection
from perdure.store.runs import deferred_calls, inner_calls, messages, steps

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


async def calls_in_words(conn: Connection, run: Run) -> str:
    counts = Counter(await _tools_run(conn, run)).most_common(_MOST_TOOLS)
    listed = ", ".join(tool if count == 1 else f"{tool} ({count} times)" for tool, count in counts)
    return f"These of its calls have already run: {listed}." if listed else "None of its calls ran."


async def _tools_run(conn: Connection, run: Run) -> list[str]:
    """One for each call that has run, or has begun to."""
    calls = [call for reply in await steps.replies(conn, run.chain) for call in reply.calls]
    begun = [each.call for each in await steps.open_calls(conn, run.chain) if each.started_by]
    if deferred := await deferred_calls.of_verdict(conn, run):
        calls.append(deferred.call)
        if deferred.started_by and not deferred.call.outcome:
            begun.append(deferred.call)
    ended = [call for call in calls if call.outcome in (Outcome.SUCCESS, Outcome.ERROR, Outcome.SET_ASIDE)]
    in_scripts = await inner_calls.tools_run(conn, run.chain) if any(call.script for call in calls) else []
    return [*(call.tool for call in (*ended, *begun) if call.tool), *in_scripts]
