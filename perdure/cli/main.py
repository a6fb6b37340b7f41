"""The `perdure` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import gc
import signal
import sys
from io import TextIOWrapper
from typing import Annotated

import typer

from perdure.cli.commands import (
    agents,
    approvals,
    audit,
    backups,
    blocks,
    files,
    keys,
    memory,
    runs,
    skills,
    steps,
    templates,
    transfer,
    usage,
)
from perdure.cli.options import AgentName, ApiKey, DataDir, Url, connected
from perdure.domain.errors import SetupError
from perdure.starter.types import PerdureError

DEFAULT_PORT = 8283

app = typer.Typer(
    help="Durable, stateful LLM agents on Temporal and Postgres.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(agents.app, name="agents")
app.add_typer(templates.app, name="templates")
app.add_typer(approvals.app, name="approvals")
app.add_typer(blocks.app, name="blocks")
app.add_typer(memory.app, name="memory")
app.add_typer(skills.app, name="skills")
app.add_typer(files.app, name="files")
app.add_typer(runs.app, name="runs")
app.add_typer(steps.app, name="steps")
app.add_typer(keys.app, name="keys")

Host = Annotated[str, typer.Option(help="Any address but loopback needs an API key.")]
Port = Annotated[int, typer.Option(min=0, max=65535)]
UntilStdinCloses = Annotated[bool, typer.Option("--until-stdin-closes", hidden=True)]


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("perdure"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def demo() -> None:
    """Watch an agent remember, and survive kill -9. Takes about a minute, and leaves nothing behind."""
    from perdure.cli.commands.demo import run_demo

    run_demo()


@app.command()
def chat(
    agent: Annotated[
        str | None, typer.Option(help="An agent's id, name or key:KEY. By default, the one you met last time.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="A handle. The agent moves to this model, and stays on it.")] = None,
    local_tools: Annotated[
        bool,
        typer.Option(
            "--local-tools", help="Let the agent use files and commands in this folder, each with your approval."
        ),
    ] = False,
    url: Url = None,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
) -> None:
    """Talk to an agent that remembers you. Starts a server if none is running."""
    from perdure.cli.client import connect
    from perdure.cli.commands.chat import run_chat
    from perdure.cli.default_model import absolute

    with connect(
        url,
        api_key,
        data_dir,
        needs="a model",
        model=(model := model and absolute(model)),
        port=0 if data_dir else DEFAULT_PORT,
    ) as client:
        raise typer.Exit(0 if run_chat(client, agent, model, local_tools) else 1)


@app.command()
def serve(
    host: Host = "127.0.0.1", port: Port = DEFAULT_PORT, data_dir: DataDir = None, leashed: UntilStdinCloses = False
) -> None:
    """Run the API and a worker, with a local Postgres and Temporal unless you name your own."""
    from perdure.cli.commands.serve import host_until_stopped

    host_until_stopped(data_dir, address=(host, port), roles={"api", "worker"}, leashed=leashed)


@app.command()
def api(
    host: Host = "127.0.0.1", port: Port = DEFAULT_PORT, data_dir: DataDir = None, leashed: UntilStdinCloses = False
) -> None:
    """Run only the REST API."""
    from perdure.cli.commands.serve import host_until_stopped

    host_until_stopped(data_dir, address=(host, port), roles={"api"}, leashed=leashed)


@app.command()
def worker(
    host: Host = "127.0.0.1",
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="Serve /ready and /metrics here.")] = None,
    data_dir: DataDir = None,
    leashed: UntilStdinCloses = False,
) -> None:
    """Run only a worker, which takes agents' turns."""
    from perdure.cli.commands.serve import host_until_stopped

    host_until_stopped(data_dir, address=None if port is None else (host, port), roles={"worker"}, leashed=leashed)


@app.command()
def migrate(data_dir: DataDir = None) -> None:
    """Create the database's tables, or bring them up to date."""
    from perdure.cli.database import in_transaction
    from perdure.tools.builtin import registry

    in_transaction(data_dir, registry.install, upgrade=True)
    print("The database is up to date.")


@app.command()
def doctor(
    model: Annotated[
        str | None, typer.Option(help="A handle. Instead, try on that model what agents need, for a few cents.")
    ] = None,
    data_dir: DataDir = None,
) -> None:
    """Check the settings, Postgres, Temporal, the sandbox and the providers. Exits with 1 if one fails."""
    if model:
        from perdure.cli.commands.doctor_model import try_model
        from perdure.cli.default_model import absolute

        raise typer.Exit(0 if try_model(absolute(model), data_dir) else 1)
    from perdure.cli.commands.doctor import examine

    raise typer.Exit(0 if examine(data_dir) else 1)


@app.command()
def mcp(agent: AgentName, url: Url = None, api_key: ApiKey = None, data_dir: DataDir = None) -> None:
    """Serve an agent's memory and messaging to an MCP client, over standard input and output."""
    from perdure.cli.commands.mcp import serve_agent

    with connected(url, api_key, data_dir, worker=True) as client:
        serve_agent(client, client.agent(agent))


app.command()(backups.backup)
app.command()(backups.restore)
app.command()(templates.apply)
app.command()(usage.usage)
app.command()(usage.budget)
app.command()(audit.audit)
app.command()(transfer.export)
app.command("import")(transfer.import_)
app.command("eval")(transfer.eval_)


def main() -> None:
    gc.set_threshold(20_000)  # With the default of 700, collections take a quarter of start-up, and slow each turn.
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Users' text may hold what the terminal's encoding lacks.
    # As an exception, so that whatever a command has started is stopped on the way out.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="perdure")
    except (SetupError, PerdureError) as error:
        sys.exit(f"Error: {error}")
