"""The tables. A test holds the migrations equal to this file."""

from datetime import datetime
from typing import Any

from pgvector.sqlalchemy import HALFVEC
from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Date,
    DateTime,
    Double,
    ForeignKey,
    ForeignKeyConstraint,
    Identity,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    PrimaryKeyConstraint,
    Table,
    Text,
    UniqueConstraint,
    func,
    text,
)
from sqlalchemy.dialects.postgresql import ARRAY, JSONB, ExcludeConstraint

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


def _optional_owner(name: str, table: str, **options: Any) -> Column[str]:
    return Column(name, Text, ForeignKey(f"{table}.id", ondelete="CASCADE"), **options)


def _counter(name: str) -> Column[int]:
    return _required(name, Integer, server_default="0")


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

api_keys = Table(
    "api_keys",
    metadata,
    _id(),
    _tenant(),
    Column("name", Text),
    _required("hash", unique=True),
    _required("hint"),
    _stamp(),
    _moment("revoked_at"),
    _required("access", server_default="full"),
    Column("agent_id", Text),  # No foreign key: deleting an agent must not take the server's last key with it.
    _moment("expires_at"),
    Column("requester", Document),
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
    Column("fallback_model", Text),
    Column("tokens_per_day", BigInteger),
    Column("context_window_limit", Integer),
    _required("compaction", Document),
    Column("response_format", Document),
    _required("rules", Document),
    Column("flow", Document),
    _required("timezone"),
    _required("autoclear", Boolean),
    _required("embedding"),
    Column("sleeptime", Document),
    Column("serves_id", Text, ForeignKey("agents.id"), unique=True),
    _required("max_open_files", Integer),
    _required("open_file_chars", Integer),
    _required("tags", ARRAY(Text)),
    Column("metadata", Document),
    Column("retention", Document),
    _required("version", Integer, server_default="1"),
    Column("template", Text),
    Column("template_version", Integer),
    Column("overrides", Document),
    _required("ancestors", ARRAY(Text), server_default="{}"),
    _stamp(),
    _stamp("updated_at"),
    UniqueConstraint("tenant_id", "key", name="one_agent_for_each_key"),
    Index("agents_in_order", "tenant_id", "ordinal"),
    Index("agents_by_name", "tenant_id", "name"),
    Index("agents_by_tag", "tags", postgresql_using="gin"),
    Index("agents_of_template", "tenant_id", "template", "ordinal", postgresql_where=text("template IS NOT NULL")),
    Index("agents_with_retention", "id", postgresql_where=text("retention IS NOT NULL OR template IS NOT NULL")),
    Index("forks", "ancestors", postgresql_using="gin"),
)

templates = Table(
    "templates",
    metadata,
    Column("tenant_id", Text, ForeignKey("tenants.id"), primary_key=True),
    Column("name", Text, primary_key=True),
    _required("version", Integer),
    Column("canary", Integer),
    _required("share", Double),
    _required("latest", Integer),
    _required("earlier", ARRAY(Integer)),
    _stamp("changed_at"),
)

