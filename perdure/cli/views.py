"""How agents' turns, blocks and contexts look in a terminal."""

import json
from collections.abc import Iterable
from contextlib import suppress
from difflib import unified_diff
from typing import Any

from perdure.cli import waits
from perdure.cli.client import Client
from perdure.cli.screen import aside, print_table, say
from perdure.domain.base import Json
from perdure.starter.types import PerdureError

_SECTIONS = {
    "tools": "functions_definitions",
    "instructions": "system",
    "skills": "skills",
    "core memory": "core_memory",
    "facts": "facts",
    "files": "files",
    "external memory": "external_memory_summary",
    "summary": "summary_memory",
    "messages": "messages",
}
_RESULT_CHARS = 300


class TurnView:
    """Prints one agent's streamed turns, with what they changed in its memory as diffs."""

    def __init__(self, client: Client, agent_id: str) -> None:
        self._run_id: str | None = None
        self._wait: str | None = None  # What was last said about why nothing happens.
        self._client, self._agent_id = client, agent_id
        self._blocks: dict[str, str] = {}
        self._tools: dict[str, str] = {}
        self._line: tuple[str, str] | None = None  # The id and type of the message that is being printed.

    def send(self, **request: Any) -> bool:
        """Returns whether the turn succeeded. Ctrl-C cancels it."""
        self._run_id = None
        try:
            self._blocks = self._read_blocks()
            return self.show(self._client.stream(self._agent_id, **request))
        except KeyboardInterrupt:
            if self._run_id:
                with suppress(PerdureError):  # It may have finished meanwhile.
                    self._client.post(f"/agents/{self._agent_id}/messages/cancel", run_ids=[self._run_id])
                    self._note("Cancelled.", "yellow")
        except PerdureError as error:
            stored = "It is stored, and will be answered when the server is back."
            self._note(f"{error}\n  {stored if self._run_id else 'The message was not acknowledged.'}", "red")
        return False

    def show(self, events: Iterable[Json]) -> bool:
        succeeded = True
        try:
            for event in events:
                self._show(event)
                succeeded &= event["message_type"] != "error_message"
        finally:
            self._end_line()
        return succeeded

    def _show_wait(self, ping: Json) -> None:
        is_first = self._run_id is None  # That one only names the run.
        is_printing = self._line is not None
        note = None
        if ping.get("waiting") or not (is_first or is_printing):
            note = waits.reason(self._client, ping["run_id"])
        if note and note != self._wait:
            self._note(note, "yellow")
        self._wait = note

    def _show(self, event: Json) -> None:
        match event["message_type"]:
            case "ping":
                self._show_wait(event)
                self._run_id = event["run_id"]
            case "reasoning_message":
                self._continue_line(event, "  ", event["reasoning"], "dim italic")
            case "assistant_message":
                self._continue_line(event, "agent> ", event["content"], None)
            case "tool_call_message":
                calls = event["tool_calls"] if isinstance(event["tool_calls"], list) else [event["tool_call"]]
                self._tools |= {call["tool_call_id"]: call["name"] for call in calls if call["name"]}
            case "approval_request_message":
                self._tools |= {call["tool_call_id"]: call["name"] for call in event["tool_calls"]}
            case "system_message":
                self._note(event["content"], "yellow")
            case "tool_return_message":
                self._show_results(event["tool_returns"])
            case "summary_message":
                self._note(f"Older messages were summarized: {_short(event['summary'])}", "magenta")
            case "stop_reason" if event["stop_reason"] not in ("end_turn", "requires_approval"):
                self._note(f"Stopped: {event['stop_reason']}", "yellow")
            case "error_message":
                self._note(event["message"], "red")

    def _show_results(self, results: list[Json]) -> None:
        for result in results:
            text, failed = result["tool_return"], result["status"] == "error"
            # An edit's result restates the block, which the diff shows better.
            detail = "" if text.startswith("Block ") and not failed else f": {_short(text)}"
            self._note(f"{self._tools.get(result['tool_call_id'], 'tool')}{detail}", "red" if failed else "dim")
        before, self._blocks = self._blocks, self._read_blocks()
        for label, value in self._blocks.items():
            print_diff(label, before.get(label, ""), value)

    def _read_blocks(self) -> dict[str, str]:
        return {block["label"]: block["value"] for block in self._client.get(f"/agents/{self._agent_id}")["blocks"]}

    def _continue_line(self, event: Json, prefix: str, text: str, style: str | None) -> None:
        if self._line != (line := (event["id"], event["message_type"])):
            self._end_line()
            self._line = line
            say(prefix, "bold cyan", end="")
        say(text, style, end="")

    def _end_line(self) -> None:
        if self._line:
            say()
        self._line = None

    def _note(self, text: str, style: str) -> None:
        self._end_line()
        say(f"  {text}", style)


