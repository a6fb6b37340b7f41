"""Adds the log of erasures, and the record of what deleted agents have left behind."""

import sqlalchemy as sa
from alembic import op

revision = "9"
down_revision = "8"


def upgrade() -> None:
    op.create_table(
        "erasure_log",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("item_id", sa.Text(), nullable=False),
        sa.Column("before", sa.DateTime(timezone=True)),
        sa.Column("keep_learned", sa.Boolean(), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), server_default=sa.text("now()"), nullable=False),
    )
    op.create_table(
        "leftovers",
        sa.Column("tenant_id", sa.Text(), primary_key=True),
        sa.Column("agent_id", sa.Text(), primary_key=True),
        sa.Column("kind", sa.Text(), primary_key=True),
        sa.Column("item_id", sa.Text(), primary_key=True),
        sa.Column("created_at", sa.DateTime(timezone=True), server_default=sa.text("now()"), nullable=False),
    )
    op.execute("""
        INSERT INTO erasure_log (id, kind, item_id, before, keep_learned, created_at)
        SELECT id, CASE kind WHEN 'purge' THEN 'agent' ELSE 'past' END, agent_id, before, keep_learned, created_at
        FROM erasure_jobs WHERE kind <> 'retention'
    """)
    # Agents that were deleted earlier are known by their usage, or by the place that they had in a list.
    op.execute("""
        INSERT INTO leftovers (tenant_id, agent_id, kind, item_id)
        SELECT tenant_id, agent_id, 'agent', agent_id FROM (
            SELECT tenant_id, agent_id FROM usage
            UNION SELECT tenant_id, id FROM tombstones WHERE starts_with(id, 'agent-') AND tenant_id IS NOT NULL
            EXCEPT SELECT tenant_id, id FROM agents
            EXCEPT SELECT tenant_id, agent_id FROM erasure_jobs WHERE kind = 'purge'
        ) AS deleted
    """)
    op.execute("""
        INSERT INTO leftovers (tenant_id, agent_id, kind, item_id)
        SELECT DISTINCT tenant_id, agent_id, 'workflow', listener ->> 'workflow_id'
        FROM runs, json_array_elements(listeners) AS listener WHERE listener ->> 'may_be_gone' = 'true'
    """)
    # A schedule whose last run had been erased could never fire again.
    op.execute("UPDATE schedules SET last_run_id = NULL WHERE NOT EXISTS (SELECT FROM runs WHERE id = last_run_id)")
