"""One trace for a turn, and `PerdurePlugin` in a worker that a user already has."""

import asyncio
import json
from types import SimpleNamespace
from uuid import uuid4

import pytest
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from temporalio.api.workflowservice.v1 import SignalWorkflowExecutionRequest
from temporalio.client import Client
from temporalio.contrib.opentelemetry import TracingInterceptor
from temporalio.worker import Worker

from perdure.embedded.server import ServerProcess
from perdure.embedded.service import free_port
from perdure.starter import PerdurePlugin, tool
from perdure.testing import Call, Server
from tests.support.helpers import NO_ANTHROPIC, QUICK, asked, eventually, said, with_temporal, yes
from tests.support.services import Receiver, signal
from tests.support.traced_workflows import Ship, Support


@pytest.fixture(scope="module")
def collector():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def server(model, collector):
    own = {
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": collector.url,
        "OTEL_BSP_SCHEDULE_DELAY": "100",
        "OTEL_RESOURCE_ATTRIBUTES": "service.name=agents",
        "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "SPAN_ONLY",
    }
    with Server(model, QUICK | NO_ANTHROPIC | own) as server:
        yield server


def spans_in(collector):
    def plain(attributes):
        return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}

    return [
        SimpleNamespace(
            name=span.name,
            trace=span.trace_id,
            id=span.span_id,
            parent=span.parent_span_id,
            attributes=plain(span.attributes),
            service=plain(batch.resource.attributes)["service.name"],
        )
        for body, _ in collector.requests
        for batch in ExportTraceServiceRequest.FromString(body).resource_spans
        for scope in batch.scope_spans
        for span in scope.spans
    ]


def trace_of(collector, agent, runs):
    """The spans of the one trace that an agent's runs are in, once so many have ended and each has its parent."""

    def whole():
        every = spans_in(collector)
        own = [span for span in every if span.attributes.get("gen_ai.agent.id") == agent.id]
        found = [span for span in every if span.trace in {each.trace for each in own}]
        return len(own) >= runs and {span.parent for span in found} <= {b"", *(span.id for span in found)} and found

    found = eventually(whole, 20)
    assert len({span.trace for span in found}) == 1
    return found


def lineage(spans, name):
    by_id, names = {span.id: span for span in spans}, []
    span = next(span for span in spans if span.name == name)
    while span:
        names.append(span.name)
        span = by_id.get(span.parent)
    return names


def test_a_turn_that_a_plain_signal_began_is_one_trace_across_a_pause_and_a_restart(
    make_agent, server, collector, http
):
    rules = [{"type": "requires_approval", "tool_name": "conversation_search"}]
    agent = make_agent(Call("conversation_search", {"query": "tea"}), "Found.", tool_rules=rules)
    signal(server, agent, "message", {"text": "Look."})
    (approval,) = eventually(lambda: http.get("/approvals/", params={"agent_id": agent.id}).json())
    server.stop()
    server.start()
    http.post(f"/approvals/{approval['id']}", json={"approve": True}).raise_for_status()
    spans, chat = trace_of(collector, agent, runs=2), f"chat {agent.script.handle.partition('/')[2]}"
    assert sorted(span.name for span in spans) == [
        chat,
        chat,
        "execute_tool conversation_search",
        *["invoke_agent"] * 2,
    ]
    assert lineage(spans, "execute_tool conversation_search")[1:] == ["invoke_agent"] * 2
    assert {span.service for span in spans} == {"agents"}
    last = [span for span in spans if span.name == chat][-1].attributes
    assert (last["gen_ai.operation.name"], last["gen_ai.conversation.id"], last["server.address"]) == (
        "chat",
        agent.id,
        "127.0.0.1",
    )
    assert last["gen_ai.usage.input_tokens"] > 0
    assert {"role": "user", "parts": [{"type": "text", "content": "Look."}]} in json.loads(
        last["gen_ai.input.messages"]
    )
    assert json.loads(last["gen_ai.output.messages"])[0]["parts"] == [{"type": "text", "content": "Found."}]


def test_each_turn_has_its_own_trace_and_an_answer_s_caller_does_not_take_it_over(make_agent, collector):
    agent = make_agent("Hi.", Call("ask_user"))
    agent.send()
    (call,) = asked(agent.send(client_tools=[{"name": "ask_user"}]))
    agent.answer(yes(call, approve=False))

    def traces():
        own = [span.trace for span in spans_in(collector) if span.attributes.get("gen_ai.agent.id") == agent.id]
        return len(own) == 3 and own

    first, second, third = eventually(traces)
    assert first != second == third


