"""Runs one case on a throwaway agent."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from perdure.cli import template_files, waits
from perdure.cli.client import Client
from perdure.cli.evals import checks
from perdure.cli.evals.suite import Case, Step, Stub
from perdure.domain.base import Json
from perdure.domain.text import to_json_text
from perdure.starter.types import PerdureError

MAX_STUBBED_STEPS = 50


@dataclass(frozen=True)
class Verdict:
    """What came of one case."""

    name: str
    seconds: float
    failures: list[str]
    error: str | None = None  # It could not be run to its end.
    transcript: Json | None = None  # Of one that did not pass.

    @property
    def word(self) -> str:
        return "ERROR" if self.error else "FAIL" if self.failures else "pass"


def agent_of_template(client: Client, file: Path) -> Json:
    """The fields of a template's file. Its shared blocks become copies, so that a case cannot edit the real ones."""
    agent = dict(template_files.load(file).check(client)["agent"])
    shared = [client.get(f"/blocks/{block_id}") for block_id in agent.pop("block_ids", ())]
    copies = [
        {name: block[name] for name in ("label", "value", "description", "limit", "read_only")} for block in shared
    ]
    return agent | {"memory_blocks": [*agent.get("memory_blocks", ()), *copies], "tags": []}


def run_case(client: Client, case: Case, model: str | None, patience: float) -> Verdict:
    """A case ends in an error once its model has failed for `patience` seconds."""
    started, failures, error, transcript = time.monotonic(), list[str](), None, None
    try:
        with _throwaway(client, case, model) as agent_id:
            try:
                for number, step in enumerate(case.steps, 1):
                    with waits.explained(client, agent_id, patience):
                        turn = _take(client, agent_id, step, case.stubs)
                    unmet = checks.unmet(client, agent_id, step, turn, case.stubs)
                    failures += [f"step {number}: {each}" for each in unmet]
            except PerdureError as refusal:
                error = str(refusal)
            transcript = _transcript(client, agent_id) if failures or error else None
    except PerdureError as refusal:
        error = error or str(refusal)
    return Verdict(case.name, time.monotonic() - started, failures, error, transcript)


@contextmanager
def _throwaway(client: Client, case: Case, model: str | None) -> Iterator[str]:
    added_tools, notes = set[str](), list[str]()
    if case.agent_file or isinstance(case.agent, str):
        known_tools = {tool["id"] for tool in client.every("/tools/")}
        content = case.agent_file.read_bytes() if case.agent_file else _export(client, str(case.agent))
        options = {"override_existing_tools": "false", **({"model": model} if model else {})}
        imported = client.request("POST", "/agents/import", files={"file": ("agent.af", content)}, form=options)
        ids, notes = imported["agent_ids"], imported["notes"]
        added_tools = {tool["id"] for each in ids for tool in client.agent(each)["tools"]} - known_tools
    else:
        fields = case.agent or {}
        if shared := {"key", "block_ids"} & fields.keys():
            raise PerdureError(
                f"With `{min(shared)}`, the agent would not be a throwaway. Name an agent to copy instead."
            )
        ids = [
            client.post("/agents/", **{**fields, "model": model or fields.get("model") or client.suggested_model()})[
                "id"
            ]
        ]
    try:
        if differing := [note for note in notes if note.endswith("though it differs.")]:
            raise PerdureError(f"{differing[0]} The case would test the wrong one, so update or delete it.")
        for agent_id in ids:  # So that nothing but the case talks to it.
            client.request("PATCH", f"/agents/{agent_id}", body={"tags": []})
            for schedule in client.get(f"/agents/{agent_id}/schedule", limit=1000)["scheduled_messages"]:
                client.request("DELETE", f"/agents/{agent_id}/schedule/{schedule['id']}")
        yield next(each for each in ids if len(ids) == 1 or client.agent(each)["agent_type"] != "sleeptime_agent")
    finally:
        for agent_id in ids:
            with suppress(PerdureError):  # A sleep-time agent has gone with its agent.
                client.request("DELETE", f"/agents/{agent_id}")
        for tool_id in added_tools:
            with suppress(PerdureError):
                client.request("DELETE", f"/tools/{tool_id}")