def _short(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _RESULT_CHARS else f"{line[:_RESULT_CHARS]}..."


def print_diff(label: str, before: str, after: str) -> None:
    for line in list(unified_diff(before.splitlines(), after.splitlines(), n=0, lineterm=""))[2:]:
        if not line.startswith("@@"):
            say(f"    {label} {line[0]} {line[1:]}", "green" if line[0] == "+" else "red")


def print_blocks(blocks: list[Json]) -> None:
    for block in blocks:
        say(block["label"], "bold", end="")
        say(f"  {len(block['value'])}/{block['limit']} characters{', read-only' if block['read_only'] else ''}", "dim")
        say(f"{block['value']}\n")
    if not blocks:
        say("The agent has no blocks.", "dim")


def print_context(context: Json, *, text: bool) -> None:
    if text:
        say(
            "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in context["functions_definitions"]),
            "dim",
        )
        for name in ("system_prompt", "core_memory", "facts", "files", "external_memory_summary", "summary_memory"):
            if context[name]:
                say(f"\n{context[name]}")
        for message in context["messages"]:
            say(f"\n{message['role']}:", "bold")
            say(message["content"])
        say()
    rows: list[list[object]] = [[name, f"{context[f'num_tokens_{key}']:>7,}"] for name, key in _SECTIONS.items()]
    total = f"{context['context_window_size_current']:>7,} of {context['context_window_size_max']:,}"
    print_table(["section", " tokens"], [*rows, ["total", total]])
    if context["edited_blocks"]:
        say(f"The agent sees its latest edits to {', '.join(context['edited_blocks'])} in its tool results.", "dim")


def _about_approval(approval: Json) -> str:
    notes = {"edited to": approval.get("edited_arguments"), "for": approval.get("sender") or approval.get("context")}
    told = [f"{name} {json.dumps(value, ensure_ascii=False)}" for name, value in notes.items() if value is not None]
    return "for a client" if approval["for_client"] else ", ".join(told)


def print_approvals(approvals: list[Json]) -> None:
    rows: list[list[object]] = [
        [
            a["id"],
            a["agent_id"],
            a["status"],
            a.get("actor"),
            a["decided_by"],
            f"{a['tool']} {a['arguments']}",
            _about_approval(a),
        ]
        for a in approvals
    ]
    print_table(["id", "agent", "status", "by", "claims to be", "call", ""], rows)


def completed_receipt(client: Client, receipt: Json) -> Json:
    """Waits for a long erasure."""
    told = None
    while receipt["status"] != "completed":
        if told != (told := receipt["waits_for"] or "its batches"):
            aside(f"{receipt['id']} waits for {told}. It goes on if you stop this command.")
        receipt = client.get(f"/erasures/{receipt['id']}", wait_seconds=10)
    return receipt


def print_receipt(receipt: Json) -> None:
    gone = receipt["removed"] | {kind: len(ids) for kind, ids in receipt["removed_ids"].items()}
    say(f"{receipt['id']} is complete. Removed:")
    print_table(["", ""], [[count, kind.replace("_", " ")] for kind, count in gone.items()])
    say("Not reached:")
    kept = [
        f"{kind.replace('_', ' ').capitalize()}: {', '.join(ids)}" for kind, ids in receipt["kept_ids"].items() if ids
    ]
    for line in (*kept, *receipt["not_reached"]):
        say(f"- {line}")
