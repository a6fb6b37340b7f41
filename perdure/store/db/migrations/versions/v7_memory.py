"""Lets a claim say whether it replaces other values, and keeps safeguards while a tool or a block is detached."""

import sqlalchemy as sa
from alembic import op

revision = "7"
down_revision = "6"

# The blocks that a template unlocked, and that are read-only in the version which their agent is now on.
_LOCK_AGAIN = """
WITH locked AS (
    UPDATE blocks SET read_only = true, version = blocks.version + 1
    FROM agents JOIN template_versions AS t
        ON (t.tenant_id, t.name, t.number) = (agents.tenant_id, agents.template, agents.template_version)
    WHERE blocks.created_with = agents.id AND NOT blocks.read_only
        AND EXISTS (
            SELECT FROM json_array_elements(t.definition -> 'blocks') AS wanted
            WHERE wanted ->> 'label' = blocks.label AND wanted ->> 'read_only' = 'true'
        )
        AND EXISTS (
            SELECT FROM block_revisions AS unlocking
            WHERE block_id = blocks.id AND author LIKE 'template %' AND version = 1 + (
                SELECT coalesce(max(version), 0) FROM block_revisions WHERE block_id = blocks.id AND read_only
            )
        )
    RETURNING blocks.*, 'template ' || t.name || '@' || t.number AS author
)
INSERT INTO block_revisions (block_id, version, label, value, description, "limit", read_only, author)
SELECT id, version, label, value, description, "limit", read_only, author FROM locked
"""


def upgrade() -> None:
    op.execute(_LOCK_AGAIN)  # First, since nobody waits for us until a table is altered.
    # Null for the claims that are stored: they keep the timelines that they made, and no new one ends a value unasked.
    op.add_column("claims", sa.Column("replaces", sa.Boolean()))
    op.add_column("agents", sa.Column("memory_instructions", sa.Boolean(), server_default="true", nullable=False))
    op.create_table("single_valued", _agent_id(), sa.Column("predicate_key", sa.Text(), primary_key=True))
    op.create_table("kept_gates", _agent_id(), sa.Column("tool_name", sa.Text(), primary_key=True))
    op.create_table(
        "kept_restrictions",
        _agent_id(),
        sa.Column("block_id", sa.Text(), sa.ForeignKey("blocks.id", ondelete="CASCADE"), primary_key=True),
    )


def _agent_id() -> sa.Column[str]:
    return sa.Column("agent_id", sa.Text(), sa.ForeignKey("agents.id", ondelete="CASCADE"), primary_key=True)
