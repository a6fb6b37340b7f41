"""What has been erased, and what is yet to be."""

from sqlalchemy import Boolean, Index, Table, Text, text
from sqlalchemy.dialects.postgresql import ARRAY

from perdure.store.schema.columns import Document, id_column, metadata, moment, required, stamp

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
