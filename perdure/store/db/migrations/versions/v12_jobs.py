"""Adds what steers, pauses and bounds an agent's runs, and what lets them last for weeks."""

import sqlalchemy as sa
from alembic import op

revision = "12"
down_revision = "11"

_PARALLEL = """
UPDATE tools SET parallel = true FROM tool_revisions r
WHERE r.id = tools.revision AND r.content ->> 'idempotent' = 'true' AND tools.kind NOT IN ('edit', 'ask')
"""
_INNER_CALLS = """
CREATE TABLE inner_calls (
    step_id text REFERENCES steps ON DELETE CASCADE,
    index integer,
    part integer,
    key text NOT NULL,
    tool text NOT NULL,
    arguments text NOT NULL,
    digest text NOT NULL,
    consent text,
    started_by text,
    outcome text,
    matched text[] NOT NULL DEFAULT '{}',
    result json,
    excerpt text,
    created_at timestamptz NOT NULL DEFAULT now(),
    completed_at timestamptz,
    PRIMARY KEY (step_id, index, part)
)
"""
_SCRATCH_FILES = """
CREATE TABLE scratch_files (
    turn_id text REFERENCES runs ON DELETE CASCADE, path text, data bytea NOT NULL, PRIMARY KEY (turn_id, path)
)
"""
_UPLOADS = """
UPDATE waits SET payload = json_build_object('in_worker', true, 'uploads', result), result = NULL WHERE kind = 'worker'
"""


def upgrade() -> None:
    _controls()
    _long_calls()


def _long_calls() -> None:
    for name in ("parallel", "background"):
        op.add_column("tools", sa.Column(name, sa.Boolean(), server_default="false", nullable=False))
    op.execute(_PARALLEL)
    op.execute(_UPLOADS)
    op.execute("ALTER TABLE calls ADD key text, ADD script json")
    op.execute(_INNER_CALLS)
    op.execute(_SCRATCH_FILES)


def _controls() -> None:
    op.add_column("agents", sa.Column("max_steps", sa.Integer(), server_default="50", nullable=False))
    for table in ("agents", "templates"):
        op.add_column(table, sa.Column("paused_at", sa.DateTime(timezone=True)))
    for table in ("agents", "runs"):
        op.add_column(table, sa.Column("if_busy", sa.Text(), server_default="queue", nullable=False))
    op.add_column("agents", sa.Column("merge_seconds", sa.Double(), server_default="0", nullable=False))
    op.add_column("runs", sa.Column("merged_into", sa.Text()))
    op.drop_index("one_running_run")  # `one_run_at_work` takes its place.
    at_work = sa.text("status = 'running' AND merged_into IS NULL")
    op.create_index("one_run_at_work", "runs", ["conversation_id"], unique=True, postgresql_where=at_work)
    for table in ("agents", "tenants", "api_keys"):
        op.add_column(table, sa.Column("budget", sa.JSON(none_as_null=True)))
    op.add_column("usage", sa.Column("cause_id", sa.Text()))
    op.create_table(
        "daily_costs",
        sa.Column("tenant_id", sa.Text(), primary_key=True),
        sa.Column("day", sa.Date(), primary_key=True),
        sa.Column("agent_id", sa.Text(), primary_key=True),
        sa.Column("holder", sa.Text(), primary_key=True),
        sa.Column("cost", sa.Double(), nullable=False),
    )
