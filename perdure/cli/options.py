from pathlib import Path
from typing import Annotated

import typer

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
