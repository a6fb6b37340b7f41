"""What the client can do, written once for its sync and async forms: each operation yields requests, and gets JSON."""

import time
from collections.abc import Generator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, TypeVar, Unpack
from urllib.parse import quote
from uuid import uuid4

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, SkipValidation, TypeAdapter, with_config
from pydantic_core import to_jsonable_python
from typing_extensions import TypedDict

from perdure.domain.base import Json, given
from perdure.starter import typed_answers
from perdure.starter.http import Request
from perdure.starter.types import (
    SENT_AS_GIVEN,
    Agent,
    Audience,
    Block,
    Fact,
    File,
    Found,
    IfBusy,
    PerdureError,
    Reply,
    ReturnedFile,
    TalkKey,
)

T = TypeVar("T")
Name = Annotated[str, Field(min_length=1)]
LONG_POLL_SECONDS = 30


Steps = Generator[Request, Any, T]

_FACTS, _FOUND = TypeAdapter(list[Fact]), TypeAdapter(list[Found])
_AGENT, _BLOCK, _TALK_KEY = TypeAdapter(Agent), TypeAdapter(Block), TypeAdapter(TalkKey)


def path(*segments: str) -> str:
    return "".join("/" + quote(segment, safe="").replace(".", "%2E") for segment in segments)


@with_config(ConfigDict(extra="forbid", hide_input_in_errors=True))
class MessageOptions(TypedDict, total=False):
    """What can go with a message. All but `files` hold for its turn alone."""

    key: str | None  # The same key again is the same message.
    sender: str | None
    conversation_id: str | None
    audience: Audience | None  # Talk keys are shown only the customer's turns.
    aside: bool | None  # Answered at once, and no later turn sees it.
    context: Mapping[str, Any] | None  # This and `secrets` are for tools, and never reach the model.
    secrets: Mapping[str, str] | None
    response_format: Json | None
    files: SkipValidation[Sequence[File | Path | str]]
    callback_url: str | None
    max_steps: int | None  # This and the next two are the agent's, unless they are given.
    if_busy: IfBusy | None
    merge_seconds: float | None
    respond: bool | None  # False only stores it.
    template: str | None  # From which a `key:` agent is created, if it is missing.
    conversation_key: str | None  # Names a conversation, which is created if it is missing.


class AskOptions(MessageOptions, total=False):
    """What can go with a message whose reply is waited for."""

    timeout: float | timedelta | None
    through_approvals: bool


def message_body(text: str, options: MessageOptions) -> Json:
    """With no key it makes one up, so that the request can be sent again."""
    if unknown := set(options) - set(MessageOptions.__annotations__):
        raise TypeError(f"There is no argument `{min(unknown)}`.")
    files = _read(options.get("files") or [])
    message = {
        "role": "user",
        "content": text,
        "name": options.get("sender"),
        "otid": options.get("key") or str(uuid4()),
    }
    return given(
        messages=[message | given(files=[file.as_json() for file in files] or None)],
        **{
            name: to_jsonable_python(options.get(name))
            for name in (*SENT_AS_GIVEN, "template", "context", "secrets", "response_format", "callback_url")
        },
    )


def _read(files: Sequence[File | Path | str]) -> list[File]:
    if not (isinstance(files, list | tuple) and all(isinstance(each, File | Path | str) for each in files)):
        raise TypeError("`files` must be a list, of paths or of `File(name, data)`.")
    return [each if isinstance(each, File) else File(Path(each).name, Path(each).read_bytes()) for each in files]


def _agent(state: Json) -> Agent:
    return _AGENT.validate_python(state | {"tools": [tool["name"] for tool in state["tools"]]})


def create_agent(
    *,
    model: str | None = None,
    key: str | None = None,
    name: str | None = None,
    blocks: Mapping[str, str] | None = None,
    tools: Sequence[str] = (),
    tags: Sequence[str] = (),
    template: str | None = None,
    **more: Any,
) -> Steps[Agent]:
    """With a `key` that an agent already has, returns that agent unchanged. `more` takes any other REST field."""
    memory = [{"label": label, "value": value} for label, value in (blocks or {}).items()]
    body = {"model": model, "key": key, "name": name, "memory_blocks": memory, "tools": tools, "tags": tags}
    body |= given(template=template)
    return _agent((yield Request("POST", "/agents/", body | more, repeatable=bool(key))))


