"""Agents, with their templates and tools."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    ForeignKeyConstraint,
    Index,
    Integer,
    LargeBinary,
    Table,
    Text,
    UniqueConstraint,
    text,
)
from sqlalchemy.dialects.postgresql import ARRAY

from perdure.store.db.schema.columns import (
    Document,
    id_column,
    metadata,
    moment,
    ordinal,
    owner,
    required,
    stamp,
    tenant,
)

agents = Table(
    "agents",
    metadata,
    id_column(),
    tenant(),
    ordinal(),
    Column("key", Text),
    required("name"),
    Column("description", Text),
    required("type"),
    required("instructions"),
    required("memory_instructions", Boolean, server_default="true"),
    required("model", Document),
    Column("fallback_model", Text),
    Column("tokens_per_day", BigInteger),
    required("max_steps", Integer, server_default="50"),
    required("if_busy", server_default="queue"),
    required("merge_seconds", Double, server_default="0"),
    Column("budget", Document),
    required("checks", Document, server_default="[]"),
    required("chat", Document, server_default="{}"),
    Column("context_window_limit", Integer),
    required("compaction", Document),
    Column("response_format", Document),
    required("rules", Document),
    Column("flow", Document),
    required("timezone"),
    required("autoclear", Boolean),
    required("embedding"),
    Column("sleeptime", Document),
    Column("serves_id", Text, ForeignKey("agents.id"), unique=True),
    required("max_open_files", Integer),
    required("open_file_chars", Integer),
    required("tags", ARRAY(Text)),
    Column("metadata", Document),
    Column("retention", Document),
    required("version", Integer, server_default="1"),
    Column("template", Text),
    Column("template_version", Integer),
    Column("overrides", Document),
    moment("paused_at"),  # No field of `Agent`, so that saving one cannot undo a pause.
    required("ancestors", ARRAY(Text), server_default="{}"),
    stamp(),
    stamp("updated_at"),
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
    required("version", Integer),
    Column("canary", Integer),
    required("share", Double),
    required("latest", Integer),
    required("earlier", ARRAY(Integer)),
    stamp("changed_at"),
    moment("paused_at"),
)

template_versions = Table(
    "template_versions",
    metadata,
    Column("tenant_id", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("number", Integer, primary_key=True),
    required("source", Document),
    required("definition", Document),
    stamp(),
    ForeignKeyConstraint(["tenant_id", "name"], ["templates.tenant_id", "templates.name"], ondelete="CASCADE"),
)

mcp_servers = Table(
    "mcp_servers",
    metadata,
    id_column(),
    tenant(),
    required("name"),
    required("sealed", LargeBinary),
    stamp(),
    UniqueConstraint("tenant_id", "name", name="one_mcp_server_for_each_name"),
)

tools = Table(
    "tools",
    metadata,
    id_column(),
    tenant(),
    ordinal(),
    required("name"),
    required("kind"),
    required("requires_approval", Boolean),
    required("parallel", Boolean, server_default="false"),
    required("background", Boolean, server_default="false"),
    Column("mcp_server_id", Text, ForeignKey("mcp_servers.id", ondelete="CASCADE"), index=True),
    required("revision"),
    stamp(),
    UniqueConstraint("tenant_id", "name", name="one_tool_for_each_name"),
)

tool_revisions = Table(
    "tool_revisions",
    metadata,
    id_column(),
    owner("tool_id", "tools", index=True),
    required("content", Document),
    stamp(),
)

agent_tools = Table(
    "agent_tools",
    metadata,
    owner("agent_id", "agents", primary_key=True),
    owner("tool_id", "tools", primary_key=True, index=True),
    Column("requires_approval", Boolean),  # Null: as the tool says.
)

# The tools that needed approval when an agent lost them, and will again if it gets one of that name.
kept_gates = Table(
    "kept_gates",
    metadata,
    owner("agent_id", "agents", primary_key=True),
    Column("tool_name", Text, primary_key=True),
)

agent_secrets = Table(
    "agent_secrets",
    metadata,
    owner("agent_id", "agents", primary_key=True),
    Column("name", Text, primary_key=True),
    required("sealed", LargeBinary),
)
