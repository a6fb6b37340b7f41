"""Options that several commands share."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from perdure.cli.client import Client

Url = Annotated[str | None, typer.Option(envvar="PERDURE_URL", help="A server's address. By default, the local one.")]
ApiKey = Annotated[str | None, typer.Option(envvar="PERDURE_API_KEY", help="That server's key, if it has one.")]
DataDir = Annotated[
    Path | None, typer.Option(envvar="PERDURE_DATA_DIR", help="Where the local Postgres and Temporal keep their data.")
]
Model = Annotated[
    str | None, typer.Option(help="A handle such as anthropic/claude-sonnet-5-6. By default, the server's first.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the server's answer as JSON.")]
AgentName = Annotated[str, typer.Argument(metavar="AGENT", help="Its id or name.")]


def connected(
    url: str | None, api_key: str | None, data_dir: Path | None, *, worker: bool = False
) -> AbstractContextManager["Client"]:
    from perdure.cli.client import connect

    return connect(url, api_key, data_dir, "a worker" if worker else "the API")
