"""Asks the person at the terminal about each call that waits."""

import getpass
import json
from pathlib import Path

from perdure.cli import local_tools
from perdure.cli.client import Client
from perdure.cli.screen import say
from perdure.cli.views import TurnView
from perdure.domain.base import Json
from perdure.starter.types import PerdureError


def answer_waiting_calls(client: Client, agent_id: str, view: TurnView, folder: Path | None) -> bool:
    """Returns whether the turn that they belong to succeeded. If the person leaves, the calls go on waiting."""
    try:
        while waiting := list(client.every("/approvals/", agent_id=agent_id)):
            if not view.send(messages=[{"type": "approval", "approvals": [_answer(call, folder) for call in waiting]}]):
                return False
    except (EOFError, KeyboardInterrupt):
        say("\n  The agent is still waiting. `perdure approvals list` shows for what.", "yellow")
    except PerdureError:
        return False  # The turn has said so already.
    return True


def _answer(call: Json, folder: Path | None) -> Json:
    answer = {"tool_call_id": call["tool_call_id"], "approver": getpass.getuser()}
    arguments = json.loads(call["arguments"])
    say(f"  The agent wants to call {call['tool']}:", "bold yellow")
    for name, value in arguments.items():
        # Whole, and with invisible characters spelled out: this is what the person is approving.
        spelled = "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in f"{name}: {value}")
        say("    " + spelled.replace("\n", "\n      "))
    if call["for_client"] and not (folder and call["tool"] in local_tools.TOOLS):
        say("  That is another client's tool, so it can only be denied here.", "dim")
        folder = None
    typed = input("  Allow it? [y/N, or type why not] ").strip()
    if typed.lower() not in ("y", "yes") or (call["for_client"] and not folder):
        return {**answer, "approve": False, "reason": None if typed.lower() in ("", "n", "no", "y", "yes") else typed}
    if not (call["for_client"] and folder):
        return {**answer, "approve": True}
    ok, text = local_tools.run(call["tool"], arguments, folder)
    return {**answer, "tool_return": text, "status": "success" if ok else "error"}
