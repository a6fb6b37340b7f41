"""`perdure agents ...`"""

import sys
from typing import Annotated, Literal

import typer

from perdure.cli.options import AgentName, ApiKey, AsJson, DataDir, Model, Url, connected
from perdure.cli.screen import print_json, print_table, say, when

app = typer.Typer(help="List, create, inspect, message, pause and delete agents.", no_args_is_help=True)


@app.command("list")
def list_agents(as_json: AsJson = False, url: Url = None, api_key: ApiKey = None, data_dir: DataDir = None) -> None:
    """List the agents, newest first."""
    with connected(url, api_key, data_dir) as client:
        agents = list(client.every("/agents/"))
    if as_json:
        print_json(agents)
    else:
        rows: list[list[object]] = [[a["id"], a["name"], a["model"], when(a["last_run_completion"])] for a in agents]
        print_table(["id", "name", "model", "last run"], rows)


@app.command()
def create(
    name: Annotated[str | None, typer.Argument(help="What to call it.")] = None,
    template: Annotated[str | None, typer.Option(help="A template to put it on.")] = None,
    model: Model = None,
    block: Annotated[
        list[str] | None, typer.Option(metavar="LABEL=TEXT", help="By default, an empty persona and human.")
    ] = None,
    tool: Annotated[list[str] | None, typer.Option(help="A tool to add to the base tools.")] = None,
    tag: Annotated[list[str] | None, typer.Option()] = None,
    system: Annotated[str | None, typer.Option(help="Its instructions.")] = None,
    agent_type: Annotated[
        str | None, typer.Option("--type", help="letta_v1_agent, memgpt_agent or memgpt_v2_agent.")
    ] = None,
    context_window: Annotated[int | None, typer.Option(help="In tokens. By default, the model's.")] = None,
    as_json: AsJson = False,
    url: Url = None,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
) -> None:
    """Create an agent, and print its id."""
    pairs = [text.partition("=") for text in block or ([] if template else ["persona=", "human="])]
    if not all(label and equals for label, equals, _ in pairs):
        raise typer.BadParameter("write it as LABEL=TEXT", param_hint="--block")
    with connected(url, api_key, data_dir) as client:
        agent = client.post(
            "/agents/",
            name=name,
            template=template,
            model=model or (None if template else client.suggested_model()),
            memory_blocks=[{"label": label, "value": value} for label, _, value in pairs],
            tools=tool,
            tags=tag,
            system=system,
            agent_type=agent_type,
            context_window_limit=context_window,
        )
    print_json(agent) if as_json else say(agent["id"])


@app.command()
def show(
    agent: AgentName, as_json: AsJson = False, url: Url = None, api_key: ApiKey = None, data_dir: DataDir = None
) -> None:
    """Show how an agent is set up."""
    with connected(url, api_key, data_dir) as client:
        found = client.agent(agent)
    if as_json:
        return print_json(found)
    rows: list[list[object]] = [
        [name, found[name]] for name in ("id", "name", "agent_type", "model", "embedding", "timezone")
    ]
    rows += [
        ["context window", found["llm_config"]["context_window"]],
        ["blocks", ", ".join(block["label"] for block in found["blocks"])],
        ["tools", ", ".join(tool["name"] for tool in found["tools"])],
        ["template", found["template"] and f"{found['template']}@{found['template_version']}"],
        ["overrides", ", ".join(found["overrides"])],
        ["paused", "yes" if found["paused"] else "no"],
        ["tags", ", ".join(found["tags"])],
        ["last run", f"{when(found['last_run_completion'])} {found['last_stop_reason'] or ''}"],
    ]
    return print_table(["", ""], rows)


@app.command()
def message(
    agent: AgentName,
    text: Annotated[str, typer.Argument(help="What to say, or - to read it from standard input.")],
    if_busy: Annotated[
        Literal["queue", "merge", "steer", "interrupt", "reject"] | None, typer.Option(help="By default, the agent's.")
    ] = None,
    merge_seconds: Annotated[float | None, typer.Option(help="Wait this long for others to share its turn.")] = None,
    max_steps: Annotated[int | None, typer.Option(help="By default, the agent's.")] = None,
    respond: Annotated[bool, typer.Option(help="With --no-respond it is only stored.")] = True,
    as_json: AsJson = False,
    url: Url = None,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
) -> None:
    """Send one message, and print the turn."""
    from perdure.cli import waits
    from perdure.cli.views import TurnView, print_approvals

    sent = {"input": sys.stdin.read() if text == "-" else text, "if_busy": if_busy, "merge_seconds": merge_seconds}
    sent |= {"max_steps": max_steps, "respond": respond}
    with connected(url, api_key, data_dir, worker=True) as client:
        agent_id = client.agent(agent)["id"]
        if as_json:
            with waits.explained(client, agent_id):
                print_json(client.post(f"/agents/{agent_id}/messages", **sent))
        elif not TurnView(client, agent_id).send(**sent):
            raise typer.Exit(1)
        elif waiting := client.get("/approvals/", agent_id=agent_id):
            say("Waiting for `perdure approvals approve ID`, or `deny ID`:", "yellow")
            print_approvals(waiting)


