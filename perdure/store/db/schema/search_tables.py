"""The index of words and vectors."""

from pgvector.sqlalchemy import HALFVEC
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ForeignKey,
    Identity,
    Index,
    Integer,
    PrimaryKeyConstraint,
    Table,
    Text,
    text,
)
from sqlalchemy.dialects.postgresql import ARRAY, JSONB

from perdure.store.db.schema.columns import counter, metadata, optional_owner, required, stamp

corpora = Table(
    "corpora",
    metadata,
    Column("id", Integer, Identity(), primary_key=True),
    required("key", unique=True),
    optional_owner("agent_id", "agents", index=True),
    optional_owner("archive_id", "archives", index=True),
    counter("size"),
    required("total_length", BigInteger, server_default="0"),
    required("speakers", ARRAY(Text), server_default="{}"),
    counter("stale_until"),  # Entries before this number lack their words' other forms.
    Index("stale_corpora", "id", postgresql_where=text("stale_until > 0")),
)

# A trigger deletes an entry's postings and vectors with it. Foreign keys would need a second index on each.
entries = Table(
    "entries",
    metadata,
    Column("corpus_id", Integer, ForeignKey("corpora.id", ondelete="CASCADE"), primary_key=True),
    Column("number", Integer, primary_key=True),
    optional_owner("message_id", "messages", unique=True),
    optional_owner("passage_id", "passages", unique=True),
    Column("conversation_id", Text),
    Column("session", Integer),
    Column("role", Text),
    Column("speaker", Text),
    Column("audience", Text),
    required("terms", JSONB),
    required("length", Integer),
    stamp(),
    Index("entries_by_time", "corpus_id", "created_at", "number"),
)

postings = Table(
    "postings",
    metadata,
    required("corpus_id", Integer),
    required("number", Integer),
    required("count", Integer),
    required("term", Text(collation="C")),
    PrimaryKeyConstraint("corpus_id", "term", "number", postgresql_include=["count"]),
)

spaces = Table(
    "spaces",
    metadata,
    Column("id", Integer, Identity(), primary_key=True),
    Column("corpus_id", Integer, ForeignKey("corpora.id", ondelete="CASCADE"), nullable=False, index=True),
    required("model"),
    Column("width", Integer),
    counter("size"),
    counter("embedded_until"),
    required("indexed", Boolean, server_default="false"),
    Index("spaces_to_embed", "model", postgresql_where=text("embedded_until < size")),
)

vectors = Table(
    "vectors",
    metadata,
    Column("space_id", Integer, ForeignKey("spaces.id", ondelete="CASCADE"), primary_key=True),
    Column("number", Integer, primary_key=True),
    required("embedding", HALFVEC()),
)
