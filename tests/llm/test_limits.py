"""Providers' limits, the fallback model, and the limits on one agent."""

import asyncio
import threading
import time
from contextlib import AsyncExitStack
from itertools import pairwise

import letta_client
import pytest

from perdure.domain.models.profiles import Profile
from perdure.llm.draft import Draft
from perdure.runtime import open_runtime
from perdure.testing import Answer, Call, Fault, Server
from tests.support.helpers import QUICK, TELL, eventually, finished, refusals, said, sql
from tests.support.services import signal


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def two_processes(server, own_settings):
    """The providers of two runtimes that share nothing but Postgres."""

    async def start(limits):
        settings = own_settings(limits={"openai_proxy": limits}, heartbeat_seconds=3)
        sql(server, "DELETE FROM provider_shares")
        runtimes = [await stack.enter_async_context(open_runtime(settings, upgrade=False)) for _ in range(2)]
        await asyncio.gather(*(runtime.warm_up() for runtime in runtimes))
        return [runtime.models.operators.providers for runtime in runtimes]

    async with AsyncExitStack() as stack:
        yield start


def call(providers, script, text, background=False):
    messages = [{"role": "system", "content": "."}, {"role": "user", "content": text}]
    body = {"model": script.handle.partition("/")[2], "messages": messages, "stream": True}
    return asyncio.create_task(providers.complete(script.handle, Profile(), body, Draft(), background=background))


@pytest.mark.anyio
async def test_processes_share_a_cap_and_waiting_callers_go_first(two_processes, model):
    one, other = await two_processes({"concurrent": 1})
    release, spans = threading.Event(), []

    def answer(request):
        started = time.monotonic()
        release.wait()
        time.sleep(0.03)
        spans.append((started, time.monotonic(), request.last.text))
        return "OK."

    script, calls = model.script(otherwise=answer), []
    asked = [
        (one, "first", True),
        (one, "late 1", True),
        (other, "late 2", True),
        (other, "soon 1", False),
        (one, "soon 2", False),
    ]
    for providers, text, background in [*asked, (other, "gone", False)]:
        calls.append(call(providers, script, text, background))
        await asyncio.sleep(0.2)
    calls.pop().cancel()
    release.set()
    await asyncio.gather(*calls)
    assert [text for *_, text in spans] == ["first", "soon 1", "soon 2", "late 1", "late 2"]
    assert all(before[1] <= after[0] for before, after in pairwise(spans))


@pytest.mark.anyio
async def test_processes_share_a_rate_and_a_dead_one_s_calls_stop_counting(two_processes, model, server):
    both = await two_processes({"concurrent": 20, "per_minute": 600})
    script, started = model.script(), time.monotonic()
    sql(server, "INSERT INTO provider_shares VALUES ('openai-proxy', 'dead', 20, NULL, 0, now() + interval '1 s')")
    await asyncio.gather(*(call(providers, script, "Hi") for providers in both * 10))
    assert time.monotonic() - started > 1 + 17 * 0.1


def test_a_fallback_answers_during_an_outage_and_the_next_run_tries_the_agent_s_own(make_agent, model, letta):
    fallback = model.script(Fault(401), Call("conversation_search"), "From the fallback.", provider="anthropic")
    agent = make_agent(otherwise=Fault(503), extra_body={"fallback_model": fallback.handle})
    assert said(agent.send().messages) == ["From the fallback."]
    answered = [step.model_handle for step in letta.steps.list(agent_id=agent.id) if step.status == "success"]
    assert (answered, len(agent.requests) > 2, fallback.refusals) == ([fallback.handle] * 2, True, [])
    agent.script.add("From its own.", Fault(401))
    assert said(agent.send().messages) == ["From its own."]
    with pytest.raises(letta_client.BadRequestError):
        agent.send()
    with pytest.raises(letta_client.NotFoundError, match="nowhere"):
        agent.update(extra_body={"fallback_model": "nowhere/x"})


def test_a_fallback_that_is_too_small_costs_nothing_and_the_provider_s_wait_is_kept(make_agent, model):
    fallback, times = model.script(), []

    def busy_at_first(_):
        times.append(time.monotonic())
        return "From its own." if times[1:] else Fault(429, headers={"retry-after": "2"})

    agent = make_agent(
        otherwise=busy_at_first,
        provider="anthropic",
        memory_blocks=[{"label": "human", "value": "7 " * 40_000}],
        extra_body={"fallback_model": fallback.handle},
    )
    assert said(agent.send().messages) == ["From its own."]
    assert (fallback.requests, times[1] - times[0] > 1.9) == ([], True)


