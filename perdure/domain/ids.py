"""Ids have the form `<kind>-<uuid4>`."""

from hashlib import sha256
from uuid import UUID, uuid4

from pydantic_core import to_json

KEY_PREFIX = "key:"  # Before an agent's key, where its id would go.
DEFAULT_TENANT = "default"
DELETED_TENANT = "(deleted)"  # It owns what has been deleted and is not yet removed. No key can be made for it.


def new_id(kind: str) -> str:
    return f"{kind}-{uuid4()}"


def derived_id(kind: str, *key: str | int) -> str:
    """The same id for the same key, so that a repeated write finds the first one."""
    return f"{kind}-{UUID(hex=digest(kind, *key)[:32], version=4)}"


def digest(*values: object) -> str:
    return sha256(to_json(values)).hexdigest()


def id_pattern(kind: str) -> str:
    return rf"^{kind}-[0-9a-f]{{8}}(-[0-9a-f]{{4}}){{3}}-[0-9a-f]{{12}}$"
