"""Tenants, their keys, and what belongs to the installation as a whole."""

from sqlalchemy import BigInteger, Column, Double, ForeignKey, Index, Integer, LargeBinary, Table, Text
from sqlalchemy.dialects.postgresql import ARRAY

from perdure.store.db.schema.columns import Document, id_column, metadata, moment, ordinal, required, stamp, tenant

tenants = Table(
    "tenants", metadata, id_column(), Column("sealed_webhook_secret", LargeBinary), Column("budget", Document), stamp()
)

api_keys = Table(
    "api_keys",
    metadata,
    id_column(),
    tenant(),
    Column("name", Text),
    required("hash", unique=True),
    required("hint"),
    stamp(),
    moment("revoked_at"),
    required("access", server_default="full"),
    Column("agent_id", Text),  # No foreign key: deleting an agent must not take the server's last key with it.
    moment("expires_at"),
    Column("requester", Document),
    required("tokens_per_day", BigInteger, server_default="5000000"),
    Column("budget", Document),
    required("scopes", Document, server_default="[]"),
    required("groups", Document, server_default="[]"),
)

tenant_providers = Table(
    "tenant_providers",
    metadata,
    Column("tenant_id", Text, ForeignKey("tenants.id"), primary_key=True),
    Column("name", Text, primary_key=True),
    required("sealed_key", LargeBinary),
    Column("base_url", Text),
    Column("limits", Document),
    stamp("updated_at"),
)

# No foreign key, so that an entry outlasts all that it names.
audit = Table(
    "audit",
    metadata,
    id_column(),
    ordinal(),
    required("tenant_id"),
    required("actor"),
    required("action"),
    required("ids", ARRAY(Text)),
    required("fields", ARRAY(Text)),
    Column("address", Text),
    required("outcome"),
    stamp(),
    Index("audit_in_order", "tenant_id", "ordinal"),
    Index("audit_by_actor", "tenant_id", "actor", "ordinal"),
    Index("audit_by_id", "ids", postgresql_using="gin"),
    Index("audit_by_time", "created_at", postgresql_using="brin"),
)

provider_shares = Table(
    "provider_shares",
    metadata,
    Column("provider", Text, primary_key=True),
    Column("process", Text, primary_key=True),
    required("running", Integer),
    Column("best_rank", Double),
    required("paced_until", Double),
    stamp("alive_until"),
)

signal_receipts = Table("signal_receipts", metadata, id_column(), stamp())

# Where a deleted row stood, so that a client that deletes as it pages can still ask for the next page.
tombstones = Table(
    "tombstones",
    metadata,
    id_column(),
    required("ordinal", BigInteger),
    Column("tenant_id", Text),
    stamp(),
    stamp("deleted_at"),
)

# One for each secret key that a server has taken over with. It does not give the key away.
secret_key_marks = Table("secret_key_marks", metadata, id_column())

sweep_leases = Table(
    "sweep_leases", metadata, id_column(), Column("holder", Text), required("position"), stamp("free_at")
)
