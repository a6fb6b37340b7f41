"""`perdure usage` and `perdure runs ...`"""

import csv
import sys
from typing import Annotated, Any, Literal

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
    as_csv: Annotated[
        bool, typer.Option("--csv", help="Print CSV. `cost` is empty unless all of it is known.")
    ] = False,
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
    if as_json:
        print_json(rows)
    elif as_csv:
        columns = ["group", *_COUNTS, "cost", "known_cost", "unpriced_tokens", "unpriced_models"]
        (writer := csv.DictWriter(sys.stdout, columns, lineterminator="\n")).writeheader()
        writer.writerows(row | {"unpriced_models": ";".join(row["unpriced_models"])} for row in rows)
    else:
        unnamed = "none" if group_by else "all"
        print_table(
            [(group_by or "").replace("_", " "), "runs", "failed", "prompt", "cached", "completion", "cost"],
            [[row["group"] or unnamed, *(f"{row[name]:,}" for name in _COUNTS), _cost(row)] for row in rows],
        )
    if unpriced := ", ".join(sorted({model for row in rows for model in row["unpriced_models"]})):
        tokens = sum(row["unpriced_tokens"] for row in rows)
        aside(
            f"No price is known for {unpriced} ({tokens:,} tokens). Set one in the server's PERDURE_PRICES.", "yellow"
        )


def _cost(row: dict[str, Any]) -> str:
    if row["cost"] is None and row["known_cost"]:
        return f"{dollars(row['known_cost'])} + unknown"
    return dollars(row["cost"])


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
