"""What has been erased, and what is yet to be."""

from sqlalchemy import Boolean, Column, Index, Table, Text, text
from sqlalchemy.dialects.postgresql import ARRAY

from perdure.store.db.schema.columns import Document, id_column, metadata, moment, required, stamp
from perdure.store.db.schema.run_tables import conversations

erasures = Table("erasures", metadata, id_column(), stamp())

# No foreign keys: a purge's receipt outlives its agent.
erasure_jobs = Table(
    "erasure_jobs",
    metadata,
    id_column(),
    required("tenant_id"),
    required("agent_id", index=True),
    required("kind"),
    moment("before"),
    required("keep_learned", Boolean),
    required("workflow_ids", ARRAY(Text)),
    required("receipt", Document),
    stamp("due_at"),
    stamp(),
    moment("completed_at"),
    Index("erasures_to_do", "due_at", postgresql_where=text("completed_at IS NULL")),
    Index("one_retention_job", "agent_id", unique=True, postgresql_where=text("kind = 'retention'")),
)

erasure_log = Table(
    "erasure_log",
    metadata,
    id_column(),
    required("kind"),
    required("item_id"),
    moment("before"),
    required("keep_learned", Boolean),
    stamp(),
)

# No foreign keys: these rows matter once their agent has gone.
leftovers = Table(
    "leftovers",
    metadata,
    *(Column(name, Text, primary_key=True) for name in ("tenant_id", "agent_id", "kind", "item_id")),
    stamp(),
    Index("keys_of_deleted_agents", "item_id", postgresql_where=text("kind = 'key'")),
)

# A task has a parent too, and a depth of 1 or more.
IS_ASIDE = text("side ->> 'depth' = '0' AND side ->> 'parent_id' IS NOT NULL")
Index("asides", conversations.c.created_at, postgresql_where=IS_ASIDE)