def get_agent(agent_id: Name) -> Steps[Agent]:
    return _agent((yield Request("GET", path("agents", agent_id))))


def update_agent(
    agent_id: Name,
    *,
    add_tools: Sequence[str] = (),
    remove_tools: Sequence[str] = (),
    if_version: int | None = None,
    **fields: Any,
) -> Steps[Agent]:
    """Changes any REST fields, such as `system`, `model` or `template`. It fails unless the agent is at `if_version`.

    Name tools in `add_tools` and `remove_tools`. The field `tool_ids` replaces all but the memory tools.
    """
    body = {"add_tools": add_tools, "remove_tools": remove_tools, "if_version": if_version, **fields}
    return _agent((yield Request("PATCH", path("agents", agent_id), body, repeatable=if_version is None)))


def find_agent(key: Name) -> Steps[Agent | None]:
    found = yield Request("GET", "/agents/", query={"key": key})
    return _agent(found[0]) if found else None


def delete_agent(agent_id: Name) -> Steps[None]:
    yield Request("DELETE", path("agents", agent_id))


def create_conversation(agent_id: Name, *, title: str | None = None) -> Steps[str]:
    created = yield Request("POST", "/conversations/", {"summary": title}, {"agent_id": agent_id}, repeatable=False)
    return str(created["id"])


def send(agent_id: Name, text: str, **options: Unpack[MessageOptions]) -> Steps[str]:
    """Returns the run's id once the message is stored. The same `key` again returns the same run."""
    body = message_body(text, options)
    route = path("agents", agent_id, "messages", "async")
    return str((yield Request("POST", route, body, {"conversation_id": options.get("conversation_id")}))["id"])


def wait(
    run_id: Name,
    *,
    timeout: float | timedelta | None = None,
    through_approvals: bool = False,
    through_late_results: bool = False,
) -> Steps[Reply]:
    """Waits until the run ends or, unless `through_approvals`, pauses. It follows a run that goes on after a pause.

    With `through_approvals` it also waits for the verdicts on deferred calls, and returns the reply to the last.
    `through_late_results` does the same for calls that go on in the background.
    """
    timeout = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    while True:
        seconds = min(max(deadline - time.monotonic(), 0), LONG_POLL_SECONDS)
        query = {
            "wait_seconds": seconds,
            "through_approvals": through_approvals,
            "through_late_results": through_late_results,
        }
        report = yield Request("GET", path("runs", run_id, "outcome"), query=query)
        if report["status"] != "running" and not (through_approvals and report["status"] == "awaiting_approval"):
            return Reply.from_json(report)
        if time.monotonic() >= deadline:
            waiting = f" It waits for {report['waits_for']}." if report.get("waits_for") else ""
            raise TimeoutError(
                f"{run_id} has not ended after {timeout} s.{waiting} It goes on, and you can wait again."
            )


def ask(
    agent_id: Name,
    text: str,
    *,
    output: type[BaseModel] | None = None,
    timeout: float | timedelta | None = None,
    through_approvals: bool = False,
    **options: Unpack[MessageOptions],
) -> Steps[Any]:
    """`send`, then `wait`. With `output` it waits through any pause, and returns that model or raises PerdureError."""
    options["response_format"] = typed_answers.format_for(output, options.get("response_format"))
    run_id, started = (yield from send(agent_id, text, **options)), time.monotonic()
    reply = yield from wait(run_id, timeout=timeout, through_approvals=through_approvals)
    if output and reply.status == "awaiting_approval":
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        reply = yield from wait(
            run_id, timeout=seconds and seconds - (time.monotonic() - started), through_approvals=True
        )
    return typed_answers.parsed(reply, output) if output else reply


def answer_approval(
    run_id: Name,
    tool_call_id: Name,
    *,
    approve: bool,
    reason: str | None = None,
    approver: str | None = None,
    arguments: Mapping[str, Any] | str | None = None,
) -> Steps[None]:
    """Takes the `run_id` of the reply that asked. Then `wait` on that run. `arguments` replace all the model's."""
    verdict = {"approve": approve, "reason": reason, "approver": approver} | given(
        arguments=to_jsonable_python(arguments)
    )
    run = yield Request("GET", path("runs", run_id))
    wanted = tool_call_id, run["conversation_id"] or run["agent_id"]
    # A deferred call may have been made in an earlier run of the turn than the one that tells of it.
    for query in ({"run_id": run_id, "status": "any"}, {"agent_id": run["agent_id"], "order": "desc"}):
        asked = yield Request("GET", "/approvals/", query=query | {"limit": 1000})
        for approval in (each for each in asked if (each["tool_call_id"], each["conversation_id"]) == wanted):
            yield Request("POST", path("approvals", approval["id"]), verdict)
            return
    raise PerdureError(f"{run_id} did not ask about a call {tool_call_id}.", 404)


