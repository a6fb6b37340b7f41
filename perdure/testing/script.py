"""What a scripted model is asked, and what it is told to answer."""

import json
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from perdure.domain.base import Json


@dataclass(frozen=True)
class Call:
    """A step in which the model calls one tool."""

    name: str
    arguments: Json | str = field(default_factory=dict)  # A string is sent as it is, broken or not.
    id: str | None = None

    @property
    def arguments_text(self) -> str:
        return self.arguments if isinstance(self.arguments, str) else json.dumps(self.arguments)


@dataclass(frozen=True)
class Answer:
    """A step with any mix of text, calls and reasoning, which can also stall or break off."""

    text: str = ""
    calls: Sequence[Call] = ()
    reasoning: str | None = None  # Signed, where the API signs it. "" is a signature with no text.
    wait: float | threading.Event = 0  # Silence before the first byte: seconds, or until the event is set.
    stall: float | threading.Event = 0  # The same, half way through.
    drop: bool = False  # Break the connection half way through.
    cut_off: bool = False  # Report that the output limit was reached.
    prompt_tokens: int | None = None  # Report this instead of the real count.
    events: Iterable[Json] | None = None  # Stream exactly these instead. An iterator may go on for ever.


@dataclass(frozen=True)
class Fault:
    """A step in which the provider answers with an HTTP error."""

    status: int
    message: str = "Scripted fault."
    code: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Turn:
    """One message of a request, whichever API it came through."""

    role: Literal["user", "assistant", "tool"]
    text: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str | None = None  # The call that a tool's result answers.
    images: tuple[str, ...] = ()
    reasoning: tuple[str, ...] = ()
    pdfs: tuple[str, ...] = ()  # As data URLs.


@dataclass(frozen=True)
class ModelRequest:
    """What the model was sent, in one form for every API."""

    system: str
    turns: list[Turn]
    tools: list[str]
    body: Json  # As it was sent.
    provider: str = ""  # Whose rules it was held to.
    headers: Mapping[str, str] = field(default_factory=dict)

    @property
    def last(self) -> Turn:
        return self.turns[-1]

    @property
    def text(self) -> str:
        """Everything that the model could read, but for tools' schemas."""
        said = ("\n".join([turn.text, *(call.arguments_text for call in turn.calls)]) for turn in self.turns)
        return "\n".join([self.system, *said])

    @property
    def is_summary(self) -> bool:
        return not self.tools and len(self.turns) == 1 and self.last.text.endswith("Write the summary.")


Reply = str | Call | Answer | Fault
Step = Reply | Callable[[ModelRequest], Reply]


class Script:
    """One model's answers, in order. Give an agent its `handle`."""

    def __init__(
        self,
        handle: str,
        steps: Sequence[Step],
        otherwise: Step,
        summary: Step,
        window: int | None,
        like: str | None = None,
    ) -> None:
        self.handle = handle
        self.like = like or handle.partition("/")[0]  # The provider whose rules it enforces.
        self.otherwise = otherwise  # Once the steps have run out.
        self.summary = summary  # For requests to summarize, which use up no step.
        self.window = window  # A longer request is refused as a real provider would refuse it.
        self.requests: list[ModelRequest] = []
        self.refusals: list[str] = []  # Why requests were malformed. A healthy test leaves this empty.
        self._steps = deque(steps)
        self._asked = threading.Condition()

    def add(self, *steps: Step) -> None:
        self._steps.extend(steps)

    def wait_for_requests(self, count: int, timeout: float = 60) -> None:
        with self._asked:
            if not self._asked.wait_for(lambda: len(self.requests) >= count, timeout):
                raise TimeoutError(f"{self.handle} got {len(self.requests)} requests, not {count}")

    def _answer(self, request: ModelRequest) -> Answer | Fault:
        with self._asked:
            self.requests.append(request)
            self._asked.notify_all()
            step: Any = self.summary if request.is_summary else self._steps.popleft() if self._steps else self.otherwise
        reply: Reply = step(request) if callable(step) else step
        if isinstance(reply, str):
            return Answer(reply)
        return Answer(calls=[reply]) if isinstance(reply, Call) else reply
