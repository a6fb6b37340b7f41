"""Tenants, their keys, and what belongs to the installation as a whole."""

from sqlalchemy import BigInteger, Column, Double, Integer, LargeBinary, Table, Text

from perdure.store.db.schema.columns import Document, id_column, metadata, moment, required, stamp, tenant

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

sweep_leases = Table(
    "sweep_leases", metadata, id_column(), Column("holder", Text), required("position"), stamp("free_at")
)