def download(file: ReturnedFile) -> Steps[bytes]:
    """The content of one of a reply's `files`."""
    return bytes((yield Request("GET", path(*file.url.split("/")[2:]), wants_bytes=True)))


def create_talk_key(
    agent_id: Name,
    *,
    expires_in: float | timedelta = 3600,
    sender: str | None = None,
    context: Mapping[str, Any] | None = None,
    secrets: Mapping[str, str] | None = None,
    tokens_per_day: int | None = None,
    budget: Mapping[str, Any] | None = None,
) -> Steps[TalkKey]:
    """An API key for a browser, which can only talk to this agent. Its sender, context and secrets go with each turn.

    `tokens_per_day` replaces the default limit, and 0 takes it off.
    """
    seconds = expires_in.total_seconds() if isinstance(expires_in, timedelta) else expires_in
    carried = to_jsonable_python({"sender": sender, "context": context, "secrets": secrets})
    body = {"access": "talk", "agent_id": agent_id, "expires_in_seconds": seconds, **carried}
    body |= given(tokens_per_day=tokens_per_day, budget=to_jsonable_python(budget))
    return _TALK_KEY.validate_python((yield Request("POST", "/keys/", body)))


def revoke_key(key_id: Name) -> Steps[None]:
    yield Request("DELETE", path("keys", key_id))


def cancel(agent_id: Name, run_id: Name) -> Steps[None]:
    yield Request("POST", path("agents", agent_id, "messages", "cancel"), {"run_ids": [run_id]})


def schedule(
    agent_id: Name,
    text: str,
    *,
    at: AwareDatetime | None = None,
    cron: str | None = None,
    callback_url: str | None = None,
    audience: Audience | None = None,
    max_steps: int | None = None,
    if_busy: IfBusy | None = None,
    merge_seconds: float | None = None,
    respond: bool | None = None,
) -> Steps[str]:
    """Once `at` a moment, or whenever `cron` matches in the agent's time zone. Returns the schedule's id."""
    timing = {
        "type": "recurring" if cron else "one-time",
        "cron_expression": cron,
        "scheduled_at": at and at.timestamp() * 1000,
    }
    body = {"messages": [{"role": "user", "content": text}], "schedule": timing, "callback_url": callback_url}
    body |= given(audience=audience, max_steps=max_steps, if_busy=if_busy, merge_seconds=merge_seconds, respond=respond)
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
    replaces: bool = False,
    many: bool = False,
) -> Steps[Fact]:
    """It holds beside the other values of that subject and predicate, unless it `replaces` them."""
    body = {
        "subject": subject,
        "predicate": predicate,
        "object": value,
        "valid_from": valid_from and valid_from.isoformat(),
        "replaces": replaces,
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


def put_skill(agent_id: Name, name: Name, files: Mapping[str, str]) -> Steps[int]:
    """Gives an agent a skill, as texts by their paths, or replaces the one of that name. Returns its version."""
    return int((yield Request("PUT", path("agents", agent_id, "skills", name), {"files": dict(files)}))["version"])


def pin(agent_id: Name, message_id: Name) -> Steps[None]:
    """Keeps a message in the agent's view, whatever else leaves."""
    yield Request("PUT", path("agents", agent_id, "messages", message_id, "pin"))


def unpin(agent_id: Name, message_id: Name) -> Steps[None]:
    yield Request("DELETE", path("agents", agent_id, "messages", message_id, "pin"))


def context(agent_id: Name) -> Steps[Json]:
    """What the model would be sent now, section by section."""
    return dict((yield Request("GET", path("agents", agent_id, "context"))))


def request(method: str, route: str, body: Json | None = None, **query: Any) -> Steps[Any]:
    """Any other route, such as `/tools/`."""
    return (yield Request(method, route, body, query, repeatable=method.upper() == "GET"))
