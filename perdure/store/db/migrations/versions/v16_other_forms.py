"""Marks what is indexed as lacking its words' other forms, which a background loop then adds."""

from alembic import op

revision = "16"
down_revision = "15"


def upgrade() -> None:
    op.execute("ALTER TABLE corpora ADD stale_until integer NOT NULL DEFAULT 0")
    op.execute("UPDATE corpora SET stale_until = size")
