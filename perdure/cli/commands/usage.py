"""`perdure usage` and `perdure budget`"""

import csv
import math
import sys
from typing import Annotated, Any, Literal

import typer

from perdure.cli.options import ApiKey, AsJson, DataDir, Since, Until, Url, connected
from perdure.cli.screen import aside, dollars, print_json, print_table, say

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
        columns += [f"checks_{verdict}" for verdict in ("passed", "retried", "blocked", "failed")]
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


def budget(
    agent: Annotated[
        str | None, typer.Option(help="An agent's id, name or key:KEY. By default, the whole tenant.")
    ] = None,
    per_run: Annotated[float | None, typer.Option(metavar="DOLLARS")] = None,
    per_day: Annotated[float | None, typer.Option(metavar="DOLLARS")] = None,
    on_limit: Annotated[Literal["wait", "fail"] | None, typer.Option(help="At first, fail.")] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Have no budget.")] = False,
    url: Url = None,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
) -> None:
    """Show a budget, or change the parts of it that are given."""
    from perdure.domain.base import given

    changes = given(per_run=per_run, per_day=per_day, on_limit=on_limit)
    if not all(math.isfinite(amount or 0) for amount in (per_run, per_day)):
        raise typer.BadParameter("an amount must be a number of dollars")
    if remove and changes:
        raise typer.BadParameter("--remove goes with no amount")
    with connected(url, api_key, data_dir) as client:
        owner = client.agent(agent) if agent else client.get("/budget")
        wanted = {} if remove else (owner["budget"] or {}) | changes
        if agent and (remove or changes):
            owner = client.request("PATCH", f"/agents/{owner['id']}", body={"budget": wanted})
        elif remove or changes:
            owner = client.request("PUT", "/budget", body=wanted)
    if not (now_set := owner["budget"]):
        return say("There is no budget.")
    amounts: list[list[object]] = [
        [name.replace("_", " "), dollars(now_set[name])] for name in ("per_run", "per_day") if now_set[name]
    ]
    return print_table(["", ""], [*amounts, ["on limit", now_set["on_limit"]]])
