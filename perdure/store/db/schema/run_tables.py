"""Conversations, and the runs in them with all that those wait for and cost."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Date,
    DateTime,
    Double,
    ForeignKey,
    Identity,
    Index,
    Integer,
    LargeBinary,
    PrimaryKeyConstraint,
    Table,
    Text,
    UniqueConstraint,
    func,
    select,
    text,
)
from sqlalchemy.dialects.postgresql import ARRAY

from perdure.store.db.schema.columns import (
    UNFINISHED,
    Document,
    counter,
    id_column,
    metadata,
    moment,
    optional_owner,
    ordinal,
    owner,
    required,
    stamp,
    tenant,
)

conversations = Table(
    "conversations",
    metadata,
    id_column(),
    tenant(),
    ordinal(),
    owner("agent_id", "agents", index=True),
    Column("title", Text),
    Column("description", Text),
    required("hidden", Boolean),
    Column("holder", Text),
    Column("side", Document),
    Column("model", Document),
    Column("context_window_limit", Integer),
    required("next_position", Integer),
    required("window", Document),
    Column("summary_id", Text),
    Column("snapshot_id", Text),
    Column("state", Text),
    required("seen_blocks", Document),
    required("outdated", Boolean),
    required("warned_start", Integer),
    required("token_ratio", Double),
    moment("last_reply_at"),
    required("indexed_until", Integer, server_default="1"),
    moment("archived_at"),
    stamp(),
    stamp("updated_at"),
    Index("conversations_in_order", "tenant_id", "ordinal"),
    Index("conversations_to_index", "agent_id", postgresql_where=text("indexed_until < next_position")),
)

snapshots = Table(
    "snapshots",
    metadata,
    id_column(),
    owner("conversation_id", "conversations", index=True),
    required("content", Document),
    stamp(),
)

runs = Table(
    "runs",
    metadata,
    id_column(),
    tenant(),
    ordinal(),
    owner("agent_id", "agents"),
    owner("conversation_id", "conversations"),
    required("turn_id"),
    required("kind"),
    required("status"),
    required("if_busy", server_default="queue"),
    Column("merged_into", Text),
    Column("input", Document),  # Waits here until the run is claimed.
    required("options", Document),
    Column("plan", Document),
    Column("idempotency_key", Text),
    Column("request_hash", Text),
    required("delivered", Boolean, server_default="false"),
    required("listeners", Document, server_default="[]"),
    Column("webhook_attempt", Document),
    Column("traceparent", Text),
    Column("origin_id", Text),
    required("hops", Integer, server_default="0"),
    Column("requester", Document),  # Until its turn ends.
    Column("stop_reason", Text),
    Column("failure", Document),
    Column("template", Text),
    Column("template_version", Integer),
    stamp("woken_at"),
    moment("read_at"),  # When a page last had its stream open.
    stamp(),
    moment("started_at"),
    moment("completed_at"),
    CheckConstraint("(status IN ('created', 'running')) = (stop_reason IS NULL)", name="finished_runs_say_why"),
    Index(
        "one_run_at_work",
        "conversation_id",
        unique=True,
        postgresql_where=text("status = 'running' AND merged_into IS NULL"),
    ),
    Index("steers", "conversation_id", "ordinal", postgresql_where=text("status = 'created' AND if_busy = 'steer'")),
    Index("joined_runs", "merged_into", postgresql_where=text("merged_into IS NOT NULL")),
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
    Index("later_runs_of_turn", "turn_id", postgresql_where=text("turn_id <> id")),
)

steps = Table(
    "steps",
    metadata,
    id_column(),
    tenant(),
    ordinal(),
    owner("agent_id", "agents"),
    owner("run_id", "runs", index=True),
    required("kind"),
    required("number", Integer),
    required("status"),
    required("model"),
    required("context_window", Integer),
    owner("snapshot_id", "snapshots", index=True),
    required("recipe", Document),
    required("request_hash"),
    required("usage", Document),
    Column("flaw", Text),
    required("wasted_replies", Integer),
    Column("error", Text),
    Column("feedback", Text),
    required("tags", ARRAY(Text)),
    stamp(),
    moment("completed_at"),
    Index(
        "one_reply_for_each_step",
        "run_id",
        "number",
        unique=True,
        postgresql_where=text("status = 'success' AND kind = 'reply'"),
    ),
    Index("steps_by_number", "run_id", "number"),
    Index("steps_of_agent", "agent_id", "ordinal"),
    Index("steps_in_order", "tenant_id", "ordinal"),
)

# A call's outcome is its receipt: it commits with the call's effect and its result.
calls = Table(
    "calls",
    metadata,
    owner("step_id", "steps", primary_key=True),
    Column("index", Integer, primary_key=True),
    Column("tool", Text),
    Column("key", Text),  # Its idempotency key, for the feed. Released formats stored none.
    required("heartbeat", Boolean),
    Column("consent", Text),
    Column("started_by", Text),  # The fence: set once, and only whoever set it may run the tool.
    Column("outcome", Text),
    required("matched", ARRAY(Text)),
    Column("script", Document),
)

# The calls that a script makes. Their results are what it is resumed from, and go when it ends.
inner_calls = Table(
    "inner_calls",
    metadata,
    owner("step_id", "steps", primary_key=True),
    Column("index", Integer, primary_key=True),
    Column("part", Integer, primary_key=True),
    required("key"),
    required("tool"),
    required("arguments"),
    required("digest"),
    Column("consent", Text),
    Column("started_by", Text),
    Column("outcome", Text),
    required("matched", ARRAY(Text), server_default="{}"),
    Column("result", Document),
    Column("excerpt", Text),
    stamp(),
    moment("completed_at"),
    Index("calls_of_open_scripts", "step_id", postgresql_where=text("result IS NOT NULL")),
)

verdicts = Table(
    "verdicts",
    metadata,
    id_column(),
    ordinal(),
    owner("run_id", "runs", index=True),
    Column("step_id", Text),
    required("check"),
    required("on"),
    required("verdict"),
    required("reason"),
    stamp(),
)

scratch_files = Table(
    "scratch_files",
    metadata,
    owner("turn_id", "runs", primary_key=True),
    Column("path", Text, primary_key=True),
    required("data", LargeBinary),
)

waits = Table(
    "waits",
    metadata,
    id_column(),
    tenant(),
    ordinal(),
    required("agent_id"),
    owner("conversation_id", "conversations"),
    optional_owner("run_id", "runs", index=True),
    Column("call_key", Text),
    required("kind"),
    Column("key", Text),
    required("blocks"),
    moment("due_at"),
    required("payload", Document),
    Column("result", Document),
    stamp(),
    moment("resolved_at"),
    Index("waits_by_key", "conversation_id", "key"),
    Index("waits_of_agent", "agent_id", "kind", "key"),
    Index("pending_waits", "conversation_id", "due_at", postgresql_where=text("resolved_at IS NULL")),
    Index("alarms", "due_at", postgresql_where=text("resolved_at IS NULL")),
    Index("approvals_in_order", "tenant_id", "ordinal", postgresql_where=text("kind IN ('approval', 'client')")),
    Index("holds", "tenant_id", postgresql_where=text("kind IN ('hold', 'budget')")),
    Index("outages", "created_at", postgresql_where=text("kind = 'provider'")),
    Index("questions_by_recipient", "key", postgresql_where=text("kind IN ('agent', 'task')")),
)

# A run's `waiting`, from the wait that `wait_id` names.
_delays = waits.alias("delays")
WAITING = (
    select(_delays.c.payload["waiting"]).where(_delays.c.id == "wait-" + runs.c.id).correlate(runs).label("waiting")
)

messages = Table(
    "messages",
    metadata,
    id_column(),
    ordinal(),
    owner("agent_id", "agents"),
    owner("conversation_id", "conversations"),
    required("position", Integer),
    required("role"),
    required("parts", Document),
    required("tokens", Integer),
    required("reasoning_tokens", Integer),
    Column("run_id", Text, index=True),
    Column("step_id", Text),
    Column("call_index", Integer),
    Column("name", Text),
    Column("otid", Text),
    Column("sender_id", Text),
    required("monologue", Boolean),
    required("rejected", Boolean),
    moment("replaced_at"),
    required("awaited", Boolean),
    required("cites", ARRAY(Text)),
    Column("closing", Document),
    Column("audience", Text),
    Column("file_data", Document),
    Column("copy_of", Text, ForeignKey("messages.id", ondelete="SET NULL")),
    stamp(),
    UniqueConstraint("conversation_id", "position", name="one_message_in_each_place"),
    Index("messages_of_agent", "agent_id", "ordinal"),
    Index("messages_by_time", "agent_id", "created_at"),
    Index("summaries", "conversation_id", postgresql_where=text("role = 'summary'")),
    Index("later_results", "step_id", postgresql_where=text("call_index > 0")),
    Index("copies", "copy_of", postgresql_where=text("copy_of IS NOT NULL")),
    Index("quotes", "cites", postgresql_using="gin", postgresql_where=text("cites <> '{}'")),
)


# No foreign keys: news of an agent's deletion outlives it.
outbox = Table(
    "outbox",
    metadata,
    id_column(),
    required("tenant_id"),
    ordinal(),
    required("agent_id"),
    required("channel"),
    required("lane"),
    required("target", Document),
    required("body", Document),
    required("attempts", Integer),
    stamp("due_at"),
    stamp(),
    Index("outbox_by_time", "channel", "due_at"),
    Index("outbox_lanes", "lane", "ordinal"),
)

spending = Table(
    "spending",
    metadata,
    owner("agent_id", "agents", primary_key=True),
    required("day", Date),
    required("tokens", BigInteger),
)

talk_spending = Table(
    "talk_spending",
    metadata,
    Column("holder", Text, primary_key=True),
    required("day", Date),
    required("tokens", BigInteger),
)

# No foreign keys: what an agent has cost outlives it.
usage = Table(
    "usage",
    metadata,
    stamp(),
    required("seconds", Double),
    *(required(f"{kind}_tokens", BigInteger) for kind in ("prompt", "cached", "cache_write", "completion")),
    *(required(name, Integer) for name in ("runs", "failed_runs", "steps")),
    *(counter(f"checks_{verdict}") for verdict in ("passed", "retried", "blocked", "failed")),
    required("tenant_id"),
    required("agent_id"),
    required("model"),
    Column("cost", Double),
    Column("template", Text),
    Column("template_version", Integer),
    required("tags", ARRAY(Text)),
    required("run_id"),
    Column("cause_id", Text),  # Of a task or a pass: the run that caused it.
    PrimaryKeyConstraint("run_id", "model"),
    Index("usage_by_cause", "cause_id", postgresql_where=text("cause_id IS NOT NULL")),
    Index("usage_by_time", "tenant_id", "created_at"),
    Index("usage_of_agent", "agent_id", "created_at"),
)

# By the day on which it was spent, where `usage` goes by a run's first. Only today's rows are kept.
daily_costs = Table(
    "daily_costs",
    metadata,
    required("tenant_id"),
    required("day", Date),
    required("agent_id"),
    required("holder"),  # Of a talk key, or empty.
    required("cost", Double),
    PrimaryKeyConstraint("tenant_id", "day", "agent_id", "holder"),
    Index("costs_of_holder", "holder", "day", postgresql_where=text("holder <> ''")),
)

refusals = Table(
    "refusals",
    metadata,
    id_column(),
    ordinal(),
    owner("agent_id", "agents"),
    required("what"),
    required("reason"),
    required("content"),
    Column("step_id", Text),
    stamp(),
    Index("refusals_of_agent", "agent_id", "ordinal"),
)

previews = Table(
    "previews",
    metadata,
    owner("run_id", "runs", primary_key=True),
    Column("ordinal", BigInteger, Identity(), primary_key=True),
    required("position", Integer),
    required("content", Document),
)

# Triggers fill it, so that no writer can forget to, and none pays a statement for it.
events = Table(
    "events",
    metadata,
    Column("id", BigInteger, Identity(), primary_key=True),
    Column("seq", BigInteger),  # Given after the commit, since ids are not in the order of commits.
    required("tenant_id"),
    required("agent_id"),
    owner("conversation_id", "conversations", index=True),
    Column("run_id", Text),
    required("kind"),
    required("ref"),
    Column("status", Text),
    Column("name", Text),
    Column("text", Text),  # Only a tool's progress has any.
    required("for_customer", Boolean, server_default="false"),
    required("created_at", DateTime(timezone=True), server_default=func.statement_timestamp()),
    Index("new_events", "tenant_id", postgresql_where=text("seq IS NULL")),
    Index("events_of_agent", "agent_id", "seq", postgresql_where=text("seq IS NOT NULL")),
    Index("events_in_order", "tenant_id", "seq", postgresql_where=text("seq IS NOT NULL")),
    Index("progress_of_call", "ref", postgresql_where=text("kind = 'progress'")),
)
