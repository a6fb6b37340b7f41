"""`perdure approvals ...`"""

import getpass
from typing import Annotated

import typer

from perdure.cli.options import ApiKey, AsJson, DataDir, Url, connected
from perdure.cli.screen import print_json, say

app = typer.Typer(help="List and answer the tool calls that wait for a person.", no_args_is_help=True)

ApprovalId = Annotated[str, typer.Argument(metavar="ID", help="As `perdure approvals list` shows it.")]
Reason = Annotated[str | None, typer.Option(help="Recorded, and for a denial told to the agent.")]
Approver = Annotated[str | None, typer.Option(help="Who decides. By default, your login name.")]


@app.command("list")
def list_approvals(
    agent: Annotated[str | None, typer.Option(help="Only this agent's.")] = None,
    decided: Annotated[bool, typer.Option("--all", help="Also those that were decided.")] = False,
    as_json: AsJson = False,
    url: Url = None,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
) -> None:
    """List the calls that wait, oldest first."""
    from perdure.cli.views import print_approvals

    with connected(url, api_key, data_dir) as client:
        only = {"agent_id": client.agent(agent)["id"]} if agent else {}
        found = list(client.every("/approvals/", status="any" if decided else "pending", **only))
    (print_json if as_json else print_approvals)(found)


def _verdict_command(name: str, approve: bool, summary: str) -> None:
    @app.command(name, help=summary)
    def decide(
        approval: ApprovalId,
        reason: Reason = None,
        approver: Approver = None,
        arguments: Annotated[
            str | None, typer.Option(metavar="JSON", hidden=not approve, help="Run it with these instead.")
        ] = None,
        as_json: AsJson = False,
        url: Url = None,
        api_key: ApiKey = None,
        data_dir: DataDir = None,
    ) -> None:
        with connected(url, api_key, data_dir) as client:
            verdict = {"approve": approve, "reason": reason, "arguments": arguments}
            decided = client.post(f"/approvals/{approval}", **verdict, approver=approver or getpass.getuser())
        then = (
            f"The agent goes on in {decided['next_run_id']}." if decided["next_run_id"] else "Other calls still wait."
        )
        print_json(decided) if as_json else say(f"{decided['tool']} is {decided['status']}. {then}")


_verdict_command("approve", True, "Let a call run.")
_verdict_command("deny", False, "Refuse a call.")
