"""The kinds of column that many tables have."""

from datetime import datetime
from typing import Any

from sqlalchemy import JSON, BigInteger, Column, DateTime, ForeignKey, Identity, Integer, MetaData, Text, func, text

metadata = MetaData()

# `json`, not `jsonb`, which reorders keys: a prompt must render again byte for byte.
Document = JSON(none_as_null=True)
UNFINISHED = text("status IN ('created', 'running')")


def id_column() -> Column[str]:
    return Column("id", Text, primary_key=True)


def required(name: str, column_type: Any = Text, **options: Any) -> Column[Any]:
    return Column(name, column_type, nullable=False, **options)


def owner(name: str, table: str, **options: Any) -> Column[str]:
    return Column(name, Text, ForeignKey(f"{table}.id", ondelete="CASCADE"), nullable=False, **options)


def optional_owner(name: str, table: str, **options: Any) -> Column[str]:
    return Column(name, Text, ForeignKey(f"{table}.id", ondelete="CASCADE"), **options)


def counter(name: str) -> Column[int]:
    return required(name, Integer, server_default="0")


def tenant() -> Column[str]:
    return Column("tenant_id", Text, ForeignKey("tenants.id"), nullable=False)


def ordinal() -> Column[int]:
    """Creation order, for paging. Timestamps can tie."""
    return Column("ordinal", BigInteger, Identity(), nullable=False)


def stamp(name: str = "created_at") -> Column[datetime]:
    return Column(name, DateTime(timezone=True), nullable=False, server_default=func.now())


def moment(name: str) -> Column[datetime]:
    return Column(name, DateTime(timezone=True))