def test_a_message_that_joins_a_turn_stays_in_its_caller_s_trace(make_agent, collector):
    agent = make_agent()
    agent.pause()
    runs = [agent.post(if_busy="merge") for _ in range(2)]
    agent.resume()

    def joined():
        every = spans_in(collector)
        own = [
            span for span in every if span.name == "invoke_agent" and span.attributes["perdure.run_id"] == runs[1].id
        ]
        return [span.name for span in every if own and (span.trace, span.id) == (own[0].trace, own[0].parent)]

    assert eventually(joined, 20) == ["POST /v1/agents/{agent_id}/messages/async"]


@tool
def look_up(order: str) -> str:
    """Finds an order."""
    with trace.get_tracer("shop").start_as_current_span("query"):
        return "In stock."


def test_the_plugin_adds_tools_and_workflows_and_the_trace_runs_through_both(
    make_agent, server, collector, http, monkeypatch
):
    provider = TracerProvider(resource=Resource({"service.name": "shop"}))
    provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(collector.url)))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)

    async def work():
        client, queue = await Client.connect(server.temporal_address), str(uuid4())
        plugin = PerdurePlugin([look_up], workflows=[Ship], url=server.url)
        async with Worker(client, task_queue=queue, workflows=[Support], plugins=[plugin]):
            await asyncio.to_thread(eventually, lambda: http.get("/tools/", params={"name": "ship"}).json())
            calls = [Call(name, {"order": "A1"}) for name in ("look_up", "ship")]
            agent = make_agent(*calls, "On its way.", tools=["look_up", "ship"])
            caller = await Client.connect(server.temporal_address, interceptors=[TracingInterceptor()])
            return agent, await caller.execute_workflow(Support.run, agent.id, id=queue, task_queue=queue)

    agent, answer = asyncio.run(work())
    assert (answer, "Shipped A1." in agent.requests[-1].text) == ("On its way.", True)
    spans, above = (
        trace_of(collector, agent, runs=1),
        ["invoke_agent", "SignalExternalWorkflow:message", "StartWorkflow:Support"],
    )
    assert lineage(spans, "query") == ["query", "RunActivity:perdure.tool.look_up", "execute_tool look_up", *above]
    assert lineage(spans, "RunWorkflow:Ship") == ["RunWorkflow:Ship", "execute_tool ship", *above]
    assert {span.service for span in spans if span.name in ("query", "invoke_agent")} == {"shop", "agents"}


def test_a_worker_with_the_plugin_starts_while_perdure_is_away_and_registers_later(make_agent, server, http):
    @tool
    def greet() -> str:
        """Greets."""
        return "Hello."

    async def work():
        client, port = await Client.connect(server.temporal_address), free_port()
        plugin = PerdurePlugin([greet], url=f"http://127.0.0.1:{port}")
        async with Worker(client, task_queue=str(uuid4()), plugins=[plugin]):
            await asyncio.sleep(0.3)
            with ServerProcess(server.data_dir, port, server.environment, "api"):
                await asyncio.to_thread(eventually, lambda: http.get("/tools/", params={"name": "greet"}).json())
            return await asyncio.to_thread(
                make_agent(Call("greet"), lambda request: request.last.text, tools=["greet"]).send
            )

    assert said(asyncio.run(work()).messages) == ["Hello."]


def test_a_header_that_is_no_trace_does_not_stop_an_agent(make_agent, server):
    agent = make_agent()

    async def send(client):
        for data in (b"\xff", b"[]", b'{"traceparent": 5}', b'{"traceparent": "\\ud800"}', b"[" * 100_000):
            await client.workflow_service.signal_workflow_execution(
                SignalWorkflowExecutionRequest(
                    namespace="default",
                    workflow_execution={"workflow_id": agent.id},
                    signal_name="message",
                    input=await client.data_converter.encode_wrapper([{"text": "Hi"}]),
                    header={"fields": {"_tracer-data": {"data": data}}},
                )
            )

    with_temporal(server, send)
    eventually(lambda: [run.status for run in agent.runs()] == ["completed"] * 5, 20)
