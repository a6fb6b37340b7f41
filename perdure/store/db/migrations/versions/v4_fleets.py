"""Adds templates, usage and retention."""

from datetime import datetime

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import postgresql

revision = "4"
down_revision = "3"


def upgrade() -> None:
    _usage()
    _templates()
    _erasure_jobs()


def _stamp(name: str = "created_at") -> sa.Column[datetime]:
    return sa.Column(name, sa.DateTime(timezone=True), server_default=sa.text("now()"), nullable=False)


def _usage() -> None:
    op.add_column("runs", sa.Column("template", sa.Text()))
    op.add_column("runs", sa.Column("template_version", sa.Integer()))
    op.add_column("runs", sa.Column("counted", sa.Boolean(), server_default="false", nullable=False))
    op.create_table(
        "usage",
        _stamp(),
        sa.Column("seconds", sa.Double(), nullable=False),
        sa.Column("prompt_tokens", sa.BigInteger(), nullable=False),
        sa.Column("cached_tokens", sa.BigInteger(), nullable=False),
        sa.Column("cache_write_tokens", sa.BigInteger(), nullable=False),
        sa.Column("completion_tokens", sa.BigInteger(), nullable=False),
        sa.Column("runs", sa.Integer(), nullable=False),
        sa.Column("failed_runs", sa.Integer(), nullable=False),
        sa.Column("steps", sa.Integer(), nullable=False),
        sa.Column("tenant_id", sa.Text(), nullable=False),
        sa.Column("agent_id", sa.Text(), nullable=False),
        sa.Column("model", sa.Text(), nullable=False),
        sa.Column("cost", sa.Double()),
        sa.Column("template", sa.Text()),
        sa.Column("template_version", sa.Integer()),
        sa.Column("tags", postgresql.ARRAY(sa.Text()), nullable=False),
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("run_id", "model"),
    )


def _templates() -> None:
    op.add_column("agents", sa.Column("retention", sa.JSON()))
    op.add_column("agents", sa.Column("version", sa.Integer(), server_default="1", nullable=False))
    op.add_column("agents", sa.Column("template", sa.Text()))
    op.add_column("agents", sa.Column("template_version", sa.Integer()))
    op.add_column("agents", sa.Column("overrides", sa.JSON()))
    op.add_column("agents", sa.Column("ancestors", postgresql.ARRAY(sa.Text()), server_default="{}", nullable=False))
    op.create_table(
        "templates",
        sa.Column("tenant_id", sa.Text(), sa.ForeignKey("tenants.id"), primary_key=True),
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("version", sa.Integer(), nullable=False),
        sa.Column("canary", sa.Integer()),
        sa.Column("share", sa.Double(), nullable=False),
        sa.Column("latest", sa.Integer(), nullable=False),
        sa.Column("earlier", postgresql.ARRAY(sa.Integer()), nullable=False),
        _stamp("changed_at"),
    )
    op.create_table(
        "template_versions",
        sa.Column("tenant_id", sa.Text(), primary_key=True),
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("number", sa.Integer(), primary_key=True),
        sa.Column("source", sa.JSON(), nullable=False),
        sa.Column("definition", sa.JSON(), nullable=False),
        _stamp(),
        sa.ForeignKeyConstraint(["tenant_id", "name"], ["templates.tenant_id", "templates.name"], ondelete="CASCADE"),
    )


def _erasure_jobs() -> None:
    op.create_table(
        "erasure_jobs",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("tenant_id", sa.Text(), nullable=False),
        sa.Column("agent_id", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("before", sa.DateTime(timezone=True)),
        sa.Column("keep_learned", sa.Boolean(), nullable=False),
        sa.Column("workflow_ids", postgresql.ARRAY(sa.Text()), nullable=False),
        sa.Column("receipt", sa.JSON(), nullable=False),
        _stamp("due_at"),
        _stamp(),
        sa.Column("completed_at", sa.DateTime(timezone=True)),
    )
