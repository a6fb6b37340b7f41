"""Gives paging cursors a tenant, and drops the text of messages that were cancelled while they were queued."""

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.execute("INSERT INTO tenants (id) VALUES ('(deleted)')")
    op.execute("UPDATE runs SET input = NULL WHERE input IS NOT NULL AND stop_reason IS NOT NULL")
    # Last, since its lock keeps the running deployment out until the commit.
    op.add_column("tombstones", sa.Column("tenant_id", sa.Text(), nullable=True))