def test_a_reply_of_no_use_counts_against_the_day(make_agent, server):
    agent = make_agent(otherwise=Answer("", prompt_tokens=600), extra_body={"tokens_per_day": 1000})
    with pytest.raises(letta_client.RateLimitError, match="its limit is 1000"):
        agent.send()
    assert len(agent.requests) == 2


class TestWithLimitsOfTheServer:
    @pytest.fixture(scope="class")
    @classmethod
    def fallback(cls, model):
        return model.script(otherwise="From the fallback.", provider="anthropic")

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, model, fallback):
        limits = {
            "PERDURE_LIMITS__OPENAI_PROXY__CONCURRENT": "1",
            "PERDURE_CONCURRENT_ACTIVITIES": "8",
            "PERDURE_FALLBACK_MODEL": fallback.handle,
            "PERDURE_FALLBACK_AFTER_SECONDS": "0.2",
        }
        with Server(model, QUICK | limits) as server:
            yield server

    def test_an_agent_can_do_without_the_fallback(self, make_agent):
        agent = make_agent(*[Fault(503)] * 4, "Its own.", otherwise=Fault(503), extra_body={"fallback_model": ""})
        assert said(agent.send().messages) == ["Its own."]
        agent.update(extra_body={"fallback_model": "default"})
        assert said(agent.send().messages) == ["From the fallback."]

    def test_a_queue_leaves_room_for_callers_and_sends_nothing_that_was_erased(self, make_agent, letta, server):
        release = threading.Event()
        first, forgetful = make_agent(Answer("OK.", wait=release)), make_agent()
        forgetful.send("My PIN is xylophone.")
        runs = [first.enqueue()]
        first.script.wait_for_requests(1)
        runs.append(forgetful.enqueue())
        eventually(lambda: sql(server, "SELECT 1 FROM steps WHERE run_id = %s", runs[1].id))
        runs += [make_agent().enqueue() for _ in range(8)]
        assert said(make_agent(provider="anthropic").send(timeout=30).messages) == ["OK."]
        forgetful.erase("messages", forgetful.history()[1].id)
        release.set()
        assert {finished(letta, run).status for run in runs} == {"completed"}
        assert ["xylophone" in request.text for request in forgetful.requests] == [True, False]


def test_an_agent_stops_at_its_daily_tokens(make_agent, server):
    agent = make_agent(
        otherwise=Answer(calls=[Call("conversation_search")], prompt_tokens=600), extra_body={"tokens_per_day": 1000}
    )
    with pytest.raises(letta_client.RateLimitError, match="its limit is 1000"):
        agent.send()
    assert len(agent.requests) == 2
    sql(server, "UPDATE spending SET day = day - 1 WHERE agent_id = %s", agent.id)
    agent.script.otherwise = "OK."
    assert [said(agent.send().messages) for _ in range(2)] == [["OK."]] * 2


def test_a_full_inbox_refuses_callers_signals_and_agents_but_not_a_repeat(make_agent, letta, server):
    release = threading.Event()
    agent, sender = make_agent(Answer("OK.", wait=release)), make_agent(tools=[TELL])
    first = agent.enqueue(extra_headers={"idempotency-key": "first"})
    columns = "id, turn_id, tenant_id, agent_id, conversation_id, kind, status, options"
    filler = "SELECT 'filler-' || n, '', 'default', %s, %s, 'turn', 'created', '{}' FROM generate_series(2, 10000) n"
    sql(server, f"INSERT INTO runs ({columns}) {filler}", agent.id, agent.id)
    with pytest.raises(letta_client.RateLimitError, match="10000 unfinished runs"):
        agent.enqueue()
    assert agent.enqueue(extra_headers={"idempotency-key": "first"}).id == first.id
    assert "is full" in sender.use(TELL, other_agent_id=agent.id, message="Hi").tool_return
    signal(server, agent, "message", {"text": "Hi"})
    assert "is full" in eventually(lambda: refusals(server, agent))[0]["reason"]
    sql(server, "DELETE FROM runs WHERE id LIKE %s", "filler-%")
    release.set()
    assert finished(letta, first).status == "completed"
