"""`perdure runs ...`"""

import getpass
import os
from typing import TYPE_CHECKING, Annotated

import typer

from perdure.cli.commands.usage import OneAgent, Tag, Template
from perdure.cli.options import ApiKey, AsJson, DataDir, Since, Until, Url, connected
from perdure.cli.screen import aside, dollars, print_json, print_table, progress_bars, say, when

if TYPE_CHECKING:
    from perdure.cli.client import Client
    from perdure.domain.base import Json

app = typer.Typer(help="Find runs, answer them, and retry those that failed.", no_args_is_help=True)


@app.command("list")
def list_runs(
    failed: Annotated[bool, typer.Option("--failed", help="Only those that failed.")] = False,
    failed_tool: Annotated[
        str | None, typer.Option(help="Only those in which this tool failed, or '*' for any.")
    ] = None,
    since: Since = None,
    until: Until = None,
    agent: OneAgent = None,
    template: Template = None,
    tag: Tag = None,
    limit: Annotated[int, typer.Option(min=1, max=1000)] = 50,
    as_json: AsJson = False,
    url: Url = None,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
) -> None:
    """List runs, newest first, with the cause of each failure."""
    wanted = {"since": since, "until": until, "template": template, "tag": tag, "failed_tool": failed_tool}
    with connected(url, api_key, data_dir) as client:
        agent_id = agent and client.agent(agent)["id"]
        found = client.get("/runs/", **wanted, agent_id=agent_id, statuses="failed" if failed else None, limit=limit)
    if as_json:
        return print_json(found)
    rows: list[list[object]] = []
    for run in found:
        trouble = run["metadata"]["error"] or run["metadata"]["waiting"] or {"message": ""}
        version = run["template"] and f"{run['template']}@{run['template_version']}"
        cause = " ".join(trouble["message"].split())[:300]
        outcome = run["stop_reason"] or run["status"]
        rows.append(
            [run["id"], when(run["created_at"]), run["agent_id"], version, outcome, dollars(run["cost"]), cause]
        )
    print_table(["id", "when", "agent", "template", "outcome", "cost", "why"], rows)
    return aside(f"These are the latest {limit}. Raise --limit to see more.") if len(found) == limit else None


@app.command()
def answer(
    run: Annotated[str, typer.Argument(help="The id of a queued run.")],
    text: str,
    name: Annotated[str | None, typer.Option(help="Who answers. By default, your login name.")] = None,
    url: Url = None,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
) -> None:
    """Reply to a queued message in its agent's place."""
    from perdure.starter.operations import path

    with connected(url, api_key, data_dir) as client:
        client.post(path("runs", run, "answer"), text=text, name=name or getpass.getuser())
    say(f"Answered {run}.")


@app.command()
def retry(
    run: Annotated[
        str | None, typer.Argument(help="One run's id. Otherwise, all failed runs that the options match.")
    ] = None,
    since: Since = None,
    until: Until = None,
    agent: OneAgent = None,
    template: Template = None,
    version: Annotated[int | None, typer.Option(help="Only what ran under this version of its template.")] = None,
    stop_reason: Annotated[str | None, typer.Option(help="Such as llm_api_error.")] = None,
    secret: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="For one run: give it this environment variable again.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be retried.")] = False,
    as_json: AsJson = False,
    url: Url = None,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
) -> None:
    """Have failed runs go on from where they stopped. No tool is run again."""
    from perdure.domain.base import given, now
    from perdure.starter.operations import path

    wanted = given(
        since=since, until=until, agent_id=agent, template=template, template_version=version, stop_reason=stop_reason
    )
    if bool(run) == bool(wanted) or (run and dry_run) or (secret and not run):
        raise typer.BadParameter(
            "give either a run's id, with any --secret, or options such as --since, with any --dry-run"
        )
    if unset := [name for name in secret or () if name not in os.environ]:
        raise typer.BadParameter(f"{unset[0]} is not set", param_hint="--secret")
    with connected(url, api_key, data_dir) as client:
        if run:
            again = client.post(path("runs", run, "retry"), secrets={name: os.environ[name] for name in secret or ()})
            return print_json(again) if as_json else say(f"It goes on as {again['id']}.")
        # A fixed end, so that it never gets to its own retries, should those fail too.
        wanted |= given(agent_id=agent and client.agent_id(agent), until=until or now().isoformat())
        done = _retry_all(client, wanted, dry_run)
    if as_json:
        return print_json(done)
    for each in done["skipped"]:
        aside(each["reason"], "yellow")
    counts = len(done["retried"]), len(done["skipped"])
    return say(("Would retry {:,}, and skip {:,}." if dry_run else "Retried {:,}, and skipped {:,}.").format(*counts))


def _retry_all(client: "Client", wanted: "Json", dry_run: bool) -> "Json":
    from perdure.starter.control_operations import RETRIED_AT_ONCE

    done: Json = {"retried": [], "skipped": []}
    page: Json = {"remaining": 1, "last_id": None}
    with progress_bars() as bars:
        bar = bars.add_task("Checking" if dry_run else "Retrying", total=None)
        while page["remaining"]:
            page = client.post("/runs/retry", **wanted, dry_run=dry_run, limit=RETRIED_AT_ONCE, after=page["last_id"])
            done = {name: found + page[name] for name, found in done.items()}
            count = len(done["retried"]) + len(done["skipped"])
            bars.update(bar, completed=count, total=count + page["remaining"])
    return done
