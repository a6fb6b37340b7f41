"""`perdure audit`"""

import sys
from typing import Annotated, Literal

import typer

from perdure.cli.options import ApiKey, AsJson, DataDir, Since, Until, Url, connected
from perdure.cli.screen import print_json, print_table, when


def audit(
    since: Since = None,
    until: Until = None,
    actor: Annotated[str | None, typer.Option(help="A key's id, oidc:SUBJECT, signal and so on.")] = None,
    action: Annotated[str | None, typer.Option(help="Any part of it, such as DELETE or verdict.")] = None,
    agent: Annotated[str | None, typer.Option(help="An agent's id, name or key:KEY.")] = None,
    about: Annotated[str | None, typer.Option(help="Any other id, or template:NAME.")] = None,
    outcome: Annotated[Literal["done", "failed", "refused"] | None, typer.Option(help="How it ended.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=1000)] = 50,
    export: Annotated[bool, typer.Option("--export", help="Print all that match as JSON lines, oldest first.")] = False,
    as_json: AsJson = False,
    url: Url = None,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
) -> None:
    """Show who did what, newest first."""
    with connected(url, api_key, data_dir) as client:
        wanted = {"since": since, "until": until, "actor": actor, "action": action, "about": about, "outcome": outcome}
        wanted["agent_id"] = agent and client.agent_id(agent)
        if export:
            sys.stdout.buffer.writelines(client.chunks("/audit/export", **wanted))
            return
        entries = client.get("/audit", **wanted, limit=limit)
    if as_json:
        print_json(entries)
    else:
        rows: list[list[object]] = [
            [when(e["created_at"]), e["actor"], e["address"], e["action"], e["outcome"], " ".join(e["ids"])]
            for e in entries
        ]
        print_table(["when", "who", "from", "what", "outcome", "about"], rows)
