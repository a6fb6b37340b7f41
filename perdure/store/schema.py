"""The tables. A test holds the migrations equal to this file."""

from datetime import datetime
from typing import Any

from pgvector.sqlalchemy import VECTOR
from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Computed,
    DateTime,
    Double,
    ForeignKey,
    ForeignKeyConstraint,
    Identity,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
    func,
    text,
)
from sqlalchemy.dialects.postgresql import ARRAY, TSVECTOR

metadata = MetaData()

# `json`, not `jsonb`, which reorders keys: a prompt must render again byte for byte.
Document = JSON(none_as_null=True)
UNFINISHED = text("status IN ('created', 'running')")


def _id() -> Column[str]:
    return Column("id", Text, primary_key=True)


def _required(name: str, column_type: Any = Text, **options: Any) -> Column[Any]:
    return Column(name, column_type, nullable=False, **options)


def _owner(name: str, table: str, **options: Any) -> Column[str]:
    return Column(name, Text, ForeignKey(f"{table}.id", ondelete="CASCADE"), nullable=False, **options)


def _tenant() -> Column[str]:
    return Column("tenant_id", Text, ForeignKey("tenants.id"), nullable=False)


def _ordinal() -> Column[int]:
    """Creation order, for paging. Timestamps can tie."""
    return Column("ordinal", BigInteger, Identity(), nullable=False)


def _stamp(name: str = "created_at") -> Column[datetime]:
    return Column(name, DateTime(timezone=True), nullable=False, server_default=func.now())


def _moment(name: str) -> Column[datetime]:
    return Column(name, DateTime(timezone=True))


tenants = Table("tenants", metadata, _id(), Column("sealed_webhook_secret", LargeBinary), _stamp())

archives = Table(
    "archives",
    metadata,
    _id(),
    _tenant(),
    _ordinal(),
    _required("embedding_model"),
    Column("embedding_width", Integer),
    _stamp(),
)

agents = Table(
    "agents",
    metadata,
    _id(),
    _tenant(),
    _ordinal(),
    Column("key", Text),
    _required("name"),
    Column("description", Text),
    _required("type"),
    _required("instructions"),
    _required("model", Document),
    Column("context_window_limit", Integer),
    _required("compaction", Document),
    Column("response_format", Document),
    _required("rules", Document),
    Column("flow", Document),
    _required("timezone"),
    _required("autoclear", Boolean),
    Column("archive_id", Text, ForeignKey("archives.id"), nullable=False, index=True),
    _required("tags", ARRAY(Text)),
    Column("metadata", Document),
    _stamp(),
    _stamp("updated_at"),
    UniqueConstraint("tenant_id", "key", name="one_agent_for_each_key"),
    Index("agents_in_order", "tenant_id", "ordinal"),
    Index("agents_by_name", "tenant_id", "name"),
    Index("agents_by_tag", "tags", postgresql_using="gin"),
)

conversations = Table(
    "conversations",
    metadata,
    _id(),
    _tenant(),
    _ordinal(),
    _owner("agent_id", "agents", index=True),
    Column("title", Text),
    Column("description", Text),
    _required("hidden", Boolean),
    Column("model", Document),
    Column("context_window_limit", Integer),
    _required("next_position", Integer),
    _required("window", Document),
    Column("summary_id", Text),
    Column("snapshot_id", Text),
    Column("paused_run_id", Text),
    Column("state", Text),
    _required("seen_blocks", Document),
    _required("outdated", Boolean),
    _required("token_ratio", Double),
    _moment("last_reply_at"),
    _required("embedded_until", Integer, server_default="1"),
    _moment("archived_at"),
    _stamp(),
    _stamp("updated_at"),
    Index("conversations_in_order", "tenant_id", "ordinal"),
    Index("conversations_to_embed", "agent_id", postgresql_where=text("embedded_until < next_position")),
)

snapshots = Table(
    "snapshots",
    metadata,
    _id(),
    _owner("conversation_id", "conversations", index=True),
    _required("content", Document),
    _stamp(),
)

runs = Table(
    "runs",
    metadata,
    _id(),
    _tenant(),
    _ordinal(),
    _owner("agent_id", "agents"),
    _owner("conversation_id", "conversations"),
    _required("kind"),
    _required("status"),
    Column("input", Document),  # Waits here until the run is claimed.
    _required("options", Document),
    Column("plan", Document),
    Column("idempotency_key", Text),
    Column("request_hash", Text),
    _required("delivered", Boolean, server_default="false"),
    _required("listeners", Document, server_default="[]"),
    Column("webhook_attempt", Document),
    Column("origin_id", Text),
    _required("hops", Integer, server_default="0"),
    Column("stop_reason", Text),
    Column("failure", Document),
    Column("waiting", Document),
    _stamp("woken_at"),
    _stamp(),
    _moment("started_at"),
    _moment("completed_at"),
    CheckConstraint("(status IN ('created', 'running')) = (stop_reason IS NULL)", name="finished_runs_say_why"),
    Index("one_running_run", "conversation_id", unique=True, postgresql_where=text("status = 'running'")),
    Index(
        "one_run_for_each_key",
        "conversation_id",
        "idempotency_key",
        unique=True,
        postgresql_where=text("idempotency_key IS NOT NULL"),
    ),
    Index("inbox", "conversation_id", "ordinal", postgresql_where=UNFINISHED),
    Index("runs_of_conversation", "conversation_id", "ordinal"),
    Index("runs_of_origin", "origin_id", postgresql_where=text("origin_id IS NOT NULL")),
    Index("runs_of_agent", "agent_id", "ordinal"),
    Index("runs_in_order", "tenant_id", "ordinal"),
)

