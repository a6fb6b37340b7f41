"""The client's operations that pause agents, answer and retry their runs, and bound what they cost."""

from collections.abc import Mapping
from typing import Any

from pydantic import AwareDatetime
from pydantic_core import to_jsonable_python

from perdure.domain.base import Json, given, now
from perdure.starter.http import Request
from perdure.starter.operations import Name, Steps, path
from perdure.starter.types import Retried

RETRIED_AT_ONCE = 100


def pause(agent_id: Name) -> Steps[None]:
    """Its turns stop before their next step, and its messages queue."""
    yield Request("POST", path("agents", agent_id, "pause"))


def resume(agent_id: Name) -> Steps[None]:
    yield Request("POST", path("agents", agent_id, "resume"))


def pause_template(name: Name) -> Steps[None]:
    """Pauses all of its agents."""
    yield Request("POST", path("templates", name, "pause"))


def resume_template(name: Name) -> Steps[None]:
    yield Request("POST", path("templates", name, "resume"))


def answer(run_id: Name, text: str, *, name: str) -> Steps[None]:
    """Replies to a queued message in the agent's place. The agent is told the `name`."""
    yield Request("POST", path("runs", run_id, "answer"), {"text": text, "name": name})


def retry(run_id: Name, *, secrets: Mapping[str, str] | None = None, max_steps: int | None = None) -> Steps[str]:
    """Has a failed or cancelled run go on from where it stopped. Returns the new run's id, the same each time."""
    body = given(secrets=to_jsonable_python(secrets), max_steps=max_steps)
    return str((yield Request("POST", path("runs", run_id, "retry"), body))["id"])


def regenerate(
    run_id: Name,
    text: str | None = None,
    *,
    context: Mapping[str, Any] | None = None,
    secrets: Mapping[str, str] | None = None,
) -> Steps[str]:
    """Has the agent answer its last message afresh, or `text` in its place. Returns the new run's id."""
    body = given(input=text, context=to_jsonable_python(context), secrets=to_jsonable_python(secrets))
    return str((yield Request("POST", path("runs", run_id, "regenerate"), body))["id"])


def retry_all(
    *,
    since: AwareDatetime | None = None,
    until: AwareDatetime | None = None,
    agent_id: str | None = None,
    template: str | None = None,
    template_version: int | None = None,
    stop_reason: str | None = None,
    dry_run: bool = False,
) -> Steps[Retried]:
    """Retries the runs that failed in a period."""
    wanted = given(
        since=since,
        until=until,
        agent_id=agent_id,
        template=template,
        template_version=template_version,
        stop_reason=stop_reason,
    )
    if wanted:  # So that it never gets to its own retries, should those fail too.
        wanted["until"] = min(until or now(), now())
    body, done = to_jsonable_python(wanted | {"dry_run": dry_run, "limit": RETRIED_AT_ONCE}), Retried({}, {})
    while True:
        page = yield Request("POST", "/runs/retry", body)
        done.retried.update({each["run_id"]: each["retry_id"] for each in page["retried"]})
        done.skipped.update({each["run_id"]: each["reason"] for each in page["skipped"]})
        if not page["remaining"]:
            return done
        body |= {"after": page["last_id"]}


def cost(run_id: Name) -> Steps[float | None]:
    """In US dollars, with its tasks and passes. None if a model has no price."""
    spent: float | None = (yield Request("GET", path("runs", run_id)))["cost"]
    return spent


def set_tenant_budget(budget: Mapping[str, Any]) -> Steps[Json]:
    """Takes `{per_run?, per_day?, on_limit?}`, and `{}` for none. Returns it, with `spent_today`."""
    return dict((yield Request("PUT", "/budget", dict(budget))))


def deliver_result(idempotency_key: Name, value: Any = None, *, ok: bool = True) -> Steps[str]:
    """Gives a pending call its result. Returns `accepted`, `early` or `repeated`."""
    body = {"ok": ok, "value": to_jsonable_python(value)}
    return str((yield Request("POST", path("calls", idempotency_key, "result"), body))["status"])


def events(agent_id: Name, *, after: int = 0) -> Steps[list[Json]]:
    """The next page of an agent's feed. Give the last one's `seq` as `after`."""
    return list((yield Request("GET", path("agents", agent_id, "events"), query={"after": after})))
