"""Schemathesis makes requests from our OpenAPI document. They get the ids of real things, so that they reach far."""

from collections import Counter
from contextlib import suppress
from unittest import SkipTest

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis.errors import Unsatisfiable
from schemathesis import GenerationMode

from tests.support.tenants import own_server, two_tenants

EXAMPLES = 12
# With these, the server would call out to whichever host, program or package was made up.
OUTWARD = (
    "callback_url",
    "base_url",
    "config",
    "pip_requirements",
    "model",
    "embedding",
    "embedding_config",
    "llm_config",
    "agent",
    "retention",
)
# With these, a later message would rightly wait for longer than the test does.
HOLDING = ("merge_seconds", "budget", "on_limit")


@pytest.fixture(scope="module")
def server(model):
    with own_server(model) as server:
        yield server


@pytest.fixture(scope="module")
def tenants(server, model):
    return two_tenants(server, model)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_no_request_gets_a_500(server, tenants):
    tenant, failures, statuses = tenants[0], {}, []
    tenant.http.post(f"/agents/{tenant.ids['agent_id']}/messages/cancel", json={})
    real = {**tenant.ids, "label": "human", "tool_name": "gated", "number": 0, "name": tenant.mark, "token": "none"}
    operations = [
        each.ok() for each in schemathesis.openapi.from_url(f"{server.url}/openapi.json").get_all_operations()
    ]
    for operation in sorted(
        operations, key=lambda each: (each.method == "delete", "detach" in each.path, -len(each.path))
    ):
        for mode in GenerationMode:

            @settings(max_examples=EXAMPLES, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
            @given(operation.as_strategy(generation_mode=mode))
            def attempt(case):
                case.path_parameters = {name: real[name] for name in case.path_parameters or ()}
                if isinstance(case.body, dict):
                    case.body = {name: value for name, value in case.body.items() if name not in OUTWARD + HOLDING}
                    case.body |= {
                        "/v1/agents/": {"model": tenant.script.handle},
                        "/v1/agents/{agent_id}/erase": {"before": "2000-01-01"},
                        "/v1/chat/completions": {"model": real["agent_id"]},
                        "/v1/responses": {"model": real["agent_id"]},
                    }.get(case.path, {})
                if case.path.endswith("/events") and case.query:
                    case.query.pop("stream", None)  # It never ends.
                answer = case.call(headers={"authorization": tenant.http.headers["authorization"]}, timeout=90)
                statuses.append(answer.status_code)
                # The scripted model only ever speaks, and a forced call that never comes is a 500 by design.
                if answer.status_code >= 500 and "call that `tool_choice` asks for" not in answer.text:
                    failures[f"{case.method} {case.path}"] = f"{answer.text} {case.query!r} {case.body!r}"[:500]

            with suppress(Unsatisfiable, SkipTest):  # Nothing that such a route takes can be wrong.
                attempt()
        if operation.path.endswith("/pause"):
            tenant.http.post(operation.path.removeprefix("/v1").replace("pause", "resume").format(**real))
    print(sorted(Counter(statuses).items()))
    assert not failures, "\n".join(map(repr, failures.items()))
    assert '"level": "error"' not in server.log.read_text()
    assert statuses.count(200) > len(operations)