template_versions = Table(
    "template_versions",
    metadata,
    Column("tenant_id", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("number", Integer, primary_key=True),
    _required("source", Document),
    _required("definition", Document),
    _stamp(),
    ForeignKeyConstraint(["tenant_id", "name"], ["templates.tenant_id", "templates.name"], ondelete="CASCADE"),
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
    Column("side", Document),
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
    _required("warned_start", Integer),
    _required("token_ratio", Double),
    _moment("last_reply_at"),
    _required("indexed_until", Integer, server_default="1"),
    _moment("archived_at"),
    _stamp(),
    _stamp("updated_at"),
    Index("conversations_in_order", "tenant_id", "ordinal"),
    Index("conversations_to_index", "agent_id", postgresql_where=text("indexed_until < next_position")),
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
    Column("input", Document),  # Waits here until the run is claimed. Later, so do a worker tool's files.
    _required("options", Document),
    Column("plan", Document),
    Column("idempotency_key", Text),
    Column("request_hash", Text),
    _required("delivered", Boolean, server_default="false"),
    _required("listeners", Document, server_default="[]"),
    Column("webhook_attempt", Document),
    Column("traceparent", Text),
    Column("origin_id", Text),
    _required("hops", Integer, server_default="0"),
    Column("requester", Document),  # Until its turn ends.
    Column("stop_reason", Text),
    Column("failure", Document),
    Column("waiting", Document),
    Column("template", Text),
    Column("template_version", Integer),
    _required("counted", Boolean, server_default="false"),  # In `usage`. Older releases leave it false.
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
    Index("runs_by_time", "tenant_id", "created_at"),
    Index("failed_runs", "tenant_id", "ordinal", postgresql_where=text("status = 'failed'")),
    Index("runs_to_count", "ordinal", postgresql_where=text("NOT counted")),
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
    Column("deferral", Document),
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
    _required("cites", ARRAY(Text)),
    Column("file_data", Document),
    Column("copy_of", Text, ForeignKey("messages.id", ondelete="SET NULL")),
    _stamp(),
    UniqueConstraint("conversation_id", "position", name="one_message_in_each_place"),
    Index("messages_of_agent", "agent_id", "ordinal"),
    Index("messages_by_time", "agent_id", "created_at"),
    Index("summaries", "conversation_id", postgresql_where=text("role = 'summary'")),
    Index("later_results", "step_id", postgresql_where=text("call_index > 0")),
    Index("copies", "copy_of", postgresql_where=text("copy_of IS NOT NULL")),
    Index("quotes", "cites", postgresql_using="gin", postgresql_where=text("cites <> '{}'")),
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
    Index("blocks_made_for_agent", "created_with"),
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
    Column("step_id", Text, index=True),
    _stamp(),
)

skills = Table(
    "skills",
    metadata,
    _id(),
    _tenant(),
    _ordinal(),
    _required("name"),
    _required("description"),
    _required("version", Integer),
    Column("created_with", Text, index=True),
    _stamp(),
    Index("skills_in_order", "tenant_id", "ordinal"),
)

skill_revisions = Table(
    "skill_revisions",
    metadata,
    _owner("skill_id", "skills", primary_key=True),
    Column("version", Integer, primary_key=True),
    _required("content", Document),
    _required("author"),
    Column("step_id", Text),
    _stamp(),
)

agent_skills = Table(
    "agent_skills",
    metadata,
    _owner("agent_id", "agents", primary_key=True),
    _owner("skill_id", "skills", primary_key=True, index=True),
    _required("name"),  # A copy of the skill's, which never changes, so that it can be unique for each agent.
    UniqueConstraint("agent_id", "name", name="one_skill_for_each_name"),
)

archives = Table(
    "archives",
    metadata,
    _id(),
    _tenant(),
    _ordinal(),
    _required("kind"),
    _required("name"),
    Column("description", Text),
    Column("instructions", Text),
    Column("metadata", Document),
    _required("chunk_tokens", Integer),
    Column("created_with", Text, index=True),
    _counter("version"),
    _stamp(),
    _stamp("updated_at"),
    Index("archives_in_order", "tenant_id", "ordinal"),
    Index("one_folder_for_each_name", "tenant_id", "name", unique=True, postgresql_where=text("kind = 'folder'")),
)

agent_archives = Table(
    "agent_archives",
    metadata,
    _owner("agent_id", "agents", primary_key=True),
    _owner("archive_id", "archives", primary_key=True, index=True),
    _ordinal(),
    _counter("version"),  # Of which files are open.
)

files = Table(
    "files",
    metadata,
    _id(),
    _ordinal(),
    _owner("folder_id", "archives"),
    _required("name"),
    _required("original_name"),
    _required("media_type"),
    _required("size", BigInteger),
    _required("status", index=True),
    Column("error", Text),
    Column("pages", Integer),
    *map(_counter, ["pages_read", "empty_pages", "lines", "chunks", "chunks_embedded"]),
    _stamp(),
    _stamp("updated_at"),
    UniqueConstraint("folder_id", "name", name="one_file_for_each_name"),
)

# A file's bytes, until it has been read.
uploads = Table(
    "uploads",
    metadata,
    _owner("file_id", "files", primary_key=True),
    Column("number", Integer, primary_key=True),
    _required("data", LargeBinary),
)

file_pages = Table(
    "file_pages",
    metadata,
    _owner("file_id", "files", primary_key=True),
    Column("first_line", Integer, primary_key=True),
    _required("number", Integer),
    _required("text"),
)

open_files = Table(
    "open_files",
    metadata,
    _owner("agent_id", "agents", primary_key=True),
    _owner("file_id", "files", primary_key=True, index=True),
    _required("first_line", Integer),
    Column("last_line", Integer),
    _stamp("opened_at"),
)

passages = Table(
    "passages",
    metadata,
    _id(),
    _ordinal(),
    _owner("archive_id", "archives"),
    _required("text"),
    Column("text_key", Text),
    _required("tags", ARRAY(Text)),
    Column("metadata", Document),
    _optional_owner("file_id", "files", index=True),
    Column("line", Integer),
    _stamp(),
    UniqueConstraint("archive_id", "text_key", name="one_passage_for_each_text"),
    Index("passages_in_order", "archive_id", "created_at", "ordinal"),
    Index("passages_by_tag", "tags", postgresql_using="gin"),
)

corpora = Table(
    "corpora",
    metadata,
    Column("id", Integer, Identity(), primary_key=True),
    _required("key", unique=True),
    _optional_owner("agent_id", "agents", index=True),
    _optional_owner("archive_id", "archives", index=True),
    _counter("size"),
    _required("total_length", BigInteger, server_default="0"),
    _required("speakers", ARRAY(Text), server_default="{}"),
)

# A trigger deletes an entry's postings and vectors with it. Foreign keys would need a second index on each.
entries = Table(
    "entries",
    metadata,
    Column("corpus_id", Integer, ForeignKey("corpora.id", ondelete="CASCADE"), primary_key=True),
    Column("number", Integer, primary_key=True),
    _optional_owner("message_id", "messages", unique=True),
    _optional_owner("passage_id", "passages", unique=True),
    Column("conversation_id", Text),
    Column("session", Integer),
    Column("role", Text),
    Column("speaker", Text),
    _required("terms", JSONB),
    _required("length", Integer),
    _stamp(),
    Index("entries_by_time", "corpus_id", "created_at", "number"),
)

postings = Table(
    "postings",
    metadata,
    _required("corpus_id", Integer),
    _required("number", Integer),
    _required("count", Integer),
    _required("term", Text(collation="C")),
    PrimaryKeyConstraint("corpus_id", "term", "number", postgresql_include=["count"]),
)

spaces = Table(
    "spaces",
    metadata,
    Column("id", Integer, Identity(), primary_key=True),
    Column("corpus_id", Integer, ForeignKey("corpora.id", ondelete="CASCADE"), nullable=False, index=True),
    _required("model"),
    Column("width", Integer),
    _counter("size"),
    _counter("embedded_until"),
    _required("indexed", Boolean, server_default="false"),
    Index("spaces_to_embed", "model", postgresql_where=text("embedded_until < size")),
)

vectors = Table(
    "vectors",
    metadata,
    Column("space_id", Integer, ForeignKey("spaces.id", ondelete="CASCADE"), primary_key=True),
    Column("number", Integer, primary_key=True),
    _required("embedding", HALFVEC()),
)


def _statement() -> list[Column[Any]]:
    spelled = map(_required, ["topic", "subject", "predicate", "object"])
    valid_from = _required("valid_from", DateTime(timezone=True))
    return [_id(), _owner("agent_id", "agents"), *spelled, valid_from, Column("message_id", Text), _stamp()]


claims = Table(
    "claims",
    metadata,
    *_statement(),
    _ordinal(),
    _required("predicate_key"),
    _required("retracts", Boolean),
    Index("claims_of_topic", "agent_id", "topic"),
    Index("claims_in_time", "agent_id", "topic", "valid_from"),
)

facts = Table(
    "facts",
    metadata,
    *_statement(),
    _required("ordinal", BigInteger),
    _required("slot"),  # Its object if the predicate is many-valued, or else empty.
    _moment("valid_to"),
    _required("terms", ARRAY(Text)),
    _required("version", Integer),
    ExcludeConstraint(
        ("agent_id", "="),
        ("topic", "="),
        ("slot", "="),
        (text("tstzrange(valid_from, valid_to)"), "&&"),
        name="one_value_at_a_time",
    ),
    Index("facts_in_order", "agent_id", "ordinal"),
    Index("facts_by_end", "agent_id", "topic", "slot", "valid_to"),
)

fact_ledgers = Table("fact_ledgers", metadata, _owner("agent_id", "agents", primary_key=True), _counter("version"))

many_valued = Table(
    "many_valued",
    metadata,
    _owner("agent_id", "agents", primary_key=True),
    Column("predicate_key", Text, primary_key=True),
)

erasures = Table("erasures", metadata, _id(), _stamp())

# No foreign keys: a purge's receipt outlives its agent.
erasure_jobs = Table(
    "erasure_jobs",
    metadata,
    _id(),
    _required("tenant_id"),
    _required("agent_id", index=True),
    _required("kind"),
    _moment("before"),
    _required("keep_learned", Boolean),
    _required("workflow_ids", ARRAY(Text)),
    _required("receipt", Document),
    _stamp("due_at"),
    _stamp(),
    _moment("completed_at"),
    Index("erasures_to_do", "due_at", postgresql_where=text("completed_at IS NULL")),
    Index("one_retention_job", "agent_id", unique=True, postgresql_where=text("kind = 'retention'")),
)

reflections = Table(
    "reflections",
    metadata,
    _owner("conversation_id", "conversations", primary_key=True),
    _required("agent_id", index=True),
    *map(_counter, ["read_until", "runs", "failures"]),
    Column("due_at", DateTime(timezone=True), index=True),
    Column("run_id", Text),  # The pass that is under way.
    _required("remembered", Boolean, server_default="false"),  # It is read with or without a sleep-time agent.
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
    Column("call_key", Text),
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

spending = Table(
    "spending",
    metadata,
    _owner("agent_id", "agents", primary_key=True),
    _required("day", Date),
    _required("tokens", BigInteger),
)

# No foreign keys: what an agent has cost outlives it.
usage = Table(
    "usage",
    metadata,
    _stamp(),
    _required("seconds", Double),
    *(_required(f"{kind}_tokens", BigInteger) for kind in ("prompt", "cached", "cache_write", "completion")),
    *(_required(name, Integer) for name in ("runs", "failed_runs", "steps")),
    _required("tenant_id"),
    _required("agent_id"),
    _required("model"),
    Column("cost", Double),
    Column("template", Text),
    Column("template_version", Integer),
    _required("tags", ARRAY(Text)),
    _required("run_id"),
    PrimaryKeyConstraint("run_id", "model"),
    Index("usage_by_time", "tenant_id", "created_at"),
    Index("usage_of_agent", "agent_id", "created_at"),
)

provider_shares = Table(
    "provider_shares",
    metadata,
    Column("provider", Text, primary_key=True),
    Column("process", Text, primary_key=True),
    _required("running", Integer),
    Column("best_rank", Double),
    _required("paced_until", Double),
    _stamp("alive_until"),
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
tombstones = Table(
    "tombstones",
    metadata,
    _id(),
    _required("ordinal", BigInteger),
    Column("tenant_id", Text),
    _stamp(),
    _stamp("deleted_at"),
)
