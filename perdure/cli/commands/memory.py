"""`perdure memory ...`"""

from typing import TYPE_CHECKING, Annotated

import typer

from perdure.cli.options import AgentName, ApiKey, AsJson, Before, DataDir, Url, connected
from perdure.cli.screen import print_json, print_table, print_unified, say, when

if TYPE_CHECKING:
    from perdure.cli.client import Client

app = typer.Typer(help="Search what an agent remembers, list its facts, and erase.", no_args_is_help=True)

_ERASABLE = {"message": "messages", "passage": "archival-memory", "fact": "facts"}


@app.command()
def search(
    agent: AgentName,
    query: str,
    archival: Annotated[bool, typer.Option("--archival", help="Search passages instead of messages.")] = False,
    limit: int = 10,
    as_json: AsJson = False,
    url: Url = None,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
) -> None:
    """Search as the agent would."""
    with connected(url, api_key, data_dir) as client:
        found = client.post(
            "/passages/search" if archival else "/messages/search",
            agent_id=client.agent(agent)["id"],
            query=query,
            limit=limit,
        )
    if as_json:
        return print_json(found)
    for hit in found:
        item = hit["passage"] if archival else hit
        speaker = "" if archival else hit["name"] or hit["message_type"].removesuffix("_message")
        say(f"{item.get('message_id') or item['id']}  {when(item['created_at'])}  {speaker}", "dim")
        say(f"{(item.get('excerpt') or item['text'])[:1000]}\n")
    return None if found else say("Nothing was found.")


@app.command()
def facts(
    agent: AgentName,
    as_of: Annotated[str, typer.Option(help="A date or time. By default, now.")] = "",
    history: Annotated[bool, typer.Option("--history", help="All that ever held.")] = False,
    as_json: AsJson = False,
    url: Url = None,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
) -> None:
    """List an agent's facts."""
    with connected(url, api_key, data_dir) as client:
        found = list(client.every(f"/agents/{client.agent(agent)['id']}/facts", as_of=as_of, history=history))
    rows: list[list[object]] = [
        [f["id"], f["subject"], f["predicate"], f["object"], when(f["valid_from"]), when(f["valid_to"], "")]
        for f in found
    ]
    print_json(found) if as_json else print_table(["id", "subject", "predicate", "object", "from", "until"], rows)


@app.command()
def passes(
    agent: AgentName,
    limit: int = 10,
    as_json: AsJson = False,
    url: Url = None,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
) -> None:
    """Show what an agent's sleep-time agent has changed lately."""
    with connected(url, api_key, data_dir) as client:
        found = client.get(f"/agents/{client.agent(agent)['id']}/passes", limit=limit)
    if as_json:
        return print_json(found)
    for each in found:
        say(
            f"{when(each['created_at'])}  {each['status']}, {len(each['message_ids'])} messages. {each['error'] or ''}",
            "bold",
        )
        for block in each["blocks"]:
            print_unified(f"Block {block['label']}\n{block['diff']}")
        for write in each["writes"]:
            if not write["ok"] or not write["tool"].startswith("memory"):
                say(f"{write['tool']} {write['arguments']}\n  {write['result']}", None if write["ok"] else "red")
    return None if found else say("There has been no pass yet.")


@app.command()
def pin(
    agent: AgentName,
    message: Annotated[str, typer.Argument(metavar="MESSAGE", help="Its id, as `perdure memory search` shows it.")],
    undo: Annotated[bool, typer.Option("--undo", help="Unpin it.")] = False,
    url: Url = None,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
) -> None:
    """Keep a message in an agent's view, whatever else leaves."""
    from perdure.starter.operations import path

    with connected(url, api_key, data_dir) as client:
        client.request(
            "DELETE" if undo else "PUT", path("agents", client.agent(agent)["id"], "messages", message, "pin")
        )
    say("Unpinned." if undo else "Pinned.")


@app.command()
def erase(
    agent: AgentName,
    item: Annotated[str, typer.Argument(metavar="[ID]", help="Of a message, a passage or a fact.")] = "",
    before: Before = None,
    keep_learned: Annotated[
        bool, typer.Option("--keep-learned", help="With --before: keep facts and passages.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    url: Url = None,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
) -> None:
    """Erase something for good, from search and stored prompts too."""
    if bool(item) == bool(before) or (item and keep_learned):
        raise typer.BadParameter("give either ID, or --before, which takes --keep-learned")
    if before:
        with connected(url, api_key, data_dir, worker=True) as client:
            return _erase_before(client, client.agent(agent)["id"], before, keep_learned, yes)
    kind, _, rest = item.partition("-")
    if kind not in _ERASABLE or not rest.replace("-", "").isalnum():
        raise typer.BadParameter("give the id of a message, a passage or a fact", param_hint="ID")
    with connected(url, api_key, data_dir) as client:
        agent_id = client.agent(agent)["id"]
        if not yes:
            typer.confirm(f"Erase {item} for good?", abort=True, err=True)
        report = client.request("DELETE", f"/agents/{agent_id}/{_ERASABLE[kind]}/{item}")
    say(f"Erased, from {report['messages_scrubbed']} messages and {report['prompts_scrubbed']} snapshots. Not reached:")
    kinds = ("facts_learned_from_it", "blocks_edited_in_its_run", "skills_written_in_its_run", "not_reached")
    for line in (line for kind in kinds for line in report.get(kind, ())):
        say(f"- {line}")
    return None


def _erase_before(client: "Client", agent_id: str, before: str, keep_learned: bool, yes: bool) -> None:
    from perdure.cli import waits
    from perdure.cli.views import completed_receipt, print_receipt

    what = (
        "messages, runs and old block revisions"
        if keep_learned
        else "messages, runs, old block revisions, facts, passages and wake-up notes"
    )
    if not yes:
        typer.confirm(f"Erase its {what} from before {when(before)}, for good?", abort=True, err=True)
    with waits.explained(client, agent_id):
        receipt = client.post(f"/agents/{agent_id}/erase", before=before, keep_learned=keep_learned)
        receipt = completed_receipt(client, receipt)
    print_receipt(receipt)