steps = Table(
    "steps",
    metadata,
    _id(),
    _tenant(),
    _ordinal(),
    _owner("agent_id", "agents"),
    _owner("run_id", "runs", index=True),
    _required("kind"),
    _required("number", Integer),
    _required("status"),
    _required("model"),
    _required("context_window", Integer),
    _owner("snapshot_id", "snapshots", index=True),
    _required("recipe", Document),
    _required("request_hash"),
    _required("usage", Document),
    Column("flaw", Text),
    _required("wasted_replies", Integer),
    Column("error", Text),
    Column("feedback", Text),
    _required("tags", ARRAY(Text)),
    _stamp(),
    _moment("completed_at"),
    Index(
        "one_reply_for_each_step",
        "run_id",
        "number",
        unique=True,
        postgresql_where=text("status = 'success' AND kind = 'reply'"),
    ),
    Index("steps_of_agent", "agent_id", "ordinal"),
    Index("steps_in_order", "tenant_id", "ordinal"),
)

# A call's outcome is its receipt: it commits with the call's effect and its result.
calls = Table(
    "calls",
    metadata,
    _owner("step_id", "steps", primary_key=True),
    Column("index", Integer, primary_key=True),
    Column("tool", Text),
    _required("heartbeat", Boolean),
    Column("consent", Text),
    Column("started_by", Text),  # The fence: set once, and only whoever set it may run the tool.
    Column("outcome", Text),
    _required("matched", ARRAY(Text)),
)

approvals = Table(
    "approvals",
    metadata,
    _id(),
    _tenant(),
    _ordinal(),
    _required("agent_id"),
    _owner("conversation_id", "conversations"),
    _required("run_id", index=True),
    _required("step_id"),
    _required("call_index", Integer),
    _required("message_id"),
    _required("call_id"),
    _required("tool"),
    _required("arguments"),
    _required("for_client", Boolean),
    _required("status"),
    Column("decision", Document),
    Column("next_run_id", Text),
    _stamp(),
    _stamp("expires_at"),
    _moment("decided_at"),
    CheckConstraint("(status = 'pending') = (decision IS NULL)", name="settled_approvals_say_how"),
    Index("approvals_by_call", "conversation_id", "call_id"),
    Index("approvals_of_agent", "agent_id", "call_id"),
    Index("approvals_in_order", "tenant_id", "ordinal"),
    Index("pending_approvals", "conversation_id", "expires_at", postgresql_where=text("status = 'pending'")),
)

messages = Table(
    "messages",
    metadata,
    _id(),
    _ordinal(),
    _owner("agent_id", "agents"),
    _owner("conversation_id", "conversations"),
    _required("position", Integer),
    _required("role"),
    _required("parts", Document),
    _required("words", TSVECTOR),
    _required("tokens", Integer),
    _required("reasoning_tokens", Integer),
    Column("run_id", Text, index=True),
    Column("step_id", Text),
    Column("call_index", Integer),
    Column("name", Text),
    Column("otid", Text),
    Column("sender_id", Text),
    _required("monologue", Boolean),
    _required("rejected", Boolean),
    _required("awaited", Boolean),
    Column("copy_of", Text, ForeignKey("messages.id", ondelete="SET NULL")),
    _stamp(),
    UniqueConstraint("conversation_id", "position", name="one_message_in_each_place"),
    Index("messages_of_agent", "agent_id", "ordinal"),
    Index("later_results", "step_id", postgresql_where=text("call_index > 0")),
    Index("copies", "copy_of", postgresql_where=text("copy_of IS NOT NULL")),
    Index("messages_by_word", "words", postgresql_using="gin"),
)

message_embeddings = Table(
    "message_embeddings",
    metadata,
    _owner("message_id", "messages", primary_key=True),
    _owner("agent_id", "agents", index=True),
    _required("embedding", VECTOR()),
)

blocks = Table(
    "blocks",
    metadata,
    _id(),
    _tenant(),
    _ordinal(),
    _required("label"),
    _required("value"),
    Column("description", Text),
    _required("limit", Integer),
    _required("read_only", Boolean),
    _required("tags", ARRAY(Text)),
    Column("metadata", Document),
    _required("version", Integer),
    Column("created_with", Text),  # The agent that it was made for, if any.
    _stamp(),
    CheckConstraint('char_length(value) <= "limit"', name="blocks_keep_their_limit"),
    UniqueConstraint("id", "label", name="blocks_id_and_label"),
    Index("blocks_in_order", "tenant_id", "ordinal"),
)

