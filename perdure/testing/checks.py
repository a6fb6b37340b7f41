"""What every real provider demands of a request."""

import json
import re

from perdure.testing.script import ModelRequest

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")


class Malformed(Exception):
    """A real provider would answer 400."""


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise Malformed(complaint)


def check_conversation(request: ModelRequest) -> None:
    require(request.turns and request.turns[0].role == "user", "the first message must be the user's")
    require(request.last.role != "assistant", "the conversation must not end with the assistant's message")
    require(all(map(_NAME.fullmatch, request.tools)), "a tool's name is not valid")
    require(len(set(request.tools)) == len(request.tools), "tools' names must be unique")
    require(request.tools or "tool_choice" not in request.body, "tool_choice needs tools")
    require(not re.search("[\ud800-\udfff]", request.text), "the text has an unpaired surrogate")
    seen: set[str] = set()
    unanswered: set[str] = set()
    for turn in request.turns:
        if turn.role == "tool":
            require(turn.call_id in unanswered, f"the result for {turn.call_id} follows no such call")
            unanswered.discard(turn.call_id or "")
            continue
        require(not unanswered, f"calls {sorted(unanswered)} have no results")
        require(all(url.startswith("data:application/pdf;base64,JVBER") for url in turn.pdfs), "file_data is no PDF")
        require(turn.text.strip() or turn.calls or turn.images, f"a message with the role {turn.role} is empty")
        for call in turn.calls:
            require(
                _CALL_ID.fullmatch(call.id or "") and call.id not in seen, f"call id {call.id!r} is invalid or repeated"
            )
            require(_NAME.fullmatch(call.name), f"{call.name!r} is not a valid tool name")
            require(_is_object(call.arguments_text), f"the arguments of {call.id} are not a JSON object")
            seen.add(call.id or "")
            unanswered.add(call.id or "")
    require(not unanswered, f"calls {sorted(unanswered)} have no results")


def _is_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False
