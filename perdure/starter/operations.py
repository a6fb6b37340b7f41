"""What the client can do, written once for its sync and async forms: each operation yields requests, and gets JSON."""

import time
from collections.abc import Generator, Mapping, Sequence
from datetime import timedelta
from typing import Annotated, Any, TypeVar
from urllib.parse import quote
from uuid import uuid4

from pydantic import AwareDatetime, Field, TypeAdapter
from pydantic_core import to_jsonable_python

from perdure.domain.base import Json
from perdure.starter.http import Request
from perdure.starter.types import Agent, Block, Fact, Found, PerdureError, Reply

T = TypeVar("T")
Name = Annotated[str, Field(min_length=1)]
LONG_POLL_SECONDS = 30


Steps = Generator[Request, Any, T]

_FACTS, _FOUND = TypeAdapter(list[Fact]), TypeAdapter(list[Found])
_AGENT, _BLOCK, _REPLY = TypeAdapter(Agent), TypeAdapter(Block), TypeAdapter(Reply)


def path(*segments: str) -> str:
    return "".join("/" + quote(segment, safe="").replace(".", "%2E") for segment in segments)


def message_body(text: str, key: str | None, sender: str | None) -> Json:
    """With no key it makes one up, so that the request can be sent again."""
    return {"messages": [{"role": "user", "content": text, "name": sender, "otid": key or str(uuid4())}]}


def create_agent(
    *,
    model: str | None = None,
    key: str | None = None,
    name: str | None = None,
    blocks: Mapping[str, str] | None = None,
    tools: Sequence[str] = (),
    tags: Sequence[str] = (),
    **more: Any,
) -> Steps[Agent]:
    """With a `key` that an agent already has, returns that agent unchanged. `more` takes any other REST field."""
    memory = [{"label": label, "value": value} for label, value in (blocks or {}).items()]
    body = {"model": model, "key": key, "name": name, "memory_blocks": memory, "tools": tools, "tags": tags}
    return _AGENT.validate_python((yield Request("POST", "/agents/", body | more, repeatable=bool(key))))


def get_agent(agent_id: Name) -> Steps[Agent]:
    return _AGENT.validate_python((yield Request("GET", path("agents", agent_id))))


def find_agent(key: Name) -> Steps[Agent | None]:
    found = yield Request("GET", "/agents/", query={"key": key})
    return _AGENT.validate_python(found[0]) if found else None


def delete_agent(agent_id: Name) -> Steps[None]:
    yield Request("DELETE", path("agents", agent_id))


def create_conversation(agent_id: Name, *, title: str | None = None) -> Steps[str]:
    created = yield Request("POST", "/conversations/", {"summary": title}, {"agent_id": agent_id}, repeatable=False)
    return str(created["id"])


def send(
    agent_id: Name,
    text: str,
    *,
    key: str | None = None,
    sender: str | None = None,
    conversation_id: str | None = None,
    callback_url: str | None = None,
) -> Steps[str]:
    """Returns the run's id once the message is stored. The same `key` again returns the same run."""
    body = message_body(text, key, sender) | {"callback_url": callback_url}
    route = path("agents", agent_id, "messages", "async")
    return str((yield Request("POST", route, body, {"conversation_id": conversation_id}))["id"])


def wait(run_id: Name, *, timeout: float | timedelta | None = None, through_approvals: bool = False) -> Steps[Reply]:
    """Waits until the run ends or, unless `through_approvals`, pauses. It follows a run that goes on after a pause."""
    timeout = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    while True:
        seconds = min(max(deadline - time.monotonic(), 0), LONG_POLL_SECONDS)
        query = {"wait_seconds": seconds, "through_approvals": through_approvals}
        report = yield Request("GET", path("runs", run_id, "outcome"), query=query)
        if report["status"] != "running" and not (through_approvals and report["status"] == "awaiting_approval"):
            return _REPLY.validate_python({**report, "approvals": report["approvals"] or []})
        if time.monotonic() >= deadline:
            raise TimeoutError(f"{run_id} has not ended after {timeout} s. It goes on, and you can wait again.")


def ask(
    agent_id: Name,
    text: str,
    *,
    key: str | None = None,
    sender: str | None = None,
    conversation_id: str | None = None,
    timeout: float | timedelta | None = None,
    through_approvals: bool = False,
) -> Steps[Reply]:
    """`send`, then `wait`."""
    run_id = yield from send(agent_id, text, key=key, sender=sender, conversation_id=conversation_id)
    return (yield from wait(run_id, timeout=timeout, through_approvals=through_approvals))