agent_blocks = Table(
    "agent_blocks",
    metadata,
    _owner("agent_id", "agents", primary_key=True),
    Column("block_id", Text, primary_key=True, index=True),
    _ordinal(),
    _required("label"),  # A copy that follows the block's, so that it can be unique for each agent.
    _required("read_only", Boolean),
    ForeignKeyConstraint(["block_id", "label"], ["blocks.id", "blocks.label"], onupdate="CASCADE", ondelete="CASCADE"),
    UniqueConstraint("agent_id", "label", name="one_block_for_each_label"),
)

block_revisions = Table(
    "block_revisions",
    metadata,
    _owner("block_id", "blocks", primary_key=True),
    Column("version", Integer, primary_key=True),
    _required("label"),
    _required("value"),
    Column("description", Text),
    _required("limit", Integer),
    _required("read_only", Boolean),
    _required("author"),
    Column("step_id", Text),
    _stamp(),
)

passages = Table(
    "passages",
    metadata,
    _id(),
    _ordinal(),
    _owner("archive_id", "archives"),
    _required("text"),
    _required("tags", ARRAY(Text)),
    Column("words", TSVECTOR, Computed("to_tsvector('english'::regconfig, text)", persisted=True), nullable=False),
    Column("embedding", VECTOR()),
    _stamp(),
    Index("passages_in_order", "archive_id", "created_at", "ordinal"),
    Index("passages_by_word", "words", postgresql_using="gin"),
    Index("passages_to_embed", "archive_id", postgresql_where=text("embedding IS NULL")),
)

mcp_servers = Table(
    "mcp_servers",
    metadata,
    _id(),
    _tenant(),
    _required("name"),
    _required("sealed", LargeBinary),
    _stamp(),
    UniqueConstraint("tenant_id", "name", name="one_mcp_server_for_each_name"),
)

tools = Table(
    "tools",
    metadata,
    _id(),
    _tenant(),
    _ordinal(),
    _required("name"),
    _required("kind"),
    _required("requires_approval", Boolean),
    Column("mcp_server_id", Text, ForeignKey("mcp_servers.id", ondelete="CASCADE"), index=True),
    _required("revision"),
    _stamp(),
    UniqueConstraint("tenant_id", "name", name="one_tool_for_each_name"),
)

tool_revisions = Table(
    "tool_revisions", metadata, _id(), _owner("tool_id", "tools", index=True), _required("content", Document), _stamp()
)

agent_tools = Table(
    "agent_tools",
    metadata,
    _owner("agent_id", "agents", primary_key=True),
    _owner("tool_id", "tools", primary_key=True, index=True),
    Column("requires_approval", Boolean),  # Null: as the tool says.
)

agent_secrets = Table(
    "agent_secrets",
    metadata,
    _owner("agent_id", "agents", primary_key=True),
    Column("name", Text, primary_key=True),
    _required("sealed", LargeBinary),
)

schedules = Table(
    "schedules",
    metadata,
    _id(),
    _tenant(),
    _ordinal(),
    _owner("agent_id", "agents", index=True),
    _owner("conversation_id", "conversations"),
    _required("messages", Document),
    _required("options", Document),
    Column("callback_url", Text),
    Column("cron", Text),
    _required("due_at", DateTime(timezone=True), index=True),
    _required("by_agent", Boolean),
    Column("last_run_id", Text),
    _stamp(),
    Index("alarms", "conversation_id", "due_at"),
)

questions = Table(
    "questions",
    metadata,
    _id(),
    _tenant(),
    _ordinal(),
    _required("agent_id"),
    _required("conversation_id"),
    _owner("run_id", "runs", index=True),
    _required("recipient_id"),
    _required("recipient_name"),
    _required("deadline", DateTime(timezone=True)),
    Column("report", Document),
)

# No foreign keys: news of an agent's deletion outlives it.
outbox = Table(
    "outbox",
    metadata,
    _id(),
    _required("tenant_id"),
    _ordinal(),
    _required("agent_id"),
    _required("channel"),
    _required("lane"),
    _required("target", Document),
    _required("body", Document),
    _required("attempts", Integer),
    _stamp("due_at"),
    _stamp(),
    Index("outbox_by_time", "channel", "due_at"),
    Index("outbox_lanes", "lane", "ordinal"),
)

signal_receipts = Table("signal_receipts", metadata, _id(), _stamp())

refusals = Table(
    "refusals",
    metadata,
    _id(),
    _ordinal(),
    _owner("agent_id", "agents"),
    _required("what"),
    _required("reason"),
    _required("content"),
    Column("step_id", Text),
    _stamp(),
    Index("refusals_of_agent", "agent_id", "ordinal"),
)

previews = Table(
    "previews",
    metadata,
    _owner("run_id", "runs", primary_key=True),
    Column("ordinal", BigInteger, Identity(), primary_key=True),
    _required("position", Integer),
    _required("content", Document),
)

# Where a deleted row stood, so that a client that deletes as it pages can still ask for the next page.
tombstones = Table("tombstones", metadata, _id(), _required("ordinal", BigInteger), _stamp(), _stamp("deleted_at"))
