"""Blocks, skills, archives, files and facts."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    DateTime,
    ForeignKeyConstraint,
    Index,
    Integer,
    LargeBinary,
    Table,
    Text,
    UniqueConstraint,
    text,
)
from sqlalchemy.dialects.postgresql import ARRAY, ExcludeConstraint

from perdure.store.db.schema.columns import (
    Document,
    counter,
    id_column,
    metadata,
    moment,
    optional_owner,
    ordinal,
    owner,
    required,
    stamp,
    tenant,
)

blocks = Table(
    "blocks",
    metadata,
    id_column(),
    tenant(),
    ordinal(),
    required("label"),
    required("value"),
    Column("description", Text),
    required("limit", Integer),
    required("read_only", Boolean),
    required("tags", ARRAY(Text)),
    Column("metadata", Document),
    required("version", Integer),
    Column("created_with", Text),  # The agent that it was made for, if any.
    stamp(),
    CheckConstraint('char_length(value) <= "limit"', name="blocks_keep_their_limit"),
    UniqueConstraint("id", "label", name="blocks_id_and_label"),
    Index("blocks_made_for_agent", "created_with"),
    Index("blocks_in_order", "tenant_id", "ordinal"),
)

agent_blocks = Table(
    "agent_blocks",
    metadata,
    owner("agent_id", "agents", primary_key=True),
    Column("block_id", Text, primary_key=True, index=True),
    ordinal(),
    required("label"),  # A copy that follows the block's, so that it can be unique for each agent.
    required("read_only", Boolean),
    ForeignKeyConstraint(["block_id", "label"], ["blocks.id", "blocks.label"], onupdate="CASCADE", ondelete="CASCADE"),
    UniqueConstraint("agent_id", "label", name="one_block_for_each_label"),
)

# The blocks that were read-only for an agent when they were detached, and will be again if they come back.
kept_restrictions = Table(
    "kept_restrictions",
    metadata,
    owner("agent_id", "agents", primary_key=True),
    owner("block_id", "blocks", primary_key=True, index=True),
)

block_revisions = Table(
    "block_revisions",
    metadata,
    owner("block_id", "blocks", primary_key=True),
    Column("version", Integer, primary_key=True),
    required("label"),
    required("value"),
    Column("description", Text),
    required("limit", Integer),
    required("read_only", Boolean),
    required("author"),
    Column("step_id", Text, index=True),
    stamp(),
)

skills = Table(
    "skills",
    metadata,
    id_column(),
    tenant(),
    ordinal(),
    required("name"),
    required("description"),
    required("version", Integer),
    Column("created_with", Text, index=True),
    stamp(),
    Index("skills_in_order", "tenant_id", "ordinal"),
)

skill_revisions = Table(
    "skill_revisions",
    metadata,
    owner("skill_id", "skills", primary_key=True),
    Column("version", Integer, primary_key=True),
    required("content", Document),
    required("author"),
    Column("step_id", Text),
    stamp(),
)

agent_skills = Table(
    "agent_skills",
    metadata,
    owner("agent_id", "agents", primary_key=True),
    owner("skill_id", "skills", primary_key=True, index=True),
    required("name"),  # A copy of the skill's, which never changes, so that it can be unique for each agent.
    UniqueConstraint("agent_id", "name", name="one_skill_for_each_name"),
)

archives = Table(
    "archives",
    metadata,
    id_column(),
    tenant(),
    ordinal(),
    required("kind"),
    required("name"),
    Column("description", Text),
    Column("instructions", Text),
    Column("metadata", Document),
    required("chunk_tokens", Integer),
    Column("created_with", Text, index=True),
    counter("version"),
    stamp(),
    stamp("updated_at"),
    Index("archives_in_order", "tenant_id", "ordinal"),
    Index("one_folder_for_each_name", "tenant_id", "name", unique=True, postgresql_where=text("kind = 'folder'")),
)

agent_archives = Table(
    "agent_archives",
    metadata,
    owner("agent_id", "agents", primary_key=True),
    owner("archive_id", "archives", primary_key=True, index=True),
    ordinal(),
    counter("version"),  # Of which files are open.
)

files = Table(
    "files",
    metadata,
    id_column(),
    ordinal(),
    owner("folder_id", "archives"),
    required("name"),
    required("original_name"),
    required("media_type"),
    required("size", BigInteger),
    required("status", index=True),
    Column("error", Text),
    Column("pages", Integer),
    *map(counter, ["pages_read", "empty_pages", "lines", "chunks", "chunks_embedded"]),
    stamp(),
    stamp("updated_at"),
    UniqueConstraint("folder_id", "name", name="one_file_for_each_name"),
)

# A file's bytes, until it has been read.
uploads = Table(
    "uploads",
    metadata,
    owner("file_id", "files", primary_key=True),
    Column("number", Integer, primary_key=True),
    required("data", LargeBinary),
)

file_pages = Table(
    "file_pages",
    metadata,
    owner("file_id", "files", primary_key=True),
    Column("first_line", Integer, primary_key=True),
    required("number", Integer),
    required("text"),
)

open_files = Table(
    "open_files",
    metadata,
    owner("agent_id", "agents", primary_key=True),
    owner("file_id", "files", primary_key=True, index=True),
    required("first_line", Integer),
    Column("last_line", Integer),
    stamp("opened_at"),
)

passages = Table(
    "passages",
    metadata,
    id_column(),
    ordinal(),
    owner("archive_id", "archives"),
    required("text"),
    Column("text_key", Text),
    required("tags", ARRAY(Text)),
    Column("metadata", Document),
    optional_owner("file_id", "files", index=True),
    Column("line", Integer),
    stamp(),
    UniqueConstraint("archive_id", "text_key", name="one_passage_for_each_text"),
    Index("passages_in_order", "archive_id", "created_at", "ordinal"),
    Index("passages_by_tag", "tags", postgresql_using="gin"),
)


def _statement() -> list[Column[Any]]:
    spelled = map(required, ["topic", "subject", "predicate", "object"])
    valid_from = required("valid_from", DateTime(timezone=True))
    return [id_column(), owner("agent_id", "agents"), *spelled, valid_from, Column("message_id", Text), stamp()]


claims = Table(
    "claims",
    metadata,
    *_statement(),
    ordinal(),
    required("predicate_key"),
    required("retracts", Boolean),
    Column("replaces", Boolean),
    Index("claims_of_topic", "agent_id", "topic"),
    Index("claims_in_time", "agent_id", "topic", "valid_from"),
)

facts = Table(
    "facts",
    metadata,
    *_statement(),
    required("ordinal", BigInteger),
    required("slot"),  # Empty if its predicate is single-valued, or else a hash of its object.
    moment("valid_to"),
    required("terms", ARRAY(Text)),
    required("version", Integer),
    ExcludeConstraint(
        ("agent_id", "="),
        ("topic", "="),
        ("slot", "="),
        (text("tstzrange(valid_from, valid_to)"), "&&"),
        name="one_value_at_a_time",
    ),
    Index("facts_in_order", "agent_id", "ordinal"),
    Index("facts_by_end", "agent_id", "topic", "slot", "valid_to"),
)

fact_ledgers = Table("fact_ledgers", metadata, owner("agent_id", "agents", primary_key=True), counter("version"))

many_valued = Table(
    "many_valued",
    metadata,
    owner("agent_id", "agents", primary_key=True),
    Column("predicate_key", Text, primary_key=True),
)

single_valued = Table(
    "single_valued",
    metadata,
    owner("agent_id", "agents", primary_key=True),
    Column("predicate_key", Text, primary_key=True),
)

reflections = Table(
    "reflections",
    metadata,
    owner("conversation_id", "conversations", primary_key=True),
    required("agent_id", index=True),
    *map(counter, ["read_until", "runs", "failures"]),
    Column("due_at", DateTime(timezone=True), index=True),
    Column("run_id", Text),  # The pass that is under way.
    required("remembered", Boolean, server_default="false"),  # It is read with or without a sleep-time agent.
)
