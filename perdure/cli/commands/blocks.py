"""`perdure blocks ...`"""

from typing import TYPE_CHECKING, Annotated
from urllib.parse import quote

import typer

from perdure.cli.options import AgentName, ApiKey, AsJson, DataDir, Url, connected
from perdure.cli.screen import print_json, print_table, print_unified, say, when

if TYPE_CHECKING:
    from perdure.cli.client import Client

app = typer.Typer(help="List, compare and restore the versions of a block.", no_args_is_help=True)

Label = Annotated[str, typer.Argument(help="The block's label.")]


def _block(client: "Client", agent: str, label: str) -> str:
    block = client.get(f"/agents/{client.agent(agent)['id']}/core-memory/blocks/{quote(label)}")
    return f"/blocks/{block['id']}"


@app.command()
def history(
    agent: AgentName,
    label: Label,
    limit: int = 50,
    as_json: AsJson = False,
    url: Url = None,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
) -> None:
    """List a block's versions, newest first."""
    with connected(url, api_key, data_dir) as client:
        found = client.get(f"{_block(client, agent, label)}/revisions", limit=limit)
    rows: list[list[object]] = [
        [r["version"], when(r["created_at"]), r["author"], " ".join(r["value"].split())[:70]] for r in found
    ]
    print_json(found) if as_json else print_table(["version", "when", "by", "value"], rows)


@app.command()
def diff(
    agent: AgentName,
    label: Label,
    since: Annotated[int | None, typer.Argument(help="A version. By default, the one before the other.")] = None,
    version: Annotated[int | None, typer.Argument(help="By default, the current one.")] = None,
    url: Url = None,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
) -> None:
    """Show what changed between two versions."""
    wanted = {name: value for name, value in {"since": since, "version": version}.items() if value is not None}
    with connected(url, api_key, data_dir) as client:
        print_unified(client.get(f"{_block(client, agent, label)}/diff", **wanted)["diff"] or "The text is the same.")


@app.command()
def restore(
    agent: AgentName, label: Label, version: int, url: Url = None, api_key: ApiKey = None, data_dir: DataDir = None
) -> None:
    """Bring back a version's text, as a new version."""
    with connected(url, api_key, data_dir) as client:
        block = client.post(f"{_block(client, agent, label)}/restore", version=version)
    say(f"{label} has the text of version {version} again, as version {block['version']}.")