def answer_approval(
    run_id: Name, tool_call_id: Name, *, approve: bool, reason: str | None = None, approver: str | None = None
) -> Steps[None]:
    """Takes the `run_id` of the reply that asked. Then `wait` on that run."""
    asked = yield Request("GET", "/approvals/", query={"run_id": run_id, "status": "any", "limit": 1000})
    for approval in (each for each in asked if each["tool_call_id"] == tool_call_id):
        yield Request(
            "POST", path("approvals", approval["id"]), {"approve": approve, "reason": reason, "approver": approver}
        )
        return
    raise PerdureError(f"{run_id} did not ask about a call {tool_call_id}.", 404)


def cancel(agent_id: Name, run_id: Name) -> Steps[None]:
    yield Request("POST", path("agents", agent_id, "messages", "cancel"), {"run_ids": [run_id]})


def schedule(
    agent_id: Name,
    text: str,
    *,
    at: AwareDatetime | None = None,
    cron: str | None = None,
    callback_url: str | None = None,
) -> Steps[str]:
    """Once `at` a moment, or whenever `cron` matches in the agent's time zone. Returns the schedule's id."""
    timing = {
        "type": "recurring" if cron else "one-time",
        "cron_expression": cron,
        "scheduled_at": at and at.timestamp() * 1000,
    }
    body = {"messages": [{"role": "user", "content": text}], "schedule": timing, "callback_url": callback_url}
    return str((yield Request("POST", path("agents", agent_id, "schedule"), body, repeatable=False))["id"])


def unschedule(agent_id: Name, schedule_id: Name) -> Steps[None]:
    yield Request("DELETE", path("agents", agent_id, "schedule", schedule_id))


def blocks(agent_id: Name) -> Steps[dict[str, Block]]:
    """Core memory, by label."""
    return {block.label: block for block in (yield from get_agent(agent_id)).blocks}


def set_block(agent_id: Name, label: Name, value: str) -> Steps[Block]:
    route = path("agents", agent_id, "core-memory", "blocks", label)
    return _BLOCK.validate_python((yield Request("PATCH", route, {"value": value})))


def facts(agent_id: Name, *, as_of: AwareDatetime | None = None) -> Steps[list[Fact]]:
    """Those that hold now, or that held then."""
    found: list[Fact] = []
    query = {"as_of": as_of and as_of.isoformat()}
    while page := (
        yield Request(
            "GET", path("agents", agent_id, "facts"), query=query | {"after": found[-1].id if found else None}
        )
    ):
        found += _FACTS.validate_python(page)
    return found


def assert_fact(
    agent_id: Name,
    subject: str,
    predicate: str,
    value: str,
    *,
    valid_from: AwareDatetime | None = None,
    many: bool = False,
) -> Steps[Fact]:
    body = {
        "subject": subject,
        "predicate": predicate,
        "object": value,
        "valid_from": valid_from and valid_from.isoformat(),
        "many": many,
    }
    return _FACTS.validate_python([(yield Request("POST", path("agents", agent_id, "facts"), body))])[0]


def search(agent_id: Name, query: str, *, archival: bool = False, limit: int = 10) -> Steps[list[Found]]:
    """Recall, or archival memory. Best first."""
    hits = yield Request(
        "POST",
        "/passages/search" if archival else "/messages/search",
        {"agent_id": agent_id, "query": query, "limit": limit},
    )
    return _FOUND.validate_python(
        [hit["passage"] if archival else {**hit, "id": hit["message_id"], "text": hit["content"]} for hit in hits]
    )


def import_history(agent_id: Name, messages: Sequence[Json]) -> Steps[list[str]]:
    """Adds `{role, content, name?, created_at?}` to recall. Returns their ids, once they are searchable."""
    timed = all(message.get("created_at") for message in messages)
    body = {"messages": to_jsonable_python(messages)}
    return list(
        (yield Request("POST", path("agents", agent_id, "messages", "import"), body, repeatable=timed))["message_ids"]
    )


def context(agent_id: Name) -> Steps[Json]:
    """What the model would be sent now, section by section."""
    return dict((yield Request("GET", path("agents", agent_id, "context"))))


def request(method: str, route: str, body: Json | None = None, **query: Any) -> Steps[Any]:
    """Any other route, such as `/tools/`."""
    return (yield Request(method, route, body, query, repeatable=method.upper() == "GET"))
