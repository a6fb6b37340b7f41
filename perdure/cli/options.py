"""Options that several commands share."""

import re
from contextlib import AbstractContextManager
from datetime import timedelta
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


_UNITS = {"m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def moment(written: str) -> str:
    """Reads a date or a time, or how long ago it was."""
    from perdure.domain.base import now
    from perdure.domain.dates import parse_moment
    from perdure.domain.errors import Invalid

    if ago := re.fullmatch(r"(\d{1,5}) ?([mhdw])", written.strip()):
        return (now() - timedelta(**{_UNITS[ago[2]]: int(ago[1])})).isoformat()
    try:
        found = now() if written == "now" else parse_moment(written, "UTC")
    except Invalid:
        found = None
    if not found:
        raise typer.BadParameter(f"{written!r} is no time. Write it as {_TIMES}")
    return found.isoformat()


def _far_back(written: str) -> str:
    if re.fullmatch(r"\d+ ?m", written.strip()):  # Taken for minutes, months would erase nearly everything.
        raise typer.BadParameter(f"{written!r} could be minutes or months. Write hours or days, as in 180d")
    return moment(written)


_TIMES = "30m, 12h, 90d, 2026-12-01 or 2026-12-01T09:00, in UTC."
Since = Annotated[str | None, typer.Option(parser=moment, metavar="TIME", help=_TIMES)]
Before = Annotated[
    str | None, typer.Option(parser=_far_back, metavar="TIME", help="Instead, all from before a date, or such as 90d.")
]
Until = Annotated[str | None, typer.Option(parser=moment, metavar="TIME", help="That moment itself is left out.")]


def connected(
    url: str | None, api_key: str | None, data_dir: Path | None, *, worker: bool = False
) -> AbstractContextManager["Client"]:
    from perdure.cli.client import connect

    return connect(url, api_key, data_dir, "a worker" if worker else "the API")
