"""A conversation as the messages that `useChat` starts with."""

from collections.abc import Collection, Sequence
from itertools import groupby

from perdure.api.messages.shapes import LettaMessage, SystemMessage, UserMessage
from perdure.api.ui.chunks import Chunks, as_parts
from perdure.domain.base import Json
from perdure.domain.runs.runs import Run


def ui_messages(items: Sequence[LettaMessage], runs: Sequence[Run], left_out: Collection[str]) -> list[Json]:
    """Oldest first. The replies of the runs that are `left_out` come by resuming their stream."""
    first_of = {run.id: run.chain[0] for run in runs}
    queued = {run.id for run in runs if not run.started_at and not run.status.finished}
    shown, taken = list[Json](), set[str]()

    def author(item: LettaMessage) -> tuple[str, str | None]:
        return ("user", item.id) if isinstance(item, UserMessage) else ("assistant", first_of.get(item.run_id or ""))

    said = (item for item in items if not isinstance(item, SystemMessage))
    for (role, key), grouped in groupby(said, author):
        first, *rest = grouped
        if isinstance(first, UserMessage):
            metadata = {"run_id": first.run_id, "queued": first.run_id in queued}
            shown.append({"id": first.id, "role": role, "parts": _parts_of(first), "metadata": metadata})
        elif first.run_id not in left_out:
            chunks = Chunks()
            parts = as_parts([chunk for item in (first, *rest) for chunk in chunks.of(item)])
            metadata = {"run_id": [first, *rest][-1].run_id, "step_id": chunks.step_id}
            own_id = key if key and key not in taken else first.id  # A steer splits a turn.
            taken.add(own_id)
            shown += [{"id": own_id, "role": role, "parts": parts, "metadata": metadata}] if parts else []
    return shown


def _parts_of(message: UserMessage) -> list[Json]:
    content: list[Json] = (
        [{"type": "text", "text": message.content}] if isinstance(message.content, str) else message.content
    )
    parts = [part if part["type"] == "text" else _image(part["source"]) for part in content if part.get("text") != ""]
    files = [{"type": "file", "filename": f.name, "mediaType": f.media_type, "url": f.url} for f in message.files or ()]
    return [*parts, *files]


def _image(source: Json) -> Json:
    if source["type"] == "url":
        return {"type": "file", "mediaType": "image/*", "url": source["url"]}
    return {
        "type": "file",
        "mediaType": source["media_type"],
        "url": f"data:{source['media_type']};base64,{source['data']}",
    }
