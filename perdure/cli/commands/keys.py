"""`perdure keys ...` These go straight to the database, so no key is needed to make the first."""

from datetime import timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from perdure.cli.options import AsJson, DataDir
from perdure.cli.screen import aside, print_json, print_table, say, when
from perdure.domain.ids import DEFAULT_TENANT

if TYPE_CHECKING:
    from perdure.store.agents.keys import ApiKey
    from perdure.store.db.database import Connection

app = typer.Typer(help="Make, list and revoke API keys.", no_args_is_help=True)


@app.command()
def create(
    tenant: Annotated[str, typer.Option(help="Whose agents it reaches. A new name makes a tenant.")] = DEFAULT_TENANT,
    name: Annotated[str | None, typer.Option(help="What it is for.")] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="It can read everything, and change nothing.")] = False,
    agent: Annotated[str | None, typer.Option(help="It can only talk to this agent: an id, or key:KEY.")] = None,
    expires_in: Annotated[
        int | None, typer.Option(min=1, max=10**9, metavar="SECONDS", help="By default never, or with --agent an hour.")
    ] = None,
    tokens_per_day: Annotated[
        int | None, typer.Option(min=0, max=10**15, help="With --agent: in place of the default limit. 0 is none.")
    ] = None,
    as_json: AsJson = False,
    data_dir: DataDir = None,
) -> None:
    """Print a new key. From the first one on, every request needs a key."""
    from perdure.cli.database import in_transaction
    from perdure.domain.base import given, now
    from perdure.store.agents import agents, keys
    from perdure.store.agents.keys import KeyAccess
    from perdure.tools.builtin import registry

    if read_only and agent:
        raise typer.BadParameter("give either --read-only or --agent.")
    if tokens_per_day is not None and not agent:
        raise typer.BadParameter("--tokens-per-day needs --agent.")
    access = KeyAccess.TALK if agent else KeyAccess.READ if read_only else KeyAccess.FULL
    seconds = expires_in or (keys.DEFAULT_SECONDS if agent else None)
    if seconds and access is KeyAccess.FULL:
        raise typer.BadParameter("--expires-in needs --read-only or --agent.")

    async def make(conn: "Connection") -> tuple["ApiKey", str]:
        agent_id = agent and (await agents.get(conn, tenant, await agents.id_of(conn, tenant, agent))).id
        expires_at = now() + timedelta(seconds=seconds) if seconds else None
        limits = given(agent_id=agent_id, expires_at=expires_at, tokens_per_day=tokens_per_day)
        made = await keys.create(conn, tenant, name, access, **limits)
        await registry.install_for(conn, tenant)
        return made

    key, secret = in_transaction(data_dir, make)
    if as_json:
        print_json({**key.shown(), "key": secret})
    else:
        aside(f"Made {key.id} for the tenant {tenant}. Keep this key, since it cannot be shown again:")
        say(secret)


@app.command("list")
def list_keys(as_json: AsJson = False, data_dir: DataDir = None) -> None:
    """List the keys, without their secrets."""
    from perdure.cli.database import in_transaction
    from perdure.store.agents import keys

    found = [key.shown() for key in in_transaction(data_dir, keys.every)]
    if as_json:
        print_json(found)
    else:
        rows = [
            [k["id"], k["tenant_id"], k["name"], k["access"], k["hint"]]
            + [when(k[moment], "") for moment in ("created_at", "expires_at", "revoked_at")]
            for k in found
        ]
        print_table(["id", "tenant", "name", "access", "ends in", "made", "expires", "revoked"], rows)


@app.command()
def revoke(key_id: Annotated[str, typer.Argument(metavar="ID")], data_dir: DataDir = None) -> None:
    """Refuse a key from now on. Its tenant's agents carry on."""
    from perdure.cli.database import in_transaction
    from perdure.store.agents import keys

    in_transaction(data_dir, lambda conn: keys.revoke(conn, key_id))
    say(f"Revoked {key_id}.")


@app.command("abandon-secret-key")
def abandon_secret_key(data_dir: DataDir = None) -> None:
    """Let servers start with the present secret key, when the one that sealed the stored secrets is lost."""
    from perdure.cli.database import in_transaction
    from perdure.settings import load_settings
    from perdure.store.agents import secrets

    vault = secrets.Vault(load_settings(data_dir=data_dir))
    in_transaction(data_dir, lambda conn: secrets.abandon_old_key(conn, vault))
    print("Set the secrets of agents, talk keys and MCP servers again, and give webhooks' receivers their new secret.")
