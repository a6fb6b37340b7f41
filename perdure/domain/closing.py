"""The notice that closes a request which was never finished."""

from collections import Counter
from collections.abc import Iterable

from perdure.domain.messages import Closing, Message, Role, Text
from perdure.domain.stop_reasons import StopReason

_ENDINGS = {StopReason.CANCELLED: "was cancelled", StopReason.MAX_STEPS: "ran out of steps"}
_MOST_TOOLS = 20
_CHARS_IN_A_TOKEN = 3


def notice(closing: Closing, reason: StopReason, tools_run: Iterable[str]) -> Message:
    """Names tools and never their arguments, since other callers' turns are shown it too."""
    counts = Counter(tools_run).most_common(_MOST_TOOLS)
    listed = ", ".join(tool if count == 1 else f"{tool} ({count} times)" for tool, count in counts)
    calls = f"These of its calls have already run: {listed}." if listed else "None of its calls ran."
    text = (
        f"That request {_ENDINGS.get(reason, 'failed')}, and is closed. {calls} "
        "Do not carry it out or go on with it, unless a later message asks you to."
    )
    return Message(
        role=Role.NOTICE, parts=[Text(text=text)], tokens=20 + len(text) // _CHARS_IN_A_TOKEN, closing=closing
    )
