"""Agents with all that they know, apart from any database: what is exported, imported and forked."""

from collections.abc import Sequence
from typing import Annotated, TypeVar

from pydantic import Field, WrapValidator

from perdure.domain.agents import Agent
from perdure.domain.base import Record
from perdure.domain.memory.blocks import Block, Revision
from perdure.domain.memory.facts import FactClaim
from perdure.domain.memory.files import File, OpenFile
from perdure.domain.memory.passages import Archive, Passage
from perdure.domain.memory.skills import SkillFiles
from perdure.domain.runs.conversations import Conversation
from perdure.domain.runs.messages import Message
from perdure.domain.runs.schedules import Schedule
from perdure.domain.tools.tools import Tool

T = TypeVar("T")


class LongList(Sequence[T]):
    """Records that were checked as they were added, and may be too many to hold in memory."""


Many = Annotated[
    Sequence[T], WrapValidator(lambda items, check: items if isinstance(items, LongList) else check(items))
]


class BlockCopy(Record):
    """A block with its revisions."""

    block: Block
    revisions: Many[Revision] = Field(default_factory=list)


class FileCopy(Record):
    """A file with its text."""

    file: File
    pages: list[str]


class ArchiveCopy(Record):
    """An archive or a folder, with what is in it."""

    archive: Archive
    embedding: str
    passages: Many[Passage] = Field(default_factory=list)
    files: list[FileCopy] = Field(default_factory=list)


class ConversationCopy(Record):
    """A conversation with its messages."""

    conversation: Conversation
    messages: Many[Message]  # With their positions, and without the one that stands for the instructions.
    read_until: int | None = None  # By the sleep-time agent.


class AgentCopy(Record):
    """An agent with all that belongs to it alone."""

    agent: Agent
    conversations: list[ConversationCopy]  # The main one first.
    blocks: dict[str, bool]  # By id: whether it is read-only for this agent alone.
    tools: dict[str, bool | None]  # By name: whether it needs approval, if this agent differs from the tool's default.
    archive_ids: list[str] = Field(default_factory=list)
    claims: list[FactClaim] = Field(default_factory=list)
    many_valued: list[str] = Field(default_factory=list)
    single_valued: list[str] = Field(default_factory=list)
    kept_gates: list[str] = Field(default_factory=list)  # The tools that need approval if it gets them again.
    schedules: list[Schedule] = Field(default_factory=list)
    open_files: list[OpenFile] = Field(default_factory=list)
    secret_names: list[str] = Field(default_factory=list)
    skills: list[SkillFiles] = Field(default_factory=list)  # As they are now. It gets copies of its own.


class Bundle(Record):
    """Agents and what they use, as plain records that can be stored anywhere."""

    agents: list[AgentCopy]
    blocks: list[BlockCopy]
    archives: list[ArchiveCopy]
    tools: list[Tool]
