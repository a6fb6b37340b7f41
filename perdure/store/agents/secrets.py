"""Secrets, encrypted before they reach Postgres."""

import hmac
import json
import os
import tempfile
from base64 import b64encode, urlsafe_b64encode
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from hashlib import sha256
from pathlib import Path

from cryptography.fernet import Fernet, InvalidToken, MultiFernet
from sqlalchemy import delete, func, insert, select, update

from perdure.domain.base import Json
from perdure.domain.errors import Invalid
from perdure.domain.runs.requesters import Requester
from perdure.settings import SECRET_KEY_FILE, Settings
from perdure.store.db.database import Connection
from perdure.store.db.schema import UNFINISHED, agent_secrets, api_keys, mcp_servers, runs, tenant_providers, tenants

MASK = "********"  # Shown in place of a value. Sent back, it keeps the value.
SEALED_COLUMNS = (
    agent_secrets.c.sealed,
    mcp_servers.c.sealed,
    tenants.c.sealed_webhook_secret,
    tenant_providers.c.sealed_key,
)
_SAMPLED = 100


class Vault:
    """Encrypts with `PERDURE_SECRET_KEY`, and decrypts with that or one of `PERDURE_OLD_SECRET_KEYS`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def seal(self, text: str) -> bytes:
        return self._fernet.encrypt(text.encode())

    def open(self, sealed: bytes) -> str:
        try:
            return self._fernet.decrypt(sealed).decode()
        except InvalidToken:
            raise Invalid(
                "A secret was stored under another key. "
                "Give every process that one, as PERDURE_SECRET_KEY or in PERDURE_OLD_SECRET_KEYS."
            ) from None

    def can_open(self, sealed: bytes) -> bool:
        with suppress(InvalidToken):
            self._fernet.decrypt(sealed)
            return True
        return False

    def is_current(self, sealed: bytes) -> bool:
        with suppress(InvalidToken):
            _fernet_of(self._key).decrypt(sealed)
            return True
        return False

    def requester(self, sender: str | None, context: Json | None, secrets: Mapping[str, str] | None) -> Requester:
        """A requester with its secrets sealed."""
        if not secrets:
            return Requester(sender=sender, context=context)
        text = json.dumps(secrets, sort_keys=True)
        signed = hmac.new(self._key, b"secrets of a request " + text.encode(), sha256).hexdigest()
        return Requester(sender=sender, context=context, sealed_secrets=self.seal(text).decode(), secrets_digest=signed)

    def callback_token(self, call_key: str) -> str:
        """The same for each attempt at a call."""
        return _callback_token(self._key, call_key)

    def callback_tokens(self, call_key: str) -> list[str]:
        """All that its attempts may have been given, if the key has changed between them."""
        return [_callback_token(key, call_key) for key in (self._key, *self._old_keys)]

    @property
    def new_key_mark(self) -> str | None:
        """Stands for the present key, while it is replacing others."""
        return hmac.new(self._key, b"mark of a key", sha256).hexdigest() if self._old_keys else None

    def secrets_of(self, requester: Requester | None) -> dict[str, str]:
        sealed = requester and requester.sealed_secrets
        return json.loads(self.open(sealed.encode())) if sealed else {}

    @cached_property
    def _fernet(self) -> MultiFernet:
        return MultiFernet(map(_fernet_of, (self._key, *self._old_keys)))

    @cached_property
    def _old_keys(self) -> list[bytes]:
        given = self._settings.old_secret_keys
        listed = given.get_secret_value() if given else ""
        # The whole too, since a key may itself have a comma.
        return [_derived(key) for key in dict.fromkeys([*listed.split(","), listed]) if key.strip()]

    @cached_property
    def _key(self) -> bytes:
        given = self._settings.secret_key
        key = given.get_secret_value() if given else _generated_key(self._settings.data_dir)
        return _derived(key)


def _derived(key: str) -> bytes:
    return sha256(key.strip().encode()).digest()


def _fernet_of(key: bytes) -> Fernet:
    return Fernet(urlsafe_b64encode(key))


def _callback_token(key: bytes, call_key: str) -> str:
    return hmac.new(key, b"callback of " + call_key.encode(), sha256).hexdigest()[:40]


def _generated_key(data_dir: Path) -> str:
    try:
        if not (path := data_dir / SECRET_KEY_FILE).exists():
            data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=data_dir) as new, suppress(FileExistsError):
                new.write(Fernet.generate_key())
                new.flush()
                os.fsync(new.fileno())
                os.link(new.name, path)  # Whole or not at all, and never over another process's.
        return path.read_text()
    except OSError as error:
        raise Invalid(
            f"Secrets need a key. Set PERDURE_SECRET_KEY, since {data_dir} cannot hold one: {error.strerror}."
        ) from None


async def webhook_secret(conn: Connection, vault: Vault, tenant_id: str, *, rotate: bool = False) -> str:
    """A tenant's secret for signing webhooks, which is made when it is first needed."""
    new, stored = vault.seal(f"whsec_{b64encode(os.urandom(32)).decode()}"), tenants.c.sealed_webhook_secret
    if not rotate and (sealed := await conn.scalar(select(stored).filter_by(id=tenant_id))):
        return vault.open(sealed)
    written = update(tenants).filter_by(id=tenant_id).values({stored: new if rotate else func.coalesce(stored, new)})
    return vault.open((await conn.execute(written.returning(stored))).scalar_one())


