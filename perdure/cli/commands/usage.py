"""`perdure usage` and `perdure runs ...`"""

import csv
import sys
from typing import Annotated, Literal

import typer

from perdure.cli.options import ApiKey, AsJson, DataDir, Since, Until, Url, connected
from perdure.cli.screen import aside, dollars, print_json, print_table, when

runs_app = typer.Typer(help="Find runs, and see why they failed.", no_args_is_help=True)

OneAgent = Annotated[str | None, typer.Option(help="An agent's id, name or key:KEY.")]
Template = Annotated[str | None, typer.Option(help="Only what ran under this template.")]
Tag = Annotated[str | None, typer.Option(help="Only agents with this tag.")]
_COUNTS = ("runs", "failed_runs", "prompt_tokens", "cached_tokens", "completion_tokens")


def usage(
    since: Since = None,
    until: Until = None,
    agent: OneAgent = None,
    template: Template = None,
    tag: Tag = None,
    group_by: Annotated[
        Literal["agent", "model", "day", "template_version"] | None, typer.Option(help="By default, one total.")
    ] = None,
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV. An unknown cost is an empty cell.")] = False,
    url: Url = None,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
) -> None:
    """Show runs, failures, tokens and cost. A deleted agent is found by its id."""
    if as_json and as_csv:
        raise typer.BadParameter("give either --json or --csv")
    with connected(url, api_key, data_dir) as client:
        agent_id = agent and client.agent_id(agent)
        wanted = {"since": since, "until": until, "agent_id": agent_id, "template": template, "tag": tag}
        rows = client.get("/usage", **wanted, group_by=group_by)
        by_model = client.get("/usage", **wanted, group_by="model") if any(r["cost"] is None for r in rows) else []
    if as_json:
        print_json(rows)
    elif as_csv:
        (writer := csv.DictWriter(sys.stdout, ["group", *_COUNTS, "cost"], lineterminator="\n")).writeheader()
        writer.writerows(rows)
    else:
        unnamed = "none" if group_by else "all"
        print_table(
            [(group_by or "").replace("_", " "), "runs", "failed", "prompt", "cached", "completion", "cost"],
            [[row["group"] or unnamed, *(f"{row[name]:,}" for name in _COUNTS), dollars(row["cost"])] for row in rows],
        )
    if unpriced := [row["group"] for row in by_model if row["cost"] is None]:
        aside(f"No price is known for {', '.join(unpriced)}. Set one in the server's PERDURE_PRICES.", "yellow")


@runs_app.command("list")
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
        rows.append([run["id"], when(run["created_at"]), run["agent_id"], version, outcome, cause])
    print_table(["id", "when", "agent", "template", "outcome", "why"], rows)
    return aside(f"These are the latest {limit}. Raise --limit to see more.") if len(found) == limit else None
