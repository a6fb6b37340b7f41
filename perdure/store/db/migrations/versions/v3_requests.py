"""Adds what agents that face customers need."""

import sqlalchemy as sa
from alembic import op

revision = "3"
down_revision = "2"


def upgrade() -> None:
    op.add_column("api_keys", sa.Column("access", sa.Text(), server_default="full", nullable=False))
    op.add_column("api_keys", sa.Column("agent_id", sa.Text(), nullable=True))
    op.add_column("api_keys", sa.Column("expires_at", sa.DateTime(timezone=True), nullable=True))
    op.add_column("api_keys", sa.Column("requester", sa.JSON(), nullable=True))
    op.add_column("runs", sa.Column("requester", sa.JSON(), nullable=True))
    op.add_column("messages", sa.Column("file_data", sa.JSON(), nullable=True))
    op.add_column("approvals", sa.Column("deferral", sa.JSON(), nullable=True))