async def replace(conn: Connection, vault: Vault, agent_id: str, secrets: Mapping[str, str]) -> None:
    kept = [name for name, value in secrets.items() if value == MASK]
    if unknown := set(kept) - set((await names(conn, [agent_id]))[agent_id]):
        raise Invalid(f"The secret {min(unknown)} has the mask for its value. Send the real one.")
    await conn.execute(
        delete(agent_secrets).where(agent_secrets.c.agent_id == agent_id, agent_secrets.c.name.not_in(kept))
    )
    if rows := [
        {"agent_id": agent_id, "name": k, "sealed": vault.seal(v)} for k, v in secrets.items() if k not in kept
    ]:
        await conn.execute(insert(agent_secrets), rows)


async def of_agent(conn: Connection, vault: Vault, agent_id: str) -> dict[str, str]:
    rows = await conn.execute(select(agent_secrets.c.name, agent_secrets.c.sealed).filter_by(agent_id=agent_id))
    return {name: vault.open(sealed) for name, sealed in rows}


async def of_call(conn: Connection, vault: Vault, agent_id: str, requester: Requester | None) -> dict[str, str]:
    """All that a tool may have been given."""
    return await of_agent(conn, vault, agent_id) | vault.secrets_of(requester)


async def names(conn: Connection, agent_ids: Sequence[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {agent_id: [] for agent_id in agent_ids}
    query = select(agent_secrets.c.agent_id, agent_secrets.c.name).where(agent_secrets.c.agent_id.in_(agent_ids))
    for agent_id, name in await conn.execute(query.order_by(agent_secrets.c.name)):
        found[agent_id].append(name)
    return found


async def sample(conn: Connection) -> list[bytes]:
    """Some encrypted values of each kind that is stored, to try a key on."""
    found: list[bytes] = []
    for kind in SEALED_COLUMNS:
        found += await conn.scalars(select(kind).where(kind.is_not(None)).limit(_SAMPLED))
    for table, which in ((api_keys, api_keys.c.revoked_at.is_(None)), (runs, UNFINISHED)):
        text = table.c.requester["sealed_secrets"].as_string()
        found += map(str.encode, await conn.scalars(select(text).where(which, text.is_not(None)).limit(_SAMPLED)))
    return found


async def abandon_old_key(conn: Connection, vault: Vault) -> None:
    """Gives each tenant a webhook secret that this key opens, after which a server starts with it."""
    for tenant_id, sealed in await conn.execute(select(tenants.c.id, tenants.c.sealed_webhook_secret)):
        if not (sealed and vault.can_open(sealed)):
            await webhook_secret(conn, vault, tenant_id, rotate=True)
