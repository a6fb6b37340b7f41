"""Joins previews and stored messages into one stream in which no text comes twice."""

from collections.abc import Sequence
from dataclasses import replace

from perdure.api.messages.shapes import LettaMessage, View, show, show_strands, strands
from perdure.domain.runs.messages import Delta, Message, Part, Preview, Reasoning, Role, Text, ToolCall


class TokenStream:
    def __init__(self, run_id: str, view: View) -> None:
        self._run_id, self.view = run_id, view
        self._draft: Message | None = None
        self._pieces: dict[int, Delta] = {}
        self._sent: dict[tuple[str, str | None], str] = {}
        self._stored: set[str] = set()

    def previewed(self, preview: Preview) -> list[LettaMessage]:
        if preview.message_id in self._stored:
            return []
        if self._draft is None or self._draft.id != preview.message_id:
            self._pieces, self._sent = {}, {}
            known = {"run_id": self._run_id, "step_id": preview.step_id, "monologue": preview.monologue}
            self._draft = Message.model_validate(
                {"id": preview.message_id, "role": Role.ASSISTANT, "parts": [], **known}
            )
        shown = []
        for delta in preview.deltas:
            so_far = self._pieces[delta.part].text if delta.part in self._pieces else ""
            if delta.offset == len(so_far):  # After a gap, the rest comes with the stored message.
                self._pieces[delta.part] = delta.but(text=so_far + delta.text)
                parts = [_part(piece) for piece in self._pieces.values() if piece.text.strip()]
                shown += self._growth(self._draft.but(parts=parts), partial=True)
        return shown

    def stored(self, group: Sequence[Message]) -> list[LettaMessage]:
        self._stored.add(group[0].id)
        if self._draft and self._draft.id == group[0].id:
            return self._growth(group[0], partial=False)
        return show(group, self.view)

    def is_stored(self, message_id: str) -> bool:
        return message_id in self._stored

    def _growth(self, message: Message, *, partial: bool) -> list[LettaMessage]:
        shown, numbered = [], list(enumerate(strands(message, self.view, partial=partial)))
        for index, strand in (item for item in numbered if item[1].kind != "request"):
            sent = self._sent.get(strand.key, "")
            if len(strand.text) > len(sent) and strand.text.startswith(sent):
                self._sent[strand.key] = strand.text
                shown += show_strands(message, [(index, replace(strand, text=strand.text[len(sent) :]))], earlier=sent)
        shown += show_strands(message, [item for item in numbered if item[1].kind == "request"])
        return [item for item in shown if self.view.wants(item.message_type)]


def _part(piece: Delta) -> Part:
    if piece.kind == "call":
        return ToolCall(id=piece.call_id, name=piece.tool, arguments=piece.text)
    return Text(text=piece.text) if piece.kind == "text" else Reasoning(text=piece.text)
