"""`perdure keys ...` These go straight to the database, so no key is needed to make the first."""

from datetime import timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from perdure.cli.options import AsJson, DataDir
from perdure.cli.screen import aside, print_json, print_table, say, when
from perdure.domain.errors import SetupError
from perdure.domain.ids import DEFAULT_TENANT
from perdure.domain.key_scopes import KeyScope

if TYPE_CHECKING:
    from perdure.store.agents.keys import ApiKey
    from perdure.store.db.database import Connection, Database

_PASSES = 10

app = typer.Typer(help="Make, list and revoke API keys, and change the secret key.", no_args_is_help=True)


@app.command()
def create(
    tenant: Annotated[str, typer.Option(help="Whose agents it reaches. A new name makes a tenant.")] = DEFAULT_TENANT,
    name: Annotated[str | None, typer.Option(help="What it is for.")] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="It can read everything, and change nothing.")] = False,
    scope: Annotated[list[KeyScope] | None, typer.Option(help="It can do only this. Repeat it for several.")] = None,
    group: Annotated[list[str] | None, typer.Option(help="A group that it is in, for the rules of approvals.")] = None,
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
    from perdure.domain.actors import OPERATOR
    from perdure.domain.base import given, now
    from perdure.store.agents import agents, audit, keys
    from perdure.store.agents.audit import Entry
    from perdure.store.agents.keys import KeyAccess
    from perdure.tools.builtin import registry

    scopes = [each for each in KeyScope if each in (scope or ()) or (read_only and each is KeyScope.READ)]
    if agent and (scopes or group):
        raise typer.BadParameter("--agent goes with none of --read-only, --scope and --group.")
    if read_only and len(scopes) > 1:
        raise typer.BadParameter("give either --read-only or --scope.")
    if tokens_per_day is not None and not agent:
        raise typer.BadParameter("--tokens-per-day needs --agent.")
    access = KeyAccess.TALK if agent else KeyAccess.of(scopes) if scopes else KeyAccess.FULL
    seconds = expires_in or (keys.DEFAULT_SECONDS if agent else None)
    if seconds and access is KeyAccess.FULL:
        raise typer.BadParameter("--expires-in needs --read-only, --scope or --agent.")

    async def make(conn: "Connection") -> tuple["ApiKey", str]:
        agent_id = agent and (await agents.get(conn, tenant, await agents.id_of(conn, tenant, agent))).id
        expires_at = now() + timedelta(seconds=seconds) if seconds else None
        limits = given(agent_id=agent_id, expires_at=expires_at, tokens_per_day=tokens_per_day)
        made, secret = await keys.create(conn, tenant, name, access, scopes=scopes, groups=group or [], **limits)
        await registry.install_for(conn, tenant)
        await audit.add(conn, Entry(tenant_id=tenant, actor=OPERATOR.id, action="perdure keys create", ids=[made.id]))
        return made, secret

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
            [
                k["id"],
                k["tenant_id"],
                k["name"],
                ", ".join(k["scopes"]) or k["access"],
                ", ".join(k["groups"]),
                k["hint"],
            ]
            + [when(k[moment], "") for moment in ("created_at", "expires_at", "revoked_at")]
            for k in found
        ]
        print_table(["id", "tenant", "name", "access", "groups", "ends in", "made", "expires", "revoked"], rows)


@app.command()
def revoke(key_id: Annotated[str, typer.Argument(metavar="ID")], data_dir: DataDir = None) -> None:
    """Refuse a key from now on. Its tenant's agents carry on."""
    from perdure.cli.database import in_transaction
    from perdure.domain.actors import OPERATOR
    from perdure.store.agents import audit, keys
    from perdure.store.agents.audit import Entry

    async def refuse(conn: "Connection") -> None:
        tenant = await keys.revoke(conn, key_id)
        await audit.add(conn, Entry(tenant_id=tenant, actor=OPERATOR.id, action="perdure keys revoke", ids=[key_id]))

    in_transaction(data_dir, refuse)
    say(f"Revoked {key_id}.")


@app.command()
def reseal(data_dir: DataDir = None) -> None:
    """Encrypt every stored secret with PERDURE_SECRET_KEY, so that PERDURE_OLD_SECRET_KEYS can go.

    Servers can work meanwhile. If it is cut short, run it again.
    """
    from perdure.cli.database import with_database
    from perdure.domain.actors import OPERATOR
    from perdure.settings import load_settings
    from perdure.store.agents import audit, resealing, secrets
    from perdure.store.agents.audit import Entry

    vault = secrets.Vault(load_settings(data_dir=data_dir))

    async def until_done(database: "Database") -> None:
        await resealing.require_key_in_use(database, vault)
        resealed = 0
        async with audit.recording(
            database, Entry(tenant_id=DEFAULT_TENANT, actor=OPERATOR.id, action="perdure keys reseal")
        ):
            for _ in range(_PASSES):
                resealed += (last := await resealing.reseal(database, vault)).resealed
                if not last.resealed:
                    break
        say(f"Resealed {resealed:,} secrets.")
        if last.resealed:
            raise SetupError("More keep coming under an old key. Give every process the new PERDURE_SECRET_KEY first.")
        if last.unreadable:
            raise SetupError(f"No key opens {last.unreadable:,} of them. Add theirs to PERDURE_OLD_SECRET_KEYS.")
        say(f"All {last.current:,} are under the present key, so the old ones can be removed.")

    with_database(data_dir, until_done)


@app.command("abandon-secret-key")
def abandon_secret_key(data_dir: DataDir = None) -> None:
    """Let servers start with the present secret key, when the one that sealed the stored secrets is lost."""
    from perdure.cli.database import in_transaction
    from perdure.domain.actors import OPERATOR
    from perdure.settings import load_settings
    from perdure.store.agents import audit, secrets
    from perdure.store.agents.audit import Entry

    async def abandon(conn: "Connection") -> None:
        await secrets.abandon_old_key(conn, secrets.Vault(load_settings(data_dir=data_dir)))
        await audit.add(
            conn, Entry(tenant_id=DEFAULT_TENANT, actor=OPERATOR.id, action="perdure keys abandon-secret-key")
        )

    in_transaction(data_dir, abandon)
    say("Set the secrets of agents, talk keys, MCP servers and tenants' providers again.")
    say("Give webhooks' receivers their new secret.")
