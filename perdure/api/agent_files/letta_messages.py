"""Messages as Letta stores them, made into a history that every provider takes."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any
from uuid import uuid4

from pydantic import ValidationError

from perdure.api.agent_files.format import StoredAgent, StoredCall, StoredMessage, StoredReturn
from perdure.api.messages.inputs import ImageSource
from perdure.domain.base import now
from perdure.domain.dates import in_zone
from perdure.domain.ids import new_id
from perdure.domain.memory.bundles import ConversationCopy
from perdure.domain.runs.conversations import Conversation, Window
from perdure.domain.runs.messages import Image, Message, Part, Reasoning, Role, Text, ToolCall
from perdure.domain.text import parse_json, to_json_text
from perdure.domain.tools.tools import SEND_MESSAGE
from perdure.memory.recall import imports_id
from perdure.store.runs.run_lifecycle import result_message

_EVENTS = ("heartbeat", "login", "system_alert", "system_message")
_PROMPT_CHARS = 200
_NO_RESULT = StoredReturn(status="error", func_response="The agent file has no result for this call.")


def conversations_of(
    agent: StoredAgent, heartbeats: bool, notes: list[str], taken_ids: set[str]
) -> list[ConversationCopy]:
    """The main conversation, with what was out of context first. Compiled prompts are dropped.

    What is out of context and yet newer than its start was said in further conversations, and is kept apart.
    """
    stored = agent.messages[1:] if agent.messages and agent.messages[0].role == "system" else agent.messages
    reader = _Reader(heartbeats, ids=taken_ids)
    groups = [*reader.groups(stored)]
    places = {message_id: place for place, message_id in enumerate(agent.in_context_message_ids or [])}
    in_view = [group for old_id, group in groups if agent.in_context_message_ids is None] or [
        group for _, group in sorted((each for each in groups if each[0] in places), key=lambda each: places[each[0]])
    ]
    shown, start = {group[0].id for group in in_view}, min((group[0].created_at for group in in_view), default=now())
    hidden = [group for _, group in groups if group[0].id not in shown and not _is_prompt(group[0], agent)]
    past = [message for group in hidden if group[0].created_at <= start for message in group]
    further = [message for group in hidden if group[0].created_at > start for message in group]
    notes += [f"{agent.name}: {change} ({count})." for change, count in reader.changes.items()]

    def copy(unseen: list[Message], seen: list[Message], **fields: Any) -> ConversationCopy:
        conversation = Conversation(tenant_id="", agent_id=agent.id, window=Window(start=len(unseen) + 1), **fields)
        numbered = [message.but(position=number) for number, message in enumerate([*unseen, *seen], 1)]
        return ConversationCopy(conversation=conversation, messages=numbered)

    main = copy(past, [message for group in in_view for message in group], id=agent.id)
    return [main, copy(further, [], id=imports_id(agent.id), title="Imported", hidden=True)] if further else [main]


def _is_prompt(message: Message, agent: StoredAgent) -> bool:
    """Each of Letta's conversations opens with the agent's instructions, and its memory of the time."""
    opening = str(agent.rest.get("system") or "").partition("{CORE_MEMORY}")[0].strip()[:_PROMPT_CHARS]
    return message.role is Role.SYSTEM and bool(opening) and message.text.lstrip().startswith(opening)


def _object_in(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if text.lstrip().startswith("{"):
            return dict(parse_json(text))
    return {}


def _as_text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in value):
        return "\n".join(part["text"] for part in value)
    return value if isinstance(value, str) else "None" if value is None else to_json_text(value)


@dataclass
class _Reader:
    heartbeats: bool
    changes: Counter[str] = field(default_factory=Counter)
    ids: set[str] = field(default_factory=set)
    moment: datetime = field(default_factory=now)

    def groups(self, stored: Sequence[StoredMessage]) -> Iterator[tuple[str, list[Message]]]:
        """Each message with its id in the file. A reply comes with the results of its calls, wherever they stood."""
        results: defaultdict[str, deque[tuple[int, StoredMessage, StoredReturn]]] = defaultdict(deque)
        for place, each in enumerate(stored):
            for returned in _returns(each) if each.role == "tool" else ():
                results[returned.tool_call_id].append((place, each, returned))
        orphans = []
        for place, each in enumerate(stored):
            if each.role == "tool" or not (message := self._message(each)):
                continue
            group = [message]
            for index, call in enumerate(each.tool_calls if message.calls else ()):
                while results[call.id] and results[call.id][0][0] < place:
                    orphans.append(results[call.id].popleft())
                group.append(self._result(message, index, results[call.id].popleft()[1:] if results[call.id] else None))
            yield each.id, group
        for _, holder, returned in (*orphans, *(each for left in results.values() for each in left)):
            self.changes["results with no call were kept as notices"] += 1
            yield (
                holder.id,
                [Message(role=Role.NOTICE, parts=[Text(text=_as_text(returned.func_response))], **self._own(holder))],
            )

    def _own(self, stored: StoredMessage) -> dict[str, Any]:
        message_id = stored.id if stored.id and stored.id not in self.ids else new_id("message")
        self.ids.add(message_id)
        self.moment = in_zone(stored.created_at, "UTC") if stored.created_at else self.moment
        return {"id": message_id, "created_at": self.moment}

    def _message(self, stored: StoredMessage) -> Message | None:
        parts = [*self._parts(stored)]
        said = [part for part in parts if isinstance(part, Text)]
        if stored.role in ("assistant", "approval") and (said or stored.tool_calls):
            calls = [self._call(call) for call in stored.tool_calls]
            thinks = bool(calls) and (self.heartbeats or any(call.name == SEND_MESSAGE for call in calls))
            parts = [*(part for part in parts if not isinstance(part, Image)), *calls]
            return Message(
                role=Role.ASSISTANT,
                parts=parts,
                step_id=new_id("step"),
                monologue=thinks,
                name=stored.name,
                **self._own(stored),
            )
        parts = [
            part for part in parts if isinstance(part, Text) or (isinstance(part, Image) and stored.role == "user")
        ]
        if not parts:
            self.changes[
                "answers to approvals were left out" if stored.role == "approval" else "empty messages were left out"
            ] += 1
            return None
        role = {"user": Role.USER, "system": Role.SYSTEM}.get(stored.role.lower(), Role.NOTICE)
        if role is Role.NOTICE and stored.role != "summary":
            self.changes[f"messages with the role {stored.role[:50]!r} were kept as notices"] += 1
        packed = _object_in(said[0].text) if len(parts) == len(said) == 1 else {}
        if packed.get("type") in _EVENTS:
            role, parts = Role.NOTICE, [Text(text=_as_text(packed.get("message") or packed.get("reason") or packed))]
        elif packed.get("type") == "user_message" and packed.get("message"):
            parts = [Text(text=_as_text(packed["message"]))]
        return Message(role=role, parts=parts, name=stored.name, **self._own(stored))

    def _parts(self, stored: StoredMessage) -> Iterator[Part]:
        for part in [{"text": stored.content}] if isinstance(stored.content, str) else stored.content:
            kind = part.get("type", "text")
            if kind == "text":
                yield from [Text(text=text)] if (text := str(part.get("text") or "")).strip() else []
            elif kind == "image":
                yield self._image(part.get("source"))
            elif isinstance(thought := part.get("reasoning"), str) and thought:
                yield Reasoning(text=thought)
            else:
                self.changes["hidden reasoning and other parts with no text were left out"] += 1

    def _image(self, source: Any) -> Image | Text:
        with suppress(ValidationError, AttributeError):
            return ImageSource(**{name: source.get(name) for name in ("url", "media_type", "data")}).image()
        self.changes["images that the file does not hold were left out"] += 1
        return Text(text="[An image was left out.]")

    def _call(self, call: StoredCall) -> ToolCall:
        usable = re.fullmatch(r"[A-Za-z0-9_-]{1,40}", call.id) and call.id not in self.ids
        self.ids.add(call_id := call.id if usable else f"call_{uuid4().hex[:24]}")
        written = _as_text(call.function.arguments)
        arguments = _object_in(written)
        unparsed = None if arguments or written.strip() in ("", "{}") else written
        name = re.sub(r"[^A-Za-z0-9_-]", "_", call.function.name)[:64] or "unnamed"
        return ToolCall(id=call_id, name=name, arguments=to_json_text(arguments), unparsed=unparsed)

    def _result(self, reply: Message, index: int, found: tuple[StoredMessage, StoredReturn] | None) -> Message:
        if not found:
            self.changes["calls with no result were given one that says so"] += 1
        holder, returned = found or (StoredMessage(role="tool"), _NO_RESULT)
        text, ok = _as_text(returned.func_response), returned.status != "error"
        if (packed := _object_in(text)).get("status") in ("OK", "Failed") and "message" in packed:
            text, ok = _as_text(packed["message"]), packed["status"] == "OK"
        return result_message(reply, index, text=text, ok=ok, stdout=returned.stdout, stderr=returned.stderr).but(
            **self._own(holder)
        )


def _returns(stored: StoredMessage) -> list[StoredReturn]:
    """Reads a message's tool results. Older files have the text in `content`, and the call's id on the message."""
    whole = {"tool_call_id": stored.tool_call_id, "func_response": stored.content}
    return [
        StoredReturn(**{**whole, **each.model_dump(exclude_unset=True)})
        for each in stored.tool_returns or [StoredReturn()]
    ]
