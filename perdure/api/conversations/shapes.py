"""Letta's shapes for conversations."""

from datetime import datetime
from typing import Annotated, Literal

from fastapi import Path
from pydantic import BaseModel, Field

from perdure.api.messages.inputs import StreamableRequest
from perdure.api.messages.shapes import View
from perdure.api.server.model_shapes import CompactionInput, ContextWindow, Handle, ModelSettingsInput, show_settings
from perdure.api.shapes import Input, LongPageQuery, PageQuery, Period
from perdure.domain.base import Json
from perdure.domain.ids import id_pattern
from perdure.domain.runs.conversations import Conversation
from perdure.store.runs.conversations import ConversationFilter, ConversationOrder

ConversationId = Annotated[str, Path(pattern=id_pattern("conv"))]
AnyConversationId = Annotated[
    str,
    Path(
        pattern=f"^default$|{id_pattern('(conv|agent)')}",
        description="For an agent's main conversation: its id, or `default` together with `agent_id`.",
    ),
]


class ConversationFields(Input):
    summary: str | None = Field(None, max_length=10_000, description="A title, for people. The model never sees it.")
    description: str | None = Field(None, max_length=10_000)
    model: Handle | None = None
    model_settings: ModelSettingsInput | None = None
    context_window_limit: ContextWindow | None = None


class ConversationCreate(ConversationFields):
    hidden: bool = False


class ConversationUpdate(ConversationFields):
    unsupported = ("last_message_at",)

    archived: bool | None = None


class ConversationQuery(PageQuery):
    agent_id: str | None = None
    archive_status: Literal["unarchived", "archived", "all"] = "unarchived"
    summary_search: str | None = None
    order_by: ConversationOrder = "created_at"

    def filter(self) -> ConversationFilter:
        archived = None if self.archive_status == "all" else self.archive_status == "archived"
        return ConversationFilter(self.agent_id, archived, self.summary_search)


class MessageQuery(LongPageQuery, Period, View):
    unsupported = ("group_id",)

    include_err: bool = False
    conversation_id: str | None = None


class ConversationMessageQuery(LongPageQuery, Period, View):
    unsupported = ("group_id",)

    include_err: bool = False
    agent_id: str | None = None


class ConversationSendRequest(StreamableRequest):
    agent_id: str | None = None
    streaming: bool = True


class ResumeRequest(Input):
    without_effect = ("batch_size", "poll_interval")  # Events are sent as soon as they are stored.

    starting_after: int = Field(0, ge=0, description="A `seq_id`.")
    include_pings: bool = True
    agent_id: str | None = None
    run_id: str | None = None
    otid: str | None = None


class CompactRequest(Input):
    compaction_settings: CompactionInput | None = None


class ConversationCompactRequest(CompactRequest):
    agent_id: str | None = None
    model: Handle | None = Field(None, description="Short for `compaction_settings.model`.")

    def settings(self) -> CompactionInput | None:
        own = self.compaction_settings
        if not self.model or (own and own.model):
            return own
        return (own or CompactionInput()).model_copy(update={"model": self.model})


class RecompileRequest(Input):
    without_effect = ("compaction_settings",)  # Recompiling compacts nothing.

    agent_id: str | None = None


class CompactResponse(BaseModel):
    summary: str
    num_messages_before: int
    num_messages_after: int


class ConversationResponse(BaseModel):
    id: str
    agent_id: str
    summary: str | None
    description: str | None
    archived: bool
    archived_at: datetime | None
    model: str | None
    model_settings: Json | None
    context_window_limit: int | None
    in_context_message_ids: list[str] | None = Field(description="Null in a list of conversations.")
    last_message_at: datetime | None
    created_at: datetime
    updated_at: datetime

    @classmethod
    def of(
        cls, conversation: Conversation, last_message_at: datetime | None, in_view: list[str] | None = None
    ) -> "ConversationResponse":
        model = conversation.model
        return cls(
            **conversation.model_dump(exclude={"model"}),
            summary=conversation.title,
            archived=conversation.archived_at is not None,
            model=model.handle if model else None,
            model_settings=show_settings(model, None) if model else None,
            in_context_message_ids=in_view,
            last_message_at=last_message_at,
        )
