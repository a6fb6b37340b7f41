"""`perdure chat`: a conversation in the terminal."""

import re
import sys
from pathlib import Path

from perdure.cli import waits
from perdure.cli.approval_prompt import answer_waiting_calls
from perdure.cli.client import Client
from perdure.cli.local_tools import SCHEMAS
from perdure.cli.screen import aside, say
from perdure.cli.views import TurnView, print_blocks, print_context
from perdure.domain.base import Json

CHAT_TAG = "perdure-chat"
HELP = (
    "/memory shows the agent's blocks, /context its window, and /compact turns the window into a summary. "
    "Ctrl-C stops a reply. /exit or Ctrl-D leaves."
)


def create_companion(client: Client, model: str, **fields: object) -> Json:
    """An agent with every kind of memory."""
    from tzlocal import get_localzone_name

    blocks = [
        {
            "label": "persona",
            "value": "I am a helpful, candid assistant who gets to know the person I work with.",
            "limit": 5000,
        },
        {"label": "human", "value": "", "limit": 5000},
    ]
    tools = [
        "memory_rethink",
        "archival_memory_insert",
        "archival_memory_search",
        "fact_assert",
        "fact_retract",
        "fact_search",
    ]
    return dict(
        client.post("/agents/", model=model, memory_blocks=blocks, tools=tools, timezone=get_localzone_name(), **fields)
    )


def run_chat(client: Client, name_or_id: str | None, model: str | None, local_tools: bool) -> bool:
    """Returns False if its input was piped in and the last turn failed."""
    agent = _meet(client, name_or_id, model)
    aside(f"Talking to {agent['name']} ({agent['model']}). {HELP}")
    view, succeeded = TurnView(client, agent["id"]), True
    folder = Path.cwd() if local_tools else None
    answer_waiting_calls(client, agent["id"], view, folder)
    while (text := _read_line()) not in (None, "/exit", "/quit"):
        if text == "/memory":
            print_blocks(client.agent(agent["id"])["blocks"])
        elif text == "/context":
            print_context(client.get(f"/agents/{agent['id']}/context"), text=False)
        elif text == "/compact":
            with waits.explained(client, agent["id"]):
                compacted = client.post(f"/agents/{agent['id']}/summarize", compaction_settings={"mode": "all"})
            say(f"Summary: {compacted['summary'] or 'none, as nothing has been said.'}", "dim")
        elif text and re.fullmatch(r"/\w+", text):
            say(HELP, "dim")
        elif text:
            succeeded = view.send(input=text, client_tools=SCHEMAS if folder else [])
            succeeded &= answer_waiting_calls(client, agent["id"], view, folder)
    return succeeded or sys.stdin.isatty()


def _meet(client: Client, name_or_id: str | None, model: str | None) -> Json:
    if name_or_id:
        agent = client.agent(name_or_id)
    elif known := client.get("/agents/", tags=CHAT_TAG, order="asc", limit=1):
        agent = known[0]
        providers = {listed["provider_name"] for listed in client.get("/models/")}
        if not model and agent["model"].partition("/")[0] not in {*providers, "ollama"}:
            model = client.suggested_model()
    else:
        return create_companion(client, model or client.suggested_model(), name="chat", tags=[CHAT_TAG])
    if model and model != agent["model"]:
        aside(f"Moving the agent from {agent['model']} to {model}. It keeps its memory.")
        agent = client.request("PATCH", f"/agents/{agent['id']}", body={"model": model})
    return agent


def _read_line() -> str | None:
    interactive = sys.stdin.isatty()
    if interactive:
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # A pasted text is then one message.
    try:
        return input("\nyou> " if interactive else "").strip()
    except EOFError:
        return None
    except KeyboardInterrupt:
        return "" if interactive else None