def _export(client: Client, agent: str) -> bytes:
    file = client.get(f"/agents/{client.agent(agent)['id']}/export")
    for each in file["agents"]:
        each["perdure"]["schedules"] = []
    return json.dumps(file).encode()


def _client_tools(client: Client, agent_id: str, stubs: dict[str, Stub]) -> list[Json]:
    """A client's tool hides the agent's own of that name, which therefore never runs."""
    own = {tool["name"]: tool["json_schema"] for tool in client.agent(agent_id)["tools"]} if stubs else {}
    for name, stub in stubs.items():
        if name not in own and stub.description is None:
            raise PerdureError(f"The agent has no tool {name}. Give its stub a `description`, to add one.")
    return [
        {
            "name": name,
            "description": stub.description or own.get(name, {}).get("description") or "",
            "parameters": stub.parameters or own.get(name, {}).get("parameters") or {},
        }
        for name, stub in stubs.items()
    ]


def _take(client: Client, agent_id: str, step: Step, stubs: dict[str, Stub]) -> Json:
    own, nothing = f"/agents/{agent_id}", {"messages": [], "stop_reason": {"stop_reason": None}}
    if step.say is not None:
        turn = client.post(f"{own}/messages", input=step.say, client_tools=_client_tools(client, agent_id, stubs))
        return _past_stubs(client, agent_id, turn, stubs)
    if step.approve is not None:
        if not (waiting := client.get("/approvals/", agent_id=agent_id)):
            raise PerdureError("There was no call to approve or deny.")
        return _past_stubs(client, agent_id, _answer(client, agent_id, waiting, stubs, step.approve), stubs)
    if step.compact:
        client.post(f"{own}/summarize", compaction_settings={"mode": "all"})
    if step.reset:
        client.request("PATCH", f"{own}/reset-messages")
    if step.history:
        client.post(f"{own}/messages/import", messages=step.history)
    for text in step.passages:
        client.post(f"{own}/archival-memory", text=text)
    return nothing


def _past_stubs(client: Client, agent_id: str, turn: Json, stubs: dict[str, Stub]) -> Json:
    """Answers stubs' calls until the turn ends or waits for a person, and returns the whole turn."""
    for _ in range(MAX_STUBBED_STEPS):
        waiting = client.get("/approvals/", agent_id=agent_id) if stubs else []
        if not waiting or any(call["tool"] not in stubs for call in waiting):
            return turn
        rest = _answer(client, agent_id, waiting, stubs, False)
        turn = {**rest, "messages": [*turn["messages"], *rest["messages"]]}
    raise PerdureError(f"The agent was still calling stubs after {MAX_STUBBED_STEPS} steps.")


def _answer(client: Client, agent_id: str, waiting: list[Json], stubs: dict[str, Stub], approve: bool) -> Json:
    answers = [
        {"tool_call_id": call["tool_call_id"]}
        | (_result(stubs[call["tool"]]) if call["tool"] in stubs else {"approve": approve})
        for call in waiting
    ]
    return dict(client.post(f"/agents/{agent_id}/messages", messages=[{"type": "approval", "approvals": answers}]))


def _result(stub: Stub) -> Json:
    if stub.fails is not None:
        return {"tool_return": stub.fails, "status": "error"}
    return {"tool_return": stub.returns if isinstance(stub.returns, str) else to_json_text(stub.returns)}


def _transcript(client: Client, agent_id: str) -> Json:
    """What was said and done, and the last request to the model, which the agent takes with it when it is deleted."""
    steps = client.get("/steps/", agent_id=agent_id, limit=1)
    return {
        "messages": list(client.every(f"/agents/{agent_id}/messages", order="asc", include_err=True))[1:],
        "last_request": client.get(f"/steps/{steps[0]['id']}/trace")["request_json"] if steps else None,
    }
