"""Leases, so that one worker at a time does a sweep."""

import sqlalchemy as sa
from alembic import op

revision = "8"
down_revision = "7"


def upgrade() -> None:
    op.create_table(
        "sweep_leases",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("holder", sa.Text()),
        sa.Column("position", sa.Text(), nullable=False),
        sa.Column("free_at", sa.DateTime(timezone=True), server_default=sa.text("now()"), nullable=False),
    )
