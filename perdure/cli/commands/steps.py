"""`perdure steps ...`"""

from typing import Annotated

import typer

from perdure.cli.options import AgentName, ApiKey, AsJson, DataDir, Url, connected
from perdure.cli.screen import aside, dollars, print_json, print_table, say, when

app = typer.Typer(help="Show past prompts, and fork an agent as it was.", no_args_is_help=True)

StepId = Annotated[str, typer.Argument(metavar="STEP", help="Its id, from `perdure steps list`.")]


@app.command("list")
def list_steps(
    agent: AgentName,
    limit: int = 20,
    as_json: AsJson = False,
    url: Url = None,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
) -> None:
    """List an agent's latest steps."""
    with connected(url, api_key, data_dir) as client:
        found = client.get("/steps/", agent_id=client.agent(agent)["id"], limit=limit)
    shown = ("kind", "status", "prompt_tokens", "cached_input_tokens", "completion_tokens")
    rows: list[list[object]] = [
        [s["id"], when(s["created_at"]), *(s[name] for name in shown), dollars(s["cost"])] for s in found
    ]
    print_json(found) if as_json else print_table(
        ["id", "when", "kind", "status", "prompt", "cached", "reply", "cost"], rows
    )


@app.command()
def prompt(step: StepId, url: Url = None, api_key: ApiKey = None, data_dir: DataDir = None) -> None:
    """Print the request that a step sent to its model, as JSON."""
    with connected(url, api_key, data_dir) as client:
        trace = client.get(f"/steps/{step}/trace")
    print_json(trace["request_json"])
    if not trace["exact"]:
        aside("This differs from what was sent, since something in it has been erased.", "yellow")


@app.command()
def fork(
    step: StepId,
    name: Annotated[str | None, typer.Option()] = None,
    model: Annotated[str | None, typer.Option(help="Another model to try.")] = None,
    system: Annotated[str | None, typer.Option(help="Other instructions to try.")] = None,
    run: Annotated[bool, typer.Option("--run", help="Take the step again. Tools really run, with no secrets.")] = False,
    url: Url = None,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
) -> None:
    """Make a new agent that is as this one was just before a step, and print its id."""
    from perdure.cli.views import TurnView

    with connected(url, api_key, data_dir, worker=run) as client:
        agent_id = client.post(f"/steps/{step}/fork", name=name, model=model, system=system, run=run)["id"]
        say(agent_id)
        if run and not TurnView(client, agent_id).show(
            client.events("/conversations/default/stream", {"agent_id": agent_id})
        ):
            raise typer.Exit(1)
