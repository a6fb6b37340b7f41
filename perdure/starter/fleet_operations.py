"""The client's operations on many agents: templates, usage, and forgetting."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import AwareDatetime, TypeAdapter
from pydantic_core import to_jsonable_python

from perdure.domain.base import Json, given
from perdure.domain.ids import KEY_PREFIX
from perdure.starter.http import Request
from perdure.starter.operations import LONG_POLL_SECONDS, Name, Steps, get_agent, path
from perdure.starter.types import Template, Usage

_TEMPLATES, _USAGE = TypeAdapter(list[Template]), TypeAdapter(list[Usage])


def apply_template(name: Name, agent: Mapping[str, Any], *, rollout: float = 1) -> Steps[int]:
    """Rolls a definition out to that share of the agents. Returns its version, which is new if it has changed."""
    body = {"agent": to_jsonable_python(agent), "rollout": rollout}
    return int((yield Request("PUT", path("templates", name), body))["version"])


def templates() -> Steps[list[Template]]:
    return _TEMPLATES.validate_python((yield Request("GET", "/templates/")))


def get_template(name: Name) -> Steps[Template]:
    return _TEMPLATES.validate_python([(yield Request("GET", path("templates", name)))])[0]


def promote_template(name: Name, *, rollout: float = 1) -> Steps[int]:
    """Gives the canary's version to that share of the agents, and returns it."""
    request = Request("POST", path("templates", name, "promote"), {"rollout": rollout}, repeatable=False)
    return int((yield request)["version"])


def roll_back_template(name: Name, version: int | None = None) -> Steps[int]:
    """Puts all agents on a version, and returns it. By default this ends the canary, or else undoes a rollout."""
    request = Request("POST", path("templates", name, "rollback"), given(version=version), repeatable=bool(version))
    return int((yield request)["version"])


def compare_template(name: Name) -> Steps[list[Json]]:
    """Sums of runs, failures, steps, tokens, cost and seconds: for the rest, and then for the canary."""
    return list((yield Request("GET", path("templates", name, "comparison"))))


def agent_definition(agent_id: Name) -> Steps[Json]:
    """An agent's settings without what it has learned, as `apply_template` takes them."""
    return dict((yield Request("GET", path("agents", agent_id, "definition"))))


def usage(
    *,
    since: AwareDatetime | None = None,
    until: AwareDatetime | None = None,
    agent_id: str | None = None,
    template: str | None = None,
    tag: str | None = None,
    group_by: Literal["agent", "model", "day", "template_version"] | None = None,
) -> Steps[list[Usage]]:
    """One row for each group, or one in all. With no runs there is none."""
    query = {
        "since": since,
        "until": until,
        "agent_id": agent_id,
        "template": template,
        "tag": tag,
        "group_by": group_by,
    }
    return _USAGE.validate_python((yield Request("GET", "/usage", query=to_jsonable_python(query))))


def erase_before(agent_id: Name, before: AwareDatetime, *, keep_learned: bool = False) -> Steps[Json]:
    """Erases an agent's past for good, and returns the receipt once that is done."""
    body = {"before": before.isoformat(), "keep_learned": keep_learned}
    return (yield from _once_done((yield Request("POST", path("agents", agent_id, "erase"), body))))


def purge_agent(agent_id: Name) -> Steps[Json]:
    """Deletes an agent with its forks, its own folders and its histories. Returns the receipt once that is done."""
    if agent_id.startswith(KEY_PREFIX):  # A second try must find the first, and not a new agent with that key.
        agent_id = (yield from get_agent(agent_id)).id
    return (yield from _once_done((yield Request("DELETE", path("agents", agent_id), query={"purge": True}))))


def _once_done(receipt: Json) -> Steps[Json]:
    while receipt["status"] != "completed":
        receipt = yield Request("GET", path("erasures", receipt["id"]), query={"wait_seconds": LONG_POLL_SECONDS})
    return receipt
