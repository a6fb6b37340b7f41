"""New ids for a copy."""

from collections.abc import Collection, Iterable
from typing import TypeVar

from perdure.domain.ids import derived_id, new_id
from perdure.memory.recall import imports_id, remembered_id

Id = TypeVar("Id", str, str | None)
_KINDS = ("agent", "conv", "message", "step", "block", "archive", "source", "passage", "file", "fact", "schedule")


class NewIds:
    """Gives the same new id for the same old one, and leaves those that are `kept`."""

    def __init__(self, agent_ids: Iterable[str], kept: Collection[str]) -> None:
        self._salt = new_id("copy")
        self._kept = kept
        self._known: dict[str, str] = {}
        for agent_id in agent_ids:
            self._known[agent_id] = self(agent_id, "agent")
            for shelf_id in (imports_id, remembered_id):
                self._known[shelf_id(agent_id)] = shelf_id(self._known[agent_id])

    def __call__(self, old: Id, kind: str | None = None) -> Id:
        """The new id for an old one. With no `kind`, it keeps the one that it has."""
        if old is None:
            return old
        prefix = old.partition("-")[0]
        kind = kind or (prefix if prefix in _KINDS else "message")
        if kind == "conv" and old in self._known:
            return self._known[old]
        return old if prefix == kind and old in self._kept else derived_id(kind, self._salt, old)
