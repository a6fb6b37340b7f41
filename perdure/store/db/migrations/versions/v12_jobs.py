"""Adds what steers, pauses and bounds an agent's runs."""

import sqlalchemy as sa
from alembic import op

revision = "12"
down_revision = "11"


def upgrade() -> None:
    op.add_column("agents", sa.Column("max_steps", sa.Integer(), server_default="50", nullable=False))
    for table in ("agents", "templates"):
        op.add_column(table, sa.Column("paused_at", sa.DateTime(timezone=True)))
