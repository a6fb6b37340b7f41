"""Gives everything in a bundle a new id, so that it can stand beside its original."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from perdure.domain.ids import derived_id, new_id
from perdure.domain.memory.bundles import AgentCopy, ArchiveCopy, BlockCopy, Bundle, ConversationCopy
from perdure.domain.memory.passages import Passage
from perdure.domain.runs.messages import Message
from perdure.memory.bundles.spool import Spool
from perdure.memory.recall import imports_id, remembered_id

Id = TypeVar("Id", str, str | None)
_KINDS = ("agent", "conv", "message", "step", "block", "archive", "source", "passage", "file", "fact", "schedule")


class _Ids:
    def __init__(self, keeps: Callable[[str], bool] | None, bundle: Bundle) -> None:
        self._salt = new_id("copy")
        self._kept = {old for kind, old in _held(bundle) if old.startswith(f"{kind}-") and keeps(old)} if keeps else ()
        self._known: dict[str, str] = {}
        for agent_id in (copy.agent.id for copy in bundle.agents):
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


def _held(bundle: Bundle) -> Iterator[tuple[str, str]]:
    """The ids that may be kept, by kind: those of rows that it stores, since a key then refuses someone else's."""
    for copy in bundle.agents:
        yield "agent", copy.agent.id
        yield from (("fact", claim.id) for claim in copy.claims)
        yield from (("schedule", schedule.id) for schedule in copy.schedules)
        yield from (("message", message.id) for each in copy.conversations for message in each.messages)
        yield from (("file", view.file_id) for view in copy.open_files)
    yield from (("block", each.block.id) for each in bundle.blocks)
    for each in bundle.archives:
        yield each.archive.kind.id_prefix, each.archive.id
        yield from (("passage", passage.id) for passage in each.passages)
        yield from (("file", stored.file.id) for stored in each.files)


def renumbered(bundle: Bundle, keeps: Callable[[str], bool] | None = None) -> Bundle:
    """It passes over every record, so call it in a thread."""
    new = _Ids(keeps, bundle)
    archive_ids = {each.archive.id: new(each.archive.id, each.archive.kind.id_prefix) for each in bundle.archives}
    return bundle.but(
        agents=[
            _agent(each, new).but(archive_ids=[archive_ids.get(old, old) for old in each.archive_ids])
            for each in bundle.agents
        ],
        blocks=[_block(each, new) for each in bundle.blocks],
        archives=[_archive(each, archive_ids[each.archive.id], new) for each in bundle.archives],
    )


def _agent(copy: AgentCopy, new: _Ids) -> AgentCopy:
    old, agent_id = copy.agent, new(copy.agent.id, "agent")
    sleeptime = old.sleeptime and old.sleeptime.but(helper_id=new(old.sleeptime.helper_id, "agent"))
    return copy.but(
        agent=old.but(id=agent_id, serves_id=new(old.serves_id, "agent"), sleeptime=sleeptime),
        conversations=[_conversation(each, new) for each in copy.conversations],
        blocks={new(block_id, "block"): restricted for block_id, restricted in copy.blocks.items()},
        claims=[
            claim.but(id=new(claim.id, "fact"), message_id=new(claim.message_id, "message")) for claim in copy.claims
        ],
        schedules=[
            s.but(id=new(s.id, "schedule"), conversation_id=new(s.conversation_id, "conv")) for s in copy.schedules
        ],
        open_files=[view.but(file_id=new(view.file_id, "file")) for view in copy.open_files],
    )


def _conversation(copy: ConversationCopy, new: _Ids) -> ConversationCopy:
    old = copy.conversation
    messages = (
        m.but(
            id=new(m.id, "message"),
            step_id=new(m.step_id, "step"),
            copy_of=new(m.copy_of, "message"),
            cites=[*map(new, m.cites)],
        )
        for m in copy.messages
    )
    changes = {"id": new(old.id, "conv"), "summary_id": new(old.summary_id, "message")}
    return copy.but(conversation=old.model_copy(update=changes), messages=Spool(Message, messages))


def _block(copy: BlockCopy, new: _Ids) -> BlockCopy:
    return copy.but(block=copy.block.but(id=new(copy.block.id, "block")))


def _archive(copy: ArchiveCopy, archive_id: str, new: _Ids) -> ArchiveCopy:
    return copy.but(
        archive=copy.archive.but(id=archive_id),
        passages=Spool(Passage, (passage.but(id=new(passage.id, "passage")) for passage in copy.passages)),
        files=[each.but(file=each.file.but(id=new(each.file.id, "file"))) for each in copy.files],
    )