@app.command()
def blocks(
    agent: AgentName, as_json: AsJson = False, url: Url = None, api_key: ApiKey = None, data_dir: DataDir = None
) -> None:
    """Show an agent's core memory."""
    from perdure.cli.views import print_blocks

    with connected(url, api_key, data_dir) as client:
        found = client.agent(agent)["blocks"]
    (print_json if as_json else print_blocks)(found)


@app.command()
def context(
    agent: AgentName, as_json: AsJson = False, url: Url = None, api_key: ApiKey = None, data_dir: DataDir = None
) -> None:
    """Show what an agent's model is sent, with the tokens of each section."""
    from perdure.cli.views import print_context

    with connected(url, api_key, data_dir) as client:
        window = client.get(f"/agents/{client.agent(agent)['id']}/context")
    print_json(window) if as_json else print_context(window, text=True)


@app.command()
def rules(
    agent: AgentName, as_json: AsJson = False, url: Url = None, api_key: ApiKey = None, data_dir: DataDir = None
) -> None:
    """Print an agent's tool rules and states as a Mermaid diagram, with the current state outlined."""
    with connected(url, api_key, data_dir) as client:
        machine = client.get(f"/agents/{client.agent(agent)['id']}/rules")
    print_json(machine) if as_json else say(machine["mermaid"])


@app.command()
def refusals(
    agent: AgentName, as_json: AsJson = False, url: Url = None, api_key: ApiKey = None, data_dir: DataDir = None
) -> None:
    """Show the latest signals and writes that were refused, and deliveries that were given up."""
    with connected(url, api_key, data_dir) as client:
        found = client.get(f"/agents/{client.agent(agent)['id']}/refusals", limit=100)
    if as_json:
        print_json(found)
    else:
        rows: list[list[object]] = [
            [when(r["created_at"]), r["what"], r["reason"][:300], r["content"][:100]] for r in found
        ]
        print_table(["when", "what", "reason", "content"], rows)


@app.command()
def delete(
    agent: AgentName,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    purge: Annotated[
        bool,
        typer.Option("--purge", help="Also its forks, the folders that only it used, and its histories in Temporal."),
    ] = False,
    as_json: AsJson = False,
    url: Url = None,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
) -> None:
    """Delete an agent and all that it remembers."""
    from perdure.cli.views import completed_receipt, print_receipt
    from perdure.domain.ids import KEY_PREFIX
    from perdure.starter.operations import path

    with connected(url, api_key, data_dir, worker=purge) as client:
        # An agent that has been deleted can still be purged, by its id or its key.
        named = agent if purge and agent.startswith(KEY_PREFIX) else client.agent_id(agent)
        if not yes:
            doomed = f"{named}, its forks" if purge else named
            typer.confirm(f"Delete {doomed} and all that it remembers?", abort=True, err=True)
        answer = client.request("DELETE", path("agents", named), query={"purge": purge or None})
        answer = completed_receipt(client, answer) if purge else answer
    print_json(answer) if as_json else print_receipt(answer) if purge else say(answer["message"])


@app.command()
def cancel(
    agent: AgentName, as_json: AsJson = False, url: Url = None, api_key: ApiKey = None, data_dir: DataDir = None
) -> None:
    """Cancel all of an agent's unfinished runs."""
    with connected(url, api_key, data_dir) as client:
        cancelled = client.post(f"/agents/{client.agent(agent)['id']}/messages/cancel")
    print_json(cancelled) if as_json else say("\n".join(f"Cancelled {run_id}." for run_id in cancelled))


@app.command()
def pause(agent: AgentName, url: Url = None, api_key: ApiKey = None, data_dir: DataDir = None) -> None:
    """Stop an agent's turns before their next step. Its messages queue."""
    with connected(url, api_key, data_dir) as client:
        say(f"{client.post(f'/agents/{client.agent_id(agent)}/pause')['id']} is paused.")


@app.command()
def resume(agent: AgentName, url: Url = None, api_key: ApiKey = None, data_dir: DataDir = None) -> None:
    """Have a paused agent go on."""
    with connected(url, api_key, data_dir) as client:
        found = client.post(f"/agents/{client.agent_id(agent)}/resume")
    say(f"{found['id']} is still paused, with its template." if found["paused"] else f"{found['id']} goes on.")
