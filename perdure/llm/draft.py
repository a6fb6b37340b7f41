"""Collects a streamed reply into parts that every provider will accept back."""

import json
import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal
from uuid import uuid4

from perdure.domain.base import Json
from perdure.domain.runs.messages import Delta, Part, Reasoning, Text, ToolCall
from perdure.domain.runs.steps import Usage
from perdure.domain.text import clean_json, clean_text, parse_json, to_json_text
from perdure.llm.faults import BrokenOff, FaultKind, ProviderFault
from perdure.llm.inline_tags import TextReader, WrittenCall

MAX_CALLS = 128
MAX_PARTS = 10_000
MAX_REPLY_CHARS = 8_000_000
_CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
_HIGH_SURROGATES = range(0xD800, 0xDC00)
_OUTPUT_LIMITS = ("length", "max_tokens", "max_output_tokens")

Kind = Literal["text", "reasoning", "call"]


@dataclass
class _Piece:
    kind: Kind
    number: int
    text: str = ""
    locked: str = ""  # Half a surrogate pair, whose other half may be in the next delta.
    call_id: str = ""
    tool: str = ""
    phase: str | None = None
    opaque: Json | None = None


@dataclass
class Draft:
    """Adapters write into it, each part under a key of their choosing."""

    taken_call_ids: set[str] = field(default_factory=set)
    on_delta: Callable[[Delta], None] | None = None
    usage: Usage = field(default_factory=Usage)
    complete: bool = False  # The provider said that it had finished.
    cut_off_by: str | None = None  # The provider's word for what ended it before the model had, such as a limit.
    fault: ProviderFault | None = None  # What spoils it. Not raised at once, since its usage is still to come.
    progress: int = 0  # Grows with whatever is written, and not with keep-alives.
    reader: TextReader | None = None  # Set for a model that writes its reasoning or its calls into its text.
    _pieces: dict[Hashable, _Piece] = field(default_factory=dict)
    _calls: int = 0

    @property
    def cut_off(self) -> bool:
        return self.cut_off_by is not None

    def __contains__(self, key: Hashable) -> bool:
        return key in self._pieces

    def is_empty(self) -> bool:
        return not self._pieces

    def has_text(self, key: Hashable) -> bool:
        return key in self._pieces and bool(self._pieces[key].text)

    def is_whole_object(self, key: Hashable) -> bool:
        piece = self._pieces.get(key)
        return bool(piece and piece.text.rstrip().endswith("}") and _call(piece, piece.text).unparsed is None)

    def write(self, key: Hashable, kind: Kind, text: str) -> None:
        piece = self._piece(key, kind)
        text, piece.locked = piece.locked + text, ""
        if text and ord(text[-1]) in _HIGH_SURROGATES:
            text, piece.locked = text[:-1], text[-1]
        self._extend(piece, clean_text(text))

    def write_content(self, text: str) -> None:
        """Writes what the server calls the reply's text, less any reasoning and calls that are written into it."""
        self.progress += len(text)
        if self.progress > MAX_REPLY_CHARS * 4:
            raise _too_long()
        for kind, piece in self.reader.read(text) if self.reader else [("text", text)]:
            if kind == "was reasoning" and (so_far := self._pieces.pop("text", None)):
                self._pieces["opening thought"], so_far.kind = so_far, "reasoning"
            elif piece:
                self.write(kind, "reasoning" if kind == "reasoning" else "text", piece)

    def open_call(self, key: Hashable, call_id: object, tool: object) -> None:
        """Keeps the provider's id if all providers would take it, and no other call in the window has it."""
        piece = self._piece(key, "call")
        usable = isinstance(call_id, str) and _CALL_ID.fullmatch(call_id) and call_id not in self.taken_call_ids
        piece.call_id = piece.call_id or (str(call_id) if usable else f"call_{uuid4().hex[:24]}")
        piece.tool = re.sub(r"[^A-Za-z0-9_-]", "_", str(tool or ""))[:64]
        self.taken_call_ids.add(piece.call_id)

    def write_arguments(self, key: Hashable, arguments: Any) -> None:
        """Adds to a call's arguments. Some local servers send an object where the protocol has JSON text."""
        if arguments is not None:
            self.write(key, "call", arguments if isinstance(arguments, str) else json.dumps(arguments))

    def annotate(self, key: Hashable, kind: Kind, *, opaque: Json | None = None, phase: str | None = None) -> None:
        piece = self._piece(key, kind)
        piece.opaque, piece.phase = opaque, phase

    def opaque(self, key: Hashable, kind: Kind) -> Json:
        """What is to go back to the provider with a part, for the caller to add to."""
        piece = self._piece(key, kind)
        piece.opaque = piece.opaque or {}
        return piece.opaque

    def unsign_last_reasoning(self) -> None:
        """Keeps reasoning that nothing follows from being sent back, which OpenAI refuses."""
        for piece in reversed(self._pieces.values()):
            if piece.kind == "call" or (piece.kind == "text" and piece.text.strip()):
                return
            piece.opaque = None

    def finish(self) -> None:
        """Writes what was held back because it might have been a tag. Call it when the stream has ended."""
        for piece in self._pieces.values():
            piece.opaque = clean_json(piece.opaque)
        for number, found in enumerate(self.reader.rest() if self.reader else ()):
            if isinstance(found, WrittenCall):
                self.open_call(("written", number), None, found.name)
                self.write_arguments(("written", number), found.arguments)
            elif found[1]:
                self.write(found[0], "reasoning" if found[0] == "reasoning" else "text", found[1])

    def parts(self) -> list[Part]:
        if self.fault:
            raise self.fault
        if not self.complete:
            said = "The provider's stream ended before the reply did."
            raise ProviderFault(FaultKind.PASSING, said) if self.is_empty() else BrokenOff(said)
        parts = list(self._finished_parts())
        if not all(isinstance(part, Reasoning) for part in parts):
            return parts
        if self.cut_off_by in _OUTPUT_LIMITS:
            raise ProviderFault(FaultKind.OUT_OF_TOKENS, "The model used up its output tokens before it replied.")
        if self.cut_off:
            raise ProviderFault(
                FaultKind.OUT_OF_TOKENS, f"The model was stopped before it replied ({self.cut_off_by})."
            )
        raise ProviderFault(FaultKind.USELESS_REPLY, "The model's reply was empty.")

    def _piece(self, key: Hashable, kind: Kind) -> _Piece:
        if key not in self._pieces:
            self._calls += kind == "call"
            if self._calls > MAX_CALLS:
                raise ProviderFault(FaultKind.USELESS_REPLY, f"The model made more than {MAX_CALLS} calls at once.")
            if len(self._pieces) >= MAX_PARTS:
                raise ProviderFault(FaultKind.USELESS_REPLY, f"The reply has more than {MAX_PARTS:,} parts.")
            self._pieces[key] = _Piece(kind, len(self._pieces))
            self.progress += 1
        return self._pieces[key]

    def _extend(self, piece: _Piece, text: str) -> None:
        if len(piece.text) > MAX_REPLY_CHARS:
            raise _too_long()
        if text and self.on_delta:
            where = {"part": piece.number, "offset": len(piece.text), "call_id": piece.call_id, "tool": piece.tool}
            self.on_delta(Delta.model_validate({"kind": piece.kind, "text": text, **where}))
        piece.text += text
        self.progress += len(text)

    def _finished_parts(self) -> Iterable[Part]:
        last = next(reversed(self._pieces.values()), None)
        for piece in self._pieces.values():
            text = piece.text + clean_text(piece.locked)
            if piece.kind == "call" and piece is last and self.cut_off and not text.strip():
                yield _call(piece, "{")  # Its arguments had yet to come, so it must not run without them.
            elif piece.kind == "call":
                yield _call(piece, text)
            elif piece.kind == "reasoning" and (text or piece.opaque):
                yield Reasoning(text=text, opaque=piece.opaque)
            elif text.strip():
                yield Text(text=text, phase=piece.phase)


def _too_long() -> ProviderFault:
    return ProviderFault(FaultKind.USELESS_REPLY, f"The reply ran past {MAX_REPLY_CHARS:,} characters.")


def _call(piece: _Piece, written: str) -> ToolCall:
    call = ToolCall(id=piece.call_id, name=piece.tool or "unnamed", arguments="{}", opaque=piece.opaque)
    if not written.strip():
        return call
    try:
        arguments = parse_json(written)
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        return call.but(unparsed=written)
    return call.but(arguments=written if _reads_as(written, arguments) else to_json_text(arguments))


def _reads_as(written: str, arguments: Json) -> bool:
    try:
        return bool(json.loads(written) == arguments)
    except ValueError:
        return False
