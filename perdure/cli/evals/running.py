"""Runs one case, and says what it expected and did not get."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from perdure.cli.client import Client, ServerError
from perdure.cli.evals.suite import Case, Expectations, Step
from perdure.domain.base import Json


@dataclass(frozen=True)
class Verdict:
    name: str
    seconds: float
    failures: list[str]
    error: str | None = None  # It could not be run to its end.

    @property
    def word(self) -> str:
        return "ERROR" if self.error else "FAIL" if self.failures else "pass"


def run_case(client: Client, case: Case, model: str | None) -> Verdict:
    started, failures, error = time.monotonic(), list[str](), None
    try:
        with _throwaway(client, case, model) as agent_id:
            for number, step in enumerate(case.steps, 1):
                turn = _take(client, agent_id, step)
                failures += [f"step {number}: {each}" for each in _unmet(client, agent_id, step.expect, turn)]
    except ServerError as refusal:
        error = str(refusal)
    return Verdict(case.name, time.monotonic() - started, failures, error)


@contextmanager
def _throwaway(client: Client, case: Case, model: str | None) -> Iterator[str]:
    added_tools, notes = set[str](), list[str]()
    if case.agent_file or isinstance(case.agent, str):
        known_tools = {tool["id"] for tool in client.every("/tools/")}
        content = case.agent_file.read_bytes() if case.agent_file else _export(client, str(case.agent))
        options = {"override_existing_tools": "false", **({"model": model} if model else {})}
        imported = client.request("POST", "/agents/import", files={"file": ("agent.af", content)}, data=options)
        ids, notes = imported["agent_ids"], imported["notes"]
        added_tools = {tool["id"] for each in ids for tool in client.agent(each)["tools"]} - known_tools
    else:
        fields = case.agent or {}
        if shared := {"key", "block_ids"} & fields.keys():
            raise ServerError(
                f"With `{min(shared)}`, the agent would not be a throwaway. Name an agent to copy instead."
            )
        ids = [
            client.post("/agents/", **{**fields, "model": model or fields.get("model") or client.suggested_model()})[
                "id"
            ]
        ]
    try:
        if differing := [note for note in notes if note.endswith("though it differs.")]:
            raise ServerError(f"{differing[0]} The case would test the wrong one, so update or delete it.")
        for agent_id in ids:  # So that nothing but the case talks to it.
            client.request("PATCH", f"/agents/{agent_id}", json={"tags": []})
            for schedule in client.get(f"/agents/{agent_id}/schedule", limit=1000)["scheduled_messages"]:
                client.request("DELETE", f"/agents/{agent_id}/schedule/{schedule['id']}")
        yield next(each for each in ids if len(ids) == 1 or client.agent(each)["agent_type"] != "sleeptime_agent")
    finally:
        for agent_id in ids:
            with suppress(ServerError):  # A sleep-time agent has gone with its agent.
                client.request("DELETE", f"/agents/{agent_id}")
        for tool_id in added_tools:
            with suppress(ServerError):
                client.request("DELETE", f"/tools/{tool_id}")


def _export(client: Client, agent: str) -> bytes:
    file = client.get(f"/agents/{client.agent(agent)['id']}/export")
    for each in file["agents"]:
        each["perdure"]["schedules"] = []
    return json.dumps(file).encode()


def _take(client: Client, agent_id: str, step: Step) -> Json:
    own, nothing = f"/agents/{agent_id}", {"messages": [], "stop_reason": {"stop_reason": None}}
    if step.say is not None:
        return dict(client.post(f"{own}/messages", input=step.say))
    if step.approve is not None:
        waiting = [
            {"tool_call_id": each["tool_call_id"], "approve": step.approve}
            for each in client.get("/approvals/", agent_id=agent_id)
        ]
        if not waiting:
            raise ServerError("There was no call to approve or deny.")
        return dict(client.post(f"{own}/messages", messages=[{"type": "approval", "approvals": waiting}]))
    if step.compact:
        client.post(f"{own}/summarize", compaction_settings={"mode": "all"})
    if step.reset:
        client.request("PATCH", f"{own}/reset-messages")
    if step.history:
        client.post(f"{own}/messages/import", messages=step.history)
    for text in step.passages:
        client.post(f"{own}/archival-memory", text=text)
    return nothing


def _unmet(client: Client, agent_id: str, expect: Expectations, turn: Json) -> Iterator[str]:
    calls = [call["name"] for message in turn["messages"] for call in message.get("tool_calls") or ()]
    reply = "\n".join(
        message["content"] for message in turn["messages"] if message["message_type"] == "assistant_message"
    )
    did, remaining = f"It called: {', '.join(calls) or 'nothing'}.", iter(calls)
    if not all(name in remaining for name in expect.called):
        yield f"expected it to call {', then '.join(expect.called)}. {did}"
    if expect.called_any and not set(expect.called_any) & set(calls):
        yield f"expected it to call one of {', '.join(expect.called_any)}. {did}"
    yield from (f"expected it not to call {name}." for name in expect.not_called if name in calls)
    yield from (
        f"expected the reply to match /{each.pattern}/. It said: {reply!r}"
        for each in expect.reply_matches
        if not each.search(reply)
    )
    yield from (
        f"expected the reply not to match /{each.pattern}/. It said: {reply!r}"
        for each in expect.reply_lacks
        if each.search(reply)
    )
    if expect.stop_reason not in (None, reason := turn["stop_reason"]["stop_reason"]):
        yield f"expected it to stop with {expect.stop_reason}, not {reason}."
    state = client.agent(agent_id)
    tools = {tool["name"] for tool in state["tools"]}
    yield from (
        f"the agent has no tool {name}, so `not_called` tests nothing."
        for name in expect.not_called
        if name not in tools
    )
    blocks = {block["label"]: block["value"] for block in state["blocks"]}
    for label in {**expect.block_contains, **expect.block_lacks}:
        if label not in blocks:
            yield f"the agent has no block {label}."
        else:
            yield from _compared(
                f"the block {label}",
                blocks[label],
                expect.block_contains.get(label, []),
                expect.block_lacks.get(label, []),
            )
    facts = "\n".join(
        f"{f['subject']} {f['predicate']} {f['object']}" for f in client.every(f"/agents/{agent_id}/facts")
    )
    yield from _compared("the facts", facts, expect.facts_contain, expect.facts_lack)


def _compared(what: str, text: str, present: list[str], absent: list[str]) -> Iterator[str]:
    yield from (f"expected {each!r} in {what}: {text!r}" for each in present if each.casefold() not in text.casefold())
    yield from (f"expected no {each!r} in {what}: {text!r}" for each in absent if each.casefold() in text.casefold())
